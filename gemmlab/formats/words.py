"""Operands as they are stored: those of 8 or 16 bits as their own words, in unsigned arrays.

Widening a large weight to float32 takes longer than multiplying one row by it. So an emulated
product leaves its operands as words for the engine, and widens them only if something else asks.
"""

import numpy as np
import torch

from gemmlab.formats.off_thread import to_float32
from gemmlab.formats.records import FORMATS, Format
from gemmlab.formats.tensors import torch_dtype, without_repeats

# The types that an engine reads as they are stored.
STORED_FORMATS = {
    torch_dtype(fmt): fmt
    for fmt in FORMATS.values()
    if fmt.in_torch and fmt.bits <= 32 and fmt.has_zero
}
_VIEWED_AS = {1: torch.uint8, 2: torch.uint16, 4: torch.float32, 8: torch.float64}


def stored_view(x: torch.Tensor) -> np.ndarray:
    """A float tensor's own memory, if that is the CPU's.

    `Tensor.numpy` is no use here: it would bar the caller from ever resizing that tensor.
    """
    if x.requires_grad or x.is_neg() or not x.is_cpu:
        x = x.detach().cpu().resolve_neg()
    return np.from_dlpack(x.view(_VIEWED_AS[x.element_size()]))


def holds_words(x: np.ndarray) -> bool:
    return x.dtype.kind == "u"


def widened(x: np.ndarray, fmt: Format) -> np.ndarray:
    """Words as float32. Floats stay as they are, and so does an axis of stride 0."""
    if not holds_words(x):
        return x
    tensor = torch.from_numpy(np.require(without_repeats(x), requirements="W"))
    return np.broadcast_to(to_float32(tensor.view(torch_dtype(fmt))), x.shape)
