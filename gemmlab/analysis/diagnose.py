"""Which device, schedule or mistake explains an output that was seen somewhere."""

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gemmlab.activations import activate
from gemmlab.analysis import mistakes
from gemmlab.analysis.answers import Answer, percent
from gemmlab.analysis.candidates import Family, families
from gemmlab.analysis.computation import Computation
from gemmlab.analysis.rows import Devices, as_devices
from gemmlab.analysis.sampling import COLUMNS_AT_ONCE, read_work, sample_size
from gemmlab.devices import registry
from gemmlab.devices.device import Device
from gemmlab.devices.registry import packaged_devices
from gemmlab.errors import InputError
from gemmlab.formats.records import BFLOAT16, FLOAT16, FLOAT32, Format
from gemmlab.formats.rounding import round_array
from gemmlab.formats.tensors import read_values
from gemmlab.metrics.closeness import same_values
from gemmlab.metrics.summary import normwise, rms
from gemmlab.ops.result import Result
from gemmlab.program.arithmetic import round_output
from gemmlab.program.problem import Problem
from gemmlab.program.quantised import Scaled
from gemmlab.program.schedule import Schedule

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EXPLAINED, TIE, APPROXIMATE, UNEXPLAINED = "explained", "tie", "approximate", "unexplained"

_FIRST_LOOK = (8, COLUMNS_AT_ONCE)  # the rows and columns that every candidate is tried on
_RUNNERS_UP = 30
_CLOSER = 10  # times, for a mistake to count without matching every bit


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(Answer):
    """`table` ranks the causes: all that match every output checked, then the nearest others.

    `verdict` is "explained" (one cause matches), "tie" (several do), "approximate" (none does, but
    a mistake comes far nearer than any correct kernel) or "unexplained".
    """

    summary: str
    verdict: str
    table: pd.DataFrame

    def plot(self) -> "Figure":
        """The share of outputs that each of the leading causes reproduces.

        Returns
        -------
        matplotlib.figure.Figure
        """
        rows = self._grouped()
        rows = rows.assign(
            cause=[
                textwrap.fill(f"rank {row.rank}: {_cause(row.devices, row)}", 75)
                for row in rows.itertuples()
            ]
        )
        return self._dots(rows, x="matching_share", row="cause", log=False, marks=[1])

    def _parts(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "table": self.table}

    def _shown(self) -> list[pd.DataFrame]:
        return [self._grouped()]

    def _grouped(self) -> pd.DataFrame:
        keys = [column for column in self.table if column != "device"]
        groups = self.table.groupby(keys, sort=False, dropna=False).device.agg(", ".join)
        return groups.rename("devices").reset_index()[[keys[0], "devices", *keys[1:]]].head(10)


@dataclass
class _Candidate:
    family: Family
    schedule: Schedule | None
    matching: float = 0.0
    residual: float = 0.0
    checked: int = 0


def diagnose(
    a: object,
    b: object,
    output: object,
    *,
    devices: Devices | None = None,
    op: str | Callable[..., Result] | None = None,
    sample_work: float | None = 2e9,
    **options: Any,
) -> Diagnosis:
    """Rank the devices, settings, schedules and known mistakes by how well they reproduce `output`.

    Each candidate is tried on the most informative outputs, and those that match go on to more.

    Parameters
    ----------
    a, b : tensor, array, list or Quantized
        The operator's two operands.
    output : tensor, array or list
        What was seen, in the product's shape and, if possible, in the type that it had.
    devices : device or list of devices, optional
        The emulated devices to try. By default every packaged profile.
    sample_work : float or None
        The multiply-adds to spend on checking more outputs. None checks them all.
    op, **options
        What was meant to run, as for `compare`. Settings that they leave open, such as TF32 and
        fast accumulation, are tried both ways.

    Returns
    -------
    Diagnosis
        `table` ranks the causes, and `verdict` is "explained", "tie", "approximate" or
        "unexplained".
    """
    targets = list(packaged_devices().values()) if devices is None else as_devices(devices)
    emulated = [device for device in targets if isinstance(device, Device)]
    if len(emulated) < len(targets):
        raise InputError("diagnose tries emulated devices: use compare for a live one")
    seen, stored = read_values(output, "output")
    computation = Computation.of(a, b, op, options)
    computation = _with_types(computation, seen, stored, options.get("out_dtype") is None)
    computation.name_unused()
    found = families(computation, emulated)
    meant = found[0].problem
    shape = meant.matrices
    if seen.shape != meant.shape and not (
        isinstance(meant, Scaled) and seen.size == np.prod(shape) and seen.shape[-1:] == shape[-1:]
    ):
        raise InputError(f"output has the shape {seen.shape}, and the product has {meant.shape}")
    if not seen.size:
        raise InputError("the output is empty, so it tells nothing")
    with np.errstate(invalid="ignore"):
        seen = seen.astype(np.float64).reshape(shape)
    usual = _correctly_rounded(meant).reshape(shape)
    order = _most_informative_outputs(seen, usual)

    candidates = [_Candidate(family, s) for family in found for s in family.schedules()]
    rows, columns = (min(n, most) for n, most in zip(shape[1:], _FIRST_LOOK, strict=True))
    candidates = alive = _check(candidates, seen, order, 1, rows, columns)
    # A correct kernel of any kind comes about as near as the control does.
    control = _Candidate(families(computation, [registry.device("ieee")])[0], None)
    correct = [
        c for c in candidates if not (c.family.mistake or mistakes.in_the_schedule(c.schedule))
    ]
    correct += _check([control], seen, order, 1, rows, columns)
    nearest_correct = min((c.residual for c in correct), default=0.0)
    sample_work = read_work(sample_work) or math.inf
    matrices, length = 1, max(meant.length, 1)
    while (alive := [c for c in alive if c.matching == 1]) and (matrices, rows, columns) != shape:
        affordable = min(sample_work / len(alive), 64.0 * matrices * rows * columns * length)
        larger = sample_size(*shape[1:], length, affordable)
        count = min(shape[0], max(int(affordable // (np.prod(larger) * length)), 1))
        if count * np.prod(larger) <= matrices * rows * columns:
            break
        matrices, (rows, columns) = count, larger
        sample_work -= len(alive) * matrices * rows * columns * length
        _check(alive, seen, order, matrices, rows, columns)

    table = _ranked(candidates)
    verdict, summary = _verdict(table, nearest_correct, seen, usual)
    if devices is not None:
        summary += _devices_tried(emulated, found)
    return Diagnosis(summary, verdict, table)


def _devices_tried(devices: list[Device], found: list[Family]) -> str:
    ran = {name for family in found for name, _ in family.settings}
    text = f" Only {', '.join(device.name for device in devices if device.name in ran)} were tried."
    if left := [device.name for device in devices if device.name not in ran]:
        text += f" {', '.join(left)} cannot run this computation: gl.compare says why."
    return text


def _with_types(
    computation: Computation, seen: np.ndarray, stored: Format | None, is_open: bool
) -> Computation:
    """With the types that the output's own implies."""
    meant = computation.problem(registry.device("ieee"))
    if not (is_open and stored) or stored.bits == 64:
        return computation
    if (stored.bits, meant.output.bits) == (32, 16) and _holds(meant.output, seen):
        return computation  # NumPy has no bfloat16, so such an output is often saved as float32
    if stored.bits == 16 and meant.a.format == FLOAT32 and "dtype" not in computation.options:
        return computation.varied(dtype=stored)  # as under autocast
    return computation.varied(out_dtype=stored)


def _holds(fmt: Format, values: np.ndarray) -> bool:
    return bool(same_values(round_array(values, fmt), values).all())


def _flush_shows(family: Family) -> bool:
    """Whether the device flushes subnormal operands, and that moves a correctly rounded output."""
    flushed = mistakes.flushed(family.problem, family.device)
    if not flushed:
        return False
    kept, lost = map(_correctly_rounded, flushed)
    return not same_values(kept, lost).all()


def _cause(devices: str, row: Any) -> str:
    schedule = row.schedule if row.schedule != "the default" else ""
    return "; ".join(filter(None, [devices, row.setting, schedule, row.mistake]))


def _correctly_rounded(problem: Problem) -> np.ndarray:
    """Near enough, by float64: it only picks the outputs to look at."""
    left, right, alpha, addends = problem.terms()
    with np.errstate(all="ignore"):
        total = alpha * np.matmul(left, right, dtype=np.float64)
        total = activate(
            total + sum(weight * x for weight, x in addends), problem.epilogue.activation
        )
    return round_output(total, problem.output).astype(np.float64)


def _most_informative_outputs(
    seen: np.ndarray, usual: np.ndarray
) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """The matrices with their rows and columns, those with unusual outputs first."""
    odd = ~same_values(seen, usual) * (1.0 + 1e6 * (np.isfinite(seen) != np.isfinite(usual)))
    order = []
    for matrix in np.argsort(-odd.sum((1, 2)), kind="stable"):
        rows = np.argsort(-odd[matrix].sum(1), kind="stable")
        # Rows that are all NaN look alike under many causes, so the first look has others too.
        rows = rows[np.r_[0 : min(6, len(rows)), len(rows) - 1 : 5 : -1]] if odd.max() > 1 else rows
        columns = np.argsort(-odd[matrix, rows[: _FIRST_LOOK[0]]].sum(0), kind="stable")
        order.append((int(matrix), rows, columns))
    return order


def _check(
    candidates: list[_Candidate],
    seen: np.ndarray,
    order: list[tuple[int, np.ndarray, np.ndarray]],
    matrices: int,
    rows: int,
    columns: int,
) -> list[_Candidate]:
    """Score the candidates on these outputs, and return those that apply."""
    places = [(matrix, down[:rows], across[:columns]) for matrix, down, across in order[:matrices]]
    wanted = np.stack([seen[matrix][np.ix_(down, across)] for matrix, down, across in places])
    finite, family, windows, applying = np.isfinite(wanted), None, [], []
    for candidate in candidates:
        if candidate.family is not family:
            family = candidate.family
            windows = [family.problem.window(*place) for place in places]
        outputs = [candidate.family.output(window, candidate.schedule) for window in windows]
        if outputs[0] is None:
            continue
        values = np.array(outputs, np.float64)
        same = same_values(values, wanted)
        with np.errstate(invalid="ignore"):
            gap = np.nan_to_num(
                np.where(same, 0, values - wanted), nan=np.inf, posinf=np.inf, neginf=np.inf
            )
        candidate.matching, candidate.checked = float(same.mean()), same.size
        candidate.residual = normwise(gap, np.where(finite, wanted, 0))
        applying.append(candidate)
    return applying


def _ranked(candidates: list[_Candidate]) -> pd.DataFrame:
    def key(candidate: _Candidate) -> tuple[bool, float, float]:
        return candidate.matching < 1, candidate.residual, -candidate.matching

    # Where a device gives the output without any mistake, its mistakes are no cause.
    right = {c.family.settings[0] for c in candidates if c.matching == 1 and not c.family.mistake}
    kept = [c for c in candidates if not (c.family.mistake and c.family.settings[0] in right)]
    kept.sort(key=lambda c: (*key(c), c.schedule is not None, bool(c.family.mistake)))
    kept = kept[: sum(c.matching == 1 for c in kept) + _RUNNERS_UP]
    rows: list[dict[str, Any]] = []
    traps: dict[Family, str] = {}
    for place, candidate in enumerate(kept):
        family, schedule = candidate.family, candidate.schedule
        if family not in traps:
            traps[family] = mistakes.FLUSH if _flush_shows(family) else ""
        ties = place and key(candidate) == key(kept[place - 1])
        rank = rows[-1]["rank"] if ties else len(rows) + 1
        named = [family.mistake, mistakes.in_the_schedule(schedule), traps[family]]
        rows += [
            {
                "rank": rank,
                "device": device,
                "setting": setting,
                "schedule": str(schedule or "the default"),
                "mistake": "; ".join(filter(None, named)),
                "matching_share": candidate.matching,
                "residual": candidate.residual,
                "outputs_checked": candidate.checked,
            }
            for device, setting in family.settings
        ]
    return pd.DataFrame(rows)


def _verdict(
    table: pd.DataFrame, nearest_correct: float, seen: np.ndarray, usual: np.ndarray
) -> tuple[str, str]:
    best, tied = table.iloc[0], table[table["rank"] == 1]
    cause = _cause(f"{best.device} (emulated)", best)
    if best.matching_share == 1:
        checked = (
            f"all {seen.size}"
            if best.outputs_checked == seen.size
            else f"the {best.outputs_checked} checked of {seen.size}"
        )
        if len(tied) == 1:
            return EXPLAINED, f"One cause reproduces {checked} outputs: {cause}."
        shared = [
            f"{name} {values[0]}"
            for name in ("device", "setting", "schedule", "mistake")
            if len(values := tied[name].unique()) == 1 and values[0]
        ]
        devices = ", ".join(tied.device.unique())
        return TIE, (
            f"{len(tied)} causes tie: each reproduces {checked} outputs, on {devices} (emulated). "
            + (f"They share: {'; '.join(shared)}. " if shared else "")
            + f"The simplest is {cause}."
        )
    if best.mistake and _CLOSER * best.residual < nearest_correct:
        return APPROXIMATE, (
            f"No cause reproduces every bit, but this mistake comes over {_CLOSER} times nearer "
            f"than any correct kernel: {best.mistake}. The device and the schedule are not known."
        )
    summary = (
        "No known cause explains this output. The nearest ones reproduce at most "
        f"{percent(table.matching_share.max())} of the outputs checked."
    )
    for fmt in (BFLOAT16, FLOAT16):
        if _holds(fmt, seen) and not _holds(fmt, usual):
            return UNEXPLAINED, f"{summary} Every value is a {fmt.name}: was that the dtype?"
    finite = np.isfinite(seen) & np.isfinite(usual)
    if (energy := np.square(usual[finite]).sum()) > 0:
        factor = (seen[finite] * usual[finite]).sum() / energy
        if _CLOSER * rms(seen[finite] - factor * usual[finite]) < rms(seen[finite] - usual[finite]):
            summary += f" The output is about {factor:.4g} times the right one: check the scales."
    return UNEXPLAINED, summary
