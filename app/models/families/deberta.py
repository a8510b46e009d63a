"""DeBERTa v3: an encoder whose queries also score each key's distance, and keys each query's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...contracts import Request
from ...errors import UnsupportedModelError
from ...kernels.disentangled import Distances
from ...kernels.interface import Activation, Batch, Linear, Norm
from ...kernels.transfers import Transfers
from ..blocks import FeedForward, PostNorm, parts_of
from ..layers import Pass, Projection
from ..loader import Loader, activation_named
from ..pooling import Pooler, dense
from ..sources import Weights
from . import Family


def check(config: Any) -> None:
    activation_named(config.hidden_act)
    is_version_3 = (
        all(getattr(config, name, 0) for name in ("relative_attention", "share_att_key"))
        and getattr(config, "position_buckets", 0) > 0
        and sorted(config.pos_att_type or ()) == ["c2p", "p2c"]
        and getattr(config, "norm_rel_ebd", None) == "layer_norm"
        and getattr(config, "embedding_size", config.hidden_size) == config.hidden_size
        and not (config.position_biased_input or config.type_vocab_size)
        and not getattr(config, "conv_kernel_size", 0)
        and config.pooler_hidden_act == "gelu"
    )
    if not is_version_3:
        raise UnsupportedModelError("only the layers of DeBERTa v3 are implemented")


@dataclass(frozen=True, slots=True)
class _Layer:
    """One layer's weights, in the two parts that come before its attention and after it."""

    qkv: Projection
    out: Projection
    norm: Norm
    feed_forward: PostNorm

    def after_attention(self, run: Pass, both: Tensor) -> Tensor:
        mixed, x = both[:, : self.out.outputs], both[:, self.out.outputs :]
        added = run.kernels.add(self.out(run, mixed), x)
        return self.feed_forward(run, run.kernels.norm(added, self.norm))


class DebertaEncoder:
    """An `EncoderNetwork` with a stage for each layer.

    Its attention cannot be captured, so a layer is two passes with the attention between them.
    """

    def __init__(self, config: Any, load: Loader, context: int) -> None:
        width, inner, epsilon = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        activation = Activation(activation_named(config.hidden_act), gated=False)
        projections = dict.fromkeys(("query_proj", "key_proj", "value_proj"), width)
        layers = [
            _Layer(
                load.linear(f"{at}.attention.self", width, True, **projections),
                load.linear(f"{at}.attention.output", width, True, dense=width),
                load.layer_norm(f"{at}.attention.output.LayerNorm", width, epsilon),
                PostNorm(
                    load.layer_norm(f"{at}.output.LayerNorm", width, epsilon),
                    FeedForward(
                        load.linear(f"{at}.intermediate", width, True, dense=inner),
                        load.linear(f"{at}.output", inner, True, dense=width),
                        activation,
                    ),
                ),
            )
            for at in map("encoder.layer.{}".format, range(config.num_hidden_layers))
        ]
        self._kernels = kernels = load.kernels.checked(parts_of(layers))
        self.description, self.stages = kernels.description, len(layers)
        self.weights = sum(x.inputs * x.outputs for x in parts_of(layers) if isinstance(x, Linear))
        self.row_bytes = 4 * (4 * inner + 4 * config.num_attention_heads * context)
        self._heads = config.num_attention_heads

        def forward(part: Any, x: Tensor, batch: Batch) -> Tensor:
            result: Tensor = part(Pass(kernels, {}, batch), x)
            return result

        parts = [partial(forward, x) for each in layers for x in (each.qkv, each.after_attention)]
        self._parts = kernels.capture_stages(parts)
        shape = config.vocab_size, width
        self._embedding = load.embedding("embeddings.word_embeddings.weight", shape)
        self._first_norm = load.layer_norm("embeddings.LayerNorm", width, epsilon)
        # The distances go through each layer's own query and key weights, once for all texts.
        distances = load.table("encoder.rel_embeddings.weight", 2 * config.position_buckets, width)
        distances = self._normed(distances, load.layer_norm("encoder.LayerNorm", width, epsilon))
        batch = self._batch(len(distances))
        buckets, self._distances = _buckets(config, context).to(kernels.device), []
        for stage in range(self.stages):
            vectors = self._projected(stage, distances, batch)[:, :2].permute(1, 2, 0, 3)
            self._distances.append(Distances(vectors.contiguous(), buckets))

    def run(self, texts: Sequence[Request], hidden: Tensor | None, stages: range) -> Tensor:
        lengths, kernels = [len(text.prompt) for text in texts], self._kernels
        if hidden is None:
            ids = [*chain.from_iterable(text.prompt for text in texts)]
            looked_up = self._embedding.look_up(torch.tensor(ids).to(kernels.device), kernels.dtype)
            hidden = self._normed(looked_up, self._first_norm)
        batch = self._batch(len(hidden))
        for stage in stages:
            hidden = hidden.clone()  # the next part's result takes its place
            qkv = self._projected(stage, hidden, batch)
            mixed = kernels.attend_disentangled(qkv, lengths, self._distances[stage])
            both = torch.cat([mixed.flatten(1).to(kernels.dtype), hidden], dim=1)
            hidden = self._parts[2 * stage + 1](both, batch)
        return hidden

    def _batch(self, count: int) -> Batch:
        """A batch for products and norms, which ask only how many rows there are."""
        rows, spans = np.zeros(count, np.int32), np.array([[0, count] * 2], np.int32)
        transfers = Transfers(self._kernels.device)
        batch = self._kernels.stage(Batch(rows, rows, rows, spans, spans[:0]), transfers)
        transfers.send()
        return batch

    def _projected(self, stage: int, x: Tensor, batch: Batch) -> Tensor:
        """Queries, keys and values: float32 [rows, 3, heads, head size]."""
        qkv = self._parts[2 * stage](x, batch)
        return qkv.float().view(len(x), 3, self._heads, -1)

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        assert norm.bias is not None
        normed = torch.layer_norm(x.float(), x.shape[1:], norm.scale[0], norm.bias[0], norm.epsilon)
        return normed.to(self._kernels.dtype)


def _buckets(config: Any, context: int) -> Tensor:
    """For each query and key, the row of their distance. Far distances share rows."""
    count, near = config.position_buckets, config.position_buckets // 2
    reach = config.max_relative_positions
    reach = reach if reach > 0 else config.max_position_embeddings
    behind = torch.arange(context)[:, None] - torch.arange(context)
    far = torch.log(behind.abs().clamp(min=near) / near) / math.log((reach - 1) / near)
    far = behind.sign() * (near + (far * (near - 1)).ceil().long())
    return torch.clamp(count + torch.where(behind.abs() <= near, behind, far), 0, 2 * count - 1)


def classifier(config: Any, weights: Weights) -> Pooler:
    width, labels = config.hidden_size, config.num_labels
    first = dense(weights, "pooler.dense", width, width)
    last = dense(weights, "classifier", width, labels)
    return Pooler(["cls"], [first, torch.nn.functional.gelu, last])


FAMILY = Family(
    ("deberta-v2",),
    check,
    None,
    encoder=DebertaEncoder,
    classifier=classifier,
    float16_overflows=True,
    prefixes=("deberta.",),
    leftovers=("pooler.*", "classifier.*", "cls.*", "*_predictions.*", "embeddings.position_*"),
)
