"""A causal model on transformers' own code as a `Network`, with our attention in place of its own.

The rows of all jobs go through the model as one long sequence, with their own positions. Only
attention mixes rows, and ours reads each job's keys from the KV pool. A model that mixes them
elsewhere, or attends in a way that we lack, is refused, by its config or by a trial.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import linear, pad

from ..contracts import CacheCosts
from ..errors import UnsupportedModelError
from ..kernels.interface import Attention, Batch, Cache, Forward, Kernels, StepBounds
from ..kernels.transfers import Transfers
from .network import Packed, PoolSizes

IMPLEMENTATION = "tokenmill"
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_TRIAL_TOKENS = 4  # of each of two sequences, in each of two passes


@dataclass(frozen=True, slots=True)
class _Handlers:
    """What transformers' attention layers and mask builders call during one pass."""

    attend: Callable[..., Tensor]
    mask: Callable[..., Any] = lambda **_: None


_handlers: ContextVar[_Handlers] = ContextVar("handlers")


def _attend(_: Any, *operands: Any, **options: Any) -> tuple[Tensor, None]:
    return _handlers.get().attend(*operands, **options), None


@contextmanager
def _handled_by(handlers: _Handlers) -> Iterator[None]:
    token = _handlers.set(handlers)
    try:
        yield
    finally:
        _handlers.reset(token)


@dataclass(frozen=True, slots=True)
class _Window:
    """What a layer gets for a mask while the model is surveyed: the keys that it sees, or 0."""

    keys: int


def host(model: Any, kernels: Kernels, context: int) -> "HostedNetwork":
    """The model as a network. If it cannot be one, it is left as it was, and the error says why."""
    _require_plain_attention(model)
    transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
    transformers.AttentionMaskInterface.register(
        IMPLEMENTATION, lambda **o: _handlers.get().mask(**o)
    )
    before = model.config._attn_implementation
    try:
        model.set_attn_implementation("eager")  # the only one that has every model's arithmetic
        vocabulary = model.get_input_embeddings().num_embeddings
        ids = np.random.default_rng(0).integers(vocabulary // 2, size=(2, 2 * _TRIAL_TOKENS))
        with torch.inference_mode():
            expected = model(torch.from_numpy(ids).to(model.device), use_cache=False).logits
            model.set_attn_implementation(IMPLEMENTATION)
            network = HostedNetwork(model, kernels, context, expected.shape[-1])
            _require_agreement(network, ids, expected)
    except Exception as error:
        model.set_attn_implementation(before)
        if isinstance(error, UnsupportedModelError):
            raise
        reason = str(error).partition("\n")[0]
        raise UnsupportedModelError(
            f"a trial failed with {type(error).__name__}: {reason}"
        ) from error
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu:
            layer.forward = partial(_linear, layer.weight, layer.bias)  # type: ignore[method-assign]
    return network


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """A linear layer. For a crowd's few rows, BLAS is up to twice as fast with the weight first."""
    if not 8 <= x.numel() // x.shape[-1] <= 48:
        return linear(x, weight, bias)
    y = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def _require_plain_attention(model: Any) -> None:
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    for refused, reason in (
        (not hasattr(model, "set_attn_implementation"), "this transformers is older than 4.54"),
        (model.config.is_encoder_decoder, "it has an encoder"),
        (
            getattr(model, "_is_stateful", False) or layer_types - _LAYER_TYPES,
            "some layers are not plain attention",
        ),
        (
            not getattr(model, "_supports_attention_backend", False),
            "its attention cannot be replaced",
        ),
    ):
        if refused:
            raise UnsupportedModelError(reason)


def _require_agreement(network: "HostedNetwork", ids: Any, expected: Tensor) -> None:
    """Run two sequences side by side, half in each pass, and compare the second halves' logits."""
    half, cells = _TRIAL_TOKENS, np.arange(ids.size, dtype=np.int32).reshape(ids.shape)
    network.allocate(PoolSizes(ids.size), StepBounds(ids.size, ids.size))
    for end in (half, 2 * half):
        new, positions = (
            slice(end - half, end),
            np.tile(np.arange(end - half, end, dtype=np.int32), 2),
        )
        spans = np.array([[0, half, 0, end], [half, half, end, end]], np.int32)
        batch = Batch(positions, cells[:, new].ravel(), cells[:, :end].ravel(), spans, spans[:0])
        packed = Packed(ids[:, new].ravel().tolist(), batch)
        hidden = network.forward(packed, Transfers(network.kernels.device))
    wanted = expected[:, half:].flatten(0, 1).float()
    errors = (network.logits(hidden, batch) - wanted).norm(dim=1) / wanted.norm(dim=1)
    # In 16 bits, rounding alone may send a row to another expert.
    error, most = (errors.max(), 1e-4) if hidden.itemsize == 4 else (errors.median(), 0.05)
    if not error <= most:
        raise UnsupportedModelError(f"in a trial, its logits were off by {float(error):.2%}")


class HostedNetwork:
    """The `Network` around a transformers model. Attention layers go by their calls' order."""

    has_encoder, takes_embeddings = False, True

    def __init__(self, model: Any, kernels: Kernels, context: int, vocabulary: int) -> None:
        self._model, self._body, self._context = model, model.get_decoder(), context
        if "position_ids" not in inspect.signature(self._body.forward).parameters:
            raise UnsupportedModelError("it takes no positions")
        self._embedding = model.get_input_embeddings()
        self.vocabulary, self.width = vocabulary, self._embedding.weight.shape[1]
        self._attentions: list[Attention] = []
        x = self._embedding(positions := torch.arange(2, device=kernels.device))
        with _handled_by(_Handlers(self._survey, self._window)):
            self._output_type = type(self._run_body(x, positions))
        self.kernels = kernels.checked(self._attentions)
        self._caches: list[Cache] = []
        self._step: Forward = self._pass

    def cache_costs(self, context: int, drafts: int) -> CacheCosts:
        return CacheCosts(sum(map(self.kernels.cell_bytes, self._attentions)))

    @torch.inference_mode()
    def allocate(self, sizes: PoolSizes, bounds: StepBounds) -> None:
        self._caches = []  # their memory is needed for the new ones
        self._caches = [self.kernels.new_cache(sizes.cells, each) for each in self._attentions]
        self._step = self.kernels.capture_step(self._pass, self.width, bounds)

    def caches(self, windowed: bool) -> list[Cache]:
        return [] if windowed else self._caches

    def states(self, replayed: int) -> list[Tensor]:
        return []

    def regime(self, prompt_length: int, length: int) -> int:
        return 0

    def forward(self, packed: Packed, transfers: Transfers) -> Tensor:
        ids = transfers.put(packed.ids, np.int64)
        given = [(first, transfers.put(vectors)) for first, vectors in packed.embeddings]
        batch = self.kernels.stage(packed.batch, transfers)
        transfers.send()
        x = self._embedding(ids.tensor)
        for first, vectors in given:
            x[first : first + len(vectors.array)] = vectors.tensor
        return self._step(x, batch)

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Run the model with its body's result given, since many scale or cap their logits."""
        self._body.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden[None])
        try:
            with _handled_by(_Handlers(self._survey)):
                logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits
        finally:
            del self._body.forward
        return logits[0].float()

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Tensor:
        vectors: Tensor = self._embedding(torch.tensor(ids, device=self.kernels.device))
        return vectors.float()

    def _run_body(self, x: Tensor, positions: Tensor) -> Any:
        return self._body(inputs_embeds=x[None], position_ids=positions[None], use_cache=False)

    def _pass(self, x: Tensor, batch: Batch) -> Tensor:
        layers = zip(self._attentions, self._caches, strict=True)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Tensor:
            """The operands are [1, heads, rows, size], and the result [1, rows, heads, size]."""
            (attention, cache), size = next(layers), values.shape[3]
            if size < attention.head_size:
                values = pad(values, (0, attention.head_size - size))
            q, k, v = (
                each[0].transpose(0, 1).contiguous().flatten(1) for each in (queries, keys, values)
            )
            self.kernels.store(k, v, cache, batch)
            mixed = self.kernels.attend(q, cache, attention, batch)
            return mixed.reshape(1, len(q), attention.heads, -1)[..., :size].contiguous()

        positions = torch.as_tensor(batch.positions, device=x.device).long()
        with _handled_by(_Handlers(attend)):
            hidden: Tensor = self._run_body(x, positions).last_hidden_state[0]
        return hidden

    def _survey(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> Tensor:
        """Note a layer's shape, in place of attending."""
        _, heads, rows, size = queries.shape
        extras = [
            n
            for n, v in options.items()
            if isinstance(v, Tensor) and n not in ("position_ids", "cache_position")
        ]
        if extras or not isinstance(attention_mask, _Window) or values.shape[3] > size:
            raise UnsupportedModelError(
                f"its attention has {extras[0] if extras else 'its own mask or shape'}"
            )
        scale, cap = options.get("scaling") or size**-0.5, options.get("softcap") or 0.0
        self._attentions.append(
            Attention(heads, keys.shape[1], size, scale, window=attention_mask.keys, softcap=cap)
        )
        return values.new_zeros(1, rows, heads, values.shape[3])

    def _window(self, mask_function: Callable[..., Tensor], **_: Any) -> _Window | None:
        """The sliding window that a mask amounts to over the whole context, if it is one."""
        keys, zero = torch.arange(self._context, device=self._model.device), torch.tensor(0)
        queries = keys[[-1, -2, self._context // 2, 0], None]
        seen = mask_function(zero, zero, queries, keys)
        window = int(seen[0].sum())
        if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
            return None
        return _Window(window % self._context)
