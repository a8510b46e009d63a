"""Mixtral: Mistral with a mixture of experts in every layer."""

from functools import partial
from typing import Any

from ..blocks import Mixture
from ..loader import Loader
from ..rotary import scaled_context
from . import Family, llama


def mixture(config: Any, load: Loader, layer: int) -> Mixture:
    sizes = config.num_local_experts, config.intermediate_size
    return Mixture(llama.experts(config, load, layer, *sizes))


FAMILY = Family(
    ("mixtral",),
    llama.check,
    partial(llama.build, feed_forward=mixture),
    scaled_context,
    renames={
        "block_sparse_moe": "mlp",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    },
    leftovers=llama.FAMILY.leftovers,
)
