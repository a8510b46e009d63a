"""Sources of weights: one module for each kind of file, each of which yields `Weights`."""

from .safetensors import open_weights
from .weights import Weights

__all__ = ["Weights", "open_weights"]
