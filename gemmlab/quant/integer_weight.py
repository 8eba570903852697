"""An integer weight matrix in the one plain form that codecs and kernels work on."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from gemmlab.errors import InputError
from gemmlab.formats.off_thread import to_float32
from gemmlab.formats.records import Format, get_format
from gemmlab.formats.tensors import to_tensor
from gemmlab.quant.quantized import Quantized

INTEGER_BITS = {"int4": 4, "int8": 8}


@dataclass(frozen=True)
class IntegerWeight:
    """w[n, k] = (codes[n, k] - zeros[n, g]) × scales[n, g], with g = groups[k].

    Codes are signed int8, zeros int16 and scales float32. Without a `group_index`, groups are runs
    of `group_size`.
    """

    bits: int
    codes: np.ndarray
    zeros: np.ndarray
    scales: np.ndarray
    scale_format: Format
    group_size: int
    group_index: np.ndarray | None = None

    @classmethod
    def of(cls, weight: object) -> "IntegerWeight":
        """A private copy of a Quantized matrix of shape (out, in)."""
        if not isinstance(weight, Quantized) or weight.format not in INTEGER_BITS:
            found = weight.format if isinstance(weight, Quantized) else type(weight).__name__
            raise InputError(
                f"the weight must be int4 or int8, from gl.quantize, gl.unpack or "
                f"gl.load_quantized; got {found}"
            )
        if len(weight.shape) != 2 or (weight.block and weight.block[0] != 1):
            raise InputError(
                f"the weight must be a matrix (out, in) whose groups run along `in`, but has the "
                f"shape {weight.shape} and blocks of {weight.block}: use .T if it is (in, out)"
            )
        rows, length = weight.shape
        shape = tuple(weight.scale.shape) if weight.block else (rows, 1)
        zeros = 0 if weight.zero_point is None else weight.zero_point.numpy()
        return cls(
            INTEGER_BITS[weight.format],
            weight.codes.numpy().copy(),
            np.broadcast_to(zeros, shape).astype(np.int16),
            np.broadcast_to(to_float32(weight.scale), shape).copy(),
            get_format(weight.scale.dtype),
            weight.block[1] if weight.block else max(length, 1),
            None if weight.group_index is None else weight.group_index.numpy().copy(),
        )

    def quantized(self) -> Quantized:
        return Quantized(
            torch.from_numpy(np.ascontiguousarray(self.codes)),
            to_tensor(self.scales, self.scale_format),
            f"int{self.bits}",
            (1, self.group_size),
            zero_point=torch.from_numpy(np.ascontiguousarray(self.zeros))
            if self.zeros.any()
            else None,
            group_index=None if self.group_index is None else torch.from_numpy(self.group_index),
        )

    @property
    def format_name(self) -> str:
        return f"int{self.bits}"

    @property
    def groups(self) -> np.ndarray:
        runs = np.arange(self.codes.shape[1]) // self.group_size
        return runs if self.group_index is None else self.group_index

    def rows(self, rows: slice | np.ndarray) -> "IntegerWeight":
        return replace(
            self, codes=self.codes[rows], zeros=self.zeros[rows], scales=self.scales[rows]
        )

    def centred_codes(self) -> np.ndarray:
        """code - zero point, as float32."""
        centred = self.codes.astype(np.float32)
        if self.zeros.any():
            centred -= np.take(self.zeros, self.groups, axis=1)
        return centred

    def exact(self) -> np.ndarray:
        """The values, in float32 where that is sure to hold them."""
        carrier = np.float32 if self.scale_format.name == "float16" else np.float64
        with np.errstate(invalid="ignore"):
            return self.centred_codes() * np.take(self.scales.astype(carrier), self.groups, axis=1)
