"""The steps of a reference function, which are torch's operators, and the types of their values."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
CASTS = {"_to_copy": 0, "copy": 1}  # the position of the source
# The positions of the two factors.
PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "convolution", "convolution_backward"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), (1, 2)),
}
# These choose among values, and may take either of two that are equal.
CHOICES = re.compile(
    r"arg(max|min)|max|min|topk|sort|kthvalue|(nan)?median|cumm(ax|in)|.*max_pool.*"
)
ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "reciprocal", "pow", "exp2", "ldexp")

_MOVES = re.compile(
    r"_to_copy|clone|copy|.*_copy|cat|stack|index|_unsafe_index|index_select|gather|take|embedding"
    r"|where|masked_(fill|select|scatter)|index_fill|(slice|select|diagonal)_(scatter|backward)"
    r"|scatter|tri[lu]|flip|roll|repeat.*|.*_pad.*|im2col|pixel_.*|upsample_nearest.d|diag_embed"
    r"|neg|abs|relu|clamp.*|hardtanh|a?max|a?min|aminmax|m(ax|in)imum|nan_to_num|copysign|complex"
    r"|(new_)?(zeros?|ones|full|empty).*|fill|scalar_tensor|eye|histc|_local_scalar_dense|_conj.*"
)
_ROUNDS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide", "frexp")
# The gradients of functions with a kink jump with their second argument.
_KINKS = ("threshold_backward", "hardtanh_backward", "leaky_relu_backward")


class Traits(NamedTuple):
    """`written` has the positions and names of the arguments that the operator changes."""

    name: str
    is_view: bool
    has_parts: bool
    is_random: bool
    is_pointwise: bool
    moves_values: bool
    written: tuple[tuple[int, str], ...]


@cache
def traits_of(func: Any) -> Traits:
    name, tags = func._schema.name.partition("::")[2].rstrip("_"), func.tags
    written = tuple(
        (position, x.name)
        for position, x in enumerate(func._schema.arguments)
        if (x.alias_info and x.alias_info.is_write)
        or (name == "native_batch_norm" and x.name.startswith("running"))
    )
    is_view = func.is_view or torch.Tag.inplace_view in tags
    return Traits(
        name,
        is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
        func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
        torch.Tag.nondeterministic_seeded in tags and "attention" not in name,
        torch.Tag.pointwise in tags or name in ARITHMETIC,
        bool(_MOVES.fullmatch(name) or CHOICES.fullmatch(name)) or name in (*_ROUNDS, *_KINKS),
        written,
    )


def tensors_among(values: Any) -> list[Tensor]:
    nested = [x if isinstance(x, (list, tuple)) else [x] for x in values]
    return [x for some in nested for x in some if isinstance(x, Tensor)]


def mapped(change: Callable[[Any], Any], x: Any, kinds: Any = Tensor) -> Any:
    if isinstance(x, kinds):
        return change(x)
    if type(x) in (list, tuple):
        return type(x)([mapped(change, part, kinds) for part in x])
    if type(x) is dict:
        return {key: mapped(change, part, kinds) for key, part in x.items()}
    return x


@lru_cache(16)
def sample(count: int, most: int) -> Tensor:
    picks = np.random.default_rng(0).choice(count, min(count, most), replace=False)
    return torch.from_numpy(np.sort(picks))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_code(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_real(dtype: torch.dtype) -> bool:
    """Whether it stands for real numbers. FP8 values are codes, which the reference means."""
    return dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)


def widened(x: Tensor) -> Tensor:
    """In float64. For FP8 on a CPU, a table takes a third of the time of torch's cast."""
    if not is_code(x.dtype):
        return x.double()
    table = torch.arange(256, dtype=torch.uint8, device=x.device).view(x.dtype).double()
    codes = x.view(torch.uint8).int()
    values = table.index_select(0, codes.as_strided([x.numel()], [1]))
    return values.as_strided(codes.shape, codes.stride())


def rooted(x: Tensor) -> Tensor:
    """The square roots, in place. On AMD's CPUs, NumPy takes a third of torch's time."""
    if not x.is_cpu:
        return x.sqrt_()
    np.sqrt(values := x.numpy(), out=values)
    return x


def deciding_position(func: Any, dtype: torch.dtype, kwargs: dict[str, Any]) -> int | None:
    """The argument with which the result can jump. `dtype` is the result's, if this is a cast."""
    name = traits_of(func).name
    if name in CASTS:
        return None if is_real(dtype) else CASTS[name]
    if name in (*_KINKS, "searchsorted"):
        return 1
    gives_indices = len(func._schema.returns) > 1 or name.startswith("arg")
    is_choice = CHOICES.fullmatch(name) and gives_indices
    is_rounded = name in (*COMPARISONS, *_ROUNDS, "bucketize") or kwargs.get("rounding_mode")
    return 0 if is_choice or is_rounded else None


def axis_of_choice(func: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
    """The one along which a top-k or the like compares, if there is one."""
    for position, x in enumerate(func._schema.arguments):
        if x.name == "dim":
            return args[position] if position < len(args) else kwargs.get("dim", x.default_value)
    return None


def adds_rows(name: str, args: Any) -> bool:
    """Whether it is a running sum, or one over rows, as a weight's gradient is."""
    if name == "cumsum":
        return True
    axes = args[1] if name == "sum" and args[1:] and args[0].ndim else None
    return bool(axes) and all((axis + 1) % args[0].ndim for axis in axes or ())


@cache
def rounding_error(dtype: torch.dtype) -> float:
    """Relative, as a root mean square over a binade."""
    return 0.21 * torch.finfo(dtype).eps


def fits(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether that type holds these values. A few of them mostly tell."""

    def are_kept(values: Tensor) -> bool:
        kept = values.to(dtype).to(values.dtype)
        return torch.equal(kept, values) or bool(((kept == values) | values.isnan()).all())

    ends = [x[(i,) * (x.ndim - 1)][:64] for i in (0, -1) if x.ndim and x.numel()]
    return not x.is_complex() and all(map(are_kept, [*ends, x]))


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=rounding_error)
