"""Times another engine in process. Runs in the peers' own environment, driven by `compare`.

Usage: python -m benchmarks.peers WORKLOAD PEER, with one JSON line of prompts for each trial.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.workloads import FILE_TYPES, SEQ2SEQ, WORKLOADS, Prompts, Workload, tokenizer_of

THREADS = len(os.sched_getaffinity(0))
CACHE = Path(os.environ.get("PEER_CACHE", Path.home() / ".cache/tokenmill-peers"))

Run = Callable[[Prompts], object]


def converted(name: str, *command: object) -> str:
    """The path of a converted model; `command` gets that path as its last argument."""
    path = CACHE / name
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        subprocess.run([*map(str, command), str(path)], check=True, stdout=sys.stderr)
    return str(path)


def gguf_file(load: Workload, file_type: str = "Q8_0") -> str:
    name = f"{load.model.split('/')[1]}-{file_type}.gguf"
    return converted(name, sys.executable, "-m", "benchmarks.to_gguf", load.model, file_type)


def llama_cpp(load: Workload, file_type: str) -> Run:
    import llama_cpp as lib
    import numpy as np

    owner = lib.Llama(gguf_file(load, file_type), n_ctx=64, verbose=False)
    params = lib.llama_context_default_params()
    params.n_seq_max, params.n_batch = load.together, max(2048, load.prompt_tokens)
    params.n_ctx = load.together * (load.prompt_tokens + load.new_tokens)
    params.n_threads = params.n_threads_batch = THREADS
    context = lib.llama_init_from_model(owner.model, params)
    batch = lib.llama_batch_init(params.n_batch, 0, 1)

    def step(rows: Prompts, position: int) -> Prompts:
        n, ends = 0, []
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                batch.token[n], batch.pos[n] = token, position + offset
                batch.n_seq_id[n], batch.seq_id[n][0] = 1, sequence
                batch.logits[n] = offset == len(row) - 1
                n += 1
            ends.append(n - 1)
        batch.n_tokens = n
        if lib.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        logits = (lib.llama_get_logits_ith(context, end) for end in ends)
        return [[int(np.ctypeslib.as_array(row, (owner.n_vocab(),)).argmax())] for row in logits]

    def run(prompts: Prompts) -> list[Prompts]:
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        steps = [step(prompts, 0)]
        for i in range(load.new_tokens - 1):
            steps.append(step(steps[-1], load.prompt_tokens + i))
        return steps

    return run


def ctranslate2(load: Workload) -> Run:
    import ctranslate2 as lib

    converter = Path(sys.executable).with_name("ct2-transformers-converter")
    flags = ["--model", load.model, "--quantization", "int8", "--output_dir"]
    path = converted("ct2-" + load.model.split("/")[1], converter, *flags)
    words = tokenizer_of(load.model).convert_ids_to_tokens
    n = load.new_tokens
    if load.model == SEQ2SEQ:
        call = lib.Translator(path, intra_threads=THREADS).translate_batch
        options: dict[str, object] = {"max_decoding_length": n}
    else:
        call = lib.Generator(path, intra_threads=THREADS).generate_batch
        options = {"max_length": n, "min_length": n, "include_prompt_in_result": False}
    return lambda prompts: call([words(p) for p in prompts], beam_size=load.beams, **options)


def openvino(load: Workload) -> Run:
    import numpy as np
    import openvino_genai as lib
    from openvino import Tensor

    scheduler = lib.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.cache_size = False, 1
    pipeline = lib.LLMPipeline(
        gguf_file(load), "CPU", scheduler_config=scheduler, INFERENCE_NUM_THREADS=THREADS
    )

    def run(prompts: Prompts) -> object:
        ids = np.array(prompts, dtype=np.int64)
        inputs = lib.TokenizedInputs(Tensor(ids), Tensor(np.ones_like(ids)))
        return pipeline.generate(
            inputs, max_new_tokens=load.new_tokens, ignore_eos=True, num_beams=load.beams
        )

    return run


def transformers(load: Workload) -> Run:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    options: dict[str, object] = {
        "max_new_tokens": load.new_tokens,
        "num_beams": load.beams,
        "do_sample": False,
    }
    if load.model == SEQ2SEQ:
        model = AutoModelForSeq2SeqLM.from_pretrained(load.model, dtype=torch.float32)
        options["early_stopping"] = True
    else:
        model = AutoModelForCausalLM.from_pretrained(load.model, dtype=torch.float32)
        options["min_new_tokens"] = load.new_tokens
    pad = tokenizer_of(load.model).pad
    return lambda prompts: model.generate(
        **pad({"input_ids": prompts}, return_tensors="pt"), **options
    )


PEERS: dict[str, Callable[[Workload], Run]] = {
    **{each: partial(llama_cpp, file_type=each) for each in ("Q8_0", "Q4_0", *FILE_TYPES)},
    "ctranslate2": ctranslate2,
    "openvino": openvino,
    "transformers": transformers,
}


def main() -> None:
    load = WORKLOADS[sys.argv[1]]
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some engines print
    run = PEERS[sys.argv[2]](load)
    print("ready", file=results)
    for prompts in map(json.loads, sys.stdin):
        start = time.perf_counter()
        for first in range(0, len(prompts), load.together):
            run(prompts[first : first + load.together])
        print(time.perf_counter() - start, file=results)


if __name__ == "__main__":
    main()
