"""What kind of work an operator of torch does, and how to run one that is made of others."""

import re
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Operators that multiply matrices inside, by the words of their names.
_MULTIPLIES = re.compile(
    r"(^|_)(\w{0,6}mm|\w*matmul|\w*gemm|\w{0,5}mv|v?dot|addr|conv(olution|\dd)?|attention|\w*linear"
    r"|rnn|lstm|gru|transformer|cdist|euclidean|matrix_exp|linalg(?!_(vector_norm|cross|_powsum))"
    r"|cholesky|\w*solve|ormqr|geqrf|affine_grid|to_mkldnn)(_|$)"
)
_LOOKS_SO_ONLY = re.compile(r"upsample|_choice$|_fused_(lstm|gru)_cell|check_errors")
_HOLD_NO_PRODUCTS = ("prim", "prims", "profiler", "c10d", "_c10d_functional")
_COMPUTES_NOTHING = re.compile(r"empty|resize|^set$")
_AUTOCASTS = torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA


class Traits(NamedTuple):
    operator: Any  # held, so that its id stays its own
    name: str  # of an in-place form, without its underscore
    has_parts: bool  # torch can make it of other operators
    multiplies: bool
    is_in_place: bool = False
    computes: bool = False  # its output holds new values


TRAITS: dict[int, Traits] = {}  # by the operator's id, as its hash is a call in Python


def read_traits(func: Any) -> Traits:
    if isinstance(func, torch._ops.HigherOrderOperator):
        return Traits(func, f"higher_order::{func.name()}", False, True)
    has_parts = _has_kernel(func, "CompositeImplicitAutograd")
    has_parts = has_parts and not _has_kernel(func, "CompositeExplicitAutograd")
    if func.namespace != "aten":
        traits = Traits(func, func.name(), has_parts, func.namespace not in _HOLD_NO_PRODUCTS)
    else:
        name = (full_name := func.overloadpacket.__name__).removesuffix("_")
        multiplies = bool(_MULTIPLIES.search(name)) and not _LOOKS_SO_ONLY.search(name)
        computes = not (func.is_view or _COMPUTES_NOTHING.search(name))
        traits = Traits(func, name, has_parts, multiplies, computes and name != full_name, computes)
    return TRAITS.setdefault(id(func), traits)


@cache
def _has_kernel(func: Any, key: str) -> bool:
    is_known = torch._C._dispatch_has_kernel(func.name())
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)


def comes_apart(func: Any, tensors: list[Tensor]) -> bool:
    """Not where the tensors' device has a kernel for the whole, as CUDA has for _fused_rms_norm."""
    keys = {torch._C._dispatch_key_for_device(x.device.type) for x in tensors} or {"CPU"}
    return not (any(x.is_nested for x in tensors) or any(_has_kernel(func, key) for key in keys))


def with_autocast(func: Any) -> ExitStack:
    """torch hides autocast from a mode. It acts on an operator's parts, unless on the whole."""
    with torch.overrides.enable_reentrant_dispatch():
        active = [
            key for key in _AUTOCASTS if not torch._C._dispatch_tls_is_dispatch_key_excluded(key)
        ]
    guards = ExitStack()
    for key in active:
        if not _has_kernel(func, key.name):
            guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
    return guards


def call_in_parts(func: Any, args: Any, kwargs: Any) -> partial[Any]:
    """By torch's eager code. `func.decompose` prefers the compiler's, whose bits differ."""
    return partial(func._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
