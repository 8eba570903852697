"""Use torch's CPU kernels, and leave the caller's OpenMP threads alone.

A thread that runs a parallel operator keeps its team of OpenMP threads. A child forked from it then
hangs in its first parallel operator, and a team that started under `torch.set_flush_denormal(True)`
flushes for good. A fresh thread gets a fresh team, which ends with it.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from gemmlab.formats.rounding import flushes_subnormals, require_subnormals

T = TypeVar("T")

_GRAIN = 1 << 15  # torch copies fewer elements than this on the calling thread
_WORTH_A_TEAM = 1 << 22  # elements; starting a team takes milliseconds
_LARGEST_SUBNORMAL_WORD = (1 << 23) - 1


def on_fresh_thread(task: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(task).result()


def converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy of a CPU tensor in `dtype`."""
    if x.numel() < _GRAIN:
        return x.clone() if x.dtype == dtype else x.to(dtype=dtype)
    if x.dim() == 2 and not x.is_contiguous() and x.T.is_contiguous():
        return converted(x.T, dtype).T
    if x.numel() > _WORTH_A_TEAM or not x.is_contiguous():
        return on_fresh_thread(lambda: x.to(dtype, copy=True))
    copy = torch.empty_like(x, dtype=dtype)
    pieces = (whole.view(-1).split(_GRAIN // 2) for whole in (copy, x))
    for target, source in zip(*pieces, strict=True):
        target.copy_(source)
    return copy


def to_float32(x: torch.Tensor) -> np.ndarray:
    """A copy of the values, for a type of 32 bits or fewer."""
    return converted(x, torch.float32).numpy()


def to_float64(x: torch.Tensor) -> np.ndarray:
    """A copy of the values. Subnormal ones are refused while this thread would flush them."""
    values = converted(x, torch.float64).numpy()
    if x.dtype != torch.float64 and flushes_subnormals():
        magnitudes = to_float32(x).view(np.int32) & 0x7FFFFFFF
        if ((magnitudes > 0) & (magnitudes <= _LARGEST_SUBNORMAL_WORD)).any():
            require_subnormals()
    return values
