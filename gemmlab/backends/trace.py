"""Open an emulated product up: its chains, and its value after each stage."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gemmlab.activations import activate
from gemmlab.backends import emulated, emulated_dequant, emulated_scaled
from gemmlab.backends.problem import Problem
from gemmlab.batches import product_shape
from gemmlab.devices.device import Device, find_unit
from gemmlab.exact.matmul import exact_gemm
from gemmlab.formats.off_thread import to_float64
from gemmlab.formats.records import FLOAT32, TF32, Format
from gemmlab.formats.rounding import round_array
from gemmlab.kernels import int16
from gemmlab.kernels.chain import run_chain
from gemmlab.kernels.dequant import scale_after, scale_before
from gemmlab.kernels.epilogue import Arithmetic
from gemmlab.kernels.gemm import chains, reduce_chains
from gemmlab.kernels.scaled import apply_scales, to_output
from gemmlab.kernels.schedule import Schedule, split_positions
from gemmlab.kernels.unit import BlockScales, Unit


class Piece(NamedTuple):
    """One chain from zero: its positions along K, and what its rows and columns are scaled by."""

    ks: np.ndarray
    row_scale: np.ndarray | float = 1.0
    column_scale: np.ndarray | float = 1.0


@dataclass(frozen=True)
class Chains:
    """The operands as the unit meets them. Without a unit they are int16 codes, summed exactly."""

    unit: Unit | None
    left: np.ndarray
    right: np.ndarray
    formats: tuple[Format, Format]
    pieces: list[Piece]
    unit_scales: BlockScales | None = None
    is_converted: bool = False

    def run(self, piece: Piece) -> np.ndarray:
        left, right = self.left[..., piece.ks], self.right[..., piece.ks, :]
        if self.unit is None:
            return exact_gemm(left, right)
        scales = self.unit_scales and self.unit_scales.at(piece.ks)
        return run_chain(self.unit, left, right, self.formats, scales=scales)


class Trace(NamedTuple):
    """The output, in float64, if every later stage were exact. None: the stage changes nothing."""

    converted: np.ndarray | None
    summed: np.ndarray
    joined: np.ndarray
    unrounded: np.ndarray


def open_chains(problem: Problem, device: Device) -> Chains:
    schedule, length = problem.schedule or Schedule(), problem.left.shape[-1]
    if scaling := problem.scaling:
        entry, schedule = emulated_scaled.prepare(problem, device)
        inner, pieces = scaling.blocks, _pieces(schedule, length)
        if inner and not entry.scale_format:
            own = [inner.at(piece.ks) for piece in pieces]
            pieces = [Piece(p.ks, s.a, s.b) for p, s in zip(pieces, own, strict=True) if p.ks.size]
            inner = None
        return Chains(entry.unit, problem.left, problem.right, problem.formats, pieces, inner)

    if weight := problem.weight:
        entry, order = emulated_dequant.prepare(problem, device)
        steps, groups = weight.steps(), weight.groups
        pieces = [
            Piece(np.flatnonzero(groups == g), 1.0, weight.scales[None, :, g])
            for g in np.unique(groups)
        ]
        if order == "before":
            steps = scale_before(entry.unit, steps, weight.scales, groups, problem.a.format)
            pieces = _pieces(schedule, length)
        return Chains(
            entry.unit, problem.left, steps.T, problem.formats, pieces, None, order == "before"
        )

    if problem.operator == "mma":
        entry = find_unit(device, problem.formats, problem.accumulator, problem.instruction)
        left, right, formats = problem.left, problem.right, problem.formats
        is_converted = TF32 in formats
    else:
        operands, entry = emulated.prepare(problem, device)
        left, right, formats = operands[:3]
        is_converted = bool(operands.stage) or problem.unrounded_left is not None
        if operands.step is not None:
            whole = [Piece(np.arange(length), operands.step)]
            return Chains(None, left, right, formats, whole, None, True)
    if TF32 in formats:
        left, right = (round_array(x, TF32, "toward_zero") for x in (left, right))
    return Chains(entry.unit, left, right, formats, _pieces(schedule, length), None, is_converted)


def trace(problem: Problem, device: Device) -> Trace:
    opened = open_chains(problem, device)
    converted = None
    with np.errstate(all="ignore"):
        summed = np.zeros(product_shape(opened.left, opened.right))
        for piece in opened.pieces:
            summed += opened.run(piece).astype(np.float64) * piece.row_scale * piece.column_scale
        if opened.is_converted:
            exact = summed if opened.unit is None else exact_gemm(opened.left, opened.right)
            converted = _exact_epilogue(problem, exact)
        if opened.unit is None:  # its one rounding is the unit's
            summed = summed.astype(np.float32).astype(np.float64)
        if problem.operator == "mma":
            out = to_float64(emulated.run(problem, device).values)
            return Trace(converted, out, out, out)
        total, remaining, unrounded = _finish(problem, device, opened)
        return Trace(
            converted,
            _exact_epilogue(problem, summed),
            _exact_epilogue(remaining, total),
            unrounded.astype(np.float64),
        )


def outputs(problem: Problem, device: Device) -> tuple[np.ndarray, np.ndarray]:
    """The output, and its value before the last rounding, in float64."""
    opened = open_chains(problem, device)
    compute = Arithmetic.of(opened.unit) if opened.unit else None
    with np.errstate(all="ignore"):
        values = _finish(problem, device, opened)[2]
    rounded = problem.epilogue.round_output(values, compute)
    return rounded.astype(np.float64), values.astype(np.float64)


def _finish(
    problem: Problem, device: Device, opened: Chains
) -> tuple[np.ndarray, Problem, np.ndarray]:
    """The schedule's sum, a problem with what is left of the epilogue, and the unrounded output."""
    unit, left, right = opened.unit, opened.left, opened.right
    if scaling := problem.scaling:
        total = emulated_scaled.accumulate(problem, *emulated_scaled.prepare(problem, device))
        values = apply_scales(total, scaling.outer, problem.addend, scaling.recipe.name == "row")
        values = values if left.size else total  # for K = 0, torch adds no bias
        return total, problem, to_output(values, scaling.result, FLOAT32)

    rest, schedule = problem.epilogue, problem.schedule or Schedule()
    compute = Arithmetic.of(unit) if unit else Arithmetic(FLOAT32)
    if unit is None:
        total = int16.multiply(left, right, float(opened.pieces[0].row_scale))
    elif (weight := problem.weight) and not opened.is_converted:
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        total = scale_after(unit, rows, right.T, weight.scales, weight.groups, problem.a.format)
        total = total.reshape(product_shape(left, right))
    else:
        partials = chains(unit, schedule, left, right, opened.formats)
        total, rest = reduce_chains(partials, schedule, rest, compute)
    remaining = replace(problem, alpha=rest.alpha, beta=rest.beta, addend=rest.c)
    return total, remaining, rest.unrounded(total, compute).reshape(problem.shape)


def _exact_epilogue(problem: Problem, total: np.ndarray) -> np.ndarray:
    values = problem.alpha * total.astype(np.float64)
    if scaling := problem.scaling:
        values = values * scaling.outer[0] * scaling.outer[1]
    if problem.addend is not None and problem.beta:
        values = values + problem.beta * problem.addend.astype(np.float64)
    if scaling and scaling.result is not None:
        values = values * scaling.result
    return activate(values, problem.activation, problem.reserve).reshape(problem.shape)


def _pieces(schedule: Schedule, length: int) -> list[Piece]:
    splits = (np.arange(length)[ks] for ks in split_positions(schedule, length))
    every = schedule.promote_every or max(length, 1)
    return [Piece(ks[k : k + every]) for ks in splits for k in range(0, len(ks), every)]
