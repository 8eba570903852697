"""Try faults in the steps of a reference function, and name one that predicts the output."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemmlab.checking import step_faults
from gemmlab.checking.reruns import Reruns
from gemmlab.checking.residual import one_of, times, with_advice
from gemmlab.checking.scatter import Scatter, distance
from gemmlab.checking.step_faults import Change
from gemmlab.checking.steps import HALVES, rounding_error, sample
from gemmlab.errors import NotModelledError
from gemmlab.wording import join

_WORK, _LEAST_RUNS, _MOST_RUNS = 5e7, 8, 160  # that the search may take
_PICKS = 1 << 12  # of each output's values, that it looks at, beside some wrong ones
_BETTER = 0.3  # times the squared errors, that a fault may leave unexplained
_SURE = 0.03  # and that end the search
_ENOUGH = 8  # distinct wrong values; fewer fit too much by accident
_NEARLY, _ALIKE = 0.8, 1.05  # times a fault's squared errors: a later one wins; both are named
_SCALED = ("mul", "div", "mean", "convolution")  # may have a wrong factor, as products may
_MOST_QUANTISERS = 6  # that are tried one by one, and not by their lines


class CauseSearch:
    """The picked values of all the outputs lie end to end, in each of its tensors."""

    def __init__(self, reruns: Reruns, scatters: Mapping[str, Scatter]) -> None:
        self.reruns, self.scatters, self.picks = reruns, list(scatters.values()), {}
        for name, x in scatters.items():
            far = (x.z > x.limit).nonzero()[:, 0]
            self.picks[name] = torch.cat([sample(len(x.z), _PICKS), far[:: len(far) // 256 + 1]])
        self.seen, self.true, self.deviation, self.z = (
            self._picked({name: getattr(x, field) for name, x in scatters.items()})
            for field in ("seen", "true", "deviation", "z")
        )
        self.sizes = [len(picks) for picks in self.picks.values()]
        self.wrong = [
            x.is_wrong or not any(y.is_wrong for y in self.scatters) for x in self.scatters
        ]
        self.is_wrong = torch.tensor(self.wrong).repeat_interleave(torch.tensor(self.sizes))
        self.miss = self._miss(self._distances(self.true))
        runs = _WORK / (1 + reruns.values_made + reruns.multiply_adds / 32)
        self.runs_left = min(max(runs, _LEAST_RUNS), _MOST_RUNS)

    def cause(self, passes: Callable[[str], bool]) -> str:
        """Empty if nothing fits. `passes` says whether the output is right under a keyword."""
        is_off = self.is_wrong & self.seen.isfinite()
        is_off &= self.z > (1 if any(x.objection for x in self.scatters) else 4)
        if len(np.unique(self.seen[is_off])) < _ENOUGH:
            return self._cheap_arithmetic(passes)
        # In 16 bits, a factor, an offset and another epsilon mimic each other, and other faults.
        fits, bar = dict(self._fits_of_the_whole()), math.inf
        if not any("times" in cause and fits[cause] < _SURE * self.miss for cause in fits):
            if cause := self.other_quantiser():
                return cause
            for cause, miss in self._planted():
                if miss < bar:
                    fits[cause], bar = miss, _NEARLY * miss
                if miss < _SURE * self.miss:
                    break
        best = [cause for cause, miss in fits.items() if miss <= _ALIKE * min(fits.values())]
        return one_of(best) or self._cheap_arithmetic(passes)

    def other_quantiser(self) -> str:
        """A quantiser's ties can move the outputs nearly as far as another one, or none, does."""
        steps, fits = self.reruns.steps, {}
        for fault, every, change, also in step_faults.other_quantisers(steps):
            by_line = [
                [i for i in every if steps[i].place == steps[first].place] for first in every
            ]
            parts = [[i] for i in every] if len(every) <= _MOST_QUANTISERS else by_line
            for indices in dict.fromkeys(map(tuple, [every, *parts])) if every else ():
                if (values := self._edited([*indices, *also], change)) is None:
                    break
                calls, where = by_line[every.index(indices[0])], steps[indices[0]].place
                if len(indices) < len(calls):
                    where += f", in its call {calls.index(indices[0]) + 1} of {len(calls)},"
                fits[f"the quantisation {where} {fault}"] = self._fit(values)
                if len(indices) == len(every) and not self._goes_part_way(values):
                    break
        fitting = (cause for cause, miss in fits.items() if miss < math.inf)
        return min(fitting, key=fits.__getitem__, default="")

    def _goes_part_way(self, values: Tensor) -> bool:
        """Whether the kernel's errors hold a good share of these values' errors, but not all."""
        own, theirs = (
            ((x - self.true) / self.deviation).nan_to_num(0, 0, 0) for x in (self.seen, values)
        )
        return bool(0.15 * (theirs @ theirs) < own @ theirs < 0.95 * (theirs @ theirs))

    def _fits_of_the_whole(self) -> Iterator[tuple[str, float]]:
        names = [name for name, is_wrong in zip(self.picks, self.wrong, strict=True) if is_wrong]
        subject = names[0] if len(names) == 1 else f"each of {join(names)}"
        subject = "the output" if len(self.picks) == 1 else subject
        for factor, miss in self._fitted(lambda x: self.true.where(~self.is_wrong, self.true * x)):
            yield f"{subject} is {times(factor)}", miss
        for x, miss in self._fitted(lambda x: self.true + (x - 1) * self.is_wrong.double()):
            yield f"{subject} has an offset of about {x - 1:+.3g}", miss
        steps = self.reruns.steps
        if indices := [i for i, step in enumerate(steps) if step_faults.has_an_epsilon(step)]:
            step, scaled = (
                steps[indices[0]],
                partial(self._scaled, indices, step_faults.with_epsilon),
            )
            for factor, miss in self._fitted(scaled):
                found = f"about {max(factor, 0) * step.args[-1]:.2g}, not {step.args[-1]:.2g}"
                if factor > -0.25:  # it may be a noisy zero
                    yield f"the epsilon of {step} is {found}", miss

    def _planted(self) -> Iterator[tuple[str, float]]:
        # A line in a loop has its fault every time, and a gradient's mask is the forward pass's.
        groups: dict[Any, list[int]] = {}
        for index, step in enumerate(self.reruns.steps):
            mask = step_faults.mask_of(step)
            others = [x for x in step.args if isinstance(x, float)]
            shapes = [x.shape[1:] for x in step.args if isinstance(x, Tensor)]
            key = (step.name, step.place, *others, *shapes)
            groups.setdefault(key if mask is None else (mask.shape, mask.dtype), []).append(index)
        is_wide = any(x.is_wrong and x.dtype not in HALVES for x in self.scatters)
        kinds = (
            step_faults.moved_masks, step_faults.left_out, step_faults.other_activations, None,
            step_faults.short_sums, is_wide and step_faults.rounded_results,
        )  # fmt: skip
        for faults in kinds:
            for indices in groups.values():
                step = self.reruns.steps[indices[0]]
                if faults is None and (step.is_matmul or step.name in _SCALED):
                    for factor, miss in self._fitted(
                        partial(self._scaled, indices, step_faults.with_factor)
                    ):
                        yield f"the result of {step} is {times(factor)}", miss
                for cause, change in faults(step) if faults else ():
                    yield cause.format(step=step), self._fit(self._edited(indices, change))

    def _cheap_arithmetic(self, passes: Callable[[str], bool]) -> str:
        """Its errors are roundings, so they count as predicted once half of them are."""
        errors, sizes = (x[self.is_wrong].abs() for x in (self.seen - self.true, self.true))
        is_gross = errors.nanmedian() > sizes.nanmedian() > 0
        is_gross |= (self.seen[self.z > 4] == 0).double().mean() > 0.9  # they were not written
        for keyword, cause, indices, change in (
            () if is_gross else step_faults.cheap_sums(self.reruns.steps)
        ):
            if (values := self._edited(indices, change)) is None:
                continue
            before, after = (self._unexplained(x) for x in (self.true, values))
            if len(self.seen[before > 1].unique()) >= _ENOUGH and after.sum() < before.sum() / 2:
                return with_advice(cause, {keyword: True} if passes(keyword) else {})
        return ""

    def _unexplained(self, values: Tensor) -> Tensor:
        """The wrong outputs' squared distances from these values, once those are rounded."""
        parts = (x.split(self.sizes) for x in (self.seen, values, self.deviation))
        distances = [
            distance(seen, x.rounded(own), unit, x.dtype)
            for x, seen, own, unit in zip(self.scatters, *parts, strict=True)
        ]
        return torch.cat(distances).square().where(self.is_wrong, 0)

    def _picked(self, outputs: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([outputs[name].take(picks).double() for name, picks in self.picks.items()])

    def _edited(self, indices: Sequence[int], change: Change) -> Tensor | None:
        self.runs_left -= 1
        if self.runs_left >= 0:
            with suppress(NotModelledError):  # the function need not survive a fault
                changes = dict.fromkeys(indices, partial(_applied, change))
                return self._picked(self.reruns.run(changes=changes))
        return None

    def _scaled(self, indices: list[int], change: Change, factor: float) -> Tensor | None:
        return self._edited(indices, partial(change, factor))

    def _fitted(self, predict: Callable[[float], Tensor | None]) -> Iterator[tuple[float, float]]:
        """The best factor by the secant method, and its miss, if it holds."""

        def errors(values: Tensor) -> Tensor:
            return ((values - self.seen) / self.deviation * self.is_wrong).nan_to_num(0, 0, 0)

        last, before, factor = 1.0, errors(self.true), 1.01
        for attempt in range(9):
            if (values := predict(factor)) is None:
                return
            now = errors(values)
            slope = (now - before) / (factor - last)
            move, left = -float(slope @ now / (slope @ slope)), float(now @ now)
            is_stuck = not math.isfinite(move) or (attempt > 1 and left > 0.9 * before @ before)
            is_settled = attempt and (is_stuck or abs(move) < 1e-4 * abs(factor))
            if is_settled and (miss := self._fit(values)) < math.inf:
                yield factor if abs(factor) > 1e-3 else 0.0, miss
                return
            if is_stuck or (
                not attempt and left - move**2 * (slope @ slope) > 0.8 * before @ before
            ):
                return
            last, before, factor = factor, now, factor + (move or 1e-12)

    def _distances(self, values: Tensor) -> list[Tensor]:
        """From each output to these values, whose errors are larger where they are."""
        parts = self.seen, values, (values - self.true).nan_to_num(0, 0, 0), self.deviation
        found = []
        for x, seen, own, change, unit in zip(
            self.scatters, *(part.split(self.sizes) for part in parts), strict=True
        ):
            share = 2 * rounding_error(x.dtype) if x.dtype.is_floating_point else 0
            found.append(distance(seen, own, unit.hypot(share * change), x.dtype).clamp(max=1e3))
        return found

    def _miss(self, distances: list[Tensor]) -> float:
        pairs = zip(distances, self.wrong, strict=True)
        return sum(float(z @ z) / len(z) for z, is_wrong in pairs if is_wrong)

    def _fit(self, values: Tensor | None) -> float:
        """The mean squared distance that is left; infinite unless these values are the kernel's."""
        if values is None:
            return math.inf
        pairs = zip(distances := self._distances(values), self.scatters, strict=True)
        holds = all(z @ z <= 2 * len(z) and z.max() <= 2 * x.limit for z, x in pairs)
        return miss if holds and (miss := self._miss(distances)) < _BETTER * self.miss else math.inf


def _applied(change: Change, func: Any, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A change that need not know whether its operator works in place."""
    if func._schema.is_mutable:
        return first.copy_(change(func, first.clone(), *args, **kwargs))
    result = change(func, first, *args, **kwargs)
    return result.clone() if isinstance(result, Tensor) else result
