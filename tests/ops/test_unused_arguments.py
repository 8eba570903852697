"""An argument is used, named as unused, or refused."""

import warnings

import pytest
import torch

import gemmlab as gl

from support import assert_same_bits, randn

A, B = randn((16, 32), (32, 16))
FP8, INT4 = gl.quantize(A, "e4m3"), gl.quantize(A, "int4", group_size=32)
AWQ = gl.pack(INT4, "awq")
H100 = {"device": "h100"}
ON_INPUT = {"activation": "relu", "reserve": A, "activation_on": "input"}


def matmul(**options):
    return gl.matmul(A, B, dtype="fp16", **H100, **options).values


def scaled(**options):
    return gl.scaled_mm(FP8, FP8.T, out_dtype="bf16", **H100, **options).values


def dequant(**options):
    return gl.dequant_matmul(A, INT4, **H100, **options).values


def conv(**options):
    return gl.conv2d(A[None], A[None, None, :2, :2], **H100, **options).values


def gradient(name):
    def call(**options):
        both = gl.linear_grad(A @ B, A, A, device="mi250", dtype="fp16", outputs=name, **options)
        return getattr(both, name).values

    return call


def quantize(dtype, x=A, **fixed):
    return lambda **options: gl.quantize(x, dtype, **fixed, **options).dequantize()


def unpack(wrap_zeros=None, **more):
    return gl.unpack(AWQ | more, "awq", wrap_zeros=wrap_zeros).dequantize()


def compare(**fixed):
    return lambda **options: gl.compare(A, B, devices="b200", **fixed, **options).table.normwise


def explain(**options):
    return gl.explain(A, B, recipe="tensor", **H100, **options).table.normwise


def tolerance(**fixed):
    fixed = {"shape": (2, 16, 2), "seeds": 5, "devices": "h100"} | fixed
    return lambda **options: gl.tolerance(**fixed, **options).atol


def emulate(**options):
    with gl.emulate("h100", **options):
        return A @ B @ A


NVFP4 = gl.quantize(A, "nvfp4")
LIVE = tolerance(devices=gl.live_device("cpu"))
UNUSED = {
    "reduction='in_place'": (matmul, {"schedule": gl.Schedule(reduction="in_place")}),
    "tile=32, order='interleaved'": (matmul, {"schedule": {"tile": 32, "order": "interleaved"}}),
    "reduction='pairwise'": (scaled, {"schedule": {"reduction": "pairwise"}}),
    "tile=16": (dequant, {"schedule": {"tile": 16}}),
    "tile=48": (emulate, {"schedule": {"tile": 48}}),
    "tile=96": (tolerance(), {"schedule": {"tile": 96}}),
    "scale_result is not used": (scaled, {"scale_result": 2}),
    "scale_result .* bfloat16": (explain, {"scale_result": 3}),
    "fold=False": (conv, {"fold": False}),
    "activation_on is": (gradient("dx"), {"activation_on": "input"}),
    "activation and reserve": (gradient("dw"), ON_INPUT),
    "alpha is": (gradient("dbias"), {"alpha": 2}),
    "mode is": (gradient("dbias"), {"mode": "alternate"}),
    "axis=0 .* whole tensor": (quantize("e4m3"), {"axis": 0}),
    "axis=1 .* whole tensor": (quantize("int8"), {"axis": 1}),
    "axis=7": (quantize("e4m3", granularity="tensor"), {"axis": 7}),
    "axis=0 .* last two": (quantize("e4m3", A[None], granularity="128x128"), {"axis": 0}),
    "two_level is": (quantize("mxfp4"), {"two_level": False}),
    "two_level .* nvfp4 only": (quantize("int4"), {"two_level": False}),
    "two_level=False": (quantize("nvfp4", scale=[NVFP4.scale, 2.0]), {"two_level": False}),
    "wrap_zeros": (unpack, {"wrap_zeros": True}),
    "awq .*: g_idx, bias": (unpack, {"g_idx": torch.arange(32), "bias": B[0]}),
    "dtype .* nvfp4": (compare(recipe="nvfp4"), {"dtype": "e5m2"}),
    "atol and rtol": (compare(), {"atol": 1, "rtol": 0}),
    "schedule is": (tolerance(schedules=["chain"]), {"schedule": "sliced"}),
    "schedules is": (LIVE, {"schedules": ["sliced"]}),
    "sample_work": (LIVE, {"sample_work": 16}),
}


@pytest.mark.parametrize("message", UNUSED)
def test_an_argument_without_effect_is_named_once(message):
    call, options = UNUSED[message]
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        without = call()
    with pytest.warns(RuntimeWarning, match=message) as caught:
        given = call(**options)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same_bits(given, without)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tolerance(seeds=[5, 6])(), "seeds is how many"),
        (lambda: tolerance(seeds=range(10))(), "seeds is how many"),
        (lambda: gl.quantize(A, "e4m3", power_of_two="no"), "power_of_two is True or False"),
        (lambda: gl.quantize(A, "nvfp4", two_level="False"), "two_level is True or False"),
        (lambda: unpack(wrap_zeros="no"), "wrap_zeros is True or False"),
    ],
)
def test_an_argument_that_would_be_misread_is_refused(call, message):
    with pytest.raises(gl.InputError, match=message):
        call()


def test_the_plan_says_when_k_is_too_short_for_the_splits():
    def description(**schedule):
        return gl.matmul(A, B, schedule=schedule, **H100).plan["schedule"]["description"]

    assert description(splits=8).endswith("K = 32 fills only one chain, so nothing is split")
    assert description(splits=8, tile=16).endswith("K = 32 fills only 2 of the chains")
    assert "fills" not in description(splits=2, tile=16)


def test_diagnose_does_not_claim_to_have_tried_a_device_that_cannot_run_the_product():
    output = gl.matmul(A, B, dtype="bf16", **H100).values
    summary = gl.diagnose(A, B, output, devices=["v100", "h100"], dtype="bf16").summary
    assert "Only h100 was tried. v100 cannot run this computation" in summary


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_diagnose_uses_scale_result_where_the_output_turns_out_to_be_fp8():
    output = gl.scaled_mm(FP8, FP8.T, scale_result=2, **H100).values
    found = gl.diagnose(FP8, FP8.T, output, scale_result=2, devices="h100")
    assert found.table.matching_share[0] == 1
