"""The loader, which turns named weights into the parts of a network, one tensor at a time."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import StartupError, UnsupportedModelError
from ..kernels.interface import (
    Activation,
    ActivationName,
    Experts,
    Kernels,
    Linear,
    LoraUpdate,
    LowRank,
    Norm,
    Router,
)
from ..kernels.low_bit import (
    FITTED,
    Layout,
    all_ordered,
    layout_of,
    reordered,
    scaled,
    stack,
    stack_together,
    to_int4,
)
from ..kernels.matrices import Matrix, Stacked, row_runs
from ..kernels.recurrent import Convolution
from .adapters import Adapter
from .layers import Embedding, Head, Projection, TableUpdates
from .sources import Weights

logger = logging.getLogger(__name__)

_ACTIVATIONS: Mapping[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# transformers' own names for all of a layer's experts in one tensor, and for its scales.
_STACKED = {r"(experts\.\w+_proj)(_scale_inv)?$": r"\1.weight\2"}
_AS_STORED: Mapping[str, Tensor] = {}
ExpertLayers = tuple[Sequence[Matrix], Tensor | None]  # each expert's matrix, and their biases


def activation_named(name: str) -> ActivationName:
    if name not in _ACTIVATIONS:
        raise UnsupportedModelError(f"the activation {name!r} is not implemented")
    return _ACTIVATIONS[name]


def head_size(config: Any) -> int:
    size: int = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    return size


def require_model_type(config: Any, model_types: tuple[str, ...]) -> None:
    if config.model_type not in model_types:
        raise UnsupportedModelError(
            f"model_type {config.model_type!r} is not one of {', '.join(model_types)}"
        )


class Loader:
    """A source of weights, the adapters to go over them, and the kernels that are to run them.

    Layers go by their names in transformers, less "model." and the family's `prefixes`.
    """

    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        quantize: str = "auto",
        adapters: Sequence[Adapter] = (),
        prefixes: Sequence[str] = (),
        renames: Mapping[str, str] | None = None,
        tower: Any = None,
    ) -> None:
        """`tower` is the config of a vision tower whose vectors the network is to read."""
        self.tower = tower
        self.weights, self.kernels, self._quantize = weights, kernels, quantize
        self.leftovers: list[str] = []  # patterns that a family finds while it is built
        renames = {**(renames or {}), **_STACKED}
        weights.rename(prefixes, renames)
        self._adapters = [adapter.renamed(["model.", *prefixes], renames) for adapter in adapters]

    def needed_bytes(self, leftovers: Sequence[str]) -> float:
        """About what the weights will take, once they are packed."""
        counts = self.weights.counts(leftovers).items()
        return sum(n * self.kernels.weight_bytes(self._packed_as(layout)) for layout, n in counts)

    def linear(
        self,
        prefix: str,
        inputs: int,
        bias: bool = False,
        gain: float = 1.0,
        orders: Any = None,  # a `Mapping[str, Tensor]`; mypy would check `outputs` against it
        **outputs: int,
    ) -> Projection:
        """One layer that does the work of those named, side by side, with these output widths.

        Its whole output is multiplied by `gain`. `orders` may map a name to its outputs' order.
        """
        dot = f"{prefix}." if prefix else ""
        matrices = {
            dot + name: self.weights.matrix(f"{dot}{name}.weight", width, inputs)
            for name, width in outputs.items()
        }
        in_full = {dot + name: order for name, order in (orders or {}).items()}
        return self._projection(matrices, bias, gain, in_full)

    def gate_and_up(self, prefix: str, inner: int) -> dict[str, int]:
        """The names and widths of a gated network's first layers, which may be stored as one."""
        if f"{prefix}.gate_up_proj.weight" in self.weights:
            return {"gate_up_proj": 2 * inner}
        return {"gate_proj": inner, "up_proj": inner}

    def router(self, name: str, experts: int, inputs: int, bias: bool = False) -> Linear:
        weight = self.weights.matrix(f"{name}.weight", experts, inputs).to_dense()
        biases = self.weights.take(f"{name}.bias", experts) if bias else None
        return self.kernels.pack_router(weight, biases)

    def experts(
        self,
        prefix: str,
        router: Router,
        inner: int,
        activation: Activation,
        bias: bool = False,
        gains: Tensor | None = None,  # of each expert's output
    ) -> Experts:
        """The gated networks behind a router, stored each by itself or all in one tensor."""
        count, width = router.layer.outputs, router.layer.inputs

        def layers(name: str, outputs: int, inputs: int) -> ExpertLayers:
            biases = self.weights.take(f"{prefix}.{name}.bias", count, outputs) if bias else None
            if f"{prefix}.{name}.weight" in self.weights:
                return self.each_expert(f"{prefix}.{name}.weight", count, outputs, inputs), biases
            names = (f"{prefix}.{number}.{name}.weight" for number in range(count))
            return [self.weights.matrix(each, outputs, inputs) for each in names], biases

        down, down_biases = layers("down_proj", width, inner)
        if gains is not None:
            down = [*map(scaled, down, gains)]
        ups = [layers(name, size, width) for name, size in self.gate_and_up(prefix, inner).items()]
        matrices, biases = zip(*ups, strict=True)
        if all(map(stack_together, matrices[0], matrices[-1])):
            stacked = [stack(parts) for parts in zip(*matrices, strict=True)]
            ups = [(stacked, torch.cat(biases, dim=1) if bias else None)]
        return self.packed_experts(prefix, router, ups, (down, down_biases), activation)

    def each_expert(self, name: str, count: int, outputs: int, inputs: int) -> list[Matrix]:
        whole = self.weights.matrix(name, count, outputs, inputs)
        return [whole[n * outputs : (n + 1) * outputs] for n in range(count)]

    def packed_experts(
        self,
        prefix: str,
        router: Router,
        ups: Sequence[ExpertLayers],
        down: ExpertLayers,
        activation: Activation,
    ) -> Experts:
        count = router.layer.outputs
        size, spare = divmod(count, max(router.groups, 1))
        takes_groups = 0 < router.chosen_groups <= router.groups <= max(count // 2, 1)
        if spare or not (takes_groups and 0 < router.chosen <= size * router.chosen_groups):
            raise StartupError(
                f"the config asks for {router.chosen} of {count} experts, from "
                f"{router.chosen_groups} of {router.groups} equal groups"
            )
        packed = [self._of_experts(prefix, *each) for each in (*ups, down)]
        return Experts(router, packed[:-1], packed[-1], activation)

    def transposed_linear(self, name: str, inputs: int, outputs: int) -> Projection:
        """A layer with a bias, whose weight is stored as [inputs, outputs] unless it is packed."""
        weights, weight = self.weights, f"{name}.weight"
        if weights.is_packed(weight):
            return self._projection({name: weights.matrix(weight, outputs, inputs)}, bias=True)
        return self._projection(
            {name: weights.take(weight, inputs, outputs).T.contiguous()}, bias=True
        )

    def ends(
        self,
        table: str,
        shape: tuple[int, int],
        tied: bool,
        scale: float = 1.0,
        gains: Tensor | None = None,
    ) -> tuple[Embedding, Head]:
        """A decoder's first layer and its last. If they are tied, either weight may be stored."""
        tokens, head = f"{table}.weight", "lm_head.weight"
        if tied:
            tokens, head = self.weights.first(tokens, head), self.weights.first(head, tokens)
        output = self.head(head, shape, gains=gains)
        own = self.kernels.tied_table(output.product) if tokens == head else None
        embedding = self.embedding(tokens, shape, scale) if own is None else Embedding(own, scale)
        return self.adapted(embedding, table), output

    def head(
        self,
        name: str,
        shape: tuple[int, int],
        bias: Tensor | None = None,
        gains: Tensor | None = None,
    ) -> Head:
        """The output layer, from the weight of that name. QUANTIZE=int4 leaves it wider.

        Each column is multiplied by its gain, if there are any, and its input divided by it.
        """
        matrix = self.weights.matrix(name, *shape)
        self._compare_copies("lm_head", matrix)
        if gains is not None:
            matrix = matrix.to_dense() * gains
        product = self.kernels.pack_head(self._widened(matrix), bias)
        divisors = None if gains is None else self._smallest(gains)
        return Head(product, self._updates({"lm_head": matrix}, gains), divisors)

    def embedding(self, name: str, shape: tuple[int, int], scale: float = 1.0) -> Embedding:
        """The table of that name. One that is quantized stays so on a CPU."""
        table, kernels = self.weights.table(name, *shape), self.kernels
        if isinstance(table, Tensor):
            table = self._smallest(table)
        elif kernels.device.type != "cpu":
            runs = [table[rows].to_dense().to(kernels.dtype) for rows in row_runs(table)]
            table = torch.cat(runs).to(kernels.device)
        return Embedding(table, scale)

    def adapted(self, embedding: Embedding, layer: str) -> Embedding:
        """An embedding with what adapters add to it where it goes by that name."""
        self._compare_copies(layer, embedding.tokens)
        vocabulary, width = embedding.tokens.shape
        updates = [adapter.take(layer, width, vocabulary) for adapter in self._adapters]
        if not (found := {n: each for n, each in enumerate(updates, 1) if each}):
            return embedding
        down = torch.cat([each.down.T for each in found.values()], dim=1)
        up = torch.cat([each.up.T for each in found.values()])
        owners = torch.tensor([n for n, each in found.items() for _ in each.down])
        placed = self.placed(down), self.placed(up), owners.to(self.kernels.device)
        return replace(embedding, updates=TableUpdates(*placed))

    def convolution(
        self, name: str, channels: int, taps: int, bias: bool = False, silu: bool = False
    ) -> Convolution:
        weight = self.weights.take(f"{name}.weight", channels, 1, taps)[:, 0].T.contiguous()
        biases = self.row(f"{name}.bias", channels)[0] if bias else None
        return Convolution(self.placed(weight), biases, silu)

    def rms_norm(self, name: str, width: int, epsilon: float, offset: float = 0.0) -> Norm:
        """Some families store each scale less 1, which is then the `offset`."""
        return Norm(self.row(f"{name}.weight", width) + offset, epsilon)

    def layer_norm(self, name: str, width: int, epsilon: float) -> Norm:
        scale, bias = self.row(f"{name}.weight", width), self.row(f"{name}.bias", width)
        return Norm(scale, epsilon, bias, centered=True)

    def row(self, name: str, width: int) -> Tensor:
        """A vector, as float32 [1, width]."""
        return self.placed(self.weights.take(name, width)[None])

    def table(self, name: str, *shape: int) -> Tensor:
        """A table of position vectors."""
        return self._smallest(self.weights.take(name, *shape))

    def placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.kernels.device, torch.float32, copy=True)

    def finish(self, leftovers: Sequence[str]) -> None:
        """Refuse weights that nothing took, except those that match a pattern in `leftovers`."""
        leftovers = [*leftovers, *self.leftovers]
        self.weights.finish(*leftovers)
        for adapter in self._adapters:
            adapter.finish(leftovers)

    def _smallest(self, table: Tensor) -> Tensor:
        """A lookup table, in whichever is smaller of its own type and the activations'."""
        dtype = min(table.dtype, self.kernels.dtype, key=lambda kind: kind.itemsize)
        return table.to(self.kernels.device, dtype, copy=True)

    def _widened(self, matrix: Matrix) -> Matrix:
        """Keep the kernels from seeing that a matrix has few bits, if more were asked for."""
        return Stacked([matrix]) if self._quantize in ("none", "int8") else matrix

    def _packed_as(self, layout: Layout | None) -> Layout | None:
        """What QUANTIZE makes of a layer in that layout. None is floats."""
        if self._quantize == "int4" and self.kernels.weight_bytes(layout) > FITTED.weight_bytes:
            return FITTED
        return None if self._quantize in ("none", "int8") else layout

    def _converted(self, matrix: Matrix) -> Matrix:
        layout, _ = layout_of(matrix)
        if self._packed_as(layout) in (layout, None):
            return self._widened(matrix)
        return to_int4(matrix, self.kernels.device)

    def _of_experts(self, prefix: str, matrices: Sequence[Matrix], biases: Tensor | None) -> Linear:
        if len({layout_of(each) for each in matrices}) > 1:
            logger.warning("Widening %s, which are not all stored in one form", prefix)
            matrices = [Stacked([each]) for each in matrices]
        return self.kernels.pack_experts(all_ordered([*map(self._converted, matrices)]), biases)

    def _projection(
        self,
        matrices: Mapping[str, Matrix],
        bias: bool,
        gain: float = 1.0,
        orders: Mapping[str, Tensor] = _AS_STORED,
    ) -> Projection:
        runs: list[dict[str, Matrix]] = []
        biases: dict[str, Tensor] = {}
        for name, matrix in matrices.items():
            if bias:
                stored = self.weights.take(f"{name}.bias", matrix.shape[0])
                biases[name] = stored[orders.get(name, slice(None))].float() * gain
            matrix = reordered(matrix, orders[name]) if name in orders else matrix
            matrix = self._converted(matrix if gain == 1 else scaled(matrix, gain))
            if not (runs and stack_together(next(iter(runs[-1].values())), matrix)):
                runs.append({})
            runs[-1][name] = matrix
        products = [self._product(run, biases) for run in runs]
        return Projection(products, self._updates(matrices, None if gain == 1 else gain, orders))

    def _product(self, run: Mapping[str, Matrix], biases: Mapping[str, Tensor]) -> Linear:
        whole = torch.cat([biases[name] for name in run]) if biases else None
        return self.kernels.pack(stack([*run.values()]), whole)

    def _updates(
        self,
        matrices: Mapping[str, Matrix],
        gains: Tensor | float | None = None,
        orders: Mapping[str, Tensor] = _AS_STORED,
    ) -> LowRank | None:
        found: list[list[LoraUpdate]] = [[] for _ in self._adapters]
        column = 0
        for name, matrix in matrices.items():
            for adapter, updates in zip(self._adapters, found, strict=True):
                if update := adapter.take(name, *matrix.shape):
                    down = update.down if gains is None else update.down * gains
                    up = update.up[orders.get(name, slice(None))]
                    updates.append(LoraUpdate(down, up, column))
            column += matrix.shape[0]
        return self.kernels.pack_updates(found, column) if any(found) else None

    def _compare_copies(self, layer: str, matrix: Matrix) -> None:
        for adapter in self._adapters:
            adapter.compare_copy(layer, matrix, self.weights.quantized)
