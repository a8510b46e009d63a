"""How often a chat model takes a fact from its prompt, and how varied it stays, by sampling."""

import argparse
from typing import Any

from tokenmill import LLM
from tokenmill.settings import DEFAULT_MODEL

# A prompt, and the word that a right answer has. Both are model-written.
FACTS = {
    "My locker code is 4821. What is my locker code?": "4821",
    "The meeting was moved to room Juniper. Where is the meeting?": "juniper",
    "My sister Ines lives in Porto, and I live in Graz. Where does my sister live?": "porto",
    "Order 77 ships on Thursday and weighs 3 kg. On which day does it ship?": "thursday",
    "My dog is called Biscuit. What is my dog's name?": "biscuit",
    "The ferry leaves at 9:40 from pier 6. When does the ferry leave?": "9:40",
    "I am allergic to walnuts. What am I allergic to?": "walnut",
    "Notes: the wifi password is tulip88. What is the wifi password?": "tulip88",
    "My name is Priya. What is my name?": "priya",
    "I keep bees, and I drive a green van. What colour is my van?": "green",
    "The museum is closed on Mondays. On which day is the museum closed?": "monday",
    "Tom has 14 marbles and Ann has 9. How many marbles does Tom have?": "14",
    "I live in Leeds. Where do I live?": "leeds",
    "Context: Acme was founded in 1987 by Lena Voss.\n\nWho founded Acme?": "voss",
}
OPEN = ("Write the first line of a story.", "Suggest a name for a bakery.")
SAMPLINGS: list[dict[str, Any]] = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 0.4},
    {"temperature": 0.2},
]


def replies(llm: LLM, prompt: str, count: int, sampling: dict[str, Any]) -> list[str]:
    options = {"do_sample": True, "num_return_sequences": count, "seed": 0, "max_new_tokens": 32}
    details = llm.generate([{"role": "user", "content": prompt}], **options, **sampling).details
    assert details
    return [each.generated_text.lower() for each in details.sequences or ()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--samples", type=int, default=20)
    arguments = parser.parse_args()
    count = arguments.samples
    print("| Sampling | Facts taken | Prompts at 19 of 20 or better | Distinct open replies |")
    print("|---|---|---|---|")
    with LLM(arguments.model_id, max_beams=count) as llm:
        # What a model misses greedily is no fault of the sampling.
        greedy = {"temperature": 0}
        facts = {p: word for p, word in FACTS.items() if word in replies(llm, p, 1, greedy)[0]}
        for sampling in SAMPLINGS:
            right = [
                sum(word in reply for reply in replies(llm, prompt, count, sampling))
                for prompt, word in facts.items()
            ]
            distinct = sum(len(set(replies(llm, prompt, count, sampling))) for prompt in OPEN)
            print(
                f"| {', '.join(f'`{name}` {value}' for name, value in sampling.items())} "
                f"| {sum(right)} of {count * len(facts)} "
                f"| {sum(each >= 0.95 * count for each in right)} of {len(facts)} "
                f"| {distinct} of {count * len(OPEN)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
