"""Rounding or a bug? Judge a kernel's output against any torch function.

This is Monte Carlo arithmetic (Parker, 1997). The function's float64 result is the true one, and
runs with noise on every step show how far rounding can move each output.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemmlab.checking import residual
from gemmlab.checking.cause_search import CauseSearch
from gemmlab.checking.reruns import SAMPLE, Reruns
from gemmlab.checking.rows import Cut
from gemmlab.checking.scatter import TRUNCATED, Scatter
from gemmlab.checking.steps import HALVES, coarsest, fits, is_float, is_real, mapped, name_of
from gemmlab.checking.sums import Allowed
from gemmlab.checking.trial import Trial
from gemmlab.devices.device import Device
from gemmlab.errors import InputError, NotModelledError
from gemmlab.formats.records import FORMATS, INT64
from gemmlab.formats.tensors import read_values, require_dense, to_tensor, type_name
from gemmlab.limits import require_room
from gemmlab.ops.result import Result

_ENOUGH = 32  # outputs, to tell another quantiser from this one's ties
_MANY_NUMBERS = 32  # more than a reference takes for its scales
_CANNOT = "The output cannot be judged by this reference: {}."
_BYTES_AN_OPERAND, _BYTES_AN_OUTPUT = 24, 120  # for each value


class Finding(NamedTuple):
    """Whether rounding explains an output, and if not, the facts in sentences.

    `parts` has the finding on each tensor, by the names of `named_tensors`.
    """

    verdict: Literal["rounding", "fault", "undecided"]
    text: str = ""
    parts: Mapping[str, "Finding"] = MappingProxyType({})


def check_function(
    output: object,
    function: Callable[..., Any],
    operands: Sequence[Any],
    keywords: Mapping[str, Any] = MappingProxyType({}),
    *,
    device: Device,
    allowed: Allowed = Allowed(),  # noqa: B008
    find_cause: bool = True,
) -> Finding:
    """Could a correct kernel for `function(*operands, **keywords)` have given `output`?

    The function is called several times. The tensors that it changes in place are restored.
    """
    seen, given = named_tensors(output), named_tensors([operands, keywords], with_numbers=False)
    if not seen:
        raise InputError(
            f"output must be a tensor, or a tuple or dict of them, not {type(output).__name__}"
        )
    memory = _BYTES_AN_OPERAND * sum(x.numel() for x in given.values())
    memory += _BYTES_AN_OUTPUT * sum(x.numel() for x in seen.values())
    require_room("checking this function", memory, 0, SAMPLE)
    seen = {name: _as_real(x.detach().cpu()) for name, x in seen.items()}
    arguments = mapped(_compact, [list(operands), dict(keywords)], (Tensor, np.ndarray))
    types = {x.dtype.to_real() for x in (*given.values(), *seen.values()) if is_float(x.dtype)}
    wide = torch.float64 if types == {torch.float64} else torch.float32
    factors = coarsest(wide, *types.intersection(HALVES))

    def runs_of(arguments: Any, like: Mapping[str, Tensor]) -> Reruns:
        return Reruns(partial(_call, function, arguments, like), device, allowed)

    def passes(keyword: str) -> bool:
        wider = allowed._replace(**{keyword: True})
        check = partial(check_function, device=device, allowed=wider, find_cause=False)
        return check(output, function, operands, keywords).verdict == "rounding"

    try:
        whole = Trial(runs_of, arguments, seen, wide, factors)
        trial, scatters = whole.settled_on_some_rows() or (whole, whole.judged())
    except NotModelledError as error:
        return Finding("undecided", _CANNOT.format(error))
    parts = dict.fromkeys(seen, Finding("rounding"))
    parts |= {name: _finding(name, x, device, whole, trial.cut) for name, x in scatters.items()}
    lines = [part.text for part in parts.values() if part.text]
    if any(x.is_wrong for x in scatters.values()):
        if whole.reruns.numbers_taken >= max(sum(map(Tensor.numel, seen.values())), _MANY_NUMBERS):
            reason = "it computes with Python's numbers, and only torch's steps are followed"
            return Finding("undecided", _CANNOT.format(reason))
        if (cut := trial.cut) and cut.is_drawn:
            some = f"{len(cut.rows)} of the {cut.height:,} positions along axis {cut.axis}"
            lines.insert(0, f"These figures are of a sample: {some}.")
        if right := [name for name, part in parts.items() if not part.text]:
            lines.append(f"Rounding explains {', '.join(right)}.")
        if find_cause and all(x.objection != TRUNCATED for x in scatters.values()):
            cause = (search := CauseSearch(*trial.to_search(scatters))).cause(passes)
            lines.append(f"Likely cause: {cause}." if cause else "No known cause fits.")
            if not cause and search.runs_left < 0:
                lines.append("Only some were tried: smaller operands leave time for more.")
        return Finding("fault", "\n".join(lines), parts)
    has_ties = any(x.has_ties and len(x.true) >= _ENOUGH for x in scatters.values())
    if has_ties and (cause := CauseSearch(trial.reruns, scatters).other_quantiser()):
        return Finding("fault", f"The output is far nearer to what it would be if {cause}.")
    return Finding("undecided" if lines else "rounding", "\n".join(lines), parts)


def named_tensors(x: Any, name: str = "output", with_numbers: bool = True) -> dict[str, Tensor]:
    """The tensors, arrays and numbers in nested tuples, lists and dicts, each by its path."""
    if isinstance(x, Mapping | list | tuple):
        parts = x.items() if isinstance(x, Mapping) else enumerate(x)
        found = (named_tensors(part, f"{name}[{key!r}]", with_numbers) for key, part in parts)
        return {path: tensor for some in found for path, tensor in some.items()}
    if with_numbers and isinstance(x, int | float | np.generic):
        x = np.asarray(x)
    x = x.values if isinstance(x, Result) else _from_array(x)
    if not isinstance(x, Tensor):
        return {}
    require_dense(x, name if with_numbers else "an operand")
    return {name: x}


def _call(function: Any, arguments: Any, seen: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The function's results, which must be laid out as the kernel's are."""
    operands, keywords = mapped(lambda x: x.detach().requires_grad_(x.requires_grad), arguments)
    results = named_tensors(function(*operands, **keywords))
    are_named = all("['" in name for name in (*seen, *results))
    if len(seen) == len(results) == 1 and not are_named:  # such as autograd.grad's tuple of one
        results = dict(zip(seen, results.values(), strict=True))
    if seen.keys() != results.keys():
        raise InputError(
            f"the outputs do not match: the kernel gave {len(seen)} ({', '.join(seen)}), and the "
            f"function gave {len(results)} ({', '.join(results) or 'no tensor'})"
        )
    for name, x in seen.items():
        result = results[name] = _as_real(results[name])
        if result.shape != x.shape:
            raise InputError(
                f"{name} has the shape {tuple(x.shape)}, and the function's has "
                f"{tuple(result.shape)}"
            )
        if x.is_floating_point() and not is_real(x.dtype) and is_real(result.dtype):
            top = torch.finfo(x.dtype).max  # an FP8 output saturates
            results[name] = result.clamp(-top, top).to(x.dtype)
    return results


def _finding(name: str, x: Scatter, device: Device, whole: Trial, cut: Cut | None) -> Finding:
    if x.why_undecided:
        return Finding("undecided", f"{name} cannot be judged: {x.why_undecided}.")
    if not x.is_wrong:
        return Finding("rounding")
    seen, true, wrong, shape = x.seen.numpy(), x.true.numpy(), x.to_show(), tuple(x.shape)
    if cut and not cut.is_drawn:  # the other rows are right
        seen, true = (y[name].double().flatten().numpy() for y in (whole.seen, whole.true))
        shape = tuple(whole.seen[name].shape)
        wrong = cut.among_all(wrong)
    lines = [f"{name}: {residual.headline(wrong, device.name)}"]
    if not x.objection and x.worst < math.inf:
        lines.append(
            f"The worst is {x.worst:.3g} standard deviations of rounding away, and the limit is "
            f"{x.limit:.2g}."
        )
    fmt = FORMATS.get(name_of(x.dtype), INT64)  # any integer type has the same spacing
    described = residual.describe(seen, true, wrong.ravel(), fmt, shape, x.objection)
    lines += [line.replace(fmt.name, name_of(x.dtype)) for line in described]
    is_widened = fmt.bits > 16 and is_real(x.dtype) and any(fits(x.seen, half) for half in HALVES)
    if is_widened and len(np.unique(x.seen)) >= 16:
        lines.append("Every value fits in 16 bits: if you widened the output, pass it as it was.")
    return Finding("fault", "\n".join(lines))


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _from_array(x: Any) -> Any:
    if not isinstance(x, np.ndarray):
        return x
    fmt = FORMATS.get(type_name(x))
    return to_tensor(read_values(x, "an array")[0], fmt) if fmt else torch.from_numpy(x.copy())


def _compact(x: Any) -> Tensor:
    """A slice of a large tensor would have a shadow of all of it."""
    if (x := _from_array(x)).untyped_storage().nbytes() <= 4 * x.nbytes:
        return x
    return x.detach().clone().requires_grad_(x.requires_grad)
