"""Exact conversion between what users pass, NumPy carrier arrays and torch tensors."""

from typing import Any

import numpy as np
import torch

from gemmlab.errors import InputError, first_line
from gemmlab.formats.off_thread import converted
from gemmlab.formats.records import FLOAT32, FLOAT64, FORMATS, Format
from gemmlab.limits import require_room

_INTEGER_TYPES = (
    torch.bool, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.uint8, torch.uint16, torch.uint32, torch.uint64,
)  # fmt: skip


def read_values(x: object, name: str, *, copy: bool = True) -> tuple[np.ndarray, Format | None]:
    """A private, exact float32 or float64 copy of `x`, and the format that `x` was stored in.

    Lists and integer arrays have no format. An axis of stride 0 is copied once and stays a view.
    Without `copy`, the values may share an array's memory.
    """
    if isinstance(x, torch.Tensor):
        return _read_tensor(x, name)
    if hasattr(x, "dequantize"):
        raise InputError(
            f"{name} is quantised: use scaled_mm, dequant_matmul or {name}.dequantize()"
        )
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise InputError(f"{name} has masked elements: fill them first, as with {name}.filled(0)")
    try:
        array = np.asarray(x)
    except MemoryError as error:
        raise InputError(f"{name} does not fit in memory: {first_line(error)}") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not a rectangular array: {first_line(error)}") from None
    fmt = FORMATS.get(array.dtype.name)
    stored = without_repeats(array)
    require_room_to_copy(name, stored.size, 8)
    with np.errstate(invalid="ignore"):
        values = stored.astype(fmt.carrier, copy=copy) if fmt else _exact_float64(stored, name)
    typed = isinstance(x, np.generic) or hasattr(x, "__array__")
    return np.broadcast_to(values, array.shape), fmt if typed else None


def type_name(x: object) -> str:
    """Such as "int8"; empty for a list or a number."""
    return str(getattr(x, "dtype", "")).removeprefix("torch.")


def require_dense(x: torch.Tensor, name: str) -> None:
    if x.is_meta or torch.nn.parameter.is_lazy(x):
        raise InputError(f"{name} must be a dense tensor that holds its values, and it holds none")
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise InputError(
            f"{name} must be a dense tensor that holds its values, not a sparse, nested or "
            "quantised one"
        )


def require_room_to_copy(name: str, count: int, bytes_each: int) -> None:
    what = f"converting the {count} values of {name}"
    require_room(what, bytes_each * count, 0, f"Pass a part of {name}")


def without_repeats(x: np.ndarray) -> np.ndarray:
    """A view in which every axis of stride 0 has length 1."""
    return x[(*(slice(1) if stride == 0 else slice(None) for stride in x.strides), ...)]


def torch_dtype(fmt: Format) -> torch.dtype:
    """The dtype of tensors that hold `fmt`."""
    return getattr(torch, fmt.name if fmt.in_torch else FLOAT32.name)


def to_tensor(values: np.ndarray, fmt: Format) -> torch.Tensor:
    """A tensor of values that already belong to `fmt`. NaN is 0x7F…F, if `fmt` has several."""
    values, dtype = np.asarray(values, fmt.carrier, "C"), torch_dtype(fmt)
    tensor = torch.from_numpy(values if values.flags.writeable else values.copy())
    if tensor.dtype != dtype:
        tensor = converted(tensor, dtype)
    if fmt.has_nan and fmt.has_negative_zero and np.count_nonzero(nan := np.isnan(values)):
        words = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
        np.copyto(words, np.iinfo(words.dtype).max, where=nan)
    return tensor


def _read_tensor(x: torch.Tensor, name: str) -> tuple[np.ndarray, Format | None]:
    require_dense(x, name)
    fmt = FORMATS.get(str(x.dtype).removeprefix("torch."))
    index: Any = (*(slice(1) if stride == 0 else slice(None) for stride in x.stride()), ...)
    stored = x.detach()[index].cpu().resolve_neg()
    require_room_to_copy(name, stored.numel(), 4 if fmt and fmt != FLOAT64 else 8)
    if fmt:
        values = converted(stored, torch.float64 if fmt == FLOAT64 else torch.float32).numpy()
    elif x.dtype not in _INTEGER_TYPES:
        raise _unusable(name, x.dtype)
    else:
        values = _exact_float64(stored.numpy(), name)
    return np.broadcast_to(values, tuple(x.shape)), fmt


def _exact_float64(x: np.ndarray, name: str) -> np.ndarray:
    if x.dtype.kind not in "biuf" or x.dtype.type.__module__ != "numpy":
        raise _unusable(name, x.dtype)
    values = x.astype(np.float64)
    if not np.array_equal(values.astype(x.dtype), x, equal_nan=x.dtype.kind == "f"):
        raise InputError(
            f"{name} holds {x.dtype} values that float64 cannot hold exactly: round them first"
        )
    return values


def _unusable(name: str, dtype: object) -> InputError:
    return InputError(
        f"{name} must be an array of real numbers, but has the type {dtype}: "
        f"use integers or one of {', '.join(FORMATS)}"
    )
