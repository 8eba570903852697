"""The small vector language that the fast forms of the rules are written in.

Arithmetic on `Lanes` computes nothing: it has an engine emit one instruction for many outputs. So a
rule reads like array code, and is vectorised by construction. Every instruction is strict IEEE 754
or plain integer arithmetic, and no engine may change a bit of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Kind(NamedTuple):
    is_float: bool
    bits: int


BOOL, I8, I16, I32, I64 = (Kind(False, bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = Kind(True, 32), Kind(True, 64)


class Emitter(Protocol):
    """An engine's code generator. Operations have LLVM's names, but for "convert" and "view"."""

    def constant(self, number: float, kind: Kind) -> Lanes: ...

    def apply(self, operation: str, kind: Kind, *operands: Lanes) -> Lanes: ...


def _operator(operation: str, kind: Kind | None = None) -> Callable[[Lanes, Lanes | float], Lanes]:
    def method(self: Lanes, other: Lanes | float) -> Lanes:
        return self.emitter.apply(operation, kind or self.kind, self, self.like(other))

    return method


@dataclass(frozen=True, eq=False)
class Lanes:
    """One number of one kind for each output. Python numbers mix with it as constants."""

    emitter: Emitter
    kind: Kind
    value: Any  # the engine's own

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __gt__, equals = _operator("<", BOOL), _operator(">", BOOL), _operator("==", BOOL)
    __lshift__ = doubled = _operator("shl")
    __rshift__ = _operator("lshr")  # zeros come in
    with_sign_of = _operator("copysign")

    def like(self, other: Lanes | float) -> Lanes:
        """`other` as lanes of this kind."""
        return other if isinstance(other, Lanes) else self.emitter.constant(other, self.kind)

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __abs__(self) -> Lanes:
        return self._apply("fabs") if self.kind.is_float else self._apply("smax", 0 - self)

    def __invert__(self) -> Lanes:
        return self ^ -1

    def trunc(self) -> Lanes:
        return self._apply("trunc")

    def floor(self) -> Lanes:
        return self._apply("floor")

    def fma(self, factor: Lanes, addend: Lanes) -> Lanes:
        return self._apply("fma", factor, addend)

    def at_least(self, other: Lanes | float) -> Lanes:
        if self.kind.is_float:
            return where(self > other, self, other)
        return self._apply("smax", other)

    def at_most(self, other: Lanes | float) -> Lanes:
        if self.kind.is_float:
            return where(self < other, self, other)
        return self._apply("smin", other)

    def halved(self, times: Lanes | int) -> Lanes:
        """Whole numbers over a power of two, rounded down."""
        return self.shifted_down(self.like(times)._apply("umin", self.kind.bits - 1))

    def shifted_down(self, times: Lanes | int) -> Lanes:
        """As `halved`, for fewer times than the kind has bits."""
        return self._apply("ashr", times)

    def exponent(self) -> Lanes:
        """Of float32 numbers, as int32: -127 for zero and subnormals, 128 for infinity and NaN."""
        return ((self.view(I32) >> 23) & 0xFF) - 127

    def to(self, kind: Kind) -> Lanes:
        """Convert the values: floats to integers toward zero, all else to nearest even."""
        return self if kind == self.kind else self.emitter.apply("convert", kind, self)

    def view(self, kind: Kind) -> Lanes:
        """The same bits as another kind."""
        return self.emitter.apply("view", kind, self)

    def _apply(self, operation: str, *others: Lanes | float) -> Lanes:
        return self.emitter.apply(operation, self.kind, self, *map(self.like, others))


class Block(Protocol):
    """The operands at each position k of one block, and the accumulators.

    A block-scaled unit finds its groups' scales at the positions that follow the block's own.
    """

    def factors(self, k: int) -> tuple[Lanes, Lanes]: ...

    def largest_exponent(self, ks: Sequence[int], least: int) -> Lanes:
        """In int32, the largest of `least` and of exp(a) + exp(b) where neither factor is zero."""

    def accumulator(self) -> Lanes: ...

    def next_pass(self, *values: Lanes) -> list[Lanes]:
        """Do all the rows up to here before going on. Only these values may be used afterwards."""

    def flag_overflow(self, value: Lanes) -> None:
        """If any of these int32 is negative, have the engine redo the work in the wide form."""


def where(mask: Lanes, yes: Lanes, no: Lanes | float) -> Lanes:
    return yes.emitter.apply("select", yes.kind, mask, yes, yes.like(no))


def power_of_two(exponent: Lanes, kind: Kind) -> Lanes:
    """2**exponent, which must be a normal number of `kind`."""
    if kind == F32:
        return ((exponent.to(I32) + 127) << 23).view(F32)
    return ((exponent.to(I32) + 1023).to(I64) << 52).view(F64)


def two_sum(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum and its exact error (Knuth)."""
    total = x + y
    y_share = total - x
    return total, (x - (total - y_share)) + (y - y_share)


def round_to_odd(high: Lanes, low: Lanes) -> Lanes:
    """high + low in float64, so that a later rounding to float32 acts as if it were the only one.

    An inexact sum is truncated (one place less where the signs differ), and its last bit is set.
    """
    word = high.view(I64)
    odd = (word - ((word ^ low.view(I64)) >> 63)) | 1
    return where(abs(low) > 0, odd.view(F64), high)
