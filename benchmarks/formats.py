"""What users' files cost: a GGUF file's memory, LoRA adapters, and the transformers backend.

Usage: python -m benchmarks.formats [MEASUREMENT ...], after `compare` has made the GGUF files.
"""

import json
import re
import tempfile
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from benchmarks.peers import gguf_file
from benchmarks.server import ServerProcess, server_process
from benchmarks.trials import Figures, elapsed, interleaved, report, send, time_workload
from benchmarks.workloads import DECODER, FILE_TYPES, WORKLOADS, make_prompts
from tokenmill.models.sources.gguf import read_gguf

PLAIN: dict[str, Any] = {"speculate": 0, "prefix_cache_tokens": 0}


def _megabytes(server: ServerProcess, field: str) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def _second_start(path: str) -> AbstractContextManager[ServerProcess]:
    """The first may compile kernels, and the compiler keeps its memory."""
    with server_process(path, **PLAIN):
        return server_process(path, **PLAIN)


def gguf_memory() -> Figures:
    """The idle server is one of the smallest model, less all that its weights take."""
    small = gguf_file(WORKLOADS["single"])
    with _second_start(small) as server:
        idle = _megabytes(server, "VmRSS") - Path(small).stat().st_size / 1e6
    idle -= read_gguf([Path(small)]).tensors["token_embd.weight"].size / 1e6  # int8 has it twice
    for file_type in FILE_TYPES:
        path = gguf_file(WORKLOADS["single-1.7B"], file_type)
        size = Path(path).stat().st_size / 1e6
        with _second_start(path) as server:
            peaks = [_megabytes(server, "VmHWM")]
            for name in ("single", "long", "crowd"):
                time_workload(server.url, WORKLOADS[f"{name}-1.7B"], 0)
            peaks.append(_megabytes(server, "VmHWM"))
        loaded, used = ((peak - idle) / size for peak in peaks)
        measured = f"{loaded:.2f}× the file when loaded, {used:.2f}× after its workloads"
        what = f"Peak memory with the {size:,.0f} MB {file_type} file, beyond an idle {idle:.0f} MB"
        yield what, measured, "1.12× when loaded"


def _save_adapter(model: torch.nn.Module, folder: Path, rank: int) -> Path:
    """A random adapter on every linear layer but the last, as PEFT would save it."""
    tensors = {}
    for name, layer in model.named_modules(prefix="base_model.model"):
        if isinstance(layer, torch.nn.Linear) and not name.endswith("lm_head"):
            tensors[f"{name}.lora_A.weight"] = 0.02 * torch.randn(rank, layer.in_features)
            tensors[f"{name}.lora_B.weight"] = 0.02 * torch.randn(layer.out_features, rank)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def adapters() -> Figures:
    work, model = WORKLOADS["crowd"], AutoModelForCausalLM.from_pretrained(DECODER)

    def spread(trial: int) -> float:
        bodies = [
            {"inputs": ids, "parameters": work.parameters | {"adapter_id": str(place % 4)}}
            for place, ids in enumerate(make_prompts(work, trial))
        ]
        return elapsed(send(adapted.url, bodies, work.together))

    with tempfile.TemporaryDirectory() as folder:
        listed = ",".join(f"{n}={_save_adapter(model, Path(folder, str(n)), 16)}" for n in range(4))
        with (
            server_process(DECODER, **PLAIN) as plain,
            server_process(DECODER, lora_adapters=listed, **PLAIN) as adapted,
        ):
            base = partial(time_workload, plain.url, work)
            times = interleaved({"base": base, "spread": spread}, 7)
    share = times["base"] / times["spread"]
    yield "`crowd` over four rank-16 adapters", f"{share:.0%} of the base's speed", "85%"


def hosted() -> Figures:
    crowd = WORKLOADS["crowd"]
    with server_process(DECODER, backend="transformers", **PLAIN) as server:
        one = partial(time_workload, server.url, replace(crowd, prompts=1, together=1))
        times = interleaved({"one": one, "all": partial(time_workload, server.url, crowd)}, 3)
    gain = crowd.prompts * times["one"] / times["all"]
    yield "`crowd` on the `transformers` backend", f"{gain:.1f}× one client's throughput", "4×"


def main() -> None:
    report(gguf_memory, adapters, hosted)


if __name__ == "__main__":
    main()
