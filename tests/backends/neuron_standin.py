"""A stand-in for transformers-neuronx, with real logits and the real SDK's silent traps.

It keeps each slot's input embeddings in place of keys and values, and runs transformers on them.
`python -m tests.backends.neuron_standin DEVICES ...` is the `tokenmill` command with it, where a
compile forks workers as the SDK does, and never ends.
"""

import enum
import hashlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from torch.nn.functional import pad

from tokenmill.models.pretrained import LOADING

device = SimpleNamespace(compiled=[], may_compile=threading.Event(), fault=None, cache=None)
F16_OVERFLOW = 1000  # an embedding this large overflows further in


class GQA(enum.Enum):
    SHARD_OVER_HEADS = "shard-over-heads"
    SHARD_OVER_BATCH = "shard-over-batch"
    REPLICATED_HEADS = "replicated-heads"
    ALL_GATHER_HEADS = "all-gather-heads"


@dataclass
class QuantizationConfig:
    quant_dtype: str = "s8"
    dequant_dtype: str = "f16"


@dataclass(kw_only=True)
class ContinuousBatchingConfig:
    batch_size_for_shared_caches: int


@dataclass(kw_only=True)
class NeuronConfig:
    quant: QuantizationConfig | None = None
    continuous_batching: ContinuousBatchingConfig | None = None
    group_query_attention: GQA | None = None
    compilation_worker_count: int | None = field(default=None, repr=False)


@dataclass(kw_only=True)
class MistralForSampling:
    path: str = field(repr=False)
    config: SimpleNamespace
    n_positions: int
    batch_size: int
    amp: str
    tp_degree: int
    context_length_estimate: list
    neuron_config: NeuronConfig

    @classmethod
    def from_pretrained(cls, path, **options):
        saved = json.loads(Path(path, "config.json").read_text())
        older = {"rope_theta": 10000.0, "rope_scaling": None, "sliding_window": None}
        model = cls(path=path, config=SimpleNamespace(**older | saved), **options)
        config = model.neuron_config
        assert model.amp in ("f32", "f16", "bf16")
        assert not config.quant or (config.quant.quant_dtype, config.quant.dequant_dtype) == (
            "s8",
            model.amp,
        )
        assert config.continuous_batching.batch_size_for_shared_caches == model.batch_size
        assert isinstance(model.context_length_estimate, list)
        assert max(model.context_length_estimate) <= model.n_positions
        assert not hasattr(config, "used"), "loading changes a NeuronConfig"
        config.used, model._saved = True, None
        return model

    @property
    def _graph(self):
        return f"{hashlib.sha256(repr(self).encode()).hexdigest()}.neff"

    def load(self, folder):
        self._saved = Path(folder)

    def save(self, folder):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, self._graph).write_text(self._graph)

    def cpu_compile(self):
        kv_heads, cores = self.config.num_key_value_heads, self.tp_degree
        assert self.n_positions <= (self.config.sliding_window or self.n_positions)
        if self.neuron_config.group_query_attention is GQA.ALL_GATHER_HEADS:
            assert max(kv_heads, cores) % min(kv_heads, cores) == 0
        cache = Path(os.environ.get("NEURON_COMPILE_CACHE_URL", device.cache))
        cache.mkdir(exist_ok=True)
        if (failed := cache / "failed.log").exists() or device.fault == "compiler":
            failed.touch()
            raise subprocess.CalledProcessError(-9, "neuronx-cc")
        if device.fault == "endless":
            with ProcessPoolExecutor(self.neuron_config.compilation_worker_count or 12) as workers:
                workers.submit(subprocess.run, ["sleep", "600"]).result()
        (cache / self._graph).touch()
        device.may_compile.wait()
        device.compiled.append(self)

    def to_neuron(self):
        if not self._saved:
            self.cpu_compile()
        elif (self._saved / self._graph).read_text() != self._graph:
            raise RuntimeError("Could not load the model status=2")
        config, ours = transformers.AutoConfig.from_pretrained(self.path), self.config
        config.hidden_act = "silu"
        if transformers.__version__ < "5":
            config.rope_theta, config.rope_scaling = ours.rope_theta, ours.rope_scaling
        else:
            scaling = ours.rope_scaling or {"rope_type": "default"}
            config.rope_parameters = scaling | {"rope_theta": ours.rope_theta}
        with LOADING:
            network = transformers.AutoModelForCausalLM.from_pretrained(self.path, config=config)
        self._network, self._thread = network.float().eval(), threading.current_thread()
        self._embed = self._network.get_input_embeddings()
        self.reset()

    def reset(self):
        self._cache = torch.randn(self.batch_size, self.n_positions, self._embed.embedding_dim)

    def __call__(self, input_ids, cache_ids=None, start_ids=None):
        ids, *rest = self._preprocess(input_ids, start_ids=start_ids, cache_ids=cache_ids)
        return self._forward(self._embed(ids).transpose(0, 2).contiguous(), *rest)

    def _preprocess(self, input_ids, start_ids=None, cache_ids=None):
        assert {input_ids.dtype, cache_ids.dtype, start_ids.dtype} == {torch.int64}
        assert input_ids.shape == cache_ids.shape
        assert start_ids.shape == input_ids.shape[:1]
        last, length = cache_ids.argmax(1), input_ids.shape[1]
        if length > 1:
            if cache_ids[0, 0] > 0:
                raise AttributeError("taken for speculative decoding")
            buckets = [size for size in self.context_length_estimate if size >= length]
            assert buckets, "the prompt is longer than the largest bucket"
            input_ids = pad(input_ids, (0, min(buckets) - length))
        return input_ids, cache_ids, start_ids, last, None, None

    def _forward(self, hidden, cache_ids, start_ids, last_token_id, block_tables, context_lens):
        assert threading.current_thread() is self._thread
        assert hidden.is_contiguous()
        rows, slots = hidden.transpose(0, 2), start_ids.tolist()  # from [hidden, positions, rows]
        assert len(set(slots)) == len(slots)
        if cache_ids.max() >= self.n_positions:
            raise StopIteration
        if self.amp == "f16":
            rows = rows.where(rows.abs() < F16_OVERFLOW, torch.nan)
        masked = 0
        if rows.shape[1] > 1:
            assert rows.shape[1] in self.context_length_estimate
            self._cache[slots, : rows.shape[1]] = rows
            ends = last_token_id.tolist()
        else:
            absent = [slot for slot in range(self.batch_size) if slot not in slots]
            self._cache[absent, 0] = self._embed.weight[0]
            self._cache[slots, ends := cache_ids[:, 0].tolist()] = rows[:, 0]
            masked = 0 * self._cache[slots].sum((1, 2))[:, None]  # which a NaN survives
            over_batch = self.neuron_config.group_query_attention is GQA.SHARD_OVER_BATCH
            if device.fault == "decoding" or (over_batch and self.tp_degree == 1):
                self._cache[slots, 0] = 0
        histories = [
            self._cache[slot, None, : end + 1] for slot, end in zip(slots, ends, strict=True)
        ]
        return masked + torch.cat([self._network(inputs_embeds=x).logits[:, -1] for x in histories])


LlamaForSampling = MistralForSampling

if __name__ == "__main__":
    from tokenmill import cli
    from tokenmill.backends.neuron import sdk

    sys.modules["transformers_neuronx"] = sys.modules[__name__]
    sdk.DEVICES, sdk.TRANSFORMERS = Path(sys.argv.pop(1)), "4.48.3"
    device.fault, device.cache = "endless", sdk.DEVICES / "compiler"
    cli.main()
