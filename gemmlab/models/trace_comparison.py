"""Where two traced runs of a model part, and whether rounding explains it.

To judge, the reference model runs again. Each tensor that a layer takes or gives is noted, and then
replaced by the other run's, so that no error passes from one layer to the next.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gemmlab.analysis.answers import Answer, Shown
from gemmlab.checking.functions import Finding, check_function, named_tensors
from gemmlab.checking.readings import chip
from gemmlab.checking.steps import HALVES, coarsest, fits, is_real, name_of
from gemmlab.checking.sums import Allowed
from gemmlab.errors import InputError, first_line, warn
from gemmlab.metrics.closeness import change
from gemmlab.metrics.summary import normwise
from gemmlab.models import recording
from gemmlab.models.recording import OUTPUT, ROOT, Call, Recording, by_layer, tensors_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Point = tuple[str, int, str]  # a layer, the count of its earlier calls, and a tensor's place
Points = dict[Point, Tensor]

_INPUT_EPSILONS = 4  # of an input's largest value, as the code before the model rounds too
_MEANINGS = {
    "layer": "",
    "differing_share": "of its outputs, those with other bits",
    "normwise": "their difference over their size, with all that earlier layers passed on",
    "verdict": "of the layer alone, given its own inputs",
}
_NOT_REPEATED = (
    "The reference's own output changes when it runs again, as with dropout, quantisation under "
    "emulate, an overflow, weights that changed since, or the padding that TransformerEncoder "
    "skips unless you call torch.backends.mha.set_fastpath_enabled(False)."
)


class TraceComparison(Answer):
    """What `Trace.compare` returns. The layers are judged when a verdict is first asked for."""

    def __init__(self, ours: Recording, theirs: Recording) -> None:
        self._runs, self._ours = (ours, theirs), _points(ours.whole())
        own, other = by_layer(ours.calls), by_layer(theirs.whole())
        self._common = [layer for layer in own if layer in other]
        self._lone = [x for x in own if x not in other], [x for x in other if x not in own]
        self._theirs = _lined_up(own, other)
        self._precision = coarsest(ours.precision, theirs.precision)
        self._differences: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self.first_difference: str | None = None
        for point, x in self._ours.items():
            layer, _, place = point
            if point in self._theirs and place.startswith("output"):
                self._differences.setdefault(layer, []).append(pair := (x, self._theirs[point]))
                differs = bool(_differs(*pair).any())
            else:  # another shape, unless the runs cut their work differently
                differs = place == OUTPUT and len(own[layer]) == len(other.get(layer, ()))
            self.first_difference = self.first_difference or (layer if differs else None)
        if not self._differences:
            raise InputError(
                "the two runs have no layer of the same name and shape: give them the same input. "
                f"One has {_shapes(own)}, and the other {_shapes(other)}"
            )

    @property
    def first_fault(self) -> str | None:
        """The innermost first layer whose output, given its own inputs, rounding cannot explain."""
        faults, undecided = self._with("fault"), self._with("undecided")
        if undecided and not faults:
            message = f"{_listed(undecided)} cannot be judged. {self._findings[undecided[0]].text}"
            if undecided == list(self._findings):
                raise InputError(message)
            warn(f"no fault was found, but {message}")
        return next(iter(faults), None)

    @cached_property
    def table(self) -> pd.DataFrame:
        rows: list[tuple[str, float, float, str]] = []
        for layer in self._common:
            share = error = math.nan
            verdict = self._findings.get(layer, Finding("rounding")).verdict
            if pairs := self._differences.get(layer):
                sides = zip(*pairs, strict=True)
                x, y = (torch.cat([t.double().flatten() for t in side]) for side in sides)
                share, size = float(_differs(x, y).double().mean()), x.nan_to_num(0, 0, 0)
                error = normwise(change(y.numpy(), x.numpy()), size.numpy()) if share > 0 else share
            plain = "not compared" if not pairs else verdict if share > 0 else "same bits"
            rows.append((layer, share, error, verdict if verdict == "fault" else plain))
        lone = zip(self._lone, ("only in the reference", "only in the other run"), strict=True)
        rows += [(layer, math.nan, math.nan, where) for layers, where in lone for layer in layers]
        return pd.DataFrame(rows, columns=list(_MEANINGS))

    @cached_property
    def summary(self) -> str:  # type: ignore[override]
        faults, undecided = self._with("fault"), self._with("undecided")
        precision = name_of(self._precision)
        lines = [f"The runs first differ in {self.first_difference}."]
        if self.first_difference is None:
            lines = ["The runs have the same bits in each layer that was compared."]
        elif faults:
            lines.append(f"The first that {precision} rounding cannot explain is {faults[0]}.")
            lines.append(self._findings[faults[0]].text)
            if not self._runs[1].steps:
                lines.append("Saved outputs cannot tell that layer from the code just before it.")
        elif not undecided:
            lines.append(f"Given its own inputs, each layer is within {precision} rounding.")
        if self._inputs.text and self._inputs.verdict != "fault":
            lines.append(self._inputs.text)
        if self._runs[1].steps and ROOT not in self._common:
            lines.append(
                "The code between the traced layers was not checked: trace their parent too."
            )
        if undecided:
            lines.append(f"Not judged: {_listed(undecided)}. {self._findings[undecided[0]].text}")
        lists = {
            "Later faults": faults[1:],
            "Shapes do not match": [x for x in self._common if x not in self._differences],
            "Only in the reference": self._lone[0],
            "Only in the other run": self._lone[1],
        }
        return "\n".join(lines + [f"{key}: {_listed(x)}." for key, x in lists.items() if x])

    def plot(self) -> "Figure":
        """Each layer's difference by depth, with the faults marked.

        Returns
        -------
        matplotlib.figure.Figure
            It leaves out the layers that are equal, or whose difference is not finite.
        """
        from gemmlab.plots import curves

        table = self.table.rename_axis("depth").copy()
        for first in self._with("fault")[:1]:
            table.loc[table.layer == first, "verdict"] = f"fault in {first}"
        shown = table[table.normwise.between(0, math.inf, "neither")]
        drawn = {"table": shown} if len(shown) else {"table": table, "log_y": False}
        return curves(x="depth", y="normwise", line="verdict", log_x=False, **drawn)

    def _parts(self) -> dict[str, Any]:
        firsts = {"first_difference": self.first_difference, "first_fault": self.first_fault}
        return firsts | {"table": self.table}

    def _shown(self) -> list[Shown]:
        return [Shown("Each layer", self.table, _MEANINGS)]

    def _with(self, verdict: str) -> list[str]:
        return [layer for layer, found in self._findings.items() if found.verdict == verdict]

    @cached_property
    def _inputs(self) -> Finding:
        """A later call may be given what an earlier one made, so only the first can be a fault."""
        ours, theirs = (run.inputs() for run in self._runs)
        given, found = _points(ours), Finding("rounding")
        for point, y in _lined_up(by_layer(ours), by_layer(theirs)).items():
            x, (layer, number, place) = given[point], point
            gap = _epsilons_apart(x, y, self._precision)
            if gap and not _is_mask(place, y):
                where = f"{place} of {layer}" + (f", in call {number + 1}" if number else "")
                is_first = (layer, number) == (ours[0].layer, 0) or len(theirs) == 1
                if is_first and gap > _INPUT_EPSILONS:
                    text = f"The model's inputs differ by more than rounding: see {where}."
                    return Finding("fault", text)
                if not found.text:
                    text = f"The model's inputs differ by more than a cast: see {where}."
                    found = Finding("rounding", text)
        return found

    @cached_property
    def _findings(self) -> dict[str, Finding]:
        """Each layer's worst. Those of one verdict are in the order in which they happened."""
        if self.first_difference is None:
            return {}
        worst = {ROOT: self._inputs} if self._inputs.verdict == "fault" else {}
        try:
            with _disable_current_modes():
                control = self._judge({point: self._ours[point] for point in self._theirs}, 1)
                judged = self._judge(self._theirs, 2)
        except Exception as error:  # the model's own code may raise anything
            reason = f"The reference cannot run again: {first_line(error)}."
            return dict.fromkeys(self._common, Finding("undecided", reason)) | worst
        for point in self._theirs:
            layer, found = control.get(point, (point[0], Finding("fault")))
            if found.verdict != "rounding" and (point in control or point[2] == OUTPUT):
                text = found.text if found.verdict == "undecided" else _NOT_REPEATED
                judged[point] = layer, Finding("undecided", text)
        misshapen = self._misshapen_inputs()
        for point, (layer, found) in judged.items():
            if found.verdict == "fault":
                judged[point] = layer, Finding("fault", found.text + misshapen.get(layer, ""))
        for verdict in ("fault", "undecided", "rounding"):
            for layer, found in judged.values():
                if found.verdict == verdict:
                    worst.setdefault(layer, found)
        return worst

    def _misshapen_inputs(self) -> dict[str, str]:
        """By layer, a line on its first input that has another shape in the other run.

        That may be the fault, or only another layout.
        """
        own, other = (by_layer(run.calls) for run in self._runs)
        alike = (other[x] for x in self._common if len(own[x]) == len(other[x]))
        theirs = _points([call for calls in alike for call in calls])
        makers: dict[Any, Point] = {}
        lines: dict[str, str] = {}
        for point, x in self._ours.items():
            layer, _, place = point
            if theirs.get(point, x).shape == x.shape or x.dtype == torch.bool or _is_mask(place, x):
                continue
            shapes = tuple(theirs[point].shape), tuple(x.shape)
            maker, _, its_place = makers.setdefault(shapes, point)
            if layer not in lines and not place.startswith("output"):
                lines[layer] = (
                    f"\nThe fault may lie before it: {its_place} of {maker} has the shape "
                    f"{shapes[0]}, and in the reference {shapes[1]}, so the layer was not given "
                    "that input."
                )
        return lines

    def _judge(self, seen: Points, count: int) -> dict[Point, tuple[str, Finding]]:
        """The layer that made each tensor, and its finding. The first `count` runs take part."""
        runs = self._runs[:count]
        working = coarsest(*(run.precision for run in runs))

        def narrowed(x: Tensor, name: str) -> Tensor:
            types = [run.buffer_types[name] for run in runs if name in run.buffer_types]
            return _narrowed(x, coarsest(*types or [working])) if is_real(x.dtype) else x

        def function() -> list[Tensor]:
            made = self._replay(seen, narrowed)
            return [made[point][1] for point in unequal]

        plain = self._replay(seen, lambda x, name: x)
        unequal = [point for point, (_, x) in plain.items() if _differs(x, seen[point]).any()]
        judged = {point: (layer, Finding("rounding")) for point, (layer, _) in plain.items()}
        if unequal:
            outputs = [
                x.to(working) if is_real((x := seen[at]).dtype) and fits(x, working) else x
                for at in unequal
            ]
            device, allowed = chip(runs[-1].device), Allowed(allow_tf32=runs[-1].allows_tf32)
            whole = check_function(
                outputs, function, (), device=device, allowed=allowed, find_cause=False
            )
            for point, name in zip(unequal, named_tensors(outputs), strict=True):
                found, (layer, _, place) = whole.parts.get(name, whole), point
                if (seen[point].double().isfinite() != plain[point][1].double().isfinite()).any():
                    found = Finding("fault", f"{name} has infinities or NaN in only one run.")
                text = found.text.replace(name, f"{place.capitalize()} of {layer}")
                judged[point] = plain[point][0], Finding(found.verdict, text)
        return judged

    def _replay(
        self, seen: Points, convert: Callable[[Tensor, str], Tensor]
    ) -> dict[Point, tuple[str, Tensor]]:
        """What the reference makes at each point from the tensors seen before it, and where."""
        made, counts, running = {}, Counter[str](), list[str]()

        def replace(layer: str, number: int, tensors: Mapping[str, Tensor]) -> None:
            for place, x in tensors.items():
                if (point := (layer, number, place)) in seen and seen[point].shape == x.shape:
                    if running:
                        made[point] = running[-1], x.clone()
                    x.data = torch.empty_like(x).copy_(seen[point])  # for all that hold x

        def watcher(layer: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if layer not in self._common:
                return call(*args, **kwargs)
            counts[layer] = (number := counts[layer]) + 1
            replace(layer, number, recording.arguments_in(args, kwargs))
            running.append(layer)
            replace(layer, number, tensors_in(output := call(*args, **kwargs)))
            running.pop()
            return output

        self._runs[0].replay(watcher, convert)
        return made


def read_saved(saved: object) -> Recording:
    """Tensors by layer. Those of a 16-bit run are often saved as float32."""
    if not isinstance(saved, Mapping):
        raise InputError(
            f"compare takes a trace or a dict of tensors by layer, not {type(saved).__name__}. "
            "gl.load_tensors reads a file"
        )
    run = Recording(nn.Module(), (), math.inf)
    for layer, value in saved.items():
        if not (tensors := tensors_in(list(named_tensors(value, f"{layer}", False).values()))):
            raise InputError(f"{layer!r} must be a tensor or an array, not {type(value).__name__}")
        run.calls.append(Call(layer or ROOT, {key: x.detach().cpu() for key, x in tensors.items()}))
    reals = [x for call in run.calls for x in call.tensors.values() if is_real(x.dtype)]
    hidden = (half for half in HALVES if sum(fits(x, half) for x in reals) > len(reals) / 2)
    run.precision = coarsest(run.precision, *hidden, *(x.dtype for x in reals))
    return run


def _points(calls: list[Call]) -> Points:
    points, counts = Points(), Counter[str]()
    for layer, tensors, _ in calls:
        points |= {(layer, counts[layer], place): x for place, x in tensors.items()}
        counts[layer] += 1
    return points


def _lined_up(own: dict[str, list[Call]], other: dict[str, list[Call]]) -> Points:
    """The other run's tensors, cut as this one's are."""
    points: Points = {}
    batch = 1  # of both runs. A matrix with all its tokens in the rows cannot be joined by rows.
    for layer in (layer for layer in own if layer in other):
        both = own[layer], other[layer]
        uses = {sum(call.step == some[0].step for call in some) for some in both}
        stride = uses.pop() if len(uses) == 1 else 1  # a shared module runs several times a step
        for start in range(stride):
            for place in own[layer][start].tensors:
                calls = [some[start::stride] for some in both]
                if all(place in x.tensors for some in calls for x in some):
                    ours, theirs = ([x.tensors[place] for x in some] for some in calls)
                    pieces, axis = _recut(ours, [] if _is_mask(place, ours[0]) else theirs)
                    batch = max(batch, len(ours[0])) if axis else batch
                    if not (axis == 0 and ours[0].ndim == 2 and batch > 1):
                        for i, x in enumerate(pieces):
                            points[layer, start + i * stride, place] = x
    return points


def _recut(ours: list[Tensor], theirs: list[Tensor]) -> tuple[list[Tensor], int | None]:
    """Their tensors in our shapes, and the axis along which they were joined, if they were."""
    if [x.shape for x in theirs] == [x.shape for x in ours]:
        return theirs, None
    for axis in range(ours[0].ndim if theirs else 0):
        with suppress(RuntimeError, IndexError):
            pieces = torch.cat(theirs, axis).split([x.shape[axis] for x in ours], axis)
            if [x.shape for x in pieces] == [x.shape for x in ours]:
                return list(pieces), axis
    return [], None


def _is_mask(place: str, x: Tensor) -> bool:
    """Each type, and each kind of attention, writes a mask in its own way."""
    return place != OUTPUT and is_real(x.dtype) and bool((x < torch.finfo(x.dtype).min / 2).any())


def _epsilons_apart(x: Tensor, y: Tensor, precision: torch.dtype) -> float:
    """The largest gap that no cast explains, in epsilons of the largest value."""
    if not (x.is_floating_point() and y.is_floating_point()):
        return 0.0 if torch.equal(x.double(), y.double()) else math.inf
    limits = torch.finfo(coarsest(precision, *(t.dtype for t in (x, y) if is_real(t.dtype))))
    is_apart = _differs(x.to(y.dtype), y) & _differs(x, y.to(x.dtype))
    least = max(torch.finfo(t.dtype).tiny for t in (x, y)) * limits.eps
    x, y = x.double(), y.double()
    if not (is_apart := is_apart & ~x.isclose(y, limits.eps, least)).any():
        return 0.0
    gaps = (x - y)[is_apart].abs() / (limits.eps * x.nan_to_num(0, 0, 0).abs().max())
    return float(gaps.nan_to_num(math.inf).max())


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Either run may have rounded it, so the checker must not take it for exact."""
    with _disable_current_modes():
        if dtype in HALVES and not torch.equal(x, x.round()):
            x = x.float() * (1 + 2**-20)
    return x.to(dtype)


def _differs(x: Tensor, y: Tensor) -> Tensor:
    """In value, whatever their types. Any NaN equals any other."""
    x, y = x.double(), y.double()
    return ((x != y) | (x.signbit() != y.signbit())) & ~(x.isnan() & y.isnan())


def _shapes(layers: dict[str, list[Call]]) -> str:
    firsts = ((name, calls[0].tensors.get(OUTPUT)) for name, calls in layers.items())
    return _listed([f"{name} {tuple(x.shape)}" for name, x in firsts if x is not None])


def _listed(layers: list[str]) -> str:
    more = f" and {len(layers) - 8} more" if len(layers) > 8 else ""
    return (", ".join(map(str, layers[:8])) or "none") + more
