"""Sources of weights: one module for each kind of file, each of which yields `Weights`."""

from .weights import Weights

__all__ = ["Weights"]
