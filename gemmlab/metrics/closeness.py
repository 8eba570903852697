"""How much of a test's tolerance a result uses."""

import numpy as np

from gemmlab.metrics.summary import ratio

# (atol, rtol) of torch.testing.assert_close. It demands equality of narrower types.
_DEFAULTS = {
    "float64": (1e-7, 1e-7),
    "float32": (1e-5, 1.3e-6),
    "bfloat16": (1e-5, 1.6e-2),
    "float16": (1e-5, 1e-3),
}


def default_tolerance(format_name: str) -> tuple[float, float]:
    return _DEFAULTS.get(format_name, (0.0, 0.0))


def same_values(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Where two arrays are equal, or both NaN."""
    return (x == y) | (np.isnan(x) & np.isnan(y))


def tolerance_used(
    actual: np.ndarray, expected: np.ndarray, atol: float, rtol: float
) -> np.ndarray:
    """|actual - expected| / (atol + rtol·|expected|). Above 1, `assert_close` fails the element."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    with np.errstate(invalid="ignore"):
        share = ratio(np.abs(actual - expected), atol + rtol * np.abs(expected))
    return np.where(actual == expected, 0.0, np.where(np.isnan(share), np.inf, share))


def change(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """after - before. Only the stage that makes a value infinite or NaN is charged with it."""
    with np.errstate(invalid="ignore"):
        return np.where(same_values(after, before), 0.0, after - before)
