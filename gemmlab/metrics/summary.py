"""Summarise the errors of a result."""

import html
import math
from typing import Any

import numpy as np

from gemmlab.compiling import run_ranges
from gemmlab.formats.records import Format
from gemmlab.formats.rounding import spacing_at

_CHUNK = 1 << 15  # outputs, whose temporaries stay in cache

MEANINGS = {
    "normwise": "Frobenius norm of the error, over that of the reference",
    "componentwise_max": "largest |error| / (|A||B|)",
    "componentwise_rms": "root mean square of error / (|A||B|)",
    "bias": "mean of error / (|A||B|); negative means too low",
    "magnitude_bias": "the same, times the reference's sign; negative means toward zero",
    "ulp_median": "median |error|, in units in the last place of the output type",
    "ulp_p99": "99th percentile of the same",
    "ulp_max": "largest of the same",
    "abs_max": "largest |error|",
    "abs_rms": "root mean square error",
    "elements": "outputs in all",
    "nan": "outputs that are NaN",
    "inf": "outputs that are infinite",
    "nonfinite_mismatches": "outputs that differ from the reference where either is not finite",
}


class Errors(dict[str, float]):
    """Error measures by name, also as attributes.

    The measures cover the elements at which the output and the reference are both finite, and are
    NaN if there are none. The counts tell of the rest.
    """

    def __getattr__(self, name: str) -> float:
        if name not in self:
            raise AttributeError(f"no error measure {name!r}. Choose from {', '.join(self)}")
        return self[name]

    def __repr__(self) -> str:
        return "\n".join(f"{name:<21}{_shown(value)}" for name, value in self.items())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return html_table([(name, _shown(value), MEANINGS[name]) for name, value in self.items()])


def summarise(
    values: np.ndarray,
    reference: np.ndarray,
    error: np.ndarray | None,
    scale: np.ndarray,
    fmt: Format,
) -> Errors:
    """Measures of `error`, or if that is None, of values - reference. `scale` is |A||B|."""
    source = values if error is None else error
    finite = np.isfinite(values) & np.isfinite(reference)
    summary = Errors(dict.fromkeys(MEANINGS, math.nan))
    summary.update(elements=values.size, nan=0, inf=0, nonfinite_mismatches=0)
    if not finite.all():
        agree = (values == reference) | (np.isnan(values) & np.isnan(reference))
        summary.update(
            nan=int(np.isnan(values).sum()),
            inf=int(np.isinf(values).sum()),
            nonfinite_mismatches=int((~finite & ~agree).sum()),
        )
        reference, source, scale = reference[finite], source[finite], scale[finite]
    if not source.size:
        return summary

    ulps, starts = np.empty(source.size), range(0, source.size, _CHUNK)
    arrays = source.ravel(), reference.ravel(), scale.ravel(), ulps
    found = np.empty((7, len(starts)))

    @np.errstate(all="ignore")
    def task(first: int, last: int) -> None:
        for chunk, start in enumerate(starts[first:last], first):
            own, exact, *rest = (x[start : start + _CHUNK] for x in arrays)
            found[:, chunk] = _measure(fmt, exact, own - exact if error is None else own, *rest)

    run_ranges(task, len(starts), 16 * ulps.size)
    shares = np.diff([*starts, ulps.size]) / ulps.size
    error_rms, reference_rms, scaled_rms = (rms(x * np.sqrt(shares * len(x))) for x in found[:3])
    with np.errstate(invalid="ignore"):
        (bias, magnitude_bias), largest = (found[3:5] * shares).sum(1), found[5:].max(1)
    median, p99, most = _quantiles(ulps, (0.5, 0.99, 1))
    summary.update(
        normwise=float(ratio(np.array(error_rms), np.array(reference_rms))),
        componentwise_max=float(largest[0]),
        componentwise_rms=scaled_rms,
        bias=float(bias),
        magnitude_bias=float(magnitude_bias),
        ulp_median=median,
        ulp_p99=p99,
        ulp_max=most,
        abs_max=float(largest[1]),
        abs_rms=error_rms,
    )
    return summary


def _measure(
    fmt: Format, reference: np.ndarray, error: np.ndarray, scale: np.ndarray, ulps: np.ndarray
) -> list[float]:
    """One chunk's three root mean squares, two means and two largest values. It fills `ulps`."""
    scaled = error / scale if scale.min() > 0 else ratio(error, scale)
    sizes = np.abs(error)
    np.divide(sizes, spacing_at(reference, fmt), out=ulps)
    means = np.einsum("i->", scaled) / len(scaled), _mean_product(scaled, np.sign(reference))
    return [rms(error), rms(reference), rms(scaled), *means, _largest(scaled), sizes.max()]


def _mean_product(x: np.ndarray, y: np.ndarray) -> float:
    """In one pass. Unlike BLAS, einsum starts no threads, whose count would change the sum."""
    return float(np.einsum("i,i", x, y)) / len(x)


def _quantiles(x: np.ndarray, shares: tuple[float, ...]) -> list[float]:
    """For each of these rising shares, the least value that so much of x does not pass.

    It reorders x. NumPy partitions with vector instructions only at one place, and `np.quantile`
    asks for several.
    """
    found, start = [], 0
    for share in shares:
        place = math.ceil(share * len(x)) - 1
        x[start:].partition(place - start)
        found.append(float(x[place]))
        start = place
    return found


def ulp_errors(error: np.ndarray, reference: np.ndarray, fmt: Format) -> np.ndarray:
    """The signed error in units of `fmt`'s spacing at the reference."""
    with np.errstate(all="ignore"):
        return error / spacing_at(reference, fmt)


def rms(x: np.ndarray) -> float:
    """The root mean square, free of overflow and underflow in the squares."""
    x = x.ravel()
    if x.dtype == np.float64 and 1e-200 < (mean := _mean_product(x, x)) < math.inf:
        return math.sqrt(mean)
    largest = _largest(x)
    if not 0 < largest < math.inf:
        return largest
    squares = x / largest
    squares *= squares
    return largest * math.sqrt(np.mean(squares))


def _largest(x: np.ndarray) -> float:
    """The largest magnitude, with no array of magnitudes."""
    return abs(float(np.maximum(x.max(), -x.min())))


def normwise(error: np.ndarray, reference: np.ndarray) -> float:
    """The Frobenius norm of the error, over that of the reference."""
    return float(ratio(np.array(rms(error)), np.array(rms(reference))))


def ratio(error: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """error / scale, where no error is 0 on any scale."""
    with np.errstate(all="ignore"):
        return np.where(error == 0, 0.0, error / scale)


def html_table(rows: list[tuple[str, ...]]) -> str:
    cell = '<td style="text-align: left">{}</td>'
    lines = ("".join(cell.format(html.escape(text)) for text in row) for row in rows)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _shown(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"
