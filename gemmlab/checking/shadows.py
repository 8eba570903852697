"""Keep a float64 shadow behind the memory of each tensor that a function handles.

The function sees ordinary tensors of the types that it expects, while its operators read and write
the shadows. A view has the same view of its base's shadow, so aliases need nothing more.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from gemmlab.checking.steps import is_code, is_float, widened


@dataclass
class Shadow:
    """`noise` is the relative error that the values have had, and 0 if they are exact.

    `is_narrow` says that they depend on 16-bit or 8-bit values, and `code` is the FP8 type of which
    they are a scaled copy.
    """

    values: Tensor
    noise: float = 0.0
    is_narrow: bool = False
    code: torch.dtype | None = None


class Shadows:
    """A shadow ends with its tensor's memory. `made` holds the memory that this run has made."""

    def __init__(self) -> None:
        self.made: WeakSet[Any] = WeakSet()
        self._shadows: WeakKeyDictionary[Any, Shadow] = WeakKeyDictionary()

    @property
    def nbytes(self) -> int:
        return sum(x.values.nbytes for x in self._shadows.values())

    def forget(self, x: Tensor) -> None:
        self._shadows.pop(x.untyped_storage(), None)

    def of(self, x: Tensor) -> Shadow:
        storage, dtype = x.untyped_storage(), x.dtype.to_real()
        shadow = self._shadows.get(storage)
        if shadow is None or shadow.values.numel() != storage.nbytes() // dtype.itemsize:
            values = x.new_empty(0, dtype=dtype).set_(storage)
            values = values.clone() if dtype == torch.float64 else widened(values)
            shadow = Shadow(values, 0.0, dtype.itemsize < 4, dtype if is_code(dtype) else None)
            self._shadows[storage] = shadow
        return shadow

    def wide(self, x: Tensor) -> Tensor:
        """The same view of the shadow."""
        if not is_float(x.dtype):
            return x
        values = self.of(x).values
        values = values.view(torch.complex128) if x.is_complex() else values
        values = values.as_strided(x.shape, x.stride(), x.storage_offset())
        return values.conj() if x.is_conj() else -values if x.is_neg() else values

    def stored(self, values: Tensor, dtype: torch.dtype, made: Shadow) -> Tensor:
        """A tensor of the function's own type, with these values as its shadow."""
        if is_float(values.dtype) and is_float(dtype):
            dtype = dtype.to_real()
            if values.is_complex():
                dtype = torch.complex128 if dtype == torch.float64 else torch.complex64
            x = values.to(dtype, copy=True)
            is_whole = values.untyped_storage().nbytes() == values.nbytes
            if x.stride() != values.stride() or not is_whole:
                values = torch.empty_like(x, dtype=values.dtype).copy_(values)
            flat = values.as_strided([x.numel()], [1])
            flat = flat.view(torch.float64) if x.is_complex() else flat.double()
            self._shadows[x.untyped_storage()] = Shadow(flat, made.noise, made.is_narrow, made.code)
            values = x
        self.made.add(values.untyped_storage())
        return values

    def write(self, x: Tensor, values: Tensor, made: Shadow) -> None:
        """Bring a tensor up to date with what an operator wrote in its place."""
        if not is_float(x.dtype):
            self.forget(x)  # it may be a float's bits
            return
        if x.shape != values.shape:  # as out= may do
            self.wide(x.resize_(values.shape)).copy_(values)
        shadow = self.of(x.copy_(values))
        shadow.noise, shadow.is_narrow, shadow.code = made.noise, made.is_narrow, made.code

    def restore(self, x: Tensor, values: Tensor) -> None:
        if x.shape == values.shape:
            x.data.copy_(values)
        self.forget(x)
