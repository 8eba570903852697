"""The faults that can be planted in a step of a reference function."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmlab.checking.reruns import Step
from gemmlab.checking.steps import HALVES, PRODUCTS, adds_rows, name_of
from gemmlab.formats.records import fp8_pair

_MASKED = {"masked_fill": 1, "where": 0, "add": 1}  # the position of the mask
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu's tanh form": partial(F.gelu, approximate="tanh"),
    "x·sigmoid(1.702 x)": lambda x: x * (1.702 * x).sigmoid(),
    "silu": F.silu,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}

Change = Callable[..., Tensor]  # takes the operator, and then its arguments
Planted = Iterator[tuple[str, Change]]  # each cause has {step} where the step's name belongs

_OTHER_FP8 = {
    getattr(torch, own): getattr(torch, other)
    for pair in map(fp8_pair, (False, True))
    for own, other in (pair, pair[::-1])
}


def _with_argument(position: int, change: Callable[[Any], Any]) -> Change:
    def changed(func: Any, *args: Any, **kwargs: Any) -> Tensor:
        return func(*args[:position], change(args[position]), *args[position + 1 :], **kwargs)

    return changed


def with_factor(factor: float, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    return func(*args, **kwargs) * factor


def with_epsilon(factor: float, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    return func(*args[:-1], args[-1] * factor, **kwargs)


def other_quantisers(steps: list[Step]) -> Iterator[tuple[str, list[int], Change, list[int]]]:
    """Each fault, the steps that may have it, their change, and others that always change too."""

    def those(is_chosen: Callable[[Step], object]) -> list[int]:
        return [index for index, step in enumerate(steps) if is_chosen(step)]

    def of_all(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A scale that is nearly the largest stays, as rounding could move it as far."""
        result, top = func(x, *args, **kwargs), x.amax()
        own, *indices = result if isinstance(result, tuple) else [result]
        changed = own.where(own > 0.95 * top, top)
        return (changed, *indices) if indices else changed

    def to_other_fp8(_: Any, x: Tensor, *, dtype: torch.dtype, **__: Any) -> Tensor:
        shift = torch.finfo(other := _OTHER_FP8[dtype]).max / torch.finfo(dtype).max
        return (x * shift).to(other).double() / shift

    rounds, casts = those(lambda x: x.name == "round"), those(lambda x: x.cast_to in _OTHER_FP8)
    # Without `round`, a cast to integers truncates.
    to_bytes = those(lambda x: x.cast_to in (torch.int8, torch.uint8))
    maxima = those(lambda x: x.name in ("amax", "max") and x.args[1:] and (rounds or casts))
    yield "truncates, and does not round to nearest", rounds, lambda _, x, **__: x.trunc(), []
    yield "is left out", sorted(rounds + casts), lambda _, x, **__: x, to_bytes
    yield "has the other FP8 format", casts, to_other_fp8, []
    yield "has one scale for the whole tensor", maxima, of_all, []
    for own, other in (448, 240), (240, 448):  # the largest values of the two vendors' e4m3
        scalings = those(partial(_scales_by, own)) if casts else []
        change = _with_argument(1, lambda _, other=other: other)  # type: ignore[misc]
        yield f"scales to {other}, not to {own}", scalings, change, []


def _scales_by(constant: float, step: Step) -> bool:
    return (
        step.name in ("mul", "div") and isinstance(x := step.args[1], int | float) and x == constant
    )


def has_an_epsilon(step: Step) -> bool:
    last = step.args[-1] if step.name == "add" or "norm" in step.name else None
    return isinstance(last, float) and 0 < last <= 1e-3


def mask_of(step: Step) -> Tensor | None:
    """Attention's mask is of booleans, or is added to all the heads."""
    mask = step.args[_MASKED[step.name]] if step.name in _MASKED else None
    if not isinstance(mask, Tensor) or mask.ndim < 2:
        return None
    is_shared = mask.numel() < step.args[0].numel() and mask.shape[-2:] == step.args[0].shape[-2:]
    return mask if step.name != "add" or is_shared else None


def _shifted(mask: Tensor, by: int) -> Tensor:
    """One column to the right or the left. What comes in continues the diagonals."""
    if by < 0:
        return _shifted(mask.flip(-2, -1), 1).flip(-2, -1)
    edge = torch.cat([mask[..., 1:, :1], mask[..., -1:, :1]], -2)
    return torch.cat([edge, mask[..., :-1]], -1)


def moved_masks(step: Step) -> Planted:
    def moved(by: int, merge: Any, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        position = _MASKED[func._schema.name.partition("::")[2].rstrip("_")]
        return _with_argument(position, lambda x: merge(x, _shifted(x, by)))(func, *args, **kwargs)

    for by, side in ((1, "right"), (-1, "left")):
        cause = f"the mask of {{step}} is off by one: an edge lies one position to the {side}"
        if step.name in ("tril", "triu"):
            yield cause, lambda func, x, diagonal=0, by=by: func(x, diagonal + by)
        elif mask_of(step) is not None:
            for merge in (torch.maximum, torch.minimum, lambda _, shifted: shifted):
                yield cause, partial(moved, by, merge)


def other_activations(step: Step) -> Planted:
    for name, other in _ACTIVATIONS.items() if step.name in _ACTIVATIONS else ():
        cause = f"another activation, {name}, in place of {{step}}"
        yield cause, lambda _, x, other=other, **__: other(x)


def left_out(step: Step) -> Planted:
    if step.name in ("add", "sub", "mul", "div", "masked_fill", "clamp", *_ACTIVATIONS):
        yield "{step} is left out", lambda f, x, *rest, **named: x.expand_as(f(x, *rest, **named))
    elif step.name in ("addmm", "baddbmm"):
        yield "the bias of {step} is left out", _with_argument(0, torch.zeros_like)


def short_sums(step: Step) -> Planted:
    position, axis, nothing = 0, -1, 0.0
    if step.is_matmul:
        position = PRODUCTS[step.name][0]
    elif step.name in ("_softmax", "_safe_softmax"):
        axis, nothing = step.args[1], -math.inf
    elif step.name in ("sum", "mean") and step.args[1:] and step.args[1]:
        axis = step.args[1][-1]
    else:
        return
    length = step.args[position].shape[axis] if step.args[position].ndim else 0

    def cut(count: int, x: Tensor) -> Tensor:
        x = x.clone()
        x.narrow(axis, x.shape[axis] - count, count).fill_(nothing)
        return x

    for count in sorted({length % size or size for size in (1, 16, 32, 64, 128)}):
        if count < length:
            cause = f"{{step}} stops short: it drops the last {count} of its {length} terms"
            yield cause, _with_argument(position, partial(cut, count))


def rounded_results(step: Step) -> Planted:
    def rounded(half: torch.dtype, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        return func(*args, **kwargs).to(half).double()

    for half in HALVES if step.name in (*PRODUCTS, "_softmax", "_log_softmax") else ():
        yield f"the result of {{step}} is rounded to {name_of(half)}", partial(rounded, half)


def cheap_sums(steps: list[Step]) -> Iterator[tuple[str, str, list[int], Change]]:
    """Each keyword, what it allows, the steps that this changes, and how."""
    tensors = (x for step in steps for x in step.args if isinstance(x, Tensor))
    halves = {x.dtype for x in tensors if x.dtype in HALVES}
    sums = [i for i, step in enumerate(steps) if adds_rows(step.name, step.args)]
    products = [i for i, step in enumerate(steps) if step.is_matmul]
    for half in halves or HALVES:
        # torch's layer norm backward for the CPU has one such sum in each thread.
        for chains in {1, torch.get_num_threads()} if sums else ():
            cause = f"a 16-bit accumulator: rows are added one by one to a {name_of(half)} sum"
            yield "allow_16_bit_partials", cause, sums, partial(_running_sum, half, chains)
        for size, part in product((16, 32, 64, 128), (torch.float32, half)) if products else ():
            cause = f"a 16-bit accumulator: each {size} products are added to a {name_of(half)} sum"
            yield "allow_16_bit_partials", cause, products, partial(_in_blocks, half, size, part)
    for how, step in {"rounded": 1 << 12, "truncated": 0}.items() if products else ():
        yield "allow_tf32", f"TF32: the factors are {how}", products, partial(_in_tf32, step)


def _accumulated(terms: Any, half: torch.dtype) -> Tensor:
    total = torch.zeros(())
    for term in terms:
        total = (total + term.float()).to(half).float()
    return total.double()


def _running_sum(
    half: torch.dtype, chains: int, func: Any, x: Tensor, axes: Any, *rest: Any, **named: Any
) -> Tensor:
    if isinstance(axes, int):  # cumsum, which gives every partial sum
        sums = accumulate(x.float().unbind(axes), lambda total, row: (total + row).to(half).float())
        return torch.stack(list(sums), axes).double()
    rows = x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
    total = torch.stack([_accumulated(chain, half) for chain in rows.chunk(chains)]).sum(0)
    return total.view_as(func(x, axes, *rest, **named))


def _in_blocks(
    half: torch.dtype, size: int, part: torch.dtype, func: Any, *args: Any, **kwargs: Any
) -> Tensor:
    *_, a, b = args
    blocks = zip(a.split(size, -1), b.split(size, max(b.ndim - 2, 0)), strict=True)
    error = _accumulated(((x @ y).to(part) for x, y in blocks), half) - a @ b
    return func(*args, **kwargs) + kwargs.get("alpha", 1) * error


def _in_tf32(half_step: int, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    words = ((x.float().view(torch.int32) + half_step) & -(1 << 13) for x in args[-2:])
    return func(*args[:-2], *(x.view(torch.float32).double() for x in words), **kwargs)
