"""What `split` costs: against the same sentences as lists, with a text's length, and to others.

Usage: python -m benchmarks.documents [MEASUREMENT ...]
"""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice

import httpx

from benchmarks.server import server_process
from benchmarks.trials import Figures, elapsed, interleaved, report, send
from benchmarks.workloads import SEQ2SEQ, prose

TASK = {"prefix": "translate English to German: "}
SPLIT = TASK | {"split": "sentences"}
LIST = 64  # MAX_CLIENT_BATCH_SIZE
WORDS = 5000


def _sentences(words: int) -> list[str]:
    found = re.findall(r"[A-Z][a-z]+ [a-zA-Z ,]{30,200}[a-z]{3}\.", prose("types", "specialnames"))
    average = sum(len(each.split()) for each in found) / len(found)
    return list(islice(cycle(found), round(words / average)))


def _document(sentences: list[str]) -> str:
    return "\n\n".join(" ".join(sentences[at : at + 4]) for at in range(0, len(sentences), 4))


def _time_whole(url: str, sentences: list[str], trial: int = 0) -> float:
    return elapsed(send(url, [{"inputs": _document(sentences), "parameters": SPLIT}]))


def speed() -> Figures:
    said = _sentences(WORDS)
    lists = [
        {"inputs": said[at : at + LIST], "parameters": TASK} for at in range(0, len(said), LIST)
    ]
    with server_process(SEQ2SEQ) as server:
        contestants: dict[str, Callable[[int], float]] = {
            "lists": lambda _: elapsed(send(server.url, lists, len(lists))),
            "whole": partial(_time_whole, server.url, said),
            "fifth": partial(_time_whole, server.url, said[: len(said) // 5]),
        }
        times = interleaved(contestants, 3)
    share = f"{times['whole']:.1f} s, {times['lists'] / times['whole']:.0%} of the lists' speed"
    yield f"{WORDS:,} words in {len(said)} sentences, with 5 beams", share, "90%"
    growth = f"{times['whole'] / times['fifth']:.1f}× the time"
    yield f"The same against {WORDS // 5:,} words", growth, "5×"


def neighbour() -> Figures:
    short = {"inputs": "The house is old.", "parameters": TASK}
    with server_process(SEQ2SEQ) as server, ThreadPoolExecutor(1) as pool:
        running, waits = pool.submit(_time_whole, server.url, _sentences(WORDS)), []
        while not running.done():
            began = time.monotonic()
            httpx.post(f"{server.url}/generate", json=short, timeout=600).raise_for_status()
            waits.append(time.monotonic() - began)
        measured = f"at most {max(waits):.1f} s of its {running.result():.1f} s"
    yield "A short request while that text runs", measured, ""


def main() -> None:
    report(speed, neighbour)


if __name__ == "__main__":
    main()
