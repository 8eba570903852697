"""Batch norm's stored statistics: read them, apply them precisely, or fold them into weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from gemmlab.errors import InputError, RefusedError, choose
from gemmlab.formats.records import FLOAT32, Format, storage_format
from gemmlab.formats.rounding import round_array
from gemmlab.ops.operands import read_operand, read_scalar
from gemmlab.program.auxiliary import Auxiliary
from gemmlab.program.operand import Operand

VECTORS = ("mean", "var", "gamma", "beta")


@dataclass(frozen=True)
class Statistics:
    """`operands` holds the VECTORS by their names, in that order."""

    operands: dict[str, Operand]
    eps: float

    def operation(self, x: Operand) -> Auxiliary:
        return Auxiliary("batch_norm", {"x": x} | self.operands, x.values.shape, {"eps": self.eps})

    def apply(self, x: np.ndarray) -> np.ndarray:
        """In float64, with the channels on axis 1."""
        mean, gain, beta = self._precise(x.ndim)
        with np.errstate(all="ignore"):
            return (x - mean) * gain + beta

    def scale(self, magnitudes: np.ndarray) -> np.ndarray:
        mean, gain, beta = map(np.abs, self._precise(magnitudes.ndim))
        with np.errstate(all="ignore"):
            return (magnitudes + mean) * gain + beta

    def fold(self, fmt: Format, bias: Operand | None) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's gain g = gamma / sqrt(var + eps), and its bias beta + (bias - mean)·g.

        A compiler folds on the host, so each operation is IEEE 754's in the statistics' type. The
        bias ends in `fmt`.
        """

        def rounded(x: np.ndarray) -> np.ndarray:
            return round_array(np.asarray(x), self.operands["mean"].format).astype(np.float64)

        mean, var, gamma, beta = (rounded(x.values) for x in self.operands.values())
        with np.errstate(all="ignore"):
            gain = rounded(gamma / rounded(np.sqrt(rounded(var + rounded(np.array(self.eps))))))
            centred = rounded((bias.values if bias else 0) - mean)
            return gain, round_array(rounded(beta + rounded(centred * gain)), fmt)

    def _precise(self, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        mean, var, gamma, beta = (
            x.values.astype(np.float64).reshape(-1, *[1] * (rank - 2))
            for x in self.operands.values()
        )
        with np.errstate(all="ignore"):
            return mean, gamma / np.sqrt(var + self.eps), beta


def read_statistics(given: object, channels: int, fmt: Format, cast: bool) -> Statistics:
    """From a torch batch norm module, or a dict of mean and var, and perhaps gamma, beta, eps."""
    if isinstance(given, torch.nn.modules.batchnorm._BatchNorm):
        values = given.running_mean, given.running_var, given.weight, given.bias, given.eps
        given = dict(zip((*VECTORS, "eps"), values, strict=True))
    if not isinstance(given, Mapping):
        raise InputError(
            "batch_norm is a torch.nn.BatchNorm2d, or a dict of mean, var, gamma, beta and eps; "
            f"got {type(given).__name__}"
        )
    named = {choose("batch norm key", key, (*VECTORS, "eps")): v for key, v in given.items()}
    if named.get("mean") is None or named.get("var") is None:
        raise InputError("batch norm needs the stored statistics mean and var")
    fmt = storage_format(fmt)
    vectors: list[Operand] = []
    for name, default in zip(VECTORS, (0, 1, 1, 0), strict=True):
        value = [default] * channels if named.get(name) is None else named[name]
        own = vectors[0].format if vectors and named.get(name) is None else fmt
        vector = read_operand(value, name, own if cast or not hasattr(value, "dtype") else None)
        if vector.values.shape != (channels,):
            raise InputError(
                f"{name} has the shape {vector.values.shape}, and must have one value for each "
                f"of the {channels} channels"
            )
        valid = [vectors[0].format] if vectors else [fmt, FLOAT32] if fmt.bits == 16 else [fmt]
        if vector.format not in valid:
            raise RefusedError(
                f"{name} is {vector.format.name}, and must be "
                f"{' or '.join(f.name for f in valid)}: pass dtype= to cast every operand"
            )
        vectors.append(vector)
    eps = read_scalar(named.get("eps", 1e-5), "eps")
    if eps < 0:
        raise InputError(f"eps cannot be negative, and is {eps:g}")
    return Statistics(dict(zip(VECTORS, vectors, strict=True)), eps)
