"""The eyes of Idefics3 and SmolVLM: a picture in square tiles, and then all of it in one more."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...kernels.interface import Kernels
from . import Fit, Tower, TowerWeights, Vision
from .siglip import Siglip

_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"


class Idefics3Vision(Vision):
    """SigLIP, whose patches are joined in squares and projected."""

    parts, image_processor = ("vision_model", "connector"), "Idefics3ImageProcessorPil"

    def fit(self, height: int, width: int, most: int) -> Fit:
        tower, processor = self.config.vision_config, self.processor
        each = (tower.image_size // tower.patch_size // self.config.scale_factor) ** 2
        edge, tile = processor.size["longest_edge"], processor.max_image_size["longest_edge"]
        while True:
            options = {"size": {"longest_edge": edge}, "do_resize": True, "do_pad": False}
            _, rows, columns = processor.get_number_of_image_patches(height, width, options)
            if not rows or (rows * columns + 1) * each <= most:
                break
            edge = (edge - 1) // tile * tile
        vectors = self.placeholder * each
        lines = [
            "".join(f"{_BORDER}<row_{row}_col_{n}>{vectors}" for n in range(1, columns + 1)) + "\n"
            for row in range(1, rows + 1)
        ]
        text = "".join([*lines, "\n" * bool(rows), _BORDER, _WHOLE, vectors, _BORDER])
        return Fit(text, (rows * columns + 1) * each, options)

    def load(self, weights: TowerWeights, kernels: Kernels) -> Tower:
        config, factor = self.config, self.config.scale_factor
        siglip = Siglip(config.vision_config, weights, "vision_model", kernels)
        side, joined = siglip.side // factor, config.vision_config.hidden_size * factor**2
        name = "connector.modality_projection.proj.weight"
        projection = siglip.placed(weights.take(name, config.text_config.hidden_size, joined))

        def tower(inputs: Mapping[str, Any], between_layers: Callable[[], None]) -> Tensor:
            vectors = []
            for tile in inputs["pixel_values"][0]:
                squares = siglip(tile, between_layers).reshape(side, factor, side, -1)
                vectors.append(squares.transpose(1, 2).reshape(-1, joined) @ projection.T)
            return torch.cat(vectors)

        return tower
