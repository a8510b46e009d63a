"""The eyes of Gemma 3 and Gemma 4, whose pictures' vectors may attend to each other both ways."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.functional import rms_norm

from ...kernels.interface import Kernels
from ..checkpoint import Checkpoint
from ..files import read_json
from . import Fit, Tower, TowerWeights, Vision
from .hosted import HostedTower
from .siglip import Siglip

BUDGETS = (70, 140, 280, 560, 1120)  # of vectors for a picture, which Gemma 4 was trained with
USUAL_BUDGET = 280


def _framed(vision: Vision, count: int) -> str:
    tokens = [vision.config.boi_token_id, *[vision.token] * count, vision.config.eoi_token_id]
    return "".join(map(vision.spell, tokens))


class Gemma3Vision(Vision):
    """SigLIP on one square of any picture, whose patches are averaged and projected."""

    parts, image_processor = ("vision_tower", "multi_modal_projector"), "Gemma3ImageProcessorPil"
    renames = {r"\.vision_model\.": "."}  # noqa: RUF012

    @classmethod
    def longest_span(cls, checkpoint: Checkpoint) -> int:
        return int(checkpoint.config.mm_tokens_per_image)

    @property
    def placeholder(self) -> str:
        return self.spell(self.config.boi_token_id)

    def fit(self, height: int, width: int, most: int) -> Fit:
        count = self.config.mm_tokens_per_image
        return Fit(f"\n\n{_framed(self, count)}\n\n", count, {"do_pan_and_scan": False})

    def load(self, weights: TowerWeights, kernels: Kernels) -> Tower:
        config, at = self.config.vision_config, "multi_modal_projector"
        siglip, width = Siglip(config, weights, "vision_tower", kernels), config.hidden_size
        side, outputs = math.isqrt(self.config.mm_tokens_per_image), self.config.text_config
        scale = siglip.placed(1 + weights.take(f"{at}.mm_soft_emb_norm.weight", width))
        projection = weights.take(f"{at}.mm_input_projection_weight", width, outputs.hidden_size)
        projection = siglip.placed(projection)

        def tower(inputs: Mapping[str, Any], between_layers: Callable[[], None]) -> Tensor:
            patches = siglip(inputs["pixel_values"][0], between_layers)
            means = patches.reshape(side, siglip.side // side, side, -1, width).mean((1, 3))
            return rms_norm(means.flatten(0, 1), [width], scale, config.layer_norm_eps) @ projection

        return tower


class Gemma4Vision(Vision):
    """A picture in its own proportions, scaled to a budget of vectors.

    The unified models have no encoder. They project each square of pixels that the others pool.
    """

    parts = ("vision_tower", "embed_vision", "vision_embedder")
    image_processor = "Gemma4ImageProcessorPil"
    renames = {r"^vision_embedder\.": "embed_vision."}  # noqa: RUF012

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._unified = self.config.model_type == "gemma4_unified"
        if self._unified:
            nested = {r"(embed_vision\.)(embedding_projection)": r"\1multimodal_embedder.\2"}
            self.renames = {**self.renames, **nested}

    @classmethod
    def longest_span(cls, checkpoint: Checkpoint) -> int:
        if checkpoint.config.text_config.use_bidirectional_attention != "vision":
            return 0
        # The processor would say so too, but users of text are not to import it.
        nested = read_json(checkpoint.folder / "processor_config.json").get("image_processor")
        saved = nested or read_json(checkpoint.folder / "preprocessor_config.json")
        return int(saved.get("max_soft_tokens", USUAL_BUDGET))

    def fit(self, height: int, width: int, most: int) -> Fit:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as sizes

        processor = self.processor
        most = min(most, processor.max_soft_tokens)
        budget = max((each for each in BUDGETS if each <= most), default=BUDGETS[0])
        patch, pooled = processor.patch_size, processor.pooling_kernel_size
        if self._unified:
            patch, pooled = patch * pooled, 1
        size = sizes.get_aspect_ratio_preserving_size(
            height, width, patch, budget * pooled**2, pooled
        )
        count = math.prod(size) // (patch * pooled) ** 2
        options = {"max_soft_tokens": budget, "patch_size": patch, "pooling_kernel_size": pooled}
        return Fit(_framed(self, count), count, options)

    def load(self, weights: TowerWeights, kernels: Kernels) -> Tower:
        hosted = HostedTower(self.config, self.parts, weights, kernels)
        names = ("pixel_values", "image_position_ids")
        return lambda inputs, between: hosted({name: inputs[name] for name in names}, between)
