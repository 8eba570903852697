"""Errors of matmul over formats, inputs, lengths, seeds and schedules."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from gemmlab.analysis.bounds import result_bounds
from gemmlab.analysis.rows import (
    AnyDevice,
    Devices,
    as_list,
    format_names,
    whole_number,
    whole_numbers,
)
from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import choose, require_columns, warn
from gemmlab.formats.cast import cast
from gemmlab.formats.off_thread import to_float32
from gemmlab.formats.records import FLOAT32, get_format, storage_format
from gemmlab.ops.gemm import matmul
from gemmlab.ops.result import Result
from gemmlab.powers import powers_of
from gemmlab.program.positions import split_positions
from gemmlab.program.schedule import Schedule, in_effect
from gemmlab.studies.grid import Row
from gemmlab.studies.inputs import Layer, Pair, draw, input_name
from gemmlab.studies.tabulate import Rows, combinations, tabulate

Inputs = Sequence[str] | str | Layer
Formats = Sequence[str] | str | None

VARIANTS = ("accumulator", "own type", "float16 accumulation", "converted beforehand")
_PRODUCT = ["format", "input", "k", "seed"]
_REDUCTIONS = ("accumulator", "output", "in_place")
_ULP_THRESHOLDS = powers_of(2, np.arange(-3, 40.25, 0.5))


def error_sweep(
    devices: Devices,
    *,
    formats: Formats = None,
    inputs: Inputs = "Gaussian",
    lengths: Sequence[int] = (4096,),
    seeds: Sequence[int] = (0,),
    size: int = 32,
    variant: str = "accumulator",
) -> pd.DataFrame:
    """`Result.errors()` of a size×K×size product for each combination, with the unit's bounds.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    formats : str or list of str
        The operands' formats. None means all those of the first device.
    inputs : str, list of str or layer
        Families of `gl.draw`, or a layer from `load_layer`, which is cut to its first K features.
    lengths : list of int
        The values of K, the number of terms in each sum.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.
    variant : str
        "accumulator" (a float32 output, or float64), "own type" (the operands' type), "float16
        accumulation", or "converted beforehand" (tf32 operands that are already tf32 values).

    Returns
    -------
    pandas.DataFrame
        A row for each device, format, input, K and seed, with the measures, `worst_case_bound` and
        `probabilistic_bound`.
    """
    variant = choose("variant", variant, VARIANTS)

    def trial(input: str | Layer, k: int, seed: int, format: str, device: AnyDevice) -> Row:
        result = _multiply(draw(input, size, k, seed), format, device, variant)
        bounds = result_bounds(result, any_float32=variant != "converted beforehand")
        return {"variant": variant, **result.errors(), **bounds}

    axes = _axes(devices, formats, inputs, lengths, seeds, size)
    return tabulate(trial, _PRODUCT, lambda row: _describe(row["format"], variant), **axes)


def ulp_distribution(
    devices: Devices,
    *,
    formats: Formats = None,
    inputs: Inputs = "Gaussian",
    length: int = 4096,
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """The share of outputs, in the operands' own type, that are off by more than `ulps`.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    formats : str or list of str
        The operands' formats. None means all those of the first device.
    inputs : str, list of str or layer
        Families of `gl.draw`, or a layer from `load_layer`, which is cut to its first K features.
    length : int
        K, the number of terms in each sum.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        For each product, a row for each threshold `ulps`, half a binade apart, with its
        `share_beyond`.
    """

    def trial(input: str | Layer, k: int, seed: int, format: str, device: AnyDevice) -> Any:
        result = _multiply(draw(input, size, k, seed), format, device, "own type")
        errors = np.sort(np.abs(result.ulps().numpy()), axis=None)  # NaN sorts last
        beyond = 1 - np.searchsorted(errors, _ULP_THRESHOLDS, side="right") / errors.size
        return pd.DataFrame({"ulps": _ULP_THRESHOLDS, "share_beyond": beyond})

    axes = _axes(devices, formats, inputs, whole_number(length, "length"), seeds, size)
    table = tabulate(trial, _PRODUCT, **axes)
    if table.empty:
        return table
    return table[table.ulps <= 2 * max([1, *table.ulps[table.share_beyond > 0]])]


def split_sweep(
    devices: Devices,
    *,
    formats: Formats = ("float16", "bfloat16"),
    inputs: Inputs = "Gaussian",
    length: int = 16384,
    splits: Sequence[int] = (1, 2, 4, 8),
    seeds: Sequence[int] = (0,),
    size: int = 32,
    variant: str = "own type",
) -> pd.DataFrame:
    """`Result.errors()` for each count of splits and each reduction.

    A live library chooses for itself, so its rows have no count, and torch's flag on or off in
    place of a reduction. ROCm's libraries never get that flag, so they have one row.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    formats : str or list of str
        The operands' formats. None means all those of the first device.
    inputs : str, list of str or layer
        Families of `gl.draw`, or a layer from `load_layer`, which is cut to its first K features.
    length : int
        K, the number of terms in each sum.
    splits : list of int
        The counts of chains to ask for.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.
    variant : str
        As for `error_sweep`.

    Returns
    -------
    pandas.DataFrame
        For each product, a row for each `reduction` and each count of chains that K has room for
        (`splits`).
    """
    length, rows = whole_number(length, "length"), Rows()
    variant = choose("variant", variant, VARIANTS)
    reductions = _REDUCTIONS[:1] if variant == "accumulator" else _REDUCTIONS
    schedules = {
        len(split_positions(Schedule(splits=n), length)): n for n in whole_numbers(splits, "splits")
    }
    for combination in combinations(**_axes(devices, formats, inputs, length, seeds, size)):
        family, k, seed, fmt, device = combination.values()
        operands = draw(family, size, k, seed)
        columns = {"format": fmt, "input": input_name(family), "k": k, "seed": seed}
        runs: list[tuple[float, str, AnyDevice, Schedule | None]] = [
            (chains, reduction, device, in_effect(Schedule(splits=n, reduction=reduction)))
            for (chains, n), reduction in product(schedules.items(), reductions)
        ]
        if isinstance(device, LiveDevice):
            runs = [(np.nan, how, target, None) for how, target in _flag_settings(device).items()]
            if not device.has_cublas:
                rows.leave_out(device, "the reduced-precision flag, which only cuBLAS gets")
        with rows.attempt(device, _describe(fmt, variant)):
            for count, reduction, target, schedule in runs:
                result = _multiply(operands, fmt, target, variant, schedule)
                split = {"splits": count, "reduction": reduction}
                rows.add(device, result.plan, **columns, **split, **result.errors())
    return rows.table()


def growth_exponents(
    table: pd.DataFrame, *, measure: str = "normwise", from_k: int = 256
) -> pd.Series:
    """The least-squares p in measure ∝ K**p, fitted to the median at each K.

    Parameters
    ----------
    table : pandas.DataFrame
        With the columns device, format, input and k, as from `error_sweep`.
    measure : str
        The column to fit.
    from_k : int
        The least K to include.

    Returns
    -------
    pandas.Series
        p by device, format and input. It is NaN with fewer than two finite points above zero.
    """

    def slope(group: pd.DataFrame) -> float:
        points = group.groupby("k")[measure].median()
        points = points[(points.index >= from_k) & (points > 0) & np.isfinite(points)]
        if len(points) < 2:
            return np.nan
        logarithms = ([math.log(x) for x in values] for values in (points.index, points))
        return statistics.linear_regression(*logarithms).slope

    require_columns(table, ["device", "format", "input", "k", measure])
    groups = table.groupby(["device", "format", "input"], sort=False)[["k", measure]]
    return groups.apply(slope).rename("exponent")


def _axes(
    devices: Devices, formats: Formats, inputs: Inputs, lengths: Any, seeds: Any, size: int
) -> dict[str, Any]:
    seeds, names = whole_numbers(seeds, "seeds", 0), format_names(formats, devices)
    if all(isinstance(x, Layer) for x in as_list(inputs)) and (len(seeds) > 1 or size != 32):
        warn("seeds and size are not used for a layer: each seed's row is the same product")
    return {"input": inputs, "k": lengths, "seed": seeds, "format": names, "device": devices}


def _flag_settings(device: LiveDevice) -> dict[str, LiveDevice]:
    on = replace(device, reduced_precision_reduction=True)
    if device.is_rocm:
        return {"the library's own": on}
    off = replace(device, reduced_precision_reduction=False) if device.has_cublas else on
    return {"flag off": off, "flag on": on}


def _multiply(
    pair: Pair, format: str, device: AnyDevice, variant: str, schedule: Schedule | None = None
) -> Result:
    fmt, operands = get_format(format), list(pair)
    if variant == "converted beforehand":
        operands = [to_float32(cast(x, fmt)) for x in operands]
    elif fmt.bits <= 8:
        operands = [np.clip(x, -fmt.max_value, fmt.max_value) for x in operands]
    return matmul(
        *operands,
        device=device,
        dtype=fmt,
        out_dtype=FLOAT32 if variant == "accumulator" and fmt.bits < 32 else None,
        accumulate="float16" if variant == "float16 accumulation" else None,
        schedule=schedule,
    )


def _describe(format: str, variant: str) -> str:
    if variant == "accumulator" and storage_format(get_format(format)).bits < 32:
        return f"{format} into float32"
    return variant if variant == "float16 accumulation" else format
