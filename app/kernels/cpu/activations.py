"""Exponentials and activation functions on vectors."""

from .instructions import ActivationKind
from .simd import (
    Vector,
    absolute,
    fma,
    if_less,
    kernel,
    larger,
    power_of_two,
    rounded,
    splat,
)


@kernel
def exp(x: Vector) -> Vector:
    """e^x within 2e-7, capped at e^80. Exactly 0 below -60, which keeps denormals out of sums."""
    bounded = larger(if_less(splat(80.0), x, splat(80.0), x), splat(-61.0))
    twos = rounded(bounded * splat(1.4426950408889634))
    # ln 2 in two parts, the first short enough for its product to be exact.
    rest = fma(twos, splat(2.12194440e-4), fma(twos, splat(-0.693359375), bounded))
    series = fma(rest, splat(1 / 720), splat(1 / 120))
    series = fma(fma(series, rest, splat(1 / 24)), rest, splat(1 / 6))
    series = fma(fma(fma(series, rest, splat(0.5)), rest, splat(1.0)), rest, splat(1.0))
    return if_less(x, splat(-60.0), splat(0.0), series * power_of_two(twos))


@kernel
def _normal_cdf(x: Vector) -> Vector:
    """The normal distribution's CDF, within 2e-7, by Abramowitz and Stegun's formula 7.1.26."""
    t = splat(1.0) / fma(absolute(x), splat(0.3275911 * 0.7071067811865476), splat(1.0))
    series = fma(fma(t, splat(1.061405429), splat(-1.453152027)), t, splat(1.421413741))
    series = fma(fma(series, t, splat(-0.284496736)), t, splat(0.254829592))
    tail = splat(0.5) * series * t * exp(splat(-0.5) * x * x)
    return if_less(x, splat(0.0), tail, splat(1.0) - tail)


@kernel
def softcap(x: Vector, cap: Vector) -> Vector:
    """cap * tanh(x / cap)."""
    grown = exp(splat(2.0) * x / cap)
    return cap * (grown - splat(1.0)) / (grown + splat(1.0))


@kernel
def activated(x: Vector, activation_kind: int) -> Vector:
    if activation_kind == ActivationKind.RELU:
        return larger(x, splat(0.0))
    if activation_kind == ActivationKind.GELU:
        return x * _normal_cdf(x)
    logit = x
    if activation_kind == ActivationKind.GELU_TANH:  # (1 + tanh u) / 2 is the sigmoid of 2u
        logit = splat(1.5957691216057308) * fma(splat(0.044715) * x * x, x, x)
    return x / (splat(1.0) + exp(splat(0.0) - logit))
