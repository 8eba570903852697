"""Turn what the caller passed into operands, scalars and formats."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gemmlab.backends.choice import AnyDevice
from gemmlab.devices.device import Device
from gemmlab.errors import InputError, RefusedError, warn
from gemmlab.formats.records import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    INT8,
    INT32,
    Format,
    get_format,
    product_format,
    storage_format,
)
from gemmlab.formats.rounding import require_subnormals, round_array
from gemmlab.formats.tensors import read_values, type_name, without_repeats
from gemmlab.ops.stored import read_stored, stored_format
from gemmlab.program.operand import Layout, Operand


def read_operand(x: Any, name: str, fmt: Format | None, as_stored: bool = False) -> Operand:
    """`x` cast to `fmt`, or in its own type. A list's own type is float32, as in torch.

    With `as_stored`, a tensor that needs no cast is not widened, and may give its format's words.
    """
    require_subnormals()
    if as_stored and (own := stored_format(x, name)) and own == storage_format(fmt or own):
        return Operand(read_stored(x, name), fmt or own, _layout(x))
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
    if target.bits <= 8 and 0 < amax < 2.0**target.min_exponent and (stored != source).any():
        warn(
            f"every value of {name} underflows {target.name}, whose least normal number is "
            f"{2.0**target.min_exponent:g}: scale them first. Errors are measured after this cast"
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
    if first.format != second.format and not (_can_mix(first.format) and _can_mix(second.format)):
        raise RefusedError(
            f"{names[0]} is {first.format.name} and {names[1]} is {second.format.name}, but only "
            "float formats of 8 bits or fewer can be mixed: pass dtype= to cast both"
        )
    return first, second


def _can_mix(fmt: Format) -> bool:
    return fmt.bits <= 8 and not fmt.is_integer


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


def transposed(operand: Operand, name: str) -> Operand:
    """The same memory, with its last two axes swapped."""
    if operand.values.ndim < 2:
        raise InputError(f"{name} has the shape {operand.values.shape}, so it has no transpose")
    layout = operand.layout
    if layout:
        *batch, down, across = layout.strides
        layout = layout._replace(strides=(*batch, across, down))
    return replace(operand, values=operand.values.swapaxes(-1, -2), layout=layout)


def output_format(operand: Format, out_dtype: object, has_library: bool = True) -> Format:
    """torch's rule: the operands' type, or a wider one where the library offers it."""
    default = INT32 if operand == INT8 else operand if operand.in_torch else FLOAT32
    if out_dtype is None:
        return default
    valid = [default.name, "float32"] if operand.bits == 16 else [default.name]
    if operand.bits <= 8:
        eight_bit = [f.name for f in FORMATS.values() if f.bits == 8 and f.has_zero]
        valid = ["float32", "bfloat16", "float16", *eight_bit]
    if operand == INT8:
        valid = [INT32.name, "float32", "bfloat16", "float16"]  # the last three need scales
    elif not has_library and operand != FLOAT64:
        valid = [name for name, fmt in FORMATS.items() if fmt.in_torch and fmt.has_zero][1:]
    output = storage_format(product_format(out_dtype))
    if output.name not in valid:
        raise RefusedError(
            f"{operand.name} operands cannot give a {output.name} output. "
            f"Choose from {', '.join(valid)}"
        )
    return output


def accumulator_format(
    operand: Format, output: Format, accumulate: object, device: AnyDevice
) -> Format:
    """float32 or float64, or float16 from float16 into float16 by request or by default."""
    wide = {FLOAT64: FLOAT64, INT8: INT32}.get(operand, FLOAT32)
    all_half = operand == output == FLOAT16
    if accumulate is None:
        if all_half and isinstance(device, Device):
            return get_format(device.profile.library.float16_accumulator)
        return wide
    wanted = product_format(accumulate)
    if wanted != wide and not (all_half and wanted == FLOAT16):
        raise RefusedError(
            f"libraries accumulate {operand.name} into {output.name} in {wide.name}, not in "
            f"{wanted.name}; float16 accumulation needs float16 operands and output"
        )
    return wanted


def _layout(x: object) -> Layout | None:
    if not isinstance(x, torch.Tensor):
        return None
    return Layout(tuple(x.stride()), int(x.storage_offset()) % (256 // x.element_size()))
