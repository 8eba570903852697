"""The filter and the kernels for a few lines change no bit, and the rules' bounds hold."""

import functools
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch

import gemmlab as gl
from gemmlab.engines.cpu import chain, dots, estimate, filtering, machine_code
from gemmlab.formats.records import BFLOAT16, FLOAT32
from gemmlab.formats.rounding import round_array
from gemmlab.units import exact
from gemmlab.units.rules import RULES
from gemmlab.units.unit import UNDERFLOW, ErrorBound, Unit

from support import REGIMES, assert_same_bits, draw

FORMATS, ONE = (BFLOAT16, BFLOAT16), np.float32(1)
UNITS = {  # each under the name of a profile that has it
    entry.unit: name
    for name in gl.devices().profile
    for entry in gl.device(name).profile.units
    if "bfloat16" in entry.formats and dots.fits(entry.unit, FORMATS)
}
INVENTED = [
    Unit(RULES["align_chop"], 4, FLOAT32, 13, 13, -126),
    Unit(RULES["align_chop"], 16, FLOAT32, 30, 20, -140),
    Unit(RULES["align_floor"], 16, FLOAT32, 18),
    Unit(RULES["align_floor_groups"], 8),
    Unit(RULES["exact_sum"], 8),
]
each_unit = pytest.mark.parametrize("unit", UNITS, ids=UNITS.get)
ROWS, LENGTH, COLUMNS = 43, 499, 70  # no whole vectors, and no whole blocks


def bf16(x):
    return round_array(np.asarray(x, np.float64), BFLOAT16)


def words(x):
    return (x.view(np.uint32) >> 16).astype(np.uint16)


def one_way(rng):
    """A first product near 1, and then small ones of one size and sign, which a unit loses."""
    a = np.repeat(2.0 ** -rng.uniform(9, 15, (ROWS, 1)), LENGTH, 1)
    b = np.repeat(2.0 ** -rng.uniform(11, 13, (1, COLUMNS)), LENGTH, 0)
    b *= rng.choice([-1, 1], COLUMNS)
    a[:, 0], b[0] = 1, rng.choice([-1.03, 1.03], COLUMNS)
    return a, b


def cancelling(rng):
    """Every 8 positions end in two large products that cancel, and set the others' last place."""
    a, b = one_way(rng)
    a[:, 6::8], a[:, 7::8], b[6::8], b[7::8] = 1, 1, 1, -1
    b[0] *= 2.0**-4
    return a, b


def gaussian(rng):
    return rng.standard_normal((ROWS, LENGTH)), rng.standard_normal((LENGTH, COLUMNS))


def positive(rng):
    return [abs(x) for x in gaussian(rng)]


def largest_significands(rng):
    """After a first block that leaves c near 2, the narrow form's int32 overflows."""
    a, b = (np.where(rng.random(x.shape) < 0.01, 0, 2 - 2.0**-7) for x in gaussian(rng))
    a[:, 1:16], b[0] = 0, 1
    return a, b


def at_the_limits(rng):
    """Lines on both sides of each end of the ordinary range, with many zeros of both signs."""
    powers = [dots.LOWEST - 1, dots.LOWEST, -37, -36, 13, 14, dots.HIGHEST - 1, dots.HIGHEST]
    a, b = (rng.uniform(1, 1.99, x.shape) * np.sign(x) * (abs(x) > 0.8) for x in gaussian(rng))
    return a * 2.0 ** rng.choice(powers, (ROWS, 1)), b * 2.0 ** rng.choice(powers, COLUMNS)


def widely_spread(rng):
    """Some lines span all of an ordinary range, and the others more than that."""
    a, b = gaussian(rng)
    for lines in (a, b.T):
        for line in lines:
            ends = rng.choice([(-36, 13), (dots.LOWEST, dots.HIGHEST - 1), (-70, 40)])
            line[:] = np.copysign(rng.uniform(1, 1.99, LENGTH), line)
            line *= 2.0 ** rng.choice(ends, LENGTH, p=[0.97, 0.03])
    return a, b


def special(rng):
    a, b = gaussian(rng)
    a[1, 7], a[2, -1], a[3, 0], a[4, 9], a[5], a[6] = np.nan, np.inf, 3e38, 1e-39, 0, -0.0
    b[-1, 1], b[0, 2], b[5, 33], b[:, 4], b[:, -1] = 0, -np.inf, np.nan, 0, 1e-39
    return a, b


FAMILIES = [one_way, cancelling, gaussian, positive]
FAMILIES += [largest_significands, at_the_limits, widely_spread, special]


@pytest.fixture
def filtered(monkeypatch):
    """Send small and doubtful products through the filter, in several tiles. It lists its calls."""
    settings = {"_COST_OF_A_LINE": 0, "_LEAST_WORK": 1, "_MOST_IN_DOUBT": 2, "_OF_A_TILE": (0, 0)}
    for name, value in settings.items():
        monkeypatch.setattr(filtering, name, value)
    return watch(monkeypatch, filtering, "_filter")


def watch(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(given) or function(*given))
    return calls


@np.errstate(all="ignore")
def outputs_at_ties(unit, family, filtered_unit):
    """The filter's outputs and the plain ones, with addends that put the true sums on ties.

    One tie rounds down and the other up, so an estimate that is decided on either side is wrong.
    """
    a, b = map(bf16, family(np.random.default_rng(0)))
    sums = chain.run_chain(unit, a, b, FORMATS)
    binade = np.ldexp(np.float32(1), np.frexp(sums)[1] - 1) * np.sign(sums)
    addends = [np.zeros_like(sums), *(binade * (1 + n * 2.0**-8) - sums for n in (1, 3))]
    found = [filtering.run_filtered(filtered_unit, words(a), words(b), ONE, c) for c in addends]
    return np.array(found), bf16([sums + c for c in addends])


@each_unit
def test_the_filter_gives_the_plain_bits_at_ties(unit, filtered):
    for family in FAMILIES:
        assert_same_bits(*outputs_at_ties(unit, family, unit))
    assert len(filtered) == 3 * len(FAMILIES)


@each_unit
def test_a_bound_that_is_too_small_would_be_noticed(unit, filtered, monkeypatch):
    shrunk = ErrorBound(*(x / 8 for x in unit.rule.error_bound(unit)))
    mutant = replace(unit, rule=replace(unit.rule, error_bound=lambda _: shrunk))
    monkeypatch.setattr(dots, "_unit_kernel", lambda *_, own=dots._unit_kernel: own(unit, True))
    assert not np.array_equal(*outputs_at_ties(unit, one_way, mutant))


@pytest.mark.parametrize("unit", [*UNITS, *INVENTED], ids=lambda x: f"{x.rule.name}-{x.block}")
def test_a_block_stays_within_its_bound_and_comes_near_it(unit):
    rng, bound, most = np.random.default_rng(1), unit.rule.error_bound(unit), 0
    kept = unit.alignment_bits or 24
    for trial in range(300):
        # Terms just below the last place of one large product, or of c, lose all that they have.
        a, b = rng.uniform(1.96 if trial % 2 else 1, 1.99, unit.block), np.ones(unit.block)
        b *= 2.0 ** (rng.integers(-3, 1) - kept) * rng.choice([-1, 1], 1 if trial % 5 else len(b))
        c = rng.uniform(1, 1.1) * rng.choice([0, 1, -1, 2.0**-kept, 2.0**-140])
        if trial % 3 == 0:
            a[-1], b[-1] = 1, rng.choice([-1, 1])
        scale = rng.choice([1, 2.0**-60], p=[0.9, 0.1])
        a, b, c = bf16(a * scale), bf16(b * scale), float(np.float32(c * scale**2))
        products = [Fraction(float(x)) * Fraction(float(y)) for x, y in zip(a, b, strict=True)]
        error = abs(Fraction(exact.chain(unit, a, b, c, FORMATS)) - sum(products, Fraction(c)))
        sizes = abs(c), sum(map(abs, products)), max(map(abs, products))
        most = max(most, error / (UNDERFLOW + np.dot(bound, np.array(sizes, float))))
    assert 0.5 < most <= 1


@each_unit
def test_the_norms_are_those_of_the_proof(unit):
    a = bf16(np.random.default_rng(5).standard_normal((5, 3, 16)))
    norms = estimate.pack(unit, words(a.reshape(5, 48))).norms
    bound, k, squares = unit.rule.error_bound(unit), np.arange(16), a.astype(float) ** 2
    weights = 2.0**-24 * (16 - k) + bound.products + bound.accumulator * ((15 - k) // unit.block)
    maxima = squares.reshape(5, -1, unit.block).max(-1)
    expected = (squares @ weights).sum(1) + bound.largest * maxima.sum(1)
    np.testing.assert_allclose(norms[:5] ** 2 * 2.0**-24, expected, rtol=1e-5)


def calls():
    rng = np.random.default_rng(2)
    x, w, c = (gl.cast(rng.standard_normal(n), "bf16") for n in [(40, 96), (70, 96), (40, 70)])
    image, kernel = x.reshape(1, 96, 8, 5), w[..., None, None]
    call, weight = functools.partial, gl.quantize(w.float(), "int4", group_size=32)
    return {
        "bias": (True, call(gl.linear, x.reshape(2, 20, 96), w, c[0])),
        "alpha and beta": (True, call(gl.addmm, c, x, w.T.contiguous(), alpha=-0.3, beta=2.7)),
        "overflow": (True, call(gl.addmm, c, x, w.T, alpha=3e37)),
        "underflow": (True, call(gl.linear, x, w, alpha=-1e-41)),
        "a special c": (True, call(gl.addmm, (c.log() * 1e38).bfloat16(), x, w.T)),
        "relu": (True, call(gl.linear, x, w, c[0], activation="relu")),
        "unfused": (True, call(gl.linear, x, w, c[0], alpha=3, activation="gelu", fused=False)),
        "unfused -0": (True, call(gl.linear, x * 1e-25, w * 1e-25, fused=False)),
        "floats": (True, call(gl.matmul, x.float().numpy()[::-1], w.float().T, dtype="bf16")),
        "batches": (True, call(gl.baddbmm, c, torch.stack([x, -x]), torch.stack([w.T, 3 * w.T]))),
        "convolution": (True, call(gl.conv2d, image, kernel, c[0])),
        "int4": (True, call(gl.dequant_matmul, x, weight)),
        "fused gelu": (False, call(gl.linear, x, w, activation="gelu")),
        "float32": (False, call(gl.linear, x, w, out_dtype="float32")),
        "split": (False, call(gl.linear, x, w, schedule="sliced")),
        "promoted": (False, call(gl.linear, x, w, schedule="promoted")),
    }


@pytest.mark.parametrize("name", calls())
def test_an_operator_is_filtered_only_where_its_epilogue_allows(name, filtered, monkeypatch):
    is_filtered, call = calls()[name]
    found = call(device="mi300").values
    assert bool(filtered) == is_filtered
    monkeypatch.setattr(filtering, "may_pay", lambda *_: False)
    assert_same_bits(found, call(device="mi300").values)


def test_only_large_products_that_cancel_little_are_filtered(monkeypatch):
    filtered, emulated = (
        watch(monkeypatch, filtering, "_filter"),
        watch(monkeypatch, dots, "in_pairs"),
    )
    a, b = gl.cast(np.random.default_rng(3).standard_normal((2, 600, 600)), "bf16")
    gl.matmul(a[:64], b, device="h100")
    gl.matmul(torch.cat([a, a], 1), torch.cat([b, -b]), device="h100")
    assert not filtered
    found = gl.matmul(a, b, device="h100").values
    assert 0.01 < sum(call[-1].shape[1] for call in emulated) / found.numel() < 0.1
    assert_same_bits(found, gl.mma(a, b, device="h100").values.bfloat16())


@pytest.mark.parametrize("unit", list(filter(dots.narrow_powers, UNITS)), ids=UNITS.get)
def test_a_few_lines_give_the_bits_of_the_packed_kernels(unit, monkeypatch):
    monkeypatch.setattr(chain, "_WORTH_A_KERNEL", 0)
    rng, used = np.random.default_rng(4), watch(monkeypatch, dots, "against_all")
    drawn = [[draw(rng, (n, 496), BFLOAT16, regime) for n in (3, 37)] for regime in REGIMES]
    for a, b in [*drawn, *((a[:, :496], b.T[:, :496]) for a, b in (f(rng) for f in FAMILIES))]:
        a, b = (np.ascontiguousarray(bf16(x)) for x in (a, b))
        expected, sums = (
            chain.run_chain(unit, a, b.T, FORMATS),
            dots.against_all(unit, words(a), words(b)),
        )
        assert_same_bits(np.where(np.isnan(sums), expected, sums), expected)
        assert_same_bits(chain.run_chain(unit, words(a[:2]), words(b).T, FORMATS), expected[:2])
        assert_same_bits(chain.run_chain(unit, words(b), words(a[:1]).T, FORMATS), expected[:1].T)
        assert len(used) == 1 + np.isfinite(a[:2]).all() + np.isfinite(a[:1]).all()
        used.clear()
    assert not np.isnan(dots.against_all(unit, *[words(bf16(np.ones((2, 32))))] * 2)).any()


@pytest.mark.parametrize(("of_x", "of_w", "runs"), [(1, 1, 2), (1, np.inf, 1), (np.inf, 1, 0)])
def test_a_sample_decides_on_the_kernel_for_a_few_lines(of_x, of_w, runs, monkeypatch):
    monkeypatch.setattr(chain, "_WORTH_A_SAMPLE", 0)
    x, w = torch.ones(1, 256).bfloat16(), torch.ones(300, 256).bfloat16()
    x[0, 0], w[:, 0], used = of_x, of_w, watch(monkeypatch, dots, "against_all")
    assert (gl.linear(x, w, device="h100").values == 255 + of_x * of_w).all()
    assert len(used) == runs


def test_the_filter_on_a_processor_without_vector_extensions(filtered, monkeypatch):
    unit = next(unit for unit in UNITS if unit.rule.name == "align_floor")
    chain.run_chain(unit, *[np.ones((1, 1), np.uint16)] * 2, FORMATS)  # which starts LLVM
    monkeypatch.setattr(machine_code, "_processor", lambda: ("generic", ""))
    for module, name in [(dots, "_unit_kernel"), (estimate, "_packer"), (estimate, "_estimator")]:
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    assert_same_bits(*outputs_at_ties(unit, gaussian, unit))
