"""SigLIP's vision tower, on our own kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...contracts import Request
from ...kernels.interface import Activation, Attention, Kernels, Norm
from ..blocks import Block, FeedForward, PreNorm, SelfAttention, Stack
from ..encoder import StackEncoder
from ..layers import Embedding, Projection
from ..loader import activation_named
from . import TowerWeights


class Siglip:
    """An encoder of square tiles, each of which it reads as a text of patches."""

    def __init__(self, config: Any, weights: TowerWeights, at: str, kernels: Kernels) -> None:
        self._kernels, self._patch, width = kernels, config.patch_size, config.hidden_size
        self.side = config.image_size // config.patch_size  # in patches
        name, shape = f"{at}.embeddings.patch_embedding", (3, self._patch, self._patch)
        self._projection = self.placed(weights.take(f"{name}.weight", width, *shape).flatten(1))
        places = weights.take(f"{at}.embeddings.position_embedding.weight", self.side**2, width)
        self._places = self.placed(places + weights.take(f"{name}.bias", width))

        def norm(name: str) -> Norm:
            scale, bias = (weights.take(f"{name}.{each}", width) for each in ("weight", "bias"))
            return Norm(
                self.placed(scale[None]), config.layer_norm_eps, self.placed(bias[None]), True
            )

        def linear(at: str, inputs: int, outputs: int, *names: str) -> Projection:
            weight = torch.cat([weights.take(f"{at}.{n}.weight", outputs, inputs) for n in names])
            bias = torch.cat([weights.take(f"{at}.{n}.bias", outputs) for n in names])
            return Projection([kernels.pack(weight, bias)])

        heads, inner = config.num_attention_heads, config.intermediate_size
        attention = Attention(heads, heads, width // heads, (width // heads) ** -0.5, causal=False)
        blocks: list[Block] = []
        for layer in range(config.num_hidden_layers):
            own = f"{at}.encoder.layers.{layer}"
            mixer = SelfAttention(
                linear(f"{own}.self_attn", width, width, "q_proj", "k_proj", "v_proj"),
                linear(f"{own}.self_attn", width, width, "out_proj"),
                attention,
                layer,
            )
            feed_forward = FeedForward(
                linear(f"{own}.mlp", width, inner, "fc1"),
                linear(f"{own}.mlp", inner, width, "fc2"),
                Activation(activation_named(config.hidden_act), gated=False),
            )
            blocks.append(PreNorm(norm(f"{own}.layer_norm1"), mixer))
            blocks.append(PreNorm(norm(f"{own}.layer_norm2"), feed_forward))
        stack = Stack(Embedding(self._places), blocks, last_norm=norm(f"{at}.post_layernorm"))
        self._network = StackEncoder(kernels, stack, self.side**2)

    def placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._kernels.device, copy=True)

    def __call__(self, tile: Any, between_layers: Callable[[], None]) -> Tensor:
        """From [3, pixels, pixels] to float32 [side, side, width], which lasts until next time."""
        side, patch, network = self.side, self._patch, self._network
        pixels = torch.as_tensor(tile).to(self._places)[:, : side * patch, : side * patch]
        patches = pixels.reshape(3, side, patch, side, patch).permute(1, 3, 0, 2, 4)
        hidden = torch.addmm(self._places, patches.reshape(side**2, -1), self._projection.T)
        hidden, text = hidden.to(self._kernels.dtype), Request([0] * side**2, 0)
        for stage in range(network.stages):
            between_layers()
            hidden = network.run([text], hidden, range(stage, stage + 1))
        return hidden.float().reshape(side, side, -1)
