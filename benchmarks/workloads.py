"""The workloads on which tokenmill is compared with other engines."""

import random
import re
from dataclasses import dataclass, replace
from functools import cache
from pydoc_data.topics import topics
from typing import Any

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_DECODER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST_DECODER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
HYBRID = "random/Qwen3.5-0.8B"  # that model's shape, which `random_hybrid` fills
SEQ2SEQ = "google-t5/t5-small"

Prompts = list[list[int]]


@dataclass(frozen=True)
class Workload:
    model: str
    prompts: int
    together: int
    new_tokens: int  # exact for a decoder, an upper limit for seq2seq
    prompt_tokens: int = 0  # 0: whole sentences
    beams: int = 1
    gguf_type: str = ""  # if given, tokenmill serves llama.cpp's file of this type

    @property
    def peers(self) -> list[str]:
        """The other engines. llama.cpp goes by the type of its file."""
        if self.gguf_type:
            return [self.gguf_type]
        if self.model == LARGEST_DECODER:  # large enough that people run it in 4 bits
            return ["Q8_0", "Q4_0", "openvino"]
        if self.prompt_tokens > 4096:  # the others take minutes
            return ["Q8_0", "openvino"]
        unable = ["Q8_0"] * (self.beams > 1) + ["openvino"] * (self.model == SEQ2SEQ)
        every = ("Q8_0", "ctranslate2", "openvino", "transformers")
        return [peer for peer in every if peer not in unable]

    @property
    def parameters(self) -> dict[str, Any]:
        exact = {} if self.model == SEQ2SEQ else {"min_new_tokens": self.new_tokens}
        return {"max_new_tokens": self.new_tokens, "num_beams": self.beams, **exact}


WORKLOADS = {
    "single": Workload(DECODER, 1, 1, new_tokens=128, prompt_tokens=32),
    "crowd": Workload(DECODER, 16, 16, new_tokens=64, prompt_tokens=128),
    "long": Workload(DECODER, 1, 1, new_tokens=1, prompt_tokens=1024),
    "deep": Workload(DECODER, 1, 1, new_tokens=256, prompt_tokens=6000),
    "beam": Workload(DECODER, 1, 1, new_tokens=32, prompt_tokens=128, beams=8),
    "translate": Workload(SEQ2SEQ, 8, 1, new_tokens=128, beams=5),
    "translate-crowd": Workload(SEQ2SEQ, 16, 16, new_tokens=128, beams=5),
    "single-360M": Workload(LARGER_DECODER, 1, 1, new_tokens=128, prompt_tokens=32),
    "crowd-360M": Workload(LARGER_DECODER, 16, 16, new_tokens=64, prompt_tokens=128),
    "single-1.7B": Workload(LARGEST_DECODER, 1, 1, new_tokens=48, prompt_tokens=32),
    "crowd-1.7B": Workload(LARGEST_DECODER, 8, 8, new_tokens=32, prompt_tokens=48),
    "long-1.7B": Workload(LARGEST_DECODER, 1, 1, new_tokens=1, prompt_tokens=512),
}
WORKLOADS |= {
    f"{name}-Q4_K_M": replace(WORKLOADS[f"{name}-1.7B"], gguf_type="Q4_K_M")
    for name in ("single", "crowd", "long")
}
FILE_TYPES = ("Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS")
WORKLOADS |= {
    f"single-{each}": replace(WORKLOADS["single-1.7B"], gguf_type=each) for each in FILE_TYPES
}
WORKLOADS |= {
    "single-moe": Workload(EXPERTS, 1, 1, new_tokens=64, prompt_tokens=32, gguf_type="Q4_K_M"),
    "crowd-moe": Workload(EXPERTS, 8, 8, new_tokens=32, prompt_tokens=48, gguf_type="Q4_K_M"),
    "long-moe": Workload(EXPERTS, 1, 1, new_tokens=1, prompt_tokens=512, gguf_type="Q4_K_M"),
    "single-hybrid": Workload(HYBRID, 1, 1, new_tokens=64, prompt_tokens=32, gguf_type="Q4_K_M"),
    "crowd-hybrid": Workload(HYBRID, 8, 8, new_tokens=32, prompt_tokens=48, gguf_type="Q4_K_M"),
    "long-hybrid": Workload(HYBRID, 1, 1, new_tokens=1, prompt_tokens=2048, gguf_type="Q4_K_M"),
}


def prose(*names: str) -> str:
    """English from Python's own documentation."""
    return re.sub(r"\s+", " ", " ".join(topics[name] for name in names or ["types"]))


def mixed_sentences(count: int, seed: int) -> list[str]:
    """Distinct sentences from all of that documentation, of 3 to 100 words, in a random order."""
    every = dict.fromkeys(re.split(r"(?<=[.?!:]) (?=[A-Z])", prose(*topics)))
    sentences = [each for each in every if 3 <= len(each.split()) <= 100]
    return random.Random(seed).sample(sentences, count)


@cache
def tokenizer_of(model: str) -> Any:
    from transformers import AutoTokenizer

    # To random weights, any tokens are as good as any others.
    return AutoTokenizer.from_pretrained(DECODER if model == HYBRID else model)


def make_prompts(load: Workload, trial: int) -> Prompts:
    """A decoder's prompts differ from trial to trial, so that no prefix cache helps."""
    tokenizer = tokenizer_of(load.model)
    if size := load.prompt_tokens:
        ids = (2 * tokenizer(prose(), verbose=False).input_ids)[7 * trial :]
        return [ids[i * size : (i + 1) * size] for i in range(load.prompts)]
    sentences = re.findall(r"[A-Z][a-z]+ [a-zA-Z ,]{50,140}\.", prose())[: load.prompts]
    return list(tokenizer([f"translate English to German: {s}" for s in sentences]).input_ids)
