"""Agents: how often a run calls its tools, and then answers from their results.

Usage: python -m benchmarks.agents [MODEL] [--runs N] [--sampling JSON]...

Without `--sampling`, the requests have no sampling parameters but a seed. The questions and their
right answers are model-labelled.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from benchmarks.server import server_process
from benchmarks.tools import MODEL

MOST_TURNS, MOST_TOKENS, CLIENTS = 5, 100, 20
TEXT = {"type": "string"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[..., object]

    @property
    def definition(self) -> dict[str, Any]:
        schema = {"type": "object", "properties": self.parameters, "required": [*self.parameters]}
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Agent:
    question: str
    tools: Sequence[Tool]
    facts: Sequence[str]  # that only the results have, and the answer must
    system: str = ""


STOCK = Tool(
    "count_stock",
    "Count how many of an item the shop has in stock.",
    {"item": {"enum": ["kettle", "teapot"]}},
    lambda item: {"in_stock": {"kettle": 17, "teapot": 4}[item]},
)
ORDER = Tool(
    "order_status",
    "Look up where an order is.",
    {"order_id": TEXT},
    lambda order_id: "Shipped, now at the depot in Leeds" if "1182" in order_id else "Not found",
)
TRAIN = Tool(
    "next_train",
    "Find the next train to a station.",
    {"station": TEXT},
    lambda station: {"to": station, "leaves": "10:42", "platform": 6},
)
STAFF = Tool(
    "find_employee",
    "Look an employee up in the staff directory.",
    {"name": TEXT},
    lambda name: [{"name": name, "team": "Accounts", "extension": "5309"}],
)
PRODUCT = Tool(
    "multiply",
    "Multiply two numbers.",
    {"a": {"type": "number"}, "b": {"type": "number"}},
    lambda a, b: a * b,
)
CUSTOMER = Tool(
    "find_customer",
    "Find a customer's number by name.",
    {"customer": TEXT},
    lambda customer: {"name": customer, "number": "C-771"},
)
BALANCE = Tool(
    "get_balance",
    "Get the balance of a customer, by number.",
    {"number": TEXT},
    lambda number: {"euros": 238} if "771" in number else "No such number",
)
AGENTS = {
    "The docs' agent": Agent("How many kettles do we have in stock?", [STOCK], ["17"]),
    "A result in words": Agent("Where is my order A-1182?", [ORDER], ["Leeds"]),
    "A bare number": Agent("What is 23 times 37?", [PRODUCT], ["851"]),
    "A system message": Agent(
        "When does the next train to York leave?", [TRAIN], ["10:42"], "You are a travel assistant."
    ),
    "One tool of three": Agent(
        "What is Priya Nair's phone extension?", [TRAIN, STAFF, ORDER], ["5309"]
    ),
    "Two calls of one tool": Agent(
        "How many kettles and how many teapots are in stock?", [STOCK], ["17", "4"]
    ),
    "A call that needs another's result": Agent(
        "What is Maria Okafor's balance?", [CUSTOMER, BALANCE], ["238"]
    ),
}
NEED_NO_TOOL = (
    *("Hi there!", "Many thanks for your help.", "Who are you?", "See you tomorrow."),
    *("Write a haiku about autumn.", "Give me a tip for sleeping better."),
    *("What is the longest river in Africa?", "How do bees make honey?"),
    *("What does 'frugal' mean?", "Say 'thank you' in Italian."),
)


def _reply(url: str, body: Mapping[str, Any]) -> Any:
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None)
    return reply.raise_for_status().json()["choices"][0]


def _in_words(text: str) -> bool:
    return bool(text) and not any(mark in text for mark in "<{")


def small_talk(url: str, sampling: Mapping[str, Any], seed: int) -> tuple[bool, str]:
    """Whether a message that needs no tool was answered without one, and that message."""
    said = NEED_NO_TOOL[seed % len(NEED_NO_TOOL)]
    tools = [tool.definition for tool in (STOCK, ORDER, TRAIN)]
    body = {"messages": [{"role": "user", "content": said}], "tools": tools, **sampling}
    message = _reply(url, body | {"max_tokens": MOST_TOKENS // 4, "seed": seed})["message"]
    return _in_words(message["content"] or "") and not message.get("tool_calls"), said


def outcome(url: str, agent: Agent, sampling: Mapping[str, Any], seed: int) -> tuple[bool, str]:
    """Whether one run answered from its results, and its last words."""
    tools = {tool.name: tool for tool in agent.tools}
    messages: list[Any] = [{"role": "system", "content": agent.system}] * bool(agent.system)
    messages.append({"role": "user", "content": agent.question})
    body = {"messages": messages, "tools": [tool.definition for tool in agent.tools], **sampling}
    for turn in range(MOST_TURNS):
        body |= {"max_tokens": MOST_TOKENS, "seed": seed * MOST_TURNS + turn}
        choice = _reply(url, body)
        if choice["finish_reason"] != "tool_calls":
            text = choice["message"]["content"] or ""
            return turn > 0 and _in_words(text) and all(fact in text for fact in agent.facts), text
        messages.append(choice["message"])
        for call in choice["message"]["tool_calls"]:
            result = tools[call["function"]["name"]].run(
                **json.loads(call["function"]["arguments"])
            )
            content = result if isinstance(result, str) else json.dumps(result)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
    return False, f"(still calling after {MOST_TURNS} turns)"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--sampling", type=json.loads, action="append")
    options = parser.parse_args()
    with (
        server_process(options.model, speculate=0, prefix_cache_tokens=4000) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for sampling in options.sampling or [{}]:
            print(f"Of {options.runs} runs, with {sampling or 'no sampling parameters'}:")
            runs = {
                name: partial(outcome, server.url, agent, sampling)
                for name, agent in AGENTS.items()
            }
            runs["No tool is needed"] = partial(small_talk, server.url, sampling)
            for name, run in runs.items():
                outcomes = list(pool.map(run, range(options.runs)))
                print(f"{sum(right for right, _ in outcomes):4}  {name}", flush=True)
                wrong = Counter(text[:100] for right, text in outcomes if not right)
                for text, count in wrong.most_common(3):
                    print(f"{count:10} x {text!r}")


if __name__ == "__main__":
    main()
