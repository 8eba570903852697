"""Take a tensor as it is stored, for a product that an engine reads in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

from gemmlab.formats.records import Format
from gemmlab.formats.tensors import require_dense, require_room_to_copy, without_repeats
from gemmlab.formats.words import STORED_FORMATS, stored_view
from gemmlab.threads import run_ranges

_IS_BORROWING: ContextVar[bool] = ContextVar("is borrowing", default=False)
_SMALL = 1 << 20  # bytes


@contextmanager
def borrowing() -> Iterator[None]:
    """Make no private copies, for a caller who drops each Result before its operands change."""
    token = _IS_BORROWING.set(True)
    try:
        yield
    finally:
        _IS_BORROWING.reset(token)


def stored_format(x: object, name: str) -> Format | None:
    """The format of a plain tensor that `read_stored` takes; None for anything else."""
    if not isinstance(x, torch.Tensor) or type(x) not in (torch.Tensor, torch.nn.Parameter):
        return None
    require_dense(x, name)
    return STORED_FORMATS.get(x.dtype) if x.data_ptr() else None


def read_stored(x: torch.Tensor, name: str) -> np.ndarray:
    """A private copy, since a Result computes its reference only when it is asked."""
    view = stored_view(x)
    if _IS_BORROWING.get():
        return view
    if 0 in view.strides:
        return np.broadcast_to(_copy(without_repeats(view), name), view.shape)
    return _copy(view, name)


def _copy(x: np.ndarray, name: str) -> np.ndarray:
    if x.nbytes < _SMALL:
        return x.copy("K")
    require_room_to_copy(name, x.size, x.itemsize)
    copy = np.empty_like(x)
    outermost = np.argmax(np.multiply(x.strides, np.greater(x.shape, 1)))
    source, target = (np.moveaxis(array, outermost, 0) for array in (x, copy))
    run_ranges(lambda i, j: np.copyto(target[i:j], source[i:j]), len(source), 2 * x.nbytes)
    return copy
