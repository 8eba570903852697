"""Write results where an in-place or `out=` form of an operator wants them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def find_targets(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors that the operator writes to, by their arguments' names."""
    names = [argument.name for argument in func._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    return {
        argument.name: given[argument.name]
        for argument in func._schema.arguments
        if argument.alias_info is not None and argument.alias_info.is_write
    }


def write(results: Any, targets: dict[str, torch.Tensor], run_torch: Callable[[], Any]) -> Any:
    """Copy the results into the targets, and return those as the operator would.

    Where a target does not fit, torch's own kernel runs first, so that torch refuses the call, or
    resizes the target, by its own rules.
    """
    listed = results if isinstance(results, tuple) else (results,)
    pairs = [
        (name, target, result)
        for (name, target), result in zip(targets.items(), listed, strict=True)
        if result is not None
    ]
    if not all(_fits(target, result, in_place=name == "self") for name, target, result in pairs):
        run_torch()
    for _, target, result in pairs:
        if target.shape != result.shape:
            target.resize_(result.shape)
        target.copy_(result)
    written = tuple(targets.values())
    return written if isinstance(results, tuple) else written[0]


def _fits(target: torch.Tensor, result: torch.Tensor, in_place: bool) -> bool:
    is_blank = not in_place and target.numel() == 0
    return target.dtype == result.dtype and (target.shape == result.shape or is_blank)
