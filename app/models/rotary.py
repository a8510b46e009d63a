"""Rotary position tables, for every RoPE scaling that the decoder families use."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..contracts import Floats, Ints
from ..errors import UnsupportedModelError
from ..kernels.interface import Rotary

SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")
SPARE_ROWS = 32
STEP_ROWS = 4096  # of room for one step's `dynamic` rows; a larger step fails, and is run in halves


def _parameters(config: Any) -> dict[str, Any]:
    # transformers 5 gathers these under one key.
    return getattr(config, "rope_parameters", None) or {
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": getattr(config, "partial_rotary_factor", 1.0),
        **(getattr(config, "rope_scaling", None) or {}),
    }


def rope_scaling(config: Any) -> str:
    parameters = _parameters(config)
    scaling: str = parameters.get("rope_type") or parameters.get("type") or "default"
    if scaling not in SCALINGS:
        raise UnsupportedModelError(f"the RoPE scaling {scaling!r} is not implemented")
    if parameters.get("llama_4_scaling_beta") and scaling in ("dynamic", "longrope"):
        raise UnsupportedModelError(f"llama_4_scaling_beta is not implemented with {scaling!r}")
    return scaling


def _sections(config: Any) -> Sequence[int]:
    usual = (24, 20, 20) if config.model_type.startswith("qwen3_vl") else (11, 11, 10)
    sections: Sequence[int] = _parameters(config).get("mrope_section", usual)
    return sections


def require_steady_rope(config: Any) -> None:
    """For a network that cannot follow a scaling that depends on a sequence's length."""
    if (scaling := rope_scaling(config)) in ("dynamic", "longrope"):
        raise UnsupportedModelError(
            f"the RoPE scaling {scaling!r} is not implemented for this model"
        )


def plain_rope_config(parameters: Mapping[str, Any], head_size: int, positions: int) -> Any:
    """A config with just one RoPE, for a model that has one for each type of layer."""
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    sizes = {
        "hidden_size": head_size,
        "num_attention_heads": 1,
        "max_position_embeddings": positions,
    }
    return LlamaConfig(**sizes, rope_theta=parameters["rope_theta"], rope_scaling=scaling or None)


def scaled_context(config: Any, wanted: int | None) -> int:
    """The positions that a model has, once its RoPE scaling is allowed for.

    Linear scaling usually comes with a `max_position_embeddings` that is scaled already, so it
    extends the context only when a longer one is `wanted`.
    """
    positions: int = config.max_position_embeddings
    parameters = (
        getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    )
    scaling = parameters.get("rope_type") or parameters.get("type")
    if scaling in ("yarn", "dynamic") or (scaling == "linear" and (wanted or 0) > positions):
        original = original_length(config) if scaling == "yarn" else positions
        return max(positions, int(original * (parameters.get("factor") or 1)))
    return positions


def original_length(config: Any) -> int:
    name = "original_max_position_embeddings"
    length: int = (
        getattr(config, name, None)
        or _parameters(config).get(name)
        or config.max_position_embeddings
    )
    return length


class Rope:
    """A model's table of rotations, and the row of it that each position takes.

    Two scalings depend on a sequence's length, as in transformers. `longrope` has other factors
    for all of a sequence that is past the original length. `dynamic` turns a prompt by factors
    for its whole length, and each later token by those for its own position. A *regime* names
    the case, and keys of different regimes do not mix. Regime 0 takes the table's first half.
    """

    def __init__(
        self, config: Any, head_size: int, context: int, device: torch.device, step_rows: int = 0
    ) -> None:
        """`step_rows` is the most of one step that can lie in the grids of pictures."""
        self._config, self._head_size, self._context = config, head_size, context
        self._scaling = scaling = rope_scaling(config)
        self._usual = (
            original_length(config) if scaling == "longrope" else config.max_position_embeddings
        )
        self.varies = scaling in ("dynamic", "longrope") and context > self._usual
        positions = torch.arange(context)
        halves = [self._rows(positions, min(context, self._usual))]
        if self.varies and scaling == "longrope":
            halves.append(self._rows(positions, context))
        if self.varies and scaling == "dynamic":
            halves.append(halves[0].new_zeros(max(context, STEP_ROWS), *halves[0].shape[1:]))
            for position in range(self._usual, context):
                halves[0][position] = self._rows(positions[position, None], position + 1)
        if step_rows and not self.varies:
            halves.append(halves[0].new_zeros(step_rows, *halves[0].shape[1:]))
        # Kernels may read a little past a table's end. Given room for that, they make no copy.
        table = torch.cat([*halves, halves[0].new_zeros(SPARE_ROWS, *halves[0].shape[1:])])
        gains = None
        if beta := _parameters(config).get("llama_4_scaling_beta"):  # sharpens far attention
            gains = (1 + beta * torch.log1p(positions // original_length(config))).to(device)
        self.rotary = Rotary(table.to(device)[:-SPARE_ROWS], head_size, gains)

    def regime(self, prompt_length: int, length: int) -> int:
        deciding = length if self._scaling == "longrope" else prompt_length
        if not self.varies or deciding <= self._usual:
            return 0
        return self._context if self._scaling == "longrope" else prompt_length

    def table_rows(
        self, positions: Ints, regimes: Sequence[tuple[slice, int]]
    ) -> tuple[Ints, Floats | None]:
        """Each position's row of the table, given the runs of them that are not of regime 0.

        `dynamic` has too many lengths to keep a table for each. Its rows are made now, and are
        returned too, for `write_rows`.
        """
        rows, free, made = positions.copy(), self._context, []
        for run, regime in regimes:
            if self._scaling == "longrope":
                rows[run] += self._context
                continue
            places = run.start + np.flatnonzero(positions[run] < regime)
            made.append(self._rows(torch.from_numpy(positions[places]), regime))
            rows[places], free = np.arange(free, free + len(places)), free + len(places)
        return rows, torch.cat(made).numpy() if free > self._context else None

    def grid_rows(self, axes: Ints) -> tuple[Ints, Floats | None]:
        """As `table_rows`, for positions of three axes (M-RoPE). In text all three are equal.

        The frequencies go to time, height and width in turn, until a section has had its number.
        """
        rows, places = axes[:, 0].copy(), np.flatnonzero((axes != axes[:, :1]).any(axis=1))
        if not len(places):
            return rows, None
        rows[places] = self._context + np.arange(len(places))
        made, *others = (self._rows(each, self._context) for each in torch.tensor(axes[places]).T)
        for axis, own in enumerate(others, 1):
            turns = slice(axis, 3 * _sections(self._config)[axis], 3)
            made[..., turns] = own[..., turns]
        return rows, made.numpy()

    def write_rows(self, made: Tensor) -> None:
        self.rotary.table[self._context : self._context + len(made)] = made

    def _rows(self, positions: Tensor, length: int) -> Tensor:
        """[positions, 2, half]: the cosines and sines in a sequence of that length."""
        if self._scaling == "default":
            parameters = _parameters(self._config)
            size = int(self._head_size * (parameters.get("partial_rotary_factor") or 1.0))
            exponents = torch.arange(0, size, 2).float() / size
            frequencies, gain = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, gain = ROPE_INIT_FUNCTIONS[self._scaling](
                self._config, "cpu", seq_len=length
            )
        angles = torch.outer(positions.float(), frequencies)
        return torch.stack([angles.cos(), angles.sin()], dim=1) * gain
