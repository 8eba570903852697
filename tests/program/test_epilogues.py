"""Unfused epilogues, transposes, dense, and compute modes."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

import gemmlab as gl
from gemmlab.formats.plain import round_number
from gemmlab.formats.records import BFLOAT16
from gemmlab.formats.rounding import round_array
from gemmlab.program.plain import int16_element

from support import TARGETS, assert_same_bits, draw, randn

ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "silu": functional.silu,
}


def test_fusing_rounds_once_where_separate_kernels_round_twice():
    # The product is 2049, a tie in float16, and the bias moves it off the tie.
    x, w, bias = [[2048, 1]], [[1, 1]], [0.5]
    fused, unfused = (
        gl.linear(x, w, bias, device="h100", dtype="fp16", fused=flag) for flag in (True, False)
    )
    assert (fused.values, unfused.values) == (2050, 2048)
    assert fused.reference == unfused.reference == 2049.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_unfused_epilogue_is_torchs_steps_one_by_one(dtype, activation):
    x, w, bias = randn((9, 70), (11, 70), (11,), dtype=dtype)
    result = gl.linear(x, w, bias, alpha=0.3, activation=activation, fused=False, device="a100")
    steps = gl.matmul(x, w.T, device="a100").values * 0.3 + bias
    expected = ACTIVATIONS[activation](steps.double())
    # torch's float64 gelu cancels far below zero.
    torch.testing.assert_close(result.values, expected.float().to(dtype), rtol=0, atol=1e-12)
    exact = ACTIVATIONS[activation](0.3 * x.double() @ w.double().T + bias)
    torch.testing.assert_close(result.reference, exact, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_live_epilogue_says_which_steps_were_kernels_of_their_own(target, activation):
    live = gl.live_device(target)
    x, w, bias = randn((2, 9, 70), (11, 70), (11,), dtype=torch.bfloat16)
    unfused, fused = (
        gl.linear(x, w, bias, alpha=0.3, activation=activation, fused=flag, device=live)
        for flag in (False, True)
    )
    steps = functional.linear(x.to(target), w.to(target)) * 0.3 + bias.to(target)
    assert_same_bits(unfused.values, ACTIVATIONS[activation](steps).cpu())
    assert fused.errors().normwise < unfused.errors().normwise
    assert unfused.plan["lowering"]["description"].startswith("linear, then multiply, then add")
    can_fuse = activation == "relu" or (activation == "gelu" and target != "cpu")
    assert fused.plan["epilogue"]["fused"] == can_fuse


@pytest.mark.parametrize("device", ["mi300", gl.live_device("cpu")], ids=str)
def test_transposed_operands_give_the_same_product(device):
    c, a, b = randn((7,), (2, 40, 5), (2, 7, 40))
    flipped = gl.baddbmm(c, a, b, transpose_a=True, transpose_b=True, device=device)
    assert_same_bits(flipped.values, gl.baddbmm(c, a.mT, b.mT, device=device).values)
    torch.testing.assert_close(flipped.values, c + a.mT @ b.mT)


def test_dense_adds_its_bias_apart_and_refuses_mixed_types():
    x, w, bias = randn((9, 70), (11, 70), (11,), dtype=torch.float16)
    product = gl.matmul(x, w.T, device="mi100").values
    assert_same_bits(gl.dense(x, w, bias, device="mi100").values, product + bias)
    with pytest.raises(gl.RefusedError, match="does not mix types"):
        gl.dense(x, w, device="mi100", out_dtype="float32")
    with pytest.raises(gl.RefusedError, match="w is float32"):
        gl.dense(x, w.float(), device="mi100")
    with pytest.raises(gl.InputError, match="two matrices"):
        gl.dense(x[None], w, device="mi100")
    with pytest.raises(gl.InputError, match="a vector"):
        gl.dense(x, w, product, device="mi100")


def test_the_alternate_path_keeps_subnormals_and_loses_three_bits():
    def product(a, **options):
        return gl.matmul([a], [1024], dtype="fp16", device="mi250", **options).values.item()

    assert [product(2.0**-15, mode=mode) for mode in (None, "alternate")] == [0, 2.0**-5]
    # bfloat16's step at 1 is 8 of float16's, so 12 steps are a tie, and 13 are past it.
    for steps, truncated, nearest in [(7, 0, 8), (12, 8, 8), (13, 8, 16)]:
        found = [product(1 + steps / 1024, mode=mode) for mode in ("alternate", "alternate_rnz")]
        assert found == [1024 + truncated, 1024 + nearest]


def test_the_alternate_path_is_the_bfloat16_product_of_the_upper_halves():
    a, b = randn((9, 70), (70, 11), dtype=torch.float16)
    upper = [(x.float().view(torch.int32) & -65536).view(torch.float32).bfloat16() for x in (a, b)]
    wide = gl.matmul(*upper, device="mi250", out_dtype="float32").values
    result = gl.matmul(a, b, device="mi250", mode="Alternate")
    assert_same_bits(result.values, wide.half())
    assert torch.equal(result.reference, gl.exact_matmul(a, b))
    assert result.plan["operands"]["mode"] == "alternate"


def test_ties_toward_zero_differs_from_nearest_even_at_ties_only():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = every[np.isfinite(every)].astype(np.float32)
    rounded = round_array(x, BFLOAT16, "nearest_toward_zero")
    tie = x.view(np.uint32) & 0xFFFF == 0x8000
    assert_same_bits(rounded[~tie], x[~tie].astype(ml_dtypes.bfloat16))
    assert_same_bits(rounded[tie], (x[tie].view(np.uint32) & 0xFFFF0000).view(np.float32))
    twin = [round_number(value, BFLOAT16, "nearest_toward_zero") for value in x[::37].tolist()]
    assert_same_bits(rounded[::37], twin)


def test_the_int16_mode_on_codes_worked_by_hand():
    # With an absmax of 32767 the scale is 1, so the codes are 32767, 2, -4 and 0.
    result = gl.matmul([32767, 2.5, -3.5, 0.5], [0, 32767, 1, 32767], device="kunlun")
    assert result.values == 2 * 32767 - 4
    assert {stage["evidence"] for stage in result.plan.values()} == {"assumed"}
    native = gl.matmul([32767, 2.5, -3.5, 0.5], [0, 32767, 1, 32767], device="xpu", mode="native")
    assert native.values == float(Fraction(3) * 32767 - Fraction(7, 2))


@pytest.mark.parametrize("regime", ["normal", "ties", "cancelling", "zeros"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_int16_mode_equals_its_twin(regime, dtype):
    rng = np.random.default_rng(0)
    a, b = draw(rng, (2, 3, 90), dtype, regime), draw(rng, (90, 4), dtype, regime)
    largest = float(np.abs(a).max()), float(np.abs(b).max())
    expected = [
        [[int16_element(row, column, largest) for column in b.T.tolist()] for row in matrix]
        for matrix in a.tolist()
    ]
    result = gl.matmul(a, b, dtype=dtype, out_dtype="float32", device="kunlun")
    assert_same_bits(result.values, expected)


def test_kunlun_keeps_bfloat16_and_can_compute_float32_in_float16():
    a, b = randn((5, 40), (40, 6))
    halved = gl.matmul(a, b, device="kunlun", mode="float16").values
    assert_same_bits(halved, gl.matmul(a.half().float(), b.half().float(), device="ieee").values)
    on_kunlun, on_ieee = (gl.matmul(a, b, device=d, dtype="bf16") for d in ("kunlun", "ieee"))
    assert_same_bits(on_kunlun.values, on_ieee.values)
    assert gl.matmul(0 * a, b, device="kunlun").values.eq(0).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"device": "h100", "mode": "alternate"},
            gl.InputError,
            "Choose from native, tf32_toward_zero, tf32_ties_away, 3xtf32, bf16x9$",
        ),
        ({"device": "mi250", "mode": "alternate"}, gl.RefusedError, "does not take float32"),
        ({"device": "kunlun", "schedule": "sliced"}, gl.NotModelledError, "one exact sum"),
        ({"device": "kunlun", "b": [np.inf]}, gl.NotModelledError, "no float32 scale"),
        ({"device": gl.live_device("cpu"), "mode": "int16"}, gl.NotModelledError, "leave mode"),
        ({"device": "h100", "fused": "no"}, gl.InputError, "True or False"),
        ({"device": "h100", "transpose_a": True}, gl.InputError, "no transpose"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        gl.matmul(**{"a": [1.0], "b": [1.0]} | options)
