"""What the FP8 studies share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import numpy as np

from gemmlab.analysis.rows import AnyDevice, Rows, as_list, whole_number, whole_numbers
from gemmlab.analysis.sampling import sample_outputs
from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import RefusedError
from gemmlab.studies.inputs import Layer, draw, input_name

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
        side = whole_number(size, "size")
        for length, seed in product(
            whole_numbers(lengths, "lengths"), whole_numbers(seeds, "seeds", 0)
        ):
            everything = sample_outputs((side, side), length, None, 0)
            layer = Layer(draw(family, side, length, seed), everything, "")
            yield {"input": input_name(family), "k": length, "seed": seed}, layer


def padded(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With zeros along K and N up to sizes that libraries take. No error changes."""
    length, columns = (-n % _MULTIPLE for n in b.shape)
    return np.pad(a, [(0, 0), (0, length)]), np.pad(b, [(0, length), (0, columns)])
