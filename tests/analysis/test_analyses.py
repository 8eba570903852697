"""compare, explain and tolerance, and the commands."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gemmlab as gl
from gemmlab.cli import main

from analyses import shares_used
from support import assert_same_bits, randn

X, W, BIAS = randn((2, 5, 256), (32, 256), (32,))
INT4 = gl.quantize(W.half(), "int4", group_size=32)
CODES = gl.quantize(X[0], "e4m3"), gl.quantize(W, "e4m3").T
LINEAR = {"op": "linear", "bias": BIAS}
LOSSY = {"splits": 4, "reduction": "in_place"}
# The operands, the options, and the exact result by torch.
LAYER, PRODUCT = X.double() @ W.double().T + BIAS, X[0].double() @ W.double().T
COMPUTATIONS = {
    "bf16": (X, W, LINEAR | {"dtype": "bf16", "schedule": LOSSY}, LAYER),
    "tf32": (X[0], W.T, {"dtype": "tf32", "alpha": 0.5}, PRODUCT / 2),
    "unfused": (
        X,
        W,
        LINEAR | {"dtype": "fp16", "fused": False, "activation": "relu"},
        LAYER.relu(),
    ),
    "batched": (
        X,
        X.mT,
        {"op": gl.baddbmm, "c": [1.0], "dtype": "fp16"},
        X.double() @ X.double().mT + 1,
    ),
    "fp8": (X, W, LINEAR | {"dtype": "fp8"}, LAYER.flatten(0, 1)),
    "blocks": (X[0], W.T, {"recipe": "1x128", "out_dtype": "float32"}, PRODUCT),
    "nvfp4": (X[0], W.T, {"recipe": "nvfp4"}, PRODUCT),
    "codes": (
        *CODES,
        {"scale_result": 2, "out_dtype": "e4m3"},
        2 * CODES[0].dequantize("float64") @ CODES[1].dequantize("float64"),
    ),
    "int4": (X, W, LINEAR | {"recipe": "int4", "group_size": 32, "dtype": "fp16"}, LAYER),
    "after": (X.half(), INT4, {"order": "after"}, X.half().double() @ INT4.dequantize("float64").T),
}


def device_for(name):
    return "b200" if name == "nvfp4" else "h100"


def test_each_device_quantises_into_its_own_format():
    found = gl.compare(X[0], W, op="linear", recipe="row", devices=["h100", "mi300", "a100"])
    outputs = []
    for device, fmt in [("h100", "e4m3"), ("mi300", "e4m3fnuz")]:
        a, w = (gl.quantize(x, fmt, granularity="row") for x in (X[0], W))
        outputs.append(gl.scaled_mm(a, w.T, device=device, out_dtype="bf16").values)
        assert_same_bits(found.results[f"{device} (emulated)"].values, outputs[-1])
    errors = [((y - PRODUCT).norm() / PRODUCT.norm()).item() for y in outputs]
    assert found.table.normwise.tolist() == pytest.approx(errors, rel=1e-9)
    (pair,) = found.pairs.itertuples()
    close = torch.isclose(outputs[1].double(), outputs[0].double(), rtol=1.6e-2, atol=1e-5)
    assert pair.failing_share == (~close).double().mean()
    assert pair.differing_share == (outputs[0] != outputs[1]).double().mean()
    torch.testing.assert_close(
        *(y.double() for y in outputs[::-1]), atol=pair.atol_needed, rtol=1.6e-2
    )
    assert "no scaled matmul" in found.not_run["a100 (emulated)"]


def test_codes_move_between_the_vendors_formats_without_loss():
    there = gl.compare(*CODES, devices=["h100", "mi300"]).results
    ported = gl.scaled_mm(*map(gl.to_fnuz, CODES), device="mi300", out_dtype="bf16")
    assert_same_bits(there["mi300 (emulated)"].values, ported.values)
    (back,) = gl.compare(*map(gl.to_fnuz, CODES), devices="h100").results.values()
    assert_same_bits(back.values, there["h100 (emulated)"].values)


def test_a_live_device_compares_beside_emulated_ones():
    devices = ["ieee", gl.live_device("cpu"), "IEEE"]
    found = gl.compare(X, W.T, devices=devices, atol=0, rtol=0)
    assert found.table.evidence.tolist() == ["assumed", "measured"]
    assert found.pairs.failing_share[0] == found.pairs.differing_share[0]
    stages = gl.explain(X, W.T, device=devices[1], dtype="bf16").table.stage
    assert stages.tolist() == ["operands", "device", "total"]


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_the_stages_signed_errors_add_up_to_the_total(name):
    a, b, options, exact = COMPUTATIONS[name]
    found = gl.explain(a, b, device=device_for(name), element="worst", **options)
    *stages, total = found.errors.values()
    close = {"rtol": 0, "atol": 1e-11}
    torch.testing.assert_close(sum(stages), found.result.values.double() - exact, **close)
    torch.testing.assert_close(sum(stages), total, **close)
    assert total[found.element].abs() == total.abs().max()
    assert (found.chain.last_k - found.chain.first_k + 1).sum() == 256
    half_a_step = (
        torch.finfo(found.result.values.dtype).eps / 2 * found.result.values.double().abs()
    )
    assert (found.errors["output rounding"].abs() <= half_a_step + 2.0**-10).all()


@pytest.mark.parametrize(
    ("a", "options", "stage", "error"),
    [
        ([1 + 2.0**-12], {"out_dtype": "fp32"}, "operands", -(2.0**-12)),
        ([1 + 2.0**-12], {"dtype": "tf32"}, "operands", -(2.0**-12)),
        ([2.0**14, 2.0**-12], {"out_dtype": "fp32"}, "unit", -(2.0**-12)),
        (
            [2048, 1, *[0] * 62, -2048],
            {"schedule": {"splits": 2, "reduction": "output"}},
            "schedule",
            -1,
        ),
        ([2048, 1], {"alpha": 1.5, "fused": False}, "epilogue", -1.5),
        ([2048, 1], {}, "output rounding", -1),
    ],
)
def test_an_error_made_in_one_stage_is_charged_to_it_alone(a, options, stage, error):
    found = gl.explain(a, [1] * len(a), device="h100", **{"dtype": "fp16"} | options)
    charged = {name: value.item() for name, value in found.errors.items() if value}
    assert charged == {stage: error, "total": error}
    assert f"largest stage is {stage}" in found.summary


def test_promotion_makes_the_units_error_smaller_and_is_no_error_of_the_schedule():
    a, b = np.random.default_rng(0).random((2, 16, 4096))
    fast, promoted = (
        gl.explain(a, b.T, recipe="tensor", use_fast_accum=flag, device="h100").table.set_index(
            "stage"
        )
        for flag in (True, False)
    )
    assert -0.1 < fast.bias["unit"] < -0.05 and -0.002 < promoted.bias["unit"] < 0
    assert promoted.normwise["schedule"] < 1e-6


def test_overflow_is_charged_where_it_happens_and_float64_is_resolved():
    found = gl.explain([[300, 300]], [[300, 1], [300, 1]], dtype="fp16", device="a100")
    assert found.table.set_index("stage").nonfinite.to_dict() == {
        "operands": 0, "unit": 0, "schedule": 0, "epilogue": 0, "output rounding": 1, "total": 1,
    }  # fmt: skip
    wide = gl.explain(np.array([1, 2.0**-70]), np.ones(2), device="h100")
    assert wide.errors["total"] == wide.errors["device"] == -(2.0**-70)


def test_the_chain_shows_the_published_example_block_by_block():
    # On H100, 2**23 - 2**23 - 0.5 - 0.25 - 0.125 gives -0.75 (arXiv:2511.10909).
    a = [2.0**13, *[0] * 15, -(2.0**13), -0.5, -0.25, -0.125]
    b = [2.0**10, *[0] * 15, 2.0**10, 1, 1, 1]
    chain = gl.explain([a], np.c_[b], dtype="fp16", device="h100", element=(0, 0)).chain
    assert chain.accumulator.tolist() == [2**23, -0.75]
    assert chain.error.tolist() == [0, Fraction(1, 8)]
    assert chain[["bits_kept", "bits_lost"]].to_numpy().tolist() == [[1, 0], [2, 1]]


@pytest.mark.parametrize(
    "test",
    [
        {"dtype": "bfloat16", "inputs": "outliers"},
        {"dtype": "float16", "out_dtype": "float32", "inputs": "Gaussian"},
        {"recipe": "tensor", "inputs": "positive", "against": "h100"},
    ],
    ids=lambda test: test["inputs"],
)
def test_a_tolerance_fitted_to_a_sample_holds_for_whole_outputs_and_is_tight(test):
    shape = (64, 128, 96)
    found = gl.tolerance(
        shape=shape, devices=["h100", "mi300"], seeds=40, sample_work=1 << 15, **test
    )
    shares = shares_used(found, shape, 100, **test)
    assert (shares <= 1).mean() >= 0.99 and (shares > 1 / 4).mean() > 0.01
    assert found.outputs == "8×32 sample" and found.failure_rate == 0


@pytest.mark.parametrize("name", COMPUTATIONS)
@pytest.mark.parametrize("against", ["stored", "given"])
def test_the_line_to_paste_passes_on_the_users_own_tensors(name, against):
    a, b, options, exact = COMPUTATIONS[name]
    device = device_for(name)
    found = gl.tolerance(a, b, devices=device, against=against, seeds=5, **options)
    (result,) = gl.compare(a, b, devices=device, **options).results.values()
    actual, expected = result.values.double(), result.reference if against == "stored" else exact
    exec(found.line, {"torch": torch, "actual": actual, "expected": expected})
    assert found.atol < 20 * (actual - expected).abs().max()


def test_a_loose_tolerance_says_which_bugs_it_lets_through():
    def verdicts(**options):
        found = gl.tolerance(shape=(32, 2048, 32), devices="h100", seeds=5, **options)
        return found.bugs.verdict.tolist()

    assert verdicts(dtype="fp16") == ["caught"] * 3
    assert verdicts(recipe="tensor", against="given")[1:] == ["let through"] * 2


@pytest.mark.filterwarnings("ignore:sample_work is not used")
def test_a_live_tolerance_checks_every_output():
    live = gl.live_device("cpu")
    found = gl.tolerance(shape=(40, 64, 70), devices=live, dtype="bf16", seeds=5, sample_work=1)
    assert found.outputs == "all" and found.rtol >= 2**-7 and found.failure_rate == 0


@pytest.mark.parametrize(
    ("call", "options", "error", "message"),
    [
        (gl.compare, {"devices": []}, gl.InputError, "at least one"),
        (gl.compare, {"devices": "v100", "dtype": "bf16"}, gl.NotModelledError, "no unit"),
        (gl.compare, {"devices": "h100", "atol": 1}, gl.InputError, "both atol and rtol"),
        (gl.compare, {"devices": "h100", "op": "conv3d"}, gl.InputError, "unknown operator"),
        (gl.compare, {"devices": "h100", "alpah": 2}, gl.InputError, "did you mean alpha"),
        (gl.compare, {"devices": "h100", "recipe": "rows"}, gl.InputError, "did you mean row"),
        (gl.explain, {"device": "h100", "element": (5, 0)}, gl.InputError, r"shape \(5, 32\)"),
        (gl.tolerance, {"devices": "h100", "shape": (1, 2, 3)}, gl.InputError, "either shape"),
        (gl.tolerance, {"devices": "h100", "against": "exact"}, gl.InputError, "'stored', 'given'"),
        (
            gl.tolerance,
            {"devices": "h100", "dtype": "fp16", "alpha": 1e5},
            gl.InputError,
            "infinite",
        ),
    ],
)
def test_bad_input(call, options, error, message):
    with pytest.raises(error, match=message):
        call(X[0], W.T, **options)


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        (
            "compare --devices=h100,mi300 --live=cpu --dtype=fp8",
            "summary",
            "fail assert_close",
        ),
        ("explain --device=a100 --element=1,2 --schedule=splits=2", "summary", "Output (1, 2)"),
        ("tolerance --devices=t4 --seeds=5", "line", "torch.testing.assert_close"),
        ("diagnose --devices=adreno,t4", "summary", "adreno (emulated)"),
    ],
)
def test_the_commands_read_tensor_files(tmp_path, capsys, arguments, key, value):
    layer = {"x": X[0].half(), "weight": W.half(), "bias": BIAS.half()}
    layer["y"] = gl.linear(*layer.values(), device="adreno").values
    save_file(layer, file := tmp_path / "my layer.safetensors")
    assert main([*arguments.split(), str(file), "--json", f"--plot={tmp_path}/plot.png"]) == 0
    assert value in json.loads(capsys.readouterr().out)[key]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert main([*arguments.split(), str(file)]) == 0
    assert value in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("cuts=16", {"cuts": [16]}),
        ("cuts=16:32", {"cuts": [16, 32]}),
        ("stream-k=3,tile=16,output_tile=2x4", {"stream_k": 3, "tile": 16, "output_tile": (2, 4)}),
    ],
)
def test_a_schedules_lists_on_the_command_line(tmp_path, capsys, text, fields):
    a, b = X[0].half(), W.T.half().contiguous()
    save_file({"a": a, "b": b}, file := tmp_path / "layer.safetensors")
    assert main(["explain", str(file), "--device=a100", f"--schedule={text}", "--json"]) == 0
    expected = gl.explain(a, b, device="a100", schedule=gl.Schedule(**fields)).to_dict()
    assert json.loads(capsys.readouterr().out)["table"] == expected["table"]


def test_a_command_takes_codes_with_their_scales_or_only_a_shape(tmp_path, capsys):
    a, w = (gl.quantize(x, "e4m3", granularity="row") for x in (X[0], W))
    seen = gl.scaled_mm(a, w.T, device="l40s", out_dtype="bf16", use_fast_accum=True).values
    tensors = {"x": a.codes, "w": w.codes, "sx": a.scale, "weight_scale": w.scale, "out": seen}
    torch.save(tensors, file := tmp_path / "dump.pt")
    assert main(["diagnose", str(file), "--operands=scale_a=sx"]) == 0
    assert "l40s (emulated); fast accumulation" in capsys.readouterr().out
    assert main(["tolerance", "--shape=8x64x8", "--devices=t4", "--dtype=fp16", "--seeds=5"]) == 0
    assert main(["tolerance", "--shape=8x64", "--devices=t4"]) == 2
    assert main(["compare", str(file)]) == 2


def test_a_tolerance_against_a_live_16_bit_output_holds():
    live, shape = gl.live_device("cpu"), (16, 2048, 32)
    found = gl.tolerance(shape=shape, dtype="bf16", devices="h100", against=live, seeds=10)
    assert 1e-5 < found.atol < 1e-2 and found.failure_rate == 0


def test_nan_and_empty_products_are_described_as_what_they_are():
    nan, ones = torch.full((2, 4), torch.nan), torch.ones(4, 2)
    assert "NaN at 4 outputs" in gl.explain(nan, ones, device="h100").summary
    assert "NaN on both" in gl.compare(nan, ones, devices=["h100", "mi300"]).summary
    with pytest.raises(gl.InputError, match="no element to follow"):
        gl.explain(nan[:0], ones, device="h100", element="worst")


@pytest.mark.parametrize("padding", [0, 1e-4])
@pytest.mark.parametrize("rows", [1, 2, 8])
def test_rows_of_padding_do_not_loosen_a_tolerance(rows, padding):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(x, generator=generator).half() for x in ((1024, 256), (256, 64)))
    a[rows:] *= padding
    options = {"out_dtype": "float32"}
    found = gl.tolerance(a, b, devices="h100", seeds=20, sample_work=1 << 18, **options)
    exact = a.double() @ b.double()
    error = (gl.matmul(a, b, device="h100", **options).values - exact).abs()
    allowed = found.atol + found.rtol * exact.abs()
    assert (error <= allowed).all() and allowed.max() < 20 * error.max()


def test_no_atol_passes_a_nan():
    a = torch.ones(4, 16).fill_diagonal_(torch.nan)
    pairs = gl.compare(a, torch.ones(16, 4), devices=["h100", "mi300"], dtype="bf16").pairs
    assert pairs.differing_share.item() == 0 and pairs.atol_needed.item() == torch.inf


@pytest.mark.parametrize("others", [0, 1e-3])
def test_a_tolerance_finds_the_one_large_matrix_of_a_batch(others):
    a, b = torch.randn(2, 1100, 32, 32, generator=torch.Generator().manual_seed(0)).half()
    a[torch.arange(1100) != 701] *= others
    options = {"out_dtype": "float32"}
    found = gl.tolerance(a, b, devices="h100", seeds=10, sample_work=1 << 13, **options)
    values = gl.matmul(a, b, device="h100", **options).values.double()
    torch.testing.assert_close(values, a.double() @ b.double(), atol=found.atol, rtol=found.rtol)
    assert (found.bugs.caught_share == 1).all()


def test_a_tolerance_passes_subnormal_outputs_that_are_rounded_once():
    a = (torch.arange(1, 65) * 2.0**-14).diag().half()
    b = torch.full((64, 8), 3 * 2.0**-13).half()
    found, exact = gl.tolerance(a, b, devices="h100", seeds=5), a.double() @ b.double()
    torch.testing.assert_close(exact.half().double(), exact, atol=found.atol, rtol=found.rtol)
