"""The time to the first token after a picture, against transformers, and what others feel of it.

Usage: python -m benchmarks.pictures [first_token] [neighbour] [refusal]
"""

import base64
import io
import json
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import httpx
import numpy as np
import psutil
from PIL import Image

from benchmarks.server import server_process
from benchmarks.trials import Figures, interleaved, peer_process, report

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "What is in this picture?", "Which colours does it have?"
TRIALS = 5
HUGE = 32_000, 32_000


def photo(seed: int) -> bytes:
    """A JPEG of 1,600 x 1,200 pixels. No engine's work depends on what a picture shows."""
    colours = np.random.default_rng(seed).integers(0, 256, (60, 80, 3), np.uint8)
    Image.fromarray(colours).resize((1600, 1200)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def body(picture: bytes, question: str) -> dict[str, Any]:
    url = f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


def ask(url: str, asked: dict[str, Any], status: int = 200) -> float:
    with httpx.Client(timeout=600) as client:
        began = time.perf_counter()
        response = client.post(f"{url}/v1/chat/completions", json=asked)
        if response.status_code != status:
            raise RuntimeError(response.text)
        return time.perf_counter() - began


def serve_transformers() -> None:
    """Answer each line, which is a picture's seed, with the seconds to its first token."""
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    parts = [{"type": "image"}, {"type": "text", "text": QUESTIONS[0]}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    print("ready", flush=True)
    for line in sys.stdin:
        file, began = io.BytesIO(photo(json.loads(line))), time.perf_counter()
        inputs = processor(text=text, images=[Image.open(file)], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1)
        print(time.perf_counter() - began, flush=True)


def first_token() -> Figures:
    again = []
    with (
        server_process(MODEL) as server,
        peer_process(sys.executable, "benchmarks.pictures", "--peer") as peer,
    ):

        def ours(trial: int) -> float:
            first, second = (ask(server.url, body(photo(trial), each)) for each in QUESTIONS)
            again.append(second)
            return first

        times = interleaved({"ours": ours, "theirs": lambda trial: float(peer(trial))}, TRIALS)
    first, theirs, second = times["ours"], times["theirs"], statistics.median(again)
    against = f"{first:.1f} s, {theirs / first:.2f} times as soon as transformers' {theirs:.1f} s"
    yield "First token after a new picture", against, "2 times"
    sooner = f"{1000 * second:.0f} ms, {first / second:.0f} times as soon"
    yield "First token of a second question on it", sooner, "10 times"


def neighbour() -> Figures:
    def gaps(url: str) -> list[float]:
        parameters = {"min_new_tokens": 100, "max_new_tokens": 100}
        asked = {"inputs": "Snow is", "parameters": parameters}
        with httpx.stream("POST", f"{url}/generate_stream", json=asked, timeout=60) as response:
            lines = filter(None, response.raise_for_status().iter_lines())
            return [1000 * (b - a) for a, b in pairwise(time.perf_counter() for _ in lines)]

    with server_process(MODEL, speculate=0) as server, ThreadPoolExecutor(1) as thread:
        alone, beside = gaps(server.url), list[float]()
        picture = thread.submit(ask, server.url, body(photo(0), QUESTIONS[0]))
        while not picture.done():
            beside += gaps(server.url)
        for name, each in (("alone", alone), ("beside the first picture", beside)):
            figures = f"{statistics.mean(each):.0f} ms, and at worst {max(each):.0f}"
            yield f"A stream's gap between tokens, {name}", figures, ""
        yield "That picture's first token", f"{picture.result():.1f} s", ""


def refusal() -> Figures:
    Image.new("1", HUGE).save(file := io.BytesIO(), "PNG")
    with server_process(MODEL) as server:
        # Decoding it would take a gigabyte, and three more in colour.
        cap = psutil.Process(server.process.pid).memory_info().vms + (500 << 20)
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (cap, cap))
        seconds = ask(server.url, body(file.getvalue(), QUESTIONS[0]), status=400)
    yield "Refusing a billion pixels, with 500 MB to spare", f"{1000 * seconds:.0f} ms", "1 s"


def main() -> None:
    if sys.argv[1:] == ["--peer"]:
        serve_transformers()
    else:
        report(first_token, neighbour, refusal)


if __name__ == "__main__":
    main()
