"""Operands of 8 or 16 bits as their own words, in unsigned arrays.

Widening a large weight to float32 takes longer than multiplying one row by it. So an emulated
product leaves its operands as words for the engine, and widens them only if something else asks.
"""

import numpy as np
import torch

from gemmlab.formats.off_thread import to_float32
from gemmlab.formats.records import FORMATS, Format

WORD_FORMATS = {
    getattr(torch, name): fmt
    for name, fmt in FORMATS.items()
    if fmt.in_torch and fmt.bits <= 16 and fmt.has_zero
}


def words_of(x: torch.Tensor) -> np.ndarray:
    """A view of a CPU tensor whose type is in WORD_FORMATS."""
    return x.view(torch.uint16 if x.element_size() == 2 else torch.uint8).numpy()


def holds_words(x: np.ndarray) -> bool:
    return x.dtype.kind == "u"


def widened(x: np.ndarray, fmt: Format) -> np.ndarray:
    """Words as float32. Floats stay as they are, and so does an axis of stride 0."""
    if not holds_words(x):
        return x
    once = x[(*(slice(1) if stride == 0 else slice(None) for stride in x.strides), ...)]
    tensor = torch.from_numpy(np.require(once, requirements="W")).view(getattr(torch, fmt.name))
    return np.broadcast_to(to_float32(tensor), x.shape)
