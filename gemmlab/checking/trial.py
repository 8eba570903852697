"""Make as few runs of a function, on as few of its rows, as settle a kernel's outputs."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gemmlab.checking import rows
from gemmlab.checking.noise import Precision
from gemmlab.checking.reruns import Reruns
from gemmlab.checking.scatter import MOST_RUNS, Scatter
from gemmlab.checking.steps import HALVES, is_real, mapped
from gemmlab.errors import NotModelledError

# The noisy runs, and those with ties moved, after which an output that is not clear gets more.
_STAGES = ((2, 4), (4, 8), (6, 8), (12, 24), (MOST_RUNS, 72))
_TIE_MOVES = (5, -5, 1, -1, 5, -5, 2.5, -2.5)  # in standard deviations; each pair has one seed
_LARGE = 1 << 16  # outputs, for which any stage can do
_MANY = 64  # rows or outputs, of which a share means something
_ENOUGH_RUNS = 6  # to estimate the deviations of fewer outputs
_WELL_WITHIN = 1.5  # deviations, within which those pass sooner
_COSTLY = 1 << 20  # values that the steps make, for which that is worth trying

Scatters = dict[str, Scatter]


@dataclass
class Trial:
    """A kernel's outputs beside the `true` ones. They are all that it gave, or a `cut` of them.

    `wide` and `factors` are as in Precision.
    """

    runs_of: Callable[[Any, Mapping[str, Tensor]], Reruns]
    arguments: Any
    seen: dict[str, Tensor]
    wide: torch.dtype
    factors: torch.dtype
    cut: rows.Cut | None = None

    def __post_init__(self) -> None:
        self.reruns = self.runs_of(self.arguments, self.seen)
        self.true = self.reruns.run()

    def judged(self) -> Scatters:
        """An output's type says how precise the kernel claims to be."""
        groups, wide, factors = dict[Precision, list[str]](), self.wide, self.factors
        has_halves = any(x.dtype in HALVES for x in self.seen.values())
        for name, x in self.seen.items():
            # Where the reference returns another 16-bit type, its steps' types say nothing.
            written = self.reruns.types[name]
            follows_types = written not in HALVES or written == x.dtype
            if not is_real(x.dtype):  # codes or indices
                precision = Precision(wide, factors, factors, True)
            elif x.dtype in HALVES:
                precision = Precision(wide, x.dtype, factors, follows_types)
            else:
                precision = Precision(wide, wide, factors, follows_types or has_halves)
            if x.numel():
                groups.setdefault(precision, []).append(name)

        scatters: Scatters = {}
        for precision, names in groups.items():
            scatters |= self._scored(names, precision)
            # The reference may keep in float32 just the steps that need it.
            again = [name for name in names if scatters[name].why_undecided]
            if again and precision.working != wide and any(x.is_wide for x in self.reruns.steps):
                scatters |= self._scored(again, precision._replace(working=wide))
        return scatters

    def settled_on_some_rows(self) -> tuple["Trial", Scatters] | None:
        """If they give the verdict of all the rows, and show where a failure lies."""
        if not (part := self._on(rows.drawn(self.seen, self.true))) or not (cut := part.cut):
            return None
        with suppress(NotModelledError):
            scatters = part.judged()
            wrong = [x for x in scatters.values() if x.is_wrong]
            if any(x.why_undecided for x in scatters.values()):
                return None
            if wrong and cut.is_drawn:
                return (part, scatters) if all(cut.is_typical(x.to_show()) for x in wrong) else None
            # No last rounding explains a copy's error, and chosen rows err more than the others.
            is_rounded = all(x.deviation.all() for x in scatters.values() if is_real(x.dtype))
            if cut.has_all_doubts and is_rounded and not any(x.objection for x in wrong):
                return part, scatters
        return None

    def to_search(self, scatters: Scatters) -> tuple[Reruns, Scatters]:
        """Rows in which to look for the cause of a failure."""
        first = next(x for x in scatters.values() if x.is_wrong)
        is_slow = first.count >= _LARGE or self.reruns.values_made >= _COSTLY
        for cut in rows.from_best_to_worst(first.z.view(first.shape)) if is_slow else ():
            if part := self._on(cut):
                return part.reruns, {name: x.part(cut) for name, x in scatters.items()}
        return self.reruns, scatters

    def _on(self, cut: rows.Cut | None) -> "Trial | None":
        """If the function gives those rows from the same rows of its operands."""
        operands: list[Tensor] = []
        mapped(operands.append, self.arguments)
        if cut and any(map(cut.applies_to, operands)):
            with suppress(Exception):  # the function may do anything with operands of another shape
                arguments, seen = mapped(cut.of, (self.arguments, self.seen))
                part = replace(self, arguments=arguments, seen=seen, cut=cut)
                if all(_are_alike(x, cut.of(self.true[name])) for name, x in part.true.items()):
                    return part
        return None

    def _scored(self, names: list[str], precision: Precision) -> Scatters:
        """A right output, and a very wrong one, need few runs."""
        group = {name: Scatter(self.seen[name], self.true[name], self.cut) for name in names}
        reruns, done, tied = self.reruns, 0, 0
        narrowest = precision.factors if precision.follows_types else precision.working
        has_constants = any(step.scales_by_a_constant for step in reruns.steps)
        is_large = max(x.count for x in group.values()) >= _LARGE
        least = 0 if is_large or reruns.values_made >= _COSTLY else _ENOUGH_RUNS
        may_confirm = is_large and not self.cut

        def not_right() -> Scatters:
            for x in group.values():
                x.score(narrowest, has_constants)
            return {name: x for name, x in group.items() if x.is_wrong or x.why_undecided}

        reruns.forget_noise()
        for noisy_runs, tie_runs in (stage for stage in _STAGES if stage[0] >= least):
            for seed in range(done, noisy_runs):
                found = reruns.run(precision=precision, seed=seed)
                for name, x in group.items():
                    x.add_noisy(found[name])
                del found
            done, others = noisy_runs, not_right()
            is_plain = all(x.worst <= _WELL_WITHIN for n, x in group.items() if n not in others)
            is_plain &= all(_is_gross(x, done) and not reruns.can_jump for x in others.values())
            if done < _ENOUGH_RUNS and not (is_large or is_plain):
                continue
            needs_ties = reruns.can_jump and any(x.is_wrong or tied for x in others.values())
            if needs_ties and tied < tie_runs:
                for run in range(tied, tie_runs):
                    move = _TIE_MOVES[run % len(_TIE_MOVES)]
                    with suppress(NotModelledError):  # the output may then have another shape
                        found = reruns.run(deviations=move, seed=run // 2)
                        for name, x in group.items():
                            x.add_with_ties_moved(found[name], abs(move) == 1)
                was_tied, tied, others = tied, tie_runs, not_right()
                if not was_tied and any(x.why_undecided and x.has_ties for x in others.values()):
                    with suppress(NotModelledError):  # in 16 bits, a tie may be exact
                        found = reruns.run(as_written=True)
                        for name, x in group.items():
                            x.add_possible(found[name])
                        others = not_right()
            unclear = {n: x for n, x in others.items() if not _is_clear(x, done, reruns.can_jump)}
            is_local = all(x.is_wrong and not x.is_wrong_together for x in unclear.values())
            if may_confirm and is_local:
                may_confirm = False
                unclear = {n: x for n, x in unclear.items() if not self._confirms(n, x, precision)}
            if not unclear:
                break
        return group

    def _confirms(self, name: str, x: Scatter, precision: Precision) -> bool:
        """Whether some wrong rows stay so after all the runs that they need. It updates `x.z`."""
        with suppress(NotModelledError):
            for cut in rows.beyond(x.z.view(x.shape), x.limit):
                if part := self._on(cut):
                    y = part._scored([name], precision)[name]
                    if is_confirmed := y.is_wrong and not y.objection:
                        z = cut.among_all(y.z.view(y.shape).numpy())
                        x.z, x.worst = torch.from_numpy(z).flatten(), y.worst
                    return is_confirmed
        return False


def _is_clear(x: Scatter, runs: int, can_jump: bool) -> bool:
    """Whether more runs could not change a failure."""
    has_many_rows = x.count >= max(_LARGE, _MANY * x.width)
    if not can_jump and _is_gross(x, runs):
        return True
    if runs < 4 and not has_many_rows:
        return False
    if has_many_rows and runs >= 4 and x.is_wrong and (x.has_slope or x.is_beyond_all_ties):
        return True
    if can_jump and has_many_rows and runs >= 12:  # by now, each simple tie has gone both ways
        return bool(x.objection) or x.share_beyond(3 * x.limit) > 0.001
    if can_jump or runs < 4:  # a tie that the runs have missed is as far off as a fault
        if has_many_rows and x.has_ties and x.share_beyond(x.limit if runs < 4 else 2) > 0.5:
            return True
        return x.share_beyond(3 * x.limit) > 0.25
    is_gross = x.share_beyond(3 * x.limit) > 0.005 or x.worst > 30 * x.limit
    return is_gross or (has_many_rows and (x.is_wrong_together or x.share_beyond(2) > 0.5))


def _is_gross(x: Scatter, runs: int) -> bool:
    """Too far off for deviations that so few runs have estimated badly."""
    is_widespread = x.count >= _MANY and x.share_beyond(3 * x.limit) > 0.25
    is_placed = x.count < _MANY or runs >= 4  # or right values would be listed beside the wrong
    return x.is_wrong and (is_widespread or (is_placed and x.worst > x.limit_after(runs)))


def _are_alike(some: Tensor, others: Tensor) -> bool:
    """But for the order of a float64 sum."""
    typical = float(others.flatten()[:1024].double().abs().nan_to_num(0, 0).median())
    return torch.equal(some, others) or torch.allclose(some, others, 1e-11, 1e-11 * typical, True)
