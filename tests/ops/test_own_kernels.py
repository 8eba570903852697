"""What kernel authors multiply: int8, split products, FP4 weights, and what libraries refuse."""

import numpy as np
import pytest
import torch

import gemmlab as gl
from gemmlab.formats.records import INT8, INT32
from gemmlab.units.exact import chain
from gemmlab.units.rules import RULES
from gemmlab.units.unit import Unit

from support import assert_same_bits, randn

X, W = randn((24, 256), (256, 32))
A, B = ((30 * x).to(torch.int8) for x in (X, W))
CPU = gl.live_device("cpu")


@pytest.mark.parametrize("device", ["h100", "mi300", "rdna3", CPU])
def test_int8_products_are_exact_int32(device):
    exact, c = A.long() @ B.long(), torch.arange(32, dtype=torch.int32)
    result = gl.matmul(A, B, device=device)
    assert result.values.dtype == torch.int32 and result.errors().abs_max == 0
    assert_same_bits(result.values, exact)
    scaled = gl.addmm(c, A.numpy(), B, device=device, alpha=-3, beta=2, activation="relu")
    assert_same_bits(scaled.values, (2 * c - 3 * exact).relu())
    assert_same_bits(
        gl.linear(A.view(2, 12, -1), B.T, c, device=device).values, (exact + c).view(2, 12, -1)
    )


def test_int32_wraps_round_in_any_order():
    a = torch.full((140_000,), -128, dtype=torch.int8)
    wrapped = 140_000 * 128**2 - 2**32
    for schedule in (None, {"splits": 7, "reduction": "atomic"}, "promoted"):
        result = gl.matmul(a, a, device="a100", schedule=schedule)
        assert result.values == wrapped and result.errors().abs_max == 2**32
    assert sum(result.stages().values()) == -(2**32)
    near = 2**31 - 5
    assert gl.mma([3], [4], near, device="t4", dtype="int8").values == near + 12 - 2**32
    unit = Unit(RULES["integer_sum"], accumulator=INT32)
    assert chain(unit, [3], [4], near, (INT8, INT8)) == near + 12 - 2**32


@pytest.mark.parametrize("device", ["a100", "mi300", CPU])
def test_w8a8_scales_the_int32_sum_by_row_and_column(device):
    a, b = gl.quantize(X, "int8", granularity="row"), gl.quantize(W.T, "int8", granularity="row").T
    total, bias = (a.codes.long() @ b.codes.long()).float(), W[0].bfloat16()
    result = gl.scaled_mm(a, b, device=device, bias=bias)
    assert_same_bits(result.values, (a.scale * (b.scale * total) + bias).bfloat16())
    mixed = gl.scaled_mm(a.codes, b.codes, 0.5, b.scale[0], device=device, out_dtype="fp32")
    assert_same_bits(mixed.values, 0.5 * (b.scale * total))
    assert gl.explain(a, b, device=device).table.normwise.iloc[-1] < 2**-8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gl.matmul([200], [1], device="h100", dtype="int8"), "from -128 to 127"),
        (lambda: gl.matmul(A, B.half(), device="h100"), "can be mixed"),
        (lambda: gl.matmul(A, B, device="h100", out_dtype="fp32"), "scaled_mm"),
        (lambda: gl.matmul(A, B, device="h100", alpha=0.5), "are int32"),
        (lambda: gl.matmul(A, B, device="adreno"), "no int8 instruction"),
        (lambda: gl.scaled_mm(A, B, device="h100", out_dtype="int32"), "use matmul"),
        (lambda: gl.matmul(X, W, device="v100", mode="3xtf32"), "Choose from native"),
        (
            lambda: gl.matmul(X, W, device="a100", mode="3xtf32", schedule={"cuts": [8]}),
            "runs of 32",
        ),
        (lambda: gl.quantize(X, "e4m3", scale_rule="even"), "granularity 'mx'"),
        (lambda: gl.device("h100", library="no"), "True or False"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gl.GemmlabError, match=message):
        call()


@pytest.mark.parametrize("name", ["mi300", "b200"])
def test_without_its_library_a_chip_takes_128x128_scales_and_any_size(name):
    fmt = gl.device(name).fp8_formats[0]
    a = gl.quantize(X, fmt, granularity="1x128")
    b = gl.quantize(W[:, :7], fmt, granularity="128x128", axis=0)
    with pytest.raises(gl.RefusedError):
        gl.scaled_mm(a, b, device=name, out_dtype="fp32")
    total = torch.zeros(24, 7, dtype=torch.float64)
    for block, ks in enumerate(torch.arange(256).split(128)):
        piece = gl.mma(a.codes.float()[:, ks], b.codes.float()[ks], device=name, dtype=fmt).values
        total = (total + piece.double() * (a.scale[:, [block]] * b.scale[block])).float().double()
    own = gl.scaled_mm(a, b, device=gl.device(name, library=False), out_dtype="fp32")
    assert_same_bits(own.values, total)


def test_3xtf32_is_three_products_for_each_run_of_32():
    def big(x):
        return ((x.view(torch.int32) + 4096) & -8192).view(torch.float32)

    x, w, total = X[:, :70], W[:70], None
    for ks in torch.arange(70).split(32):
        a, b = x[:, ks].contiguous(), w[ks].contiguous()
        for pair in [(a - big(a), big(b)), (big(a), b - big(b)), (big(a), big(b))]:
            total = gl.mma(*pair, total, device="a100", dtype="tf32").values
    assert_same_bits(gl.matmul(x, w, device="a100", mode="3xtf32").values, total)
    blocks = gl.explain(x, w, device="a100", mode="3xtf32", element=(0, 0)).chain
    assert (
        list(blocks.first_k[::8][:4]) == [0, 0, 0, 32]
        and blocks.accumulator.iloc[-1] == total[0, 0]
    )


@pytest.mark.parametrize(
    ("length", "published"), [(256, 1.37e-9), (512, 1.16e-8), (1024, 9.25e-8), (2048, 7.50e-7)]
)
def test_3xtf32_has_the_errors_that_were_seen_on_an_a100(length, published):
    """Triton issue 4603: the mean squared error against float32."""
    a, b = randn((128, length), (length, 128))
    error = (
        gl.matmul(a, b, device="a100", mode="3xtf32").values - gl.matmul(a, b, device="a100").values
    )
    assert error.double().square().mean().item() == pytest.approx(published, rel=0.05)


def test_bf16x9_loses_nothing_of_the_operands():
    result = gl.matmul(X, W, device="mi300", mode="bf16x9")
    assert result.stages()["operands"].abs().max() < 1e-13 and result.errors().normwise < 1e-6
    assert result.plan["operands"]["evidence"] == "assumed"


@pytest.mark.parametrize("rule", ["floor", "rceil", "ceil", "even"])
@pytest.mark.parametrize("dtype", ["mxfp8", "mxfp4"])
def test_the_mx_rules_are_torchaos(rule, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = (X * 2.0 ** torch.arange(24)[:, None]).bfloat16()
    x[0, :64] = torch.tensor([4.0, 1.75]).repeat_interleave(32)
    codes = torch.float8_e4m3fn if dtype == "mxfp8" else torch.float4_e2m1fn_x2
    scale, _ = mx.to_mx(x, codes, 32, mx.ScaleCalculationMode(rule))
    assert_same_bits(
        gl.quantize(x, dtype, scale_rule=rule).scale.float(), scale.float().view(24, 8)
    )


@pytest.mark.parametrize("device", ["v100", "mi300", CPU])
@pytest.mark.parametrize(
    ("dtype", "granularity"),
    [("nvfp4", None), ("mxfp4", None), ("e4m3", "tensor"), ("e4m3", "row"), ("e5m2", "128x128")],
)
def test_fp4_and_fp8_weights_dequantise_on_any_device(device, dtype, granularity):
    weight, x = gl.quantize(W.T, dtype, granularity=granularity), X.half()
    exact, overall = weight.dequantize("float64"), float(weight.global_scale or 1)
    result = gl.dequant_matmul(x, weight, device=device)
    np.testing.assert_allclose(result.reference, x.double() @ exact.T, rtol=1e-12)
    stored = gl.cast(exact / overall, "fp16")
    assert_same_bits(result.values, gl.linear(x, stored, device=device, alpha=overall).values)
    if device != CPU:
        after = gl.dequant_matmul(x, weight, device=device, order="after", out_dtype="fp32")
        assert after.errors().normwise < 1e-6
