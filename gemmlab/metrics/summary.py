"""Summarise the errors of a result."""

import html
import math
from typing import Any

import numpy as np

from gemmlab.formats.records import Format
from gemmlab.formats.rounding import spacing_at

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
    values: np.ndarray, reference: np.ndarray, error: np.ndarray, scale: np.ndarray, fmt: Format
) -> Errors:
    """Measures of `error`, which is values - reference; `scale` is |A||B|. All are float64."""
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
        reference, error, scale = reference[finite], error[finite], scale[finite]
    if not error.size:
        return summary

    reference, error = reference.ravel(), error.ravel()
    scaled, ulps = ratio(error, scale.ravel()), np.abs(ulp_errors(error, reference, fmt))
    median, tail = np.quantile(ulps, [0.5, 0.99], method="inverted_cdf", overwrite_input=True)
    error_rms = rms(error)
    with np.errstate(invalid="ignore"):
        summary.update(
            normwise=float(ratio(np.array(error_rms), np.array(rms(reference)))),
            componentwise_max=_largest(scaled),
            componentwise_rms=rms(scaled),
            bias=float(scaled.mean()),
            magnitude_bias=float((scaled * np.sign(reference)).mean()),
            ulp_median=float(median),
            ulp_p99=float(tail),
            ulp_max=float(ulps.max()),
            abs_max=_largest(error),
            abs_rms=error_rms,
        )
    return summary


def ulp_errors(error: np.ndarray, reference: np.ndarray, fmt: Format) -> np.ndarray:
    """The signed error in units of `fmt`'s spacing at the reference."""
    with np.errstate(all="ignore"):
        return error / spacing_at(reference, fmt)


def rms(x: np.ndarray) -> float:
    """The root mean square, free of overflow and underflow in the squares."""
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
