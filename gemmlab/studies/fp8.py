"""What the FP8 studies share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gemmlab.analysis.rows import AnyDevice, as_list
from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import RefusedError
from gemmlab.studies.inputs import Layer, draw, sample_layer
from gemmlab.studies.tabulate import Rows, combinations

Inputs = Sequence[str | Layer] | str | Layer

_MULTIPLE = 32  # of K and N, which satisfies every library


def fp8_formats(devices: list[AnyDevice]) -> tuple[str, str]:
    """The e4m3 and e5m2 formats of the first device's vendor."""
    first = devices[0]
    if not isinstance(first, LiveDevice) and not first.recipes:
        raise RefusedError(f"{first.name} has no scaled matmul, so the FP8 studies do not apply")
    return first.fp8_formats


@contextmanager
def noting_ignored_fast_accumulation(rows: Rows, device: AnyDevice) -> Iterator[None]:
    """If torch ignores use_fast_accum on the device, the table says so once, and no call warns."""
    with warnings.catch_warnings():
        if isinstance(device, LiveDevice) and not device.has_cublas:
            rows.leave_out(device, "fast accumulation (torch ignores the flag in those rows)")
            warnings.filterwarnings("ignore", "use_fast_accum had no effect", RuntimeWarning)
        yield


def layers(
    inputs: Inputs, lengths: Sequence[int] | int, seeds: Sequence[int], size: int
) -> Iterator[tuple[dict[str, object], Layer]]:
    """Each synthetic product, and once each user's layer, with the columns that name it."""
    for family in as_list(inputs):
        if isinstance(family, Layer):
            yield {"input": "layer", "k": family.shape[1], "seed": 0}, family
            continue
        for columns in combinations(input=family, k=lengths, seed=seeds):
            a, b = draw(family, size, columns["k"], columns["seed"])
            yield columns, Layer((a, b), sample_layer(len(a), b.shape, None), "")


def padded_operands(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """A layer's sampled a and b, with zeros along K and N up to sizes that scaled matmuls take.

    Parameters
    ----------
    layer : Layer
        From `load_layer`.

    Returns
    -------
    a, b : float64 arrays
        K and N are multiples of 32.
    """
    length, columns = (-n % _MULTIPLE for n in layer.b.shape)
    return np.pad(layer.a, [(0, 0), (0, length)]), np.pad(layer.b, [(0, length), (0, columns)])
