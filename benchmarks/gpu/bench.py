"""What both stages work with: checkpoints, servers and transformers' own models, on the card."""

import gc
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import BartConfig, MistralConfig, Qwen3Config, T5Config

from benchmarks.random_models import model_class, save_random
from benchmarks.server import server_process


@dataclass(frozen=True)
class Bench:
    scratch: Path
    launcher: str | None  # of a rehearsal's servers

    def sized(self, count: int) -> int:
        """A number of tokens or of clients, which a rehearsal shrinks."""
        return 2 + count // 1024 if self.launcher and count > 1 else count

    def config(self, name: str, layers: int) -> Any:
        """Mistral-7B, Qwen3-8B, T5-large or BART-large, with that many layers."""
        small = bool(self.launcher)
        width, heads, layers = (32, 2, 1) if small else (1024, 16, layers)
        shape: dict[str, Any] = {"vocab_size": 300} if small else {}
        if name == "T5":
            shape |= {"d_model": width, "d_ff": 4 * width, "num_heads": heads, "num_layers": layers}
            return T5Config(**shape, decoder_start_token_id=0)
        if name == "BART":
            for side in ("encoder", "decoder"):
                shape |= {f"{side}_layers": layers, f"{side}_attention_heads": heads}
            return BartConfig(**shape, d_model=width)
        shape |= {"num_hidden_layers": layers, "max_position_embeddings": 32768}
        shape |= {"num_attention_heads": 2 * heads, "num_key_value_heads": heads // 2}
        if name == "Mistral":  # as from v0.2 on, with no window
            inner = 7 * width * 2
            return MistralConfig(
                **shape, hidden_size=4 * width, intermediate_size=inner, sliding_window=None
            )
        return Qwen3Config(**shape, hidden_size=4 * width, intermediate_size=12 * width)

    @property
    def dtype(self) -> torch.dtype:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16

    def checkpoint(self, config: Any) -> Path:
        return save_random(config, Path(tempfile.mkdtemp(dir=self.scratch)), "cuda")

    def model(self, folder: Path, config: Any, dtype: torch.dtype) -> Any:
        return model_class(config).from_pretrained(folder, dtype=dtype).to("cuda").eval()

    @contextmanager
    def server(self, folder: Path, **settings: Any) -> Iterator[str]:
        """The URL of a server that must never leave its fast path."""
        launcher = self.launcher.split() if self.launcher else []
        if launcher:
            settings |= {"max_batch_size": 5, "max_batch_prefill_tokens": 8, "max_input_tokens": 18}
        gc.collect()
        torch.cuda.empty_cache()  # or this process would keep the card's memory from the server
        with server_process(
            folder,
            command=[sys.executable, "-m", *launcher, "tokenmill"],
            device="cuda",
            data_dir=self.scratch,
            max_concurrent_requests=512,
            **settings,
        ) as server:
            if "(Triton, graphs)" not in server.log:
                raise RuntimeError(f"the server fell back:\n{server.log}")
            try:
                yield server.url
            finally:
                if "Traceback" in server.log:
                    raise RuntimeError(f"a step failed:\n{server.log[-4000:]}")
