from fractions import Fraction

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch

import gemmlab as gl
from gemmlab.analysis.bounds import chain_bounds
from gemmlab.analysis.sampling import sample_outputs
from gemmlab.backends.live.device import LiveDevice
from gemmlab.engines.cpu.chain import run_chain
from gemmlab.formats.records import FLOAT32, get_format
from gemmlab.metrics.closeness import tolerance_used
from gemmlab.studies.inputs import draw
from gemmlab.units.rules import RULES
from gemmlab.units.unit import Unit
from gemmlab.validation.upstream import pytorch
from gemmlab.validation.upstream.case import Run, score

from support import assert_same_bits, distinct_units


@pytest.mark.parametrize(("device", "entry", "name"), distinct_units())
def test_the_worst_case_bound_holds_where_a_large_term_swamps_the_others(device, entry, name):
    rng, fmt, unit = np.random.default_rng(0), get_format(name), entry.unit
    length = 2 * unit.block

    def operand(*shape):
        low = max(fmt.min_exponent, -6)
        x = rng.uniform(1, 2, shape) * 2.0 ** rng.integers(low, 2, shape)
        return gl.cast(x, fmt, rounding="toward_zero").double().numpy().astype(fmt.carrier)

    a, b = operand(64, length), operand(length, 64)
    c = (2.0 ** rng.integers(-2, 15, (64, 64))).astype(fmt.carrier)
    for sign in (1, -1):
        result = sign * run_chain(unit, sign * a, b, (fmt, fmt), sign * c)
        exact = gl.exact_matmul(a, b).numpy() + c
        bound = chain_bounds(unit, length, unit.accumulator, None).worst_case_bound
        slack = 2.0**-52  # of the float64 sum above
        assert (np.abs(result - exact) / exact).max() <= bound + slack


def test_the_bound_is_nearly_reached_by_terms_just_under_the_cut():
    a = np.float16([1] + [2.0**-12 * (1 - 2.0**-11)] * 15)
    result = gl.mma(a, np.float16([1] + [2.0**-13] * 15), device="h100")
    bound = gl.studies.units("h100").block_error[0]
    assert 0.7 * bound < result.errors().componentwise_max < bound


def test_for_plain_fma_the_bound_is_the_textbook_one():
    worst, likely = chain_bounds(Unit(RULES["fma"]), 1000, FLOAT32, None)
    assert worst == pytest.approx(float((1 + Fraction(1, 2**24)) ** 1000 - 1))
    assert likely == pytest.approx(5.387 * 1000**0.5 * 2.0**-24, rel=1e-3)


def test_growth_exponents_recover_a_power_law():
    ks = np.array([16, 256, 4096, 65536])
    table = pd.DataFrame({"k": ks, "normwise": [9, *(3e-7 * ks[1:] ** 0.75)]})
    exponents = gl.studies.growth_exponents(table.assign(device="d", format="f", input="i"))
    assert exponents.item() == pytest.approx(0.75)


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_ill_conditioned_inputs_stay_so_after_a_cast(dtype):
    a, b = (gl.cast(x, dtype).double() for x in draw("ill-conditioned", 8, 4096, 0))
    assert (a.abs() @ b.abs() / gl.exact_matmul(a, b).abs()).median() > 1e4


def test_truncating_tf32_shrinks_positive_products_as_the_expectation_says():
    """On U(0, 1) a truncated operand loses 2**-11 / 3 on average, out of a mean of 1/2."""
    table = gl.studies.error_sweep("mi300", formats="tf32", inputs="positive", lengths=[2048])
    assert table.bias.item() == pytest.approx(-2 * 2.0**-11 / 3 / 0.5, rel=0.02)
    assert table.device.item() == "mi300 (emulated)"


def test_a_sweep_lists_what_a_device_cannot_run():
    table = gl.studies.error_sweep(["v100", "a100"], formats=["bf16"], lengths=[8])
    assert table.device.tolist() == ["a100 (emulated)"]
    assert table.attrs["not_run"] == [("v100 (emulated)", "bfloat16 into float32")]


def test_splits_are_counted_as_run_not_as_asked():
    table = gl.studies.split_sweep("h100", formats="fp16", length=200, splits=[1, 3, 64], size=2)
    assert table.splits.unique().tolist() == [1, 2, 4]


def test_ulp_distribution_agrees_with_a_direct_count():
    a, b = (gl.cast(x, "float32") for x in draw("Gaussian", 16, 300, 0))
    values, exact = gl.matmul(a, b, device="ieee").values.numpy(), (a.double() @ b.double()).numpy()
    ulps = np.abs(values - exact) / np.spacing(np.abs(exact).astype(np.float32))
    table = gl.studies.ulp_distribution("ieee", formats="fp32", length=300, size=16)
    assert table.share_beyond.tolist() == [(ulps > limit).mean() for limit in table.ulps]


def test_stages_of_a_layer_whose_errors_are_known(tmp_path):
    np.savez(tmp_path / "l.npz", x=[[2048.5, 1.0]], w=[[1.0, 1.0]])  # 2049.5, 2049, 2049, 2048
    row = gl.studies.error_stages("h100", gl.studies.load_layer(tmp_path / "l.npz"), formats="fp16")
    columns = ["input_rounding", "arithmetic", "output_rounding", "total"]
    assert (row[columns].iloc[0] * 2049.5).tolist() == pytest.approx([0.5, 0, 1, 1.5])


def test_the_tf32_conversion_counts_as_input_rounding(tmp_path):
    np.savez(tmp_path / "l.npz", x=[[2048.5, 1.0]], w=[[1.0, 1.0]])
    row = gl.studies.error_stages(
        "mi300", gl.studies.load_layer(tmp_path / "l.npz"), formats="tf32"
    )
    assert (row.input_rounding.item() * 2049.5, row.arithmetic.item()) == (pytest.approx(0.5), 0)


def test_sweeps_take_a_lone_length_and_refuse_a_bad_one():
    assert gl.studies.error_sweep("ieee", formats="fp32", lengths=64).k.tolist() == [64]
    with pytest.raises(gl.InputError, match="lengths must be whole numbers from 1 up"):
        gl.studies.error_sweep("ieee", lengths=[-1])


def test_a_share_of_one_is_where_assert_close_starts_to_fail():
    expected = torch.tensor([10.0, 10.0, 0.0, 1.0], dtype=torch.float64)
    actual = torch.tensor([11.09, 11.11, 0.05, torch.nan], dtype=torch.float64)
    shares = tolerance_used(actual.numpy(), expected.numpy(), 0.1, 0.1)
    assert (shares <= 1).tolist() == torch.isclose(actual, expected, 0.1, 0.1).tolist()
    assert shares[2] == pytest.approx(0.5)


def case(name, shape, dtype):
    return next(c for c in pytorch.CASES if (c.name, c.shape, c.format) == (name, shape, dtype))


def test_a_sample_holds_the_very_values_of_the_whole():
    addmm, device = case("addmm", "101×100×102", "float16"), gl.device("h100")
    whole, part = (next(addmm.checks(Run(device, work, 0))) for work in (None, 4e4))
    sample = sample_outputs((101, 102), 100, 4e4, 0)
    assert (whole.outputs, part.outputs) == ("all", "20×20 sample")
    assert_same_bits(part.actual, whole.actual[sample.rows][:, sample.columns])


def test_a_live_gpu_would_run_the_whole_shape_and_check_the_sample(monkeypatch):
    monkeypatch.setattr(LiveDevice, "is_gpu", True)
    large = case("large", "100×100×100", "float32")
    checks = list(large.checks(Run(gl.live_device("cpu"), 4e4, 0)))
    assert checks[0].result.plan["operands"]["a"]["shape"] == [100, 100]
    assert [check.actual.shape[-2:] for check in checks] == [(20, 20)] * 4
    assert [score(large, check)["verdict"] for check in checks] == ["pass"] * 4


def test_the_subnormal_flush_fails_the_identity_check_on_mi250_as_it_does_upstream():
    large = case("large", "1000×1000×1000", "float16")
    for device, verdict in [("mi250", "fail"), ("a100", "pass")]:
        identity = list(large.checks(Run(gl.device(device), 5e8, 0)))[-1]
        assert (identity.name, score(large, identity)["verdict"]) == ("identity", verdict)


@pytest.mark.parametrize("device", ["h100", "mi300-rocm6.0", "mi300", "l40s", "b200", "a100"])
def test_fp8_cases_pass_or_are_refused_as_upstream_expects(device):
    table = gl.studies.pytorch_fp8_cases(device)
    assert table.as_expected.all(), table[~table.as_expected]
    refused = {"h100": 3, "mi300-rocm6.0": 6, "mi300": 1, "a100": len(table)}.get(device, 3)
    assert (table.outcome == "refused").sum() == refused


def test_the_bias_case_is_exact_with_a_native_amax_and_off_by_half_a_step_without():
    rises = gl.studies.amax_bias_case("mi300-rocm6.0", trials=40).groupby("amax").rise.unique()
    assert rises["native"].tolist() == [4]
    assert sorted(rises["work-around"]) == [3.5, 4, 4.5]


def test_the_work_around_stays_within_its_bound_and_comes_close_to_it():
    table = gl.studies.amax_sweep("h100", seeds=range(4)).query("state == 'in range'")
    shares = table.from_native.abs() / table.bound
    assert (table.from_native.abs() <= table.bound).all()
    assert (shares.groupby(table.output).max().dropna() > 0.6).all()


def test_delayed_scaling_recovers_by_one_binade_a_step():
    table = gl.studies.delayed_scaling("mi300-rocm6.0", steps=24, jump=2.0**8).query(
        "signal == 'jump'"
    )
    clipping = table[table.clipped > 0.01].groupby(["feed", "margin"]).step.agg(list)
    assert clipping["native", 1] == [6]
    assert clipping["work-around, divided", 1] == list(range(6, 13))
    assert clipping["work-around, divided", 0][-18:] == list(range(6, 24))


def test_quantisation_error_is_that_of_ml_dtypes_and_a_sample_keeps_the_layers_scales(tmp_path):
    x, w = np.random.default_rng(0).standard_normal((2, 40, 50))
    np.savez(tmp_path / "l.npz", x=x, w=w)
    layer = gl.studies.load_layer(tmp_path / "l.npz", sample_work=50 * 36)
    scales = [np.float64(np.float32(np.abs(v).max() / 448)) for v in (x, w)]
    a, b = (
        (v / s).astype(ml_dtypes.float8_e4m3fn) * s for v, s in zip((x, w), scales, strict=True)
    )
    picked = np.ix_(layer.sample.rows, layer.sample.columns)
    expected = np.linalg.norm((a @ b.T - x @ w.T)[picked]) / np.linalg.norm((x @ w.T)[picked])
    table = gl.studies.recipe_comparison("h100", inputs=layer).set_index("recipe")
    assert table.quantisation["tensor"] == pytest.approx(expected)
    assert gl.studies.format_comparison(inputs=layer).normwise[0] == pytest.approx(expected)
    assert gl.studies.scale_sweep(inputs=layer, margins=[0]).normwise[0] == pytest.approx(expected)
    assert table.total.isna().tolist() == [name.startswith(("mx", "nv")) for name in table.index]


def test_a_float16_accumulator_is_not_taken_for_output_rounding(tmp_path):
    np.savez(tmp_path / "l.npz", x=[[2048.0, 1.0, 1.0]], w=[[1.0, 1.0, 1.0]])
    row = gl.studies.error_stages(
        "adreno", gl.studies.load_layer(tmp_path / "l.npz"), formats="fp16"
    )
    assert (row.arithmetic.item() * 2050, row.output_rounding.item()) == (pytest.approx(2), 0)


def test_weight_stages_of_a_layer_worked_by_hand(tmp_path):
    """The scale is s = 1 + 2**-10, so the weights are 7s and 3s, which float16 must round."""
    s = 1 + 2.0**-10
    np.savez(tmp_path / "l.npz", x=[[1.0, 1.0]], w=[[7 * s, 3.25]])
    row = gl.studies.weight_stages("a100", inputs=gl.studies.load_layer(tmp_path / "l.npz")).iloc[0]
    rounded = float(np.float16(7 * s)) + float(np.float16(3 * s))
    expected = [3.25 - 3 * s, abs(rounded - 10 * s), 0, abs(float(np.float16(rounded)) - rounded)]
    stages = row[["quantisation", "dequantisation", "accumulation", "output_rounding"]]
    assert (stages * (7 * s + 3.25)).tolist() == pytest.approx(expected)


def test_the_whole_mixed_type_grid_passes_where_upstream_runs_it():
    table = gl.studies.mixed_type_cases("a100")
    assert table.verdict.tolist() == ["pass"] * (2 * 2 * 9 * 3 * 5)


def test_all_21_adreno_shapes_run_with_both_kinds_of_words():
    table = gl.studies.adreno_cases("adreno", sample_work=2e7)
    assert table.groupby(["case", "check"])["shape"].nunique().tolist() == [21] * 4
    assert (table.verdict[table.check == "float32"] == "pass").all()
