"""torch's fused operators, written in plain steps, so that each of those gets its own noise."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gemmlab.errors import NotModelledError


def _grouped_product(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> Tensor:
    """The offsets cut the operands that are matrices."""
    if offs is None:
        return torch.bmm(a, b).to(out_dtype or a.dtype)
    ends = offs.tolist()
    parts = [slice(*x) for x in pairwise([0, *ends])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, ks].mm(b[ks]) for ks in parts]).to(out_dtype or a.dtype)
    if a.ndim == 3:
        return _grouped_product(b.mT, a.mT, offs, bias, out_dtype).mT
    rows = [a[some].mm(weight) for some, weight in zip(parts, b, strict=True)]
    return torch.cat([*rows, a.new_zeros(len(a) - ends[-1], b.shape[-1])]).to(out_dtype or a.dtype)


def _scaled_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None,
    scale_result: Tensor | None = None, out_dtype: Any = None, use_fast_accum: bool = False,
) -> Tensor:  # fmt: skip
    """The reference gives the meaning, so its `use_fast_accum` allows the kernel nothing."""
    is_by_row = (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
    if scale_result is not None or not (is_by_row or scale_a.numel() == scale_b.numel() == 1):
        raise NotModelledError(
            "its scaled_mm has block scales or a scale_result: write it as a plain product of the "
            "codes times their scales"
        )
    product = a.float().mm(b.float()) * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def _scaled_product_v2(
    a: Tensor, b: Tensor, scales_a: list[Tensor], _recipe_a: Any, _swizzle_a: Any,
    scales_b: list[Tensor], _recipe_b: Any, _swizzle_b: Any, bias: Tensor | None, out_dtype: Any,
    *_: Any,
) -> Tensor:  # fmt: skip
    return _scaled_product(a, b, scales_a[0], scales_b[0], bias, out_dtype=out_dtype)


def _integer_product(a: Tensor, b: Tensor) -> Any:
    """It meets floats only in a run that leaves a quantiser out."""
    has_floats = a.is_floating_point() or b.is_floating_point()
    return a.double().mm(b.double()) if has_floats else NotImplemented


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """As `cdist` computes them for many rows, with a cancellation between near ones."""
    squares = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :]
    return (squares - 2 * a @ b.mT).clamp(min=0).sqrt()


def _layer_norm_gradients(
    grad: Tensor, x: Tensor, shape: list[int], mean: Tensor, scale: Tensor, *rest: Any
) -> Any:
    """Its two sums over the rows become steps of their own."""
    *parameters, wanted = rest
    if not any(wanted[1:]):
        return NotImplemented
    of_x = torch.ops.aten.native_layer_norm_backward.default(
        grad, x, shape, mean, scale, *parameters, [wanted[0], False, False]
    )
    of_weight = ((x - mean) * scale * grad).reshape(-1, *shape).sum(0) if wanted[1] else None
    return of_x[0], of_weight, grad.reshape(-1, *shape).sum(0) if wanted[2] else None


# By aten's names. Like torch's own decompositions, one may give NotImplemented.
IN_PLAIN_STEPS: dict[str, Callable[..., Any]] = {
    "_euclidean_dist": _distances,
    "_int_mm": _integer_product,
    "_grouped_mm": _grouped_product,
    "_scaled_mm": _scaled_product,
    "_scaled_mm_v2": _scaled_product_v2,
    "native_layer_norm_backward": _layer_norm_gradients,
}
