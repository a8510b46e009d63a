"""A vision tower on transformers' own code, without the language model around it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ...kernels.interface import Kernels
from . import TowerWeights


class HostedTower:
    """A model of which only some parts have weights. The rest stays on the meta device."""

    def __init__(
        self, config: Any, parts: Sequence[str], weights: TowerWeights, kernels: Kernels
    ) -> None:
        self._device, self._dtype = kernels.device, kernels.dtype
        self._model = _skeleton(config)
        self._between_layers: Callable[[], None] = lambda: None
        for part in (each for each in parts if hasattr(self._model, each)):
            module = getattr(self._model, part)
            stored = {
                name: weights.take(f"{part}.{name}", *blank.shape).to(
                    self._device, self._dtype, copy=True
                )
                for name, blank in module.state_dict().items()
            }
            module.load_state_dict(stored, assign=True)
            for name, each in [*module.named_modules()]:
                if hasattr(each, "inv_freq"):  # which is computed, and not stored
                    module.set_submodule(name, type(each)(each.config).to(self._device))
                elif isinstance(each, transformers.GradientCheckpointingLayer):
                    each.register_forward_pre_hook(lambda *_: self._between_layers())

    def __call__(self, inputs: Mapping[str, Any], between_layers: Callable[[], None]) -> Tensor:
        self._between_layers = between_layers
        given = {name: torch.as_tensor(each).to(self._device) for name, each in inputs.items()}
        given["pixel_values"] = given["pixel_values"].to(self._dtype)
        output = self._model.get_image_features(**given, return_dict=True)
        for_later_layers = getattr(output, "deepstack_features", None) or ()
        # Some versions of transformers divide those by picture, and others do not.
        later = [each if torch.is_tensor(each) else each[0] for each in for_later_layers]
        return torch.cat([output.pooler_output[0], *later], dim=1)


def _skeleton(config: Any) -> Any:
    from ..pretrained import LOADING

    config = copy.deepcopy(config)
    # transformers makes a config's type the default of the whole process while it builds a model.
    for each in (config, *(getattr(config, name) for name in config.sub_configs)):
        if each is not None:
            each.dtype = torch.get_default_dtype()
    with LOADING, torch.device("meta"):
        return transformers.AutoModel.from_config(config).eval()
