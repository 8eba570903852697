"""Several devices on the same operands."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gemmlab.analysis.rows import AnyDevice, Devices, as_devices
from gemmlab.formats.off_thread import to_float64
from gemmlab.ops.gemm import matmul
from gemmlab.ops.result import Result
from gemmlab.quant.quantize import quantize
from gemmlab.studies.inputs import draw
from gemmlab.studies.tabulate import Rows, tabulate

_FORMATS = ("tf32", "bfloat16", "float16", "e4m3")
_FORMATS_AND_OUTPUTS = [
    ("tf32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16"), ("float16", "float32"),
    ("float16", "float16"), ("e4m3", "float32"), ("e4m3", "bfloat16"),
]  # fmt: skip


def side_by_side(
    devices: Devices,
    *,
    inputs: Sequence[str] = ("Gaussian", "positive"),
    lengths: Sequence[int] = (4096,),
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """`Result.errors()` of each device's float32 accumulator, in tf32, bfloat16, float16 and e4m3.

    The e4m3 operands are scaled to 224, where both vendors' formats hold the same values.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    inputs : str or list of str
        Families of `gl.draw`, such as "Gaussian" or "positive".
    lengths : list of int
        The values of K, the number of terms in each sum.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each device, format, input, K and seed.
    """

    def trial(input: str, k: int, seed: int, format: str, device: AnyDevice) -> Result:
        a, b = _operands(format, *draw(input, size, k, seed))
        return _multiply(a, b, format, device, "float32")

    return tabulate(
        trial, ["format", "input", "k", "seed"],
        input=inputs, k=lengths, seed=seeds, format=_FORMATS, device=devices,
    )  # fmt: skip


def agreement(
    devices: Devices, *, length: int = 4096, seed: int = 0, size: int = 32
) -> pd.DataFrame:
    """Which devices give the same bits for Gaussian operands.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    length : int
        K, the number of terms in each sum.
    seed : int
        Of the random operands, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each format, output type and device. `same_as` is the first device with its bits,
        and `differing_share` the share of its outputs that differ from those of the first device
        with that format.
    """
    targets, rows = as_devices(devices), Rows()
    for fmt, output in _FORMATS_AND_OUTPUTS:
        a, b = _operands(fmt, *draw("Gaussian", size, length, seed))
        seen: dict[str, np.ndarray] = {}
        for device in targets:
            with rows.attempt(device, fmt):
                result = _multiply(a, b, fmt, device, output)
                values = seen[device.name] = to_float64(result.values)
                same_as = next(name for name, x in seen.items() if np.array_equal(x, values, True))
                rows.add(
                    device, result.plan, format=fmt, output=output, profile=device.name,
                    same_as=same_as,
                    differing_share=float((values != next(iter(seen.values()))).mean()),
                )  # fmt: skip
    return rows.table()


def _operands(fmt: str, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if fmt != "e4m3":
        return a, b
    first, second = (to_float64(quantize(x, fmt, target=224).codes) for x in (a, b))
    return first, second


def _multiply(a: np.ndarray, b: np.ndarray, fmt: str, device: AnyDevice, output: str) -> Result:
    dtype = device.fp8_formats[0] if fmt == "e4m3" else fmt
    return matmul(a, b, dtype=dtype, out_dtype=output, device=device)
