"""A stand-in for transformers-neuronx, with real logits and the real SDK's silent traps.

It keeps each slot's input embeddings in place of keys and values, and runs transformers on them.
"""

import enum
import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn.functional import pad

from tests.oracle import reference

device = SimpleNamespace(compiled=[], may_compile=threading.Event())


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


@dataclass(kw_only=True)
class MistralForSampling:
    path: str
    n_positions: int
    batch_size: int
    amp: str
    tp_degree: int
    context_length_estimate: list
    neuron_config: NeuronConfig

    @classmethod
    def from_pretrained(cls, path, **options):
        model = cls(path=path, **options)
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
        Path(folder, self._graph).touch()

    def to_neuron(self):
        if self._saved:
            (self._saved / self._graph).read_bytes()
        else:
            device.may_compile.wait()
            device.compiled.append(self)
        self._network, self._thread = reference(self.path), threading.current_thread()
        self._embed = self._network.get_input_embeddings()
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
        if rows.shape[1] > 1:
            assert rows.shape[1] in self.context_length_estimate
            self._cache[slots, : rows.shape[1]] = rows
            ends = last_token_id.tolist()
        else:
            absent = [slot for slot in range(self.batch_size) if slot not in slots]
            self._cache[absent, 0] = self._embed.weight[0]
            self._cache[slots, ends := cache_ids[:, 0].tolist()] = rows[:, 0]
        histories = [
            self._cache[slot, None, : end + 1] for slot, end in zip(slots, ends, strict=True)
        ]
        return torch.cat([self._network(inputs_embeds=each).logits[:, -1] for each in histories])


LlamaForSampling = MistralForSampling
