"""Set torch's precision flags for one call, and put them back as they were."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

_REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
_lock = threading.RLock()  # the flags belong to the whole process


@contextmanager
def precision_flags(
    *, tf32: bool = False, reduced_precision_reduction: bool = True, fp16_accumulation: bool = False
) -> Iterator[dict[str, bool]]:
    """Within the block torch has these flags, no autocast and no emulation.

    Yields the flags by torch's names.
    """
    cuda: Any = torch.backends.cuda.matmul
    flags = dict.fromkeys(_REDUCTIONS, reduced_precision_reduction)
    flags["allow_fp16_accumulation"] = fp16_accumulation
    with _lock, _disable_current_modes(), ExitStack() as undo:
        for name, value in flags.items():
            before = getattr(cuda, name)
            if hasattr(cuda, f"{name}_split_k"):
                before = (before, getattr(cuda, f"{name}_split_k"))
            undo.callback(setattr, cuda, name, before)
            setattr(cuda, name, value)
        undo.enter_context(_float32_precision(tf32))
        for kind in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        yield flags | {"allow_tf32": tf32}


@contextmanager
def _float32_precision(tf32: bool) -> Iterator[None]:
    """torch has an old global setting and new ones for each back end, and raises if they clash."""
    backends: Any = torch.backends
    settings = [backends.cuda.matmul, backends.mkldnn.matmul]
    settings += [backends.cudnn.conv, backends.mkldnn.conv]
    before = [setting.fp32_precision for setting in settings]
    for setting in settings:
        setting.fp32_precision = "ieee"  # with these, the old setting can always be read
    old_style = torch.get_float32_matmul_precision()
    try:
        backends.cuda.matmul.allow_tf32 = tf32
        backends.cudnn.conv.fp32_precision = "tf32" if tf32 else "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(old_style)
        for setting, value in zip(settings, before, strict=True):
            setting.fp32_precision = "none"  # inherit, if that gives the value it had
            if setting.fp32_precision != value:
                setting.fp32_precision = value
