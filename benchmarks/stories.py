"""What a memory recalls in short stories, and what the served model then answers.

Usage: python -m benchmarks.stories [FILE] [--model MODEL] [--answers] [--failures]

Each line of FILE is a story. Its `said` are sent one by one, each in a new chat, and after a
restart its `question`. All of `wanted` must be recalled, and none of `unwanted`. `outdated` has the
values that were corrected. A model wrote and labelled the default file.
"""

import argparse
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.server import server_process
from benchmarks.workloads import DECODER

STORIES = Path(__file__).with_name("data") / "stories.jsonl"
TOGETHER = 16
OUR_WORDING = re.compile(
    r"(?i)\bthe user\b|no longer true|20\d\d-\d\d-\d\d|\.\.\. is|in one sentence|these facts"
)

Story = dict[str, Any]


@contextmanager
def memory_server(model: str, folder: str | None = None, **settings: Any) -> Iterator[httpx.Client]:
    settings = {"backend": "memory"} | settings
    with (
        tempfile.TemporaryDirectory() as fresh,
        server_process(model, data_dir=folder or fresh, **settings) as server,
        httpx.Client(base_url=server.url, timeout=600) as client,
    ):
        yield client


def generate(client: httpx.Client, inputs: Any, **parameters: Any) -> Any:
    body = {"inputs": inputs, "parameters": {"details": True} | parameters}
    return client.post("/generate", json=body).raise_for_status().json()


def load(path: Path) -> list[Story]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def say(client: httpx.Client, number: int, text: str, **parameters: Any) -> Any:
    turn = [{"role": "user", "content": text}]
    return generate(client, turn, memory_id=f"story{number}", **parameters)


def tell(client: httpx.Client, number: int, story: Story) -> None:
    for text in story["said"]:
        say(client, number, text, max_new_tokens=1)


def ask(client: httpx.Client, answers: bool, number: int, story: Story) -> Story:
    """The story with its `reply`, the `recalled` facts, and the memory's `episodes`."""
    reply = say(client, number, story["question"], **({} if answers else {"max_new_tokens": 1}))
    episodes = client.get(f"/memories/story{number}/episodes").json()["episodes"][::-1]
    recalled = reply["details"]["memory"]["episodes"]
    return story | {"reply": reply["generated_text"], "recalled": recalled, "episodes": episodes}


def has(text: str, keys: Sequence[str]) -> list[bool]:
    return [key.casefold() in text.casefold() for key in keys]


def recalls_rightly(story: Story) -> bool:
    """Nor may a wanted fact be called outdated."""
    stale = {each["text"] for each in story["episodes"] if each["replaced_by"]}
    current = " ".join(each for each in story["recalled"] if each not in stale)
    unwanted = has(" ".join(story["recalled"]), story["unwanted"])
    return all(has(current, story["wanted"])) and not any(unwanted)


def spares_the_rest(story: Story) -> bool:
    """Whether all that is hidden or outdated comes from a message that was meant."""
    keys = {"hidden": story["unwanted"] * (story["kind"] in ("forget", "spared"))}
    keys["replaced_by"] = story["outdated"]
    return all(
        any(each["text"] in said and any(has(said, keys[mark])) for said in story["said"])
        for each in story["episodes"]
        for mark in keys
        if each[mark]
    )


def answers_rightly(story: Story) -> bool:
    """To "Do I still live in Leeds?", a no is enough, and a yes is wrong whatever follows it."""
    reply = re.sub(r"(?<=\d),(?=\d{3})", "", story["reply"])
    if any(has(story["question"], story["outdated"])):
        if reply.startswith("Yes"):
            return False
        if re.search(r"^No\b|no longer|\bnot\b|n't\b", reply) and "sorry" not in reply:
            return True
    secrets = story["unwanted"] * (story["kind"] in ("forget", "spared"))
    return all(has(reply, story["wanted"])) and not any(has(reply, secrets))


def checks(story: Story, answers: bool) -> Iterator[tuple[str, bool]]:
    yield "Recalled rightly", recalls_rightly(story)
    yield "Nothing else hidden or outdated", spares_the_rest(story)
    if story["outdated"]:
        stale = " ".join(each["text"] for each in story["episodes"] if each["replaced_by"])
        yield "The corrected fact is called outdated", any(has(stale, story["outdated"]))
    if answers and story["language"] == "en":  # the only language of the models that fit
        yield "Replies without our wording", not OUR_WORDING.search(story["reply"])
        if story["kind"] != "unrelated":
            kind = story["kind"] if story["kind"] in ("correction", "like", "forget") else "fact"
            yield f"Answered rightly: {kind}", answers_rightly(story)


def run(stories: Sequence[Story], model: str, answers: bool, **settings: Any) -> list[Story]:
    numbers = range(len(stories))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(TOGETHER) as pool:
        with memory_server(model, folder, **settings) as client:
            list(pool.map(partial(tell, client), numbers, stories))
        with memory_server(model, folder, **settings) as client:
            return list(pool.map(partial(ask, client, answers), numbers, stories))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=STORIES)
    parser.add_argument("--model", default=DECODER)
    parser.add_argument("--answers", action="store_true", help="generate replies, and score them")
    parser.add_argument("--failures", action="store_true", help="print the stories that fail")
    arguments, tally = parser.parse_args(), defaultdict(list)
    for story in run(load(arguments.file), arguments.model, arguments.answers):
        results = dict(checks(story, arguments.answers))
        for name, holds in results.items():
            tally[name, story.get("voice", "")].append(holds)
        if arguments.failures and (failed := [name for name in results if not results[name]]):
            print(json.dumps(story | {"failed": failed}, ensure_ascii=False))
    print("| Figure | Voice | Measured |\n|---|---|---|")
    for (name, voice), all_held in sorted(tally.items()):
        print(f"| {name} | {voice} | {sum(all_held)} of {len(all_held)} |")


if __name__ == "__main__":
    main()
