"""Kernels in which each lane reads bfloat16 lines of its own, straight from their words.

Nothing is packed, so they suit scattered outputs, and a product of very few rows. They take only
*ordinary* lines, whose every value is zero, or from 2**LOWEST up to below 2**HIGHEST; less for
a rule whose narrow form needs that. No rule changes such values as it reads them. A lane whose
narrow form fails gives NaN.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import or_
from typing import Any

import numpy as np
from llvmlite import ir

from gemmlab.compiling import run_ranges
from gemmlab.engines.cpu.machine_code import Kernel, finished, new_function, register_width
from gemmlab.engines.cpu.vectors import WIDTH, Vectors, prefetch, shuffled, transposed_in_fours
from gemmlab.formats.records import BFLOAT16, FLOAT32, Format
from gemmlab.units.lanes import F32, I16, I32, Lanes, where
from gemmlab.units.unit import NarrowRange, Unit

STEP = 16  # positions along K that are read at once
LOWEST, HIGHEST = -50, 27

_WORD = ir.IntType(64)
_BIAS = 127


@dataclass
class Step:
    """STEP positions of each lane's two lines, two to a word. It is the `Block` that a rule reads.

    `index` counts the lanes of all the steps before it in the call. The block begins at `start`.
    """

    a: list[Lanes]
    b: list[Lanes]
    c: Lanes
    index: ir.Value
    failures: list[Lanes]
    start: int = 0

    def factors(self, k: int) -> tuple[Lanes, Lanes]:
        pair, is_high = divmod(self.start + k, 2)
        a, b = (x[pair] & -(1 << 16) if is_high else x[pair] << 16 for x in (self.a, self.b))
        return a.view(F32), b.view(F32)

    def largest_exponent(self, ks: Sequence[int], least: int) -> Lanes:
        """Zero's exponent field is 0, so its sum with an ordinary one is below 2·LOWEST."""
        masks: dict[int, int] = {}
        for pair, half in (divmod(self.start + k, 2) for k in ks):
            masks[pair] = masks.get(pair, 0) | 0x7F80 << 16 * half
        sums = [_halves((self.a[i] & mask) + (self.b[i] & mask)) for i, mask in masks.items()]
        both = _words(reduce(_larger, sums))
        top = ((both >> 16).at_least(both & 0xFFFF) >> 7) - 2 * _BIAS
        if least >= 2 * LOWEST:
            return top.at_least(least)
        return where(top > 2 * LOWEST - 1, top, least)

    def accumulator(self) -> Lanes:
        return self.c

    def next_pass(self, *values: Lanes) -> list[Lanes]:
        return list(values)

    def flag_overflow(self, value: Lanes) -> None:
        self.failures.append(value)


@dataclass
class LateCopy:
    """A copy of a weight's words, which `against_all` makes at no cost if it reads just those.

    The target starts on a cache line.
    """

    source: np.ndarray
    target: np.ndarray
    is_made: bool = False

    def is_of(self, lines: np.ndarray) -> bool:
        is_whole = lines.ctypes.data == self.source.ctypes.data and lines.size == self.source.size
        return is_whole and lines.flags.c_contiguous and len(lines) % WIDTH == 0


LATE_COPIES: ContextVar[list[LateCopy] | None] = ContextVar("late copies", default=None)


def fits(unit: Unit, formats: tuple[Format, Format]) -> bool:
    """Whether these kernels run the unit. They are for the costly rules, which have a bound."""
    is_plain = unit.accumulator == FLOAT32 and not unit.scale_format and STEP % unit.stride == 0
    return is_plain and unit.rule.error_bound is not None and formats == (BFLOAT16, BFLOAT16)


@cache
def narrow_powers(unit: Unit) -> tuple[int, int] | None:
    """The powers of two that bound its ordinary values, if its narrow form covers those."""
    limits = unit.forms.narrow_range(unit, (BFLOAT16, BFLOAT16)) or NarrowRange()
    for low, high in (LOWEST, HIGHEST), (-36, 14):
        if limits.lowest <= 2 * low and 2 * high <= min(limits.highest, 2 * low + limits.spread):
            return low, high
    return None


def can_read(lines: np.ndarray) -> bool:
    """The kernels take words as (line, k), with each line contiguous and of whole steps."""
    return lines.dtype == np.uint16 and lines.strides[1] == 2 and lines.shape[1] % STEP == 0


def against_all(unit: Unit, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The unit's sum of each line of a with each of b. It is NaN unless both are ordinary."""
    out = np.empty((len(a), len(b) + WIDTH), np.float32)
    copy = next((x for x in LATE_COPIES.get() or () if x.is_of(b)), None)
    kernels = [_unit_kernel(unit, False, bool(copy) and not row) for row in range(len(a))]

    def task(first: int, last: int) -> None:
        some = b[first * WIDTH : last * WIDTH]
        target = copy.target.ravel("K")[first * WIDTH * b.shape[1] :] if copy else None
        for row, kernel in enumerate(kernels):
            run(kernel, a[row], some, len(some), out[row, first * WIDTH :], target)

    run_ranges(task, -(-len(b) // WIDTH), 2 * len(a) * b.size)
    if copy:
        copy.is_made = True
    return out[:, : len(b)]


def in_pairs(unit: Unit, a: np.ndarray, b: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The unit's sum of a[i] with b[j] for each column (i, j) of `pairs`. Both must be ordinary."""
    count, pairs = pairs.shape[1], np.ascontiguousarray(pairs, np.int64)
    out = np.empty(count + WIDTH, np.float32)
    run(_unit_kernel(unit, True), a, b, count, out, pairs)
    return out[:count]


def run(
    kernel: Kernel, a: Any, b: np.ndarray, count: int, out: np.ndarray, extra: Any = None
) -> None:
    """Call a `line_kernel` for `count` lanes. It fills `out` up to a whole vector."""
    assert can_read(b)
    lines = a.ctypes.data, a.strides[0], b.ctypes.data, b.strides[0]
    more = 0 if extra is None else extra.ctypes.data
    kernel(*lines, count, b.shape[1] // STEP, out.ctypes.data, more)


@cache
def _unit_kernel(unit: Unit, is_paired: bool, copies: bool = False) -> Kernel:
    narrow = narrow_powers(unit) is not None

    def advance(step: Step, _: ir.Value) -> Lanes:
        c = step.c
        if narrow:  # which need not take so small an accumulator
            step.flag_overflow(((abs(c) > 0) & (abs(c) < 4.0**LOWEST)).to(I32))
        for start in range(0, STEP, unit.stride):
            c = unit.forms.emit(unit, replace(step, c=c, start=start), narrow)
        return c

    return line_kernel(unit, advance, is_paired, copies)


def line_kernel(
    unit: Unit,
    advance: Callable[[Step, ir.Value], Lanes],
    is_paired: bool = False,
    copies: bool = False,
) -> Kernel:
    """Compile the loops around `advance(step, extra)`, which gives the next accumulators.

    Lane i has a's one line and b's line i, and checks that they are ordinary. If `is_paired`, it
    has the two lines that column i of `extra` names, and trusts them. Spare lanes repeat the last.
    One that `copies` takes whole vectors of adjacent lines of b, and writes them to `extra`.
    """
    builder = new_function("lines", 8)
    a, a_stride, b, b_stride, count, steps, out, extra = builder.function.args
    vectors = Vectors(builder, register_width())
    width, pointer = vectors.width, vectors.pointer
    low, high, failed = (vectors.room() for _ in range(3))

    def start_of(lane: ir.Value, side: int) -> ir.Value:
        last = builder.sub(count, _WORD(1))
        line = builder.select(builder.icmp_signed("<", lane, last), lane, last)
        if is_paired:
            entry = builder.add(line, count) if side else line
            line = builder.load(builder.gep(builder.inttoptr(extra, _WORD.as_pointer()), [entry]))
        return builder.add((a, b)[side], builder.mul(line, (a_stride, b_stride)[side]))

    with vectors.loop(count, width) as first:
        lanes = [builder.add(first, _WORD(lane)) for lane in range(width)]
        a_lines = [start_of(lane, 0) for lane in lanes if is_paired]
        b_lines = [start_of(lane, 1) for lane in lanes]
        target = pointer(out, builder.mul(first, _WORD(4)))
        for room, value in ((low, -1), (high, 0), (failed, 0), (target, 0)):
            vectors.store(vectors.constant(value, I32), room)

        with vectors.loop(steps) as number:
            at = builder.mul(number, _WORD(2 * STEP))
            right = _read(vectors, b_lines, at)
            if is_paired:
                left = _read(vectors, a_lines, at)
                for ahead in (1, 2):  # the next pairs most often have the next lines of a
                    prefetch(builder, pointer(a_lines[-1], *[a_stride] * ahead, at))
            else:
                left = [vectors.spread(pointer(a, at, 4 * i), I32) for i in range(STEP // 2)]
                sizes = [_halves(x & 0x7FFF7FFF) for x in left + right]
                below = [x - 1 for x in sizes]  # in which zero wraps round
                vectors.store(reduce(_smaller, below, _halves(vectors.load(low, I32))), low)
                vectors.store(reduce(_larger, sizes, _halves(vectors.load(high, I32))), high)
                share = builder.mul(at, _WORD(width))  # of the next lanes' lines, read in order
                for offset in range(0, 2 * STEP * width, 64):
                    prefetch(builder, pointer(b_lines[-1], b_stride, share, offset))
                for offset in range(0, 2 * STEP * width * copies, 4 * width):
                    place = builder.mul(first, b_stride), share, offset
                    vectors.stream(vectors.load(pointer(b, *place), I32), pointer(extra, *place))
            index = builder.add(builder.mul(first, steps), builder.mul(number, _WORD(width)))
            step = Step(left, right, vectors.load(target, F32), index, [vectors.load(failed, I32)])
            vectors.store(advance(step, extra), target)
            vectors.store(reduce(or_, step.failures), failed)

        least, most = (_halves(vectors.load(room, I32)) for room in (low, high))
        # Clamping moves a half only if it is outside the range.
        ends = [(power + _BIAS << 7) - 1 for power in narrow_powers(unit) or (LOWEST, HIGHEST)]
        outside = least ^ _larger(least, least.like(ends[0]))
        outside |= most ^ _smaller(most, most.like(ends[1]))
        is_sound = _words(outside).equals(0) & (vectors.load(failed, I32) > -1)
        vectors.store(where(is_sound, vectors.load(target, F32), math.nan), target)
    if copies:
        builder.fence("seq_cst")
    return finished(builder)


def _read(vectors: Vectors, lines: list[ir.Value], at: ir.Value) -> list[Lanes]:
    """Eight words of each lane's line, as a vector for each word."""
    width, words = vectors.width, []
    rows = [Vectors(vectors.builder, 8).load(vectors.pointer(line, at), I32) for line in lines]
    if width == 16:
        rows = [shuffled(rows[i], rows[i + 8], range(16)) for i in range(8)]
    for half in (0, 4):
        order = [i & -8 | half | i % 4 | i // 4 % 2 * width for i in range(width)]
        words += transposed_in_fours([shuffled(rows[i], rows[i + 4], order) for i in range(4)])
    return words


def _halves(words: Lanes) -> Lanes:
    vectors: Any = words.emitter
    return Vectors(vectors.builder, 2 * vectors.width).apply("view", I16, words)


def _words(halves: Lanes) -> Lanes:
    vectors: Any = halves.emitter
    return Vectors(vectors.builder, vectors.width // 2).apply("view", I32, halves)


def _larger(x: Lanes, y: Lanes) -> Lanes:
    return x.emitter.apply("umax", x.kind, x, y)


def _smaller(x: Lanes, y: Lanes) -> Lanes:
    return x.emitter.apply("umin", x.kind, x, y)
