"""The amax that is read back from a rounded output, against the one taken before the rounding."""

import reprlib
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from gemmlab.analysis.rows import AnyDevice, Devices, as_devices, as_list, whole_number
from gemmlab.errors import InputError, NotModelledError
from gemmlab.formats.cast import cast
from gemmlab.formats.records import FLOAT32, Format, get_format
from gemmlab.limits import require_room
from gemmlab.metrics.summary import normwise
from gemmlab.ops.result import Result
from gemmlab.ops.scaled import scaled_mm
from gemmlab.powers import powers_of
from gemmlab.quant.quantize import is_between
from gemmlab.quant.scales import amax_scale
from gemmlab.studies.fp8 import fp8_formats
from gemmlab.studies.grid import Row
from gemmlab.studies.inputs import draw
from gemmlab.studies.tabulate import Rows, tabulate
from gemmlab.validation.upstream.pytorch_fp8 import Setup, bias_case_amaxes

_SIZE, _LENGTH = 16, 64
_WIDE = ("float16", "bfloat16", "float32")
FEEDS = ("native", "work-around, divided", "work-around, as returned")


def amax_sweep(
    devices: Devices,
    *,
    levels: Sequence[float] = tuple(powers_of(2, np.arange(-40, 7, 0.77))),
    seeds: Sequence[int] = (0,),
) -> pd.DataFrame:
    """The exact, native and work-around amax of Gaussian products, by output type, level and bias.

    scale_result sets the level of an FP8 output, and the work-around is shown with that divided
    out. For a wider output scale_a sets it, and the bias is left out at levels that its type cannot
    follow.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    levels : list of float
        The scaled amax, over the output type's largest value.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.

    Returns
    -------
    pandas.DataFrame
        `exact`, `native` and `work_around`, with their relative errors. `bound` is the relative
        distance from the native amax that the roundings allow, while the output is in range.
    """
    targets = as_devices(devices)
    e4m3, e5m2 = fp8_formats(targets)

    def trial(seed: int, output: str, bias: bool, level: float, device: AnyDevice) -> Any:
        x, w = draw("Gaussian", _SIZE, _LENGTH, seed)
        name, fmt = e5m2 if output == e5m2 else e4m3, get_format(output)
        a, b, is_fp8 = cast(x, name), cast(w, e4m3), fmt.bits == 8
        offsets = 8 * np.random.default_rng(seed).standard_normal(_SIZE) * bias
        amax = np.abs(a.double().numpy() @ b.double().numpy() + offsets).max()
        factor = float(level * fmt.max_value / amax)
        if not is_fp8:
            if factor > FLOAT32.max_value or factor * np.abs(offsets).max() > fmt.max_value:
                return []
            offsets = factor * offsets
        # torch's own scale_result differs between builds, so a live device gets scale_a.
        if device.is_live and is_fp8 and bias:
            raise NotModelledError("scale_a cannot stand in for scale_result with a bias")
        by_result = is_fp8 and not device.is_live
        result = scaled_mm(
            a, b, 1.0 if by_result else factor, scale_result=factor if by_result else None,
            bias=cast(offsets, "float16" if is_fp8 else fmt) if bias else None, out_dtype=fmt,
            device=device,
        )  # fmt: skip
        divisor = float(np.float32(factor)) if by_result else 1.0
        return {"format": name, **_amaxes(result, divisor, fmt)}

    return tabulate(
        trial, ["format", "output", "bias", "level", "seed"],
        lambda row: f"a {row['output']} output" + (" with a bias" if row["bias"] else ""),
        seed=seeds, output=[e4m3, e5m2, *_WIDE], bias=(False, True), level=levels, device=targets,
    )  # fmt: skip


def amax_bias_case(devices: Devices, *, trials: int = 200) -> pd.DataFrame:
    """How far each amax rises in PyTorch's bias case, which asserts a rise of exactly 4.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    trials : int
        How many times to run the case, each with its own seed.

    Returns
    -------
    pandas.DataFrame
        A row for each seed and kind of `amax`, with `without_bias`, `with_bias` and their `rise`. A
        live device has no native amax.
    """
    targets = as_devices(devices)
    formats, count = fp8_formats(targets), whole_number(trials, "trials")
    require_room(f"a study of {count} trials", 2000 * count, 0, "Take fewer trials")

    def trial(device: AnyDevice, format: str, seed: int) -> Iterator[Row]:
        without, biased = bias_case_amaxes(Setup(device, *formats, seed))
        for method, read in [("native", _native), ("work-around", _read_back)]:
            old, new = read(without), read(biased)
            if not np.isnan(old):
                yield {"amax": method, "without_bias": old, "with_bias": new, "rise": new - old}

    axes: dict[str, Any] = {"device": targets, "format": formats[:1], "seed": range(count)}
    return tabulate(trial, ["format", "seed"], lambda _: "the bias case", **axes)


def delayed_scaling(
    devices: Devices,
    *,
    steps: int = 48,
    jump: float = 100.0,
    drift: float = 1.15,
    margins: Sequence[float] = (0, 1),
    history: int = 16,
    amplitude: float = 1.0,
    seed: int = 0,
) -> pd.DataFrame:
    """A loop that takes each step's scale_result from the amaxes of earlier steps.

    The history starts with the first step's true amax. It is fed the native amax, the work-around's
    divided by the scale, or the work-around's as returned.

    Parameters
    ----------
    devices : device or list of devices
        Emulated ones. A live one is listed as not run.
    steps : int
        The length of each loop.
    jump : float
        One signal grows by this factor once, after a quarter of the steps.
    drift : float
        The other grows by this factor at every step.
    margins : list of float
        The scale maps the history's amax to e4m3's largest value over 2**margin.
    history : int
        How many of the last amaxes count.
    amplitude : float
        A signal starts at this times a Gaussian product.
    seed : int
        Of the random operands, from 0 up.

    Returns
    -------
    pandas.DataFrame
        A row for each `signal`, `margin`, `feed` and `step`, with the share of outputs `clipped`
        and the `normwise` error.
    """
    targets, rows = as_devices(devices), Rows()
    e4m3, _ = fp8_formats(targets)
    top, count = get_format(e4m3).max_value, whole_number(steps, "steps")
    require_room(f"a loop of {count} steps", 64 * _LENGTH * count, 0, "Take fewer steps")
    gains = {
        "drift": powers_of(drift, range(count)),
        "jump": np.where(np.arange(count) < count // 4, 1.0, jump),
    }
    operands = [
        [cast(x, e4m3) for x in draw("Gaussian", 32, _LENGTH, seed + step)] for step in range(count)
    ]
    first = np.abs(operands[0][0].double().numpy() @ operands[0][1].double().numpy()).max()
    history, margins = whole_number(history, "history"), as_list(margins)
    if not all(is_between(margin, -1023, 1023) for margin in margins):
        raise InputError(f"margins are binades, from -1023 to 1023; got {reprlib.repr(margins)}")
    for device, signal, margin, feed in product(targets, gains, margins, FEEDS):
        if device.is_live:
            rows.leave_out(device, "the delayed-scaling loop")
            continue
        amaxes = [first * amplitude]
        for step, ((a, b), gain) in enumerate(zip(operands, gains[signal], strict=True)):
            scale = np.float32(1) / amax_scale(
                np.asarray(max(amaxes[-history:])), top, float(margin), False
            )
            result = scaled_mm(
                a, b, float(gain * amplitude), scale_result=float(scale), device=device
            )
            read_back = _read_back(result)
            amaxes.append((_native(result), read_back / scale, read_back)[FEEDS.index(feed)])
            exact = result.reference.numpy()
            rows.add(
                device, result.plan, format=e4m3, signal=signal, margin=margin, feed=feed,
                step=step, amax=float(np.abs(exact).max() / scale),
                scale_result=float(scale),
                clipped=float((np.abs(exact) > top).mean()),
                normwise=normwise(result.values.double().numpy() - exact, exact),
            )  # fmt: skip
    return rows.table()


def _native(result: Result) -> float:
    """What a native amax is, or would be. A live device does not show it."""
    return np.nan if result.native_amax is None else result.native_amax


def _read_back(result: Result) -> float:
    return result.values.double().abs().max().item()


def _amaxes(result: Result, result_scale: float, output: Format) -> dict[str, object]:
    exact, native = result.reference.abs().max().item() / result_scale, _native(result)
    work_around, scaled = _read_back(result) / result_scale, exact * result_scale
    state = "too large" if scaled > output.max_value else "in range"
    state = "too small" if scaled < 2.0**output.min_exponent else state
    extra = 0 if result_scale == 1 else FLOAT32.unit_roundoff  # the product with scale_result
    return {
        "state": state,
        "exact": exact,
        "native": native,
        "work_around": work_around,
        "native_error": native / exact - 1,
        "work_around_error": work_around / exact - 1,
        "from_native": work_around / native - 1,
        "bound": 0.0 if output == FLOAT32 else (1 + output.unit_roundoff) * (1 + extra) - 1,
    }
