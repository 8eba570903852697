"""From a block's largest magnitude to its scale. No rule gives a zero or a non-finite scale."""

import math

import numpy as np

from gemmlab.formats.records import E4M3, E8M0, FLOAT32, Format
from gemmlab.formats.rounding import round_array
from gemmlab.quant.quantized import Block

# The rules for an MX scale, by torchao's names.
MX_RULES = {
    "floor": "OCP's: amax is rounded down to a power of two, and may saturate",
    "rceil": "cuBLAS's: amax over the largest code is rounded up to a power of two",
    "ceil": "amax is rounded up to a power of two",
    "even": "Quark's: amax is first rounded to the codes' precision",
}


def block_max(x: np.ndarray, block: Block) -> np.ndarray:
    """The largest of each block's non-negative values."""
    if block is None:
        return np.asarray(x.max(initial=0))
    for axis, side in enumerate(block):
        if side > 1 and x.shape[axis]:
            x = np.maximum.reduceat(x, np.arange(0, x.shape[axis], side), axis)
    return x


def amax_scale(amax: np.ndarray, target: float, margin: float, power_of_two: bool) -> np.ndarray:
    """The float32 that maps amax to target / 2**margin: 1 if amax is 0, and never subnormal."""
    with np.errstate(over="ignore"):
        wanted = np.clip(amax / target * 2.0**margin, 2.0**FLOAT32.min_exponent, 2.0**127)
    scale = _up_to_power_of_two(wanted) if power_of_two else wanted
    return np.where(amax > 0, scale, 1).astype(np.float32)


def mx_scale(amax: np.ndarray, fmt: Format, rule: str, target: float, margin: float) -> np.ndarray:
    """An e8m0 scale by one of MX_RULES. Only "rceil" has a use for the target."""
    with np.errstate(over="ignore"):
        amax = np.clip(amax * 2.0**margin, 2.0**-300, 2.0**300)
    fraction, exponent = np.frexp(amax)
    # Each of the others puts a power of two near amax at the foot of the format's top binade.
    is_raised = {"ceil": fraction > 0.5, "even": fraction >= 1 - fmt.unit_roundoff / 2}
    scale = 2.0 ** (exponent + is_raised.get(rule, 0) - math.frexp(fmt.max_value)[1])
    if rule == "rceil":
        scale = _up_to_power_of_two(amax / target)
    return np.clip(scale, E8M0.min_value, E8M0.max_value).astype(np.float32)


def nvfp4_scale(amax: np.ndarray, target: float, margin: float, global_scale: float) -> np.ndarray:
    """The nearest normal e4m3 number to the scale that is wanted."""
    with np.errstate(over="ignore"):
        wanted = amax / target * 2.0**margin / global_scale
    return round_array(np.clip(wanted, 2.0**E4M3.min_exponent, E4M3.max_value), E4M3)


def _up_to_power_of_two(x: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(x)
    return 2.0 ** (exponent - (fraction == 0.5))
