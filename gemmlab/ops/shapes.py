"""Check shapes, and lower vectors to matrices."""

from typing import NamedTuple

import numpy as np

from gemmlab.batches import product_shape
from gemmlab.errors import InputError


class Lowered(NamedTuple):
    left: np.ndarray
    right: np.ndarray
    shape: tuple[int, ...]


def lower(a: np.ndarray, b: np.ndarray, *, linear: bool = False) -> Lowered:
    """torch.matmul's rules. With `linear`, b is a weight of shape (out, in)."""
    first, second = ("x", "w") if linear else ("a", "b")
    shapes = f"{first} {a.shape} by {second} {b.shape}"
    if a.ndim == 0 or b.ndim == 0:
        raise InputError(f"cannot multiply {shapes}: each needs at least one dimension")
    if linear and b.ndim > 2:
        raise InputError(f"cannot multiply {shapes}: w must have the shape (out, in)")
    left = a[None] if a.ndim == 1 else a
    right = b[:, None] if b.ndim == 1 else b.T if linear else b
    length = left.shape[-1]
    if length != right.shape[-2]:
        hint = f"; transposing {second} would fit" if length == right.shape[-1] > 1 else ""
        raise InputError(
            f"cannot multiply {shapes}: the inner sizes {length} and {right.shape[-2]} differ{hint}"
        )
    try:
        *batch, rows, columns = product_shape(left, right)
    except ValueError:
        raise InputError(f"cannot multiply {shapes}: the batch sizes do not broadcast") from None
    matrix = (size for size, x in ((rows, a), (columns, b)) if x.ndim > 1)  # a vector adds no axis
    return Lowered(left, right, (*batch, *matrix))


def lower_addend(c: np.ndarray, name: str, lowered: Lowered) -> np.ndarray:
    """c, as a view in the shape of the lowered product."""
    try:
        spread = np.broadcast_to(c, lowered.shape)
    except ValueError:
        raise InputError(
            f"{name} has the shape {c.shape}, which does not broadcast to the result's, "
            f"{lowered.shape}"
        ) from None
    return spread.reshape(product_shape(lowered.left, lowered.right))
