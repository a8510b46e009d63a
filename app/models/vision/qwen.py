"""The eyes of Qwen3-VL and Qwen3.5: a grid of vectors, whose rows and columns are positions."""

from ...kernels.interface import Kernels
from ..rotary import require_steady_rope
from . import Fit, Tower, TowerWeights, Vision
from .hosted import HostedTower


class QwenVision(Vision):
    """A picture at its own size, with a vector for each square of patches."""

    parts, image_processor, grows = ("visual",), "Qwen2VLImageProcessorPil", True

    @property
    def markup(self) -> str:
        tokens = self.config.vision_start_token_id, self.token, self.config.vision_end_token_id
        return "".join(map(self.spell, tokens))

    def fit(self, height: int, width: int, most: int) -> Fit:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        require_steady_rope(self.config.text_config)
        processor = self.processor
        square = processor.patch_size * processor.merge_size
        # Despite their names, these are the least and the most pixels.
        most = min(processor.size["longest_edge"], most * square**2)
        size = {"shortest_edge": min(processor.size["shortest_edge"], most), "longest_edge": most}
        rows, columns = (n // square for n in smart_resize(height, width, square, *size.values()))
        return Fit(self.placeholder * rows * columns, rows * columns, {"size": size}, columns)

    def load(self, weights: TowerWeights, kernels: Kernels) -> Tower:
        return HostedTower(self.config, self.parts, weights, kernels)
