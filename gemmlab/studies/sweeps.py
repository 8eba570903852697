"""Errors of matmul over formats, inputs, lengths, seeds and schedules."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gemmlab.analysis.bounds import chain_bounds
from gemmlab.analysis.rows import (
    AnyDevice,
    Devices,
    Rows,
    as_devices,
    as_list,
    format_names,
    whole_number,
    whole_numbers,
)
from gemmlab.backends.live_device import LiveDevice
from gemmlab.devices.device import find_unit
from gemmlab.errors import choose, require_columns, warn
from gemmlab.formats.cast import cast
from gemmlab.formats.off_thread import to_float32
from gemmlab.formats.records import FLOAT32, TF32, Format, get_format, storage_format
from gemmlab.kernels.schedule import Schedule, split_positions
from gemmlab.ops.gemm import matmul
from gemmlab.ops.result import Result
from gemmlab.ops.unused import in_effect
from gemmlab.powers import powers_of
from gemmlab.studies.inputs import Layer, draw, input_name

Inputs = Sequence[str] | str | Layer
Formats = Sequence[str] | str | None

VARIANTS = ("accumulator", "own type", "float16 accumulation", "converted beforehand")
_REDUCTIONS = ("accumulator", "output", "in_place")
_ULP_STEPS = powers_of(2, np.arange(-3, 40.25, 0.5))


class _Trial(NamedTuple):
    columns: dict[str, Any]
    fmt: Format
    a: np.ndarray
    b: np.ndarray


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

    The `variant` is "accumulator" (float32 output, or float64), "own type" (the operands' type),
    "float16 accumulation", or "converted beforehand" (tf32 operands that are already tf32 values).
    """
    variant, targets, rows = choose("variant", variant, VARIANTS), as_devices(devices), Rows()
    for trial in _trials(format_names(formats, targets), inputs, lengths, seeds, size):
        for device in targets:
            with rows.attempt(device, _describe(trial.fmt, variant)):
                result = _multiply(trial, device, variant)
                bounds = _bounds(result, trial, variant)
                rows.add(
                    device,
                    result.plan,
                    **trial.columns,
                    variant=variant,
                    **result.errors(),
                    **bounds,
                )
    return rows.table()


def ulp_distribution(
    devices: Devices,
    *,
    formats: Formats = None,
    inputs: Inputs = "Gaussian",
    length: int = 4096,
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """The share of outputs, in the operands' own type, that are off by more than `ulps`."""
    targets, rows, length = as_devices(devices), Rows(), whole_number(length, "length")
    for trial in _trials(format_names(formats, targets), inputs, [length], seeds, size):
        for device in targets:
            with rows.attempt(device, trial.fmt.name):
                result = _multiply(trial, device, "own type")
                errors = np.sort(np.abs(result.ulps().numpy()), axis=None)  # NaN sorts last
                beyond = 1 - np.searchsorted(errors, _ULP_STEPS, side="right") / errors.size
                for ulps, share in zip(_ULP_STEPS, beyond, strict=True):
                    rows.add(device, result.plan, **trial.columns, ulps=ulps, share_beyond=share)
    table = rows.table()
    return (
        table[table.ulps <= 2 * max([1, *table.ulps[table.share_beyond > 0]])]
        if len(table)
        else table
    )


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
    """Errors for each count of splits and each reduction. `variant` is that of `error_sweep`.

    `splits` is the count of chains that K has room for. A live library chooses for itself, so its
    rows have no count, and torch's flag on or off in place of a reduction. ROCm's libraries never
    get that flag, so they have one row.
    """
    targets, rows = as_devices(devices), Rows()
    length = whole_number(length, "length")
    variant = choose("variant", variant, VARIANTS)
    reductions = _REDUCTIONS[:1] if variant == "accumulator" else _REDUCTIONS
    schedules = {
        len(split_positions(Schedule(splits=n), length)): n for n in whole_numbers(splits, "splits")
    }
    for trial, device in product(
        _trials(format_names(formats, targets), inputs, [length], seeds, size), targets
    ):
        runs: list[tuple[float, str, AnyDevice, Schedule | None]] = [
            (chains, reduction, device, in_effect(Schedule(splits=n, reduction=reduction)))
            for (chains, n), reduction in product(schedules.items(), reductions)
        ]
        if isinstance(device, LiveDevice):
            runs = [(np.nan, how, target, None) for how, target in _flag_settings(device).items()]
            if not device.has_cublas:
                rows.leave_out(device, "the reduced-precision flag, which only cuBLAS gets")
        with rows.attempt(device, _describe(trial.fmt, variant)):
            for count, reduction, target, schedule in runs:
                result = _multiply(trial, target, variant, schedule)
                columns = trial.columns | {"splits": count, "reduction": reduction}
                rows.add(device, result.plan, **columns, **result.errors())
    return rows.table()


def growth_exponents(
    table: pd.DataFrame, *, measure: str = "normwise", from_k: int = 256
) -> pd.Series:
    """The least-squares p in measure ∝ K**p, by device, format and input, or NaN."""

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


def _trials(
    formats: list[str], inputs: Inputs, lengths: Sequence[int], seeds: Sequence[int], size: int
) -> Iterator[_Trial]:
    families, side = as_list(inputs), whole_number(size, "size")
    seeds = whole_numbers(seeds, "seeds", 0)
    if all(isinstance(family, Layer) for family in families) and (len(seeds) > 1 or side != 32):
        warn("seeds and size are not used for a layer: each seed's row is the same product")
    for family, length, seed in product(families, whole_numbers(lengths, "lengths"), seeds):
        a, b = draw(family, side, length, seed)
        name = input_name(family)
        for fmt in formats:
            yield _Trial(
                {"format": fmt, "input": name, "k": length, "seed": seed}, get_format(fmt), a, b
            )


def _flag_settings(device: LiveDevice) -> dict[str, LiveDevice]:
    on = replace(device, reduced_precision_reduction=True)
    if device.is_rocm:
        return {"the library's own": on}
    off = replace(device, reduced_precision_reduction=False) if device.has_cublas else on
    return {"flag off": off, "flag on": on}


def _multiply(
    trial: _Trial, device: AnyDevice, variant: str, schedule: Schedule | None = None
) -> Result:
    fmt, operands = trial.fmt, [trial.a, trial.b]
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


def _bounds(result: Result, trial: _Trial, variant: str) -> dict[str, float]:
    device, fmt = result.device, trial.fmt
    # A live unit and schedule are unknown, and a mode's conversion has no relative bound.
    if isinstance(device, LiveDevice) or "mode" in result.plan["operands"]:
        return {"worst_case_bound": np.nan, "probabilistic_bound": np.nan}
    unit = find_unit(device, (fmt, fmt), get_format(result.plan["unit"]["accumulator"]), None).unit
    converts = fmt == TF32 and variant != "converted beforehand"
    conversion = device.profile.library.tf32_conversion if converts else None
    output = get_format(result.plan["epilogue"]["output"])
    return chain_bounds(unit, trial.columns["k"], output, conversion)._asdict()


def _describe(fmt: Format, variant: str) -> str:
    if variant == "accumulator" and storage_format(fmt).bits < 32:
        return f"{fmt.name} into float32"
    return variant if variant == "float16 accumulation" else fmt.name
