"""A user's layer as the operands of a study, with the sample of its outputs to compute."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gemmlab.analysis.arguments import whole_numbers
from gemmlab.analysis.families import draw
from gemmlab.analysis.sampling import Sample, sample_outputs
from gemmlab.errors import InputError, warn
from gemmlab.files.layer import Files, Operands, read_operands
from gemmlab.quant.quantized import Quantized

_STAND_IN_ROWS = 64
_DOMINANT = 16  # times the median line's sum of squares
# The multiply-adds that an output counts for at least: its errors take time and memory at any K.
_LEAST_WORK = 512


@dataclass(frozen=True)
class Layer:
    """The float64 operands of a product, and the sample of its outputs that studies compute."""

    whole: tuple[np.ndarray, np.ndarray]
    sample: Sample
    description: str

    @property
    def shape(self) -> tuple[int, int, int]:
        """(M, K, N) of the whole product."""
        return (*self.whole[0].shape, self.whole[1].shape[1])

    @property
    def outputs(self) -> str:
        return str(self.sample)

    @cached_property
    def a(self) -> np.ndarray:
        return self.whole[0][self.sample.rows]

    @cached_property
    def b(self) -> np.ndarray:
        return self.whole[1][:, self.sample.columns]


def load_layer(
    tensors: Files | None,
    *,
    operands: Mapping[str, str] | None = None,
    sample_work: float | None = None,
    seed: int = 0,
) -> Layer:
    """The product in your tensor files.

    Parameters
    ----------
    tensors : path, list of paths or None
        Files that `gl.load_tensors` reads. Weights alone meet Gaussian activations. With None, the
        layer is synthetic.
    operands : dict, optional
        The tensors' names by role: "x", and "w" (out, in) or "b" (in, out). By default the names
        and shapes in the files decide.
    sample_work : float, optional
        The most multiply-adds to spend on the product, whose outputs are sampled to fit. By default
        all are kept. A few rows or columns that hold most of its size are always in the sample.
    seed : int
        Of the sample, and of any synthetic operand.

    Returns
    -------
    Layer
        It has the sampled float64 operands `a` and `b`, the whole `shape` (M, K, N), and a
        `description`.
    """
    found = _read_files(tensors, operands, seed)
    if not found:
        a, b = draw("outliers", (_STAND_IN_ROWS, 768, _STAND_IN_ROWS), seed=seed)
        description = "a synthetic stand-in with outliers, as no tensor file was given"
        return _layer(torch.from_numpy(a), b, description, sample_work, seed)
    role = "w" if "w" in found.names else "b"
    named = {key: f"{name} ({found.formats[key]})" for key, name in found.names.items()}
    left = named.get("x", "synthetic Gaussian activations, as none were given,")
    description = f"{left} times {'the transpose of ' if role == 'w' else ''}{named[role]}"
    description += f", leaving out {found.unused}" if found.unused else ""
    return _layer(found.left, found.right.numpy(), description, sample_work, seed)


def stored_layer(
    weight: Quantized,
    tensors: Files | None = None,
    *,
    operands: Mapping[str, str] | None = None,
    sample_work: float | None = None,
    seed: int = 0,
) -> Layer:
    """A quantised weight's values, with the files' activations if they fit, else Gaussian ones.

    Parameters
    ----------
    weight : Quantized
        Of the shape (out, in).
    tensors : path or list of paths, optional
        Files with a layer, whose activations are taken.
    operands, sample_work, seed : as for `load_layer`

    Returns
    -------
    Layer
        For the `inputs` of `weight_stages`, with the weight as its `stored`.
    """
    found = _read_files(tensors, operands, seed)
    if not isinstance(weight, Quantized):
        raise InputError("weight must come from gl.quantize, gl.unpack or gl.load_quantized")
    b = weight.dequantize("float64").numpy().T
    if found and found.left is not None and found.left.shape[1] == len(b):
        description = f"the activations {found.names['x']} of the tensor file"
        return _layer(found.left, b, description, sample_work, seed)
    description = "synthetic Gaussian activations"
    if found:
        reason = "the tensor file holds none"
        if found.left is not None:
            features = f"{found.names['x']} has {found.left.shape[1]} features"
            reason = f"the tensor file's {features} and the weight takes {len(b)}"
        description += f", as {reason}"
        warn(f"the stored weight meets {description}")
    return _layer(None, b, description, sample_work, seed)


def _layer(a: Any, b: np.ndarray, description: str, work: float | None, seed: int) -> Layer:
    """`a` is a tensor, or None for Gaussian activations."""
    rng = np.random.default_rng(seed)
    a = rng.standard_normal((_STAND_IN_ROWS, len(b))) if a is None else a.numpy()
    sample = sample_layer(len(a), b.shape, work, seed)
    if str(sample) != "all":
        rows = _with_dominant(sample.rows, np.einsum("ij,ij->i", a, a))
        columns = _with_dominant(sample.columns, np.square(a[rows] @ b).sum(0))
        sample = Sample(rows, columns, sample.shape)
    return Layer((a, b), sample, description)


def _with_dominant(drawn: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """A few lines may hold most of the squares, as a first token does. Chance would miss them."""
    largest = np.argsort(-squares, kind="stable")[: len(drawn) // 2]
    largest = largest[squares[largest] > _DOMINANT * np.median(squares)]
    if not squares[largest].sum() > squares.sum() / 2:
        return drawn
    others = np.random.default_rng(0).permutation(np.setdiff1d(drawn, largest))
    return np.sort(np.concatenate([largest, others])[: len(drawn)])


def _read_files(tensors: Any, operands: Mapping[str, str] | None, seed: int) -> Operands | None:
    if hasattr(tensors, "shape") or isinstance(tensors, Mapping):
        raise InputError("tensors is a file's path or a list of paths: save the tensors first")
    whole_numbers(seed, "seed", 0)
    if operands and not tensors:
        warn("operands is not used, as no tensor file was given")
    return read_operands(tensors, operands) if tensors else None


def sample_layer(rows: int, right: tuple[int, ...], work: float | None, seed: int = 0) -> Sample:
    """The outputs to study of `rows` activations times a matrix of the shape `right`."""
    return sample_outputs((rows, right[1]), max(right[0], _LEAST_WORK), work, seed)
