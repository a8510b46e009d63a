"""The eyes of a `mistral3` checkpoint: rows of vectors, with a token at the end of each."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ...kernels.interface import Kernels
from . import Fit, Tower, TowerWeights, Vision
from .hosted import HostedTower


class PixtralVision(Vision):
    """A picture at its own size, with a vector for each square of patches."""

    parts, grows = ("vision_tower", "multi_modal_projector"), True
    image_processor = "PixtralImageProcessorPil"

    @property
    def _square(self) -> int:
        """The side of a vector's pixels."""
        return int(self.config.vision_config.patch_size * self.config.spatial_merge_size)

    def fit(self, height: int, width: int, most: int) -> Fit:
        from transformers.models.pixtral import image_processing_pil_pixtral as sizes

        square, edge = self._square, self.processor.size["longest_edge"]
        blank = np.broadcast_to(0, (3, height, width))
        # The processor would round the short side of a thin picture down to nothing.
        least = max(square, max(height, width) // min(height, width) + 1)
        edge = max(edge, least)
        while True:
            size = sizes.get_resize_output_image_size(blank, edge, square, "channels_first")
            rows, columns = (each // square for each in size)
            if rows * columns <= most or edge - square < least:
                break
            edge -= square
        text = "[IMG_BREAK]".join([self.placeholder * columns] * rows) + "[IMG_END]"
        return Fit(text, rows * columns, {"size": {"longest_edge": edge}, "patch_size": square})

    def load(self, weights: TowerWeights, kernels: Kernels) -> Tower:
        hosted = HostedTower(self.config, self.parts, weights, kernels)

        def tower(inputs: Mapping[str, Any], between_layers: Callable[[], None]) -> Tensor:
            if np.prod(inputs["image_sizes"]) == self._square**2:  # transformers needs two vectors
                inputs = {name: np.repeat(each, 2, axis=0) for name, each in inputs.items()}
            return hosted(inputs, between_layers)

        return tower
