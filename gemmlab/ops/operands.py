"""Turn what the caller passed into operands, numbers and flags."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from gemmlab.compiling import run_ranges
from gemmlab.engines.cpu.dots import LATE_COPIES, LateCopy
from gemmlab.errors import InputError, RefusedError, warn
from gemmlab.formats.records import FLOAT32, FLOAT64, INT8, Format, product_format, storage_format
from gemmlab.formats.rounding import require_subnormals, round_array
from gemmlab.formats.tensors import (
    STORED_FORMATS,
    read_values,
    require_dense,
    require_room_to_copy,
    stored_view,
    type_name,
    without_repeats,
)
from gemmlab.kinds.problem import Layout, Operand, Problem
from gemmlab.kinds.product import MatrixProduct

_IS_BORROWING: ContextVar[bool] = ContextVar("is borrowing", default=False)
_SMALL = 1 << 20  # bytes
_WORTH_KEEPING = range(1 << 22, (1 << 27) + 1)  # bytes
_SPARE: deque[np.ndarray] = deque(maxlen=1)


@contextmanager
def borrowing() -> Iterator[None]:
    """Make no private copies, for a caller who drops each Result before its operands change."""
    token = _IS_BORROWING.set(True)
    try:
        yield
    finally:
        _IS_BORROWING.reset(token)


@contextmanager
def copying_late() -> Iterator[list[LateCopy]]:
    """A large second factor is borrowed in the block, so that the engine may copy it as it reads.

    The caller must then keep the problem that `with_own_weight` gives, and no other.
    """
    late: list[LateCopy] = []
    token = LATE_COPIES.set(late)
    try:
        yield late
    finally:
        LATE_COPIES.reset(token)


def with_own_weight(problem: Problem, late: list[LateCopy]) -> Problem:
    """The problem, with a private copy of the weight that it borrowed."""
    for copy in late:
        assert isinstance(problem, MatrixProduct)
        assert np.may_share_memory(copy.source, problem.b.values)
        own = copy.target if copy.is_made else _filled(copy.target, copy.source)
        weight = as_strided(own, problem.b.values.shape, problem.b.values.strides)
        problem = problem.with_values(problem.a.values, weight)
    return problem


def read_operand(x: Any, name: str, fmt: Format | None, as_stored: bool = False) -> Operand:
    """`x` cast to `fmt`, or in its own type. A list's own type is float32, as in torch.

    With `as_stored`, a tensor that needs no cast is not widened, and may give its format's words.
    """
    require_subnormals()
    if as_stored and (own := _stored_format(x, name)) and own == storage_format(fmt or own):
        return Operand(_read_stored(x, name), fmt or own, _layout(x))
    is_narrowed = type_name(x) == FLOAT64.name and fmt and fmt != FLOAT64 and not fmt.is_integer
    values, own = read_values(x, name, copy=not is_narrowed)  # narrowing makes a copy
    fmt = INT8 if fmt is None and type_name(x) == INT8.name else fmt
    if fmt and fmt.is_integer:
        return _read_integers(values, name, fmt)
    if fmt is None and own is None and hasattr(x, "dtype"):
        raise InputError(
            f"{name} has the type {x.dtype}, and the only integer product is int8 by int8: pass "
            "dtype= to cast it to a float format"
        )
    fmt = fmt or own or FLOAT32
    if own == storage_format(fmt):
        return Operand(values, fmt, _layout(x))

    source, target = without_repeats(values), storage_format(fmt)
    stored = round_array(source, target)
    overflowed = 0
    largest = np.float64(target.max_value)  # which the source's own type may not hold
    amax = max(-float(source.min()), float(source.max())) if source.size else 0.0
    is_subnormal = target.needs_scale and 0 < amax < 2.0**target.min_exponent
    if is_subnormal and 2 * np.count_nonzero(stored) < np.count_nonzero(source):
        warn(
            f"most values of {name} underflow to zero in {target.name}, whose least is "
            f"{target.min_value:g}: scale them first. Errors are measured after this cast"
        )
    if not amax <= largest:
        lost = ~np.isfinite(stored) if target.has_nan else np.abs(source) > largest
        overflowed = int((lost & np.isfinite(source)).sum())
    if overflowed:
        warn(
            f"{overflowed} values of {name} overflow {target.name}, whose largest is "
            f"{target.max_value:g}: scale them first, or use gl.cast(..., overflow='saturate')"
        )
    cast_from = own.name if own else str(getattr(x, "dtype", "list")).removeprefix("torch.")
    return Operand(np.broadcast_to(stored, values.shape), fmt, None, cast_from, overflowed)


def _read_integers(values: np.ndarray, name: str, fmt: Format) -> Operand:
    least, most = -fmt.max_value - 1, fmt.max_value
    if not ((values == np.rint(values)) & (values >= least) & (values <= most)).all():
        raise InputError(
            f"{name} must hold whole numbers from {least} to {most} to be {fmt.name}: use "
            "gl.quantize to scale it"
        )
    return Operand(values.astype(fmt.carrier) + 0, fmt)


def format_pair(dtype: object) -> list[Format | None]:
    """Each factor's format, from one format, a pair of formats, or None."""
    pair = tuple(dtype) if isinstance(dtype, tuple | list) else (dtype, dtype)
    if len(pair) != 2:
        raise InputError(f"dtype is one format or a pair of them, not {dtype!r}")
    return [None if name is None else product_format(name) for name in pair]


def read_factors(
    a: object,
    b: object,
    dtype: object,
    names: tuple[str, str] = ("a", "b"),
    as_stored: bool = False,
) -> tuple[Operand, Operand]:
    formats = format_pair(dtype)
    first = read_operand(a, names[0], formats[0], as_stored)
    second = read_operand(b, names[1], formats[1], as_stored)
    if first.format != second.format and not all(
        x.format.is_code or x.format.is_custom for x in (first, second)
    ):
        raise RefusedError(
            f"{names[0]} is {first.format.name} and {names[1]} is {second.format.name}, but only "
            "float formats of 8 bits or fewer can be mixed: pass dtype= to cast both"
        )
    return first, second


def read_scalar(x: object, name: str) -> float:
    if isinstance(x, int | float) and abs(x) < 2**53:
        return float(x)
    values, _ = read_values(x, name)
    if values.size != 1 or not math.isfinite(values.item()):
        raise InputError(f"{name} must be one finite number, not {x!r}")
    return float(values.item())


def read_flag(x: object, name: str) -> bool:
    if not isinstance(x, bool | np.bool_):
        raise InputError(f"{name} is True or False, not {x!r}")
    return bool(x)


def read_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number from 1 up, not {value!r}")
    return int(value)


def transposed(operand: Operand, name: str) -> Operand:
    if operand.values.ndim < 2:
        raise InputError(f"{name} has the shape {operand.values.shape}, so it has no transpose")
    return operand.transposed()


def _layout(x: object) -> Layout | None:
    if not isinstance(x, torch.Tensor):
        return None
    return Layout(tuple(x.stride()), int(x.storage_offset()) % (256 // x.element_size()))


def _stored_format(x: object, name: str) -> Format | None:
    """The format of a plain tensor that `_read_stored` takes; None for anything else."""
    if not isinstance(x, torch.Tensor) or type(x) not in (torch.Tensor, torch.nn.Parameter):
        return None
    require_dense(x, name)
    return STORED_FORMATS.get(x.dtype) if x.data_ptr() else None


def _read_stored(x: torch.Tensor, name: str) -> np.ndarray:
    """A private copy, since a Result computes its reference only when it is asked."""
    view = stored_view(x)
    if _IS_BORROWING.get():
        return view
    if 0 in view.strides:
        return np.broadcast_to(_copy(without_repeats(view), name), view.shape)
    is_weight = name in ("b", "w") and x.dtype == torch.bfloat16 and view.ndim == 2
    is_large = view.flags.forc and view.nbytes >= _WORTH_KEEPING.start
    if is_weight and is_large and (late := LATE_COPIES.get()) is not None:
        late.append(LateCopy(view, _empty_like(view, name)))
        return view
    return _copy(view, name)


def _copy(x: np.ndarray, name: str) -> np.ndarray:
    return x.copy("K") if x.nbytes < _SMALL else _filled(_empty_like(x, name), x)


def _filled(copy: np.ndarray, x: np.ndarray) -> np.ndarray:
    outermost = np.argmax(np.multiply(x.strides, np.greater(x.shape, 1)))
    source, target = (np.moveaxis(array, outermost, 0) for array in (x, copy))
    run_ranges(lambda i, j: np.copyto(target[i:j], source[i:j]), len(source), 2 * x.nbytes)
    return copy


def _empty_like(x: np.ndarray, name: str) -> np.ndarray:
    """A large one starts on a cache line, in the memory of the last such array that was dropped.

    The system clears fresh pages, which takes as long as multiplying one row by a weight in them.
    """
    require_room_to_copy(name, x.size, x.itemsize)
    if x.nbytes < _WORTH_KEEPING.start:
        return np.empty_like(x)
    strides, memory = np.empty_like(x).strides, np.empty(x.nbytes + 64, np.uint8)
    with suppress(IndexError):
        if (spare := _SPARE.pop()).nbytes == memory.nbytes:
            memory = spare
    # Every view of the owner keeps it alive.
    owner = np.frombuffer(memory.data, x.dtype, x.size, -memory.ctypes.data % 64)
    if x.nbytes in _WORTH_KEEPING:
        weakref.finalize(owner, _SPARE.append, memory)
    return np.ndarray(x.shape, x.dtype, owner, strides=strides)
