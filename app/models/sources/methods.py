"""The choice of a reader for safetensors, by a config's method of quantization."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...errors import UnsupportedModelError
from . import Readers, Weights, compressed, mxfp4, packed


def reader_for(config: Any) -> Callable[[Readers], Weights]:
    """Raises `UnsupportedModelError` for a method, or a form of one, that we lack."""
    if not (given := getattr(config, "quantization_config", None)):
        return Weights
    try:
        if (method := str(given.get("quant_method")).lower()) in packed.METHODS:
            return partial(packed.PackedWeights, packing=packed.packing_of(method, given))
        if method == "mxfp4":
            return mxfp4.Mxfp4Weights
        if method in compressed.METHODS:
            return partial(compressed.CompressedWeights, scheme=compressed.scheme_of(given))
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedModelError(f"its quantization_config is malformed ({error})") from error
    raise UnsupportedModelError(f"the quantization method {method!r} is not implemented")
