import logging

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch

import gemmlab as gl
from gemmlab.quant.fp4_layouts import pack_fp4, tile_scales, tiled_shape, unpack_fp4, untile_scales

from support import as_float64, assert_same_bits

RNG = np.random.default_rng(0)
X = torch.from_numpy(
    RNG.standard_normal((130, 256)) * 10.0 ** RNG.integers(-2, 3, (130, 1))
).float()
RECIPES = [("e4m3", g) for g in ("tensor", "row", "1x128", "128x128", "mx")] + [
    ("e5m2fnuz", "tensor"),
    ("fp4", "mx"),
    ("fp4", "nvfp4"),
]


@pytest.fixture(scope="module")
def torchao():
    logging.getLogger("torchao").setLevel(logging.ERROR)
    return pytest.importorskip(
        "torchao.prototype.mx_formats", reason="needs torchao, from the dev extra"
    )


@pytest.mark.parametrize(
    ("granularity", "rows", "columns"),
    [("tensor", 130, 200), ("row", 1, 200), ("1x128", 1, 128), ("128x128", 128, 128)],
)
@pytest.mark.parametrize(("dtype", "target"), [("e4m3", 448), ("e4m3fnuz", 240), ("e4m3fnuz", 224)])
def test_amax_scaling_block_by_block(granularity, rows, columns, dtype, target):
    x = X[:, :200].numpy()
    q = gl.quantize(x, dtype, granularity=granularity, target=target)
    numpy_type, expected = getattr(ml_dtypes, q.format), np.empty(x.shape)
    for i in range(0, 130, rows):
        for j in range(0, 200, columns):
            block = x[i : i + rows, j : j + columns]
            scale = np.float64(np.abs(block).max() / np.float32(target))
            expected[i : i + rows, j : j + columns] = (block / scale).astype(numpy_type) * scale
    assert_same_bits(q.dequantize("float64"), expected)
    assert (q.codes.float().abs().max(), q.saturated) == (target, 0)
    along_rows = gl.quantize(x.T, dtype, granularity=granularity, target=target, axis=0)
    assert_same_bits(along_rows.dequantize("float64"), expected.T)
    assert_same_bits(along_rows.scale, q.T.scale)


def test_margin_power_of_two_explicit_and_delayed_scales():
    x = [[3.0, -7.0]]
    assert gl.quantize(x, "e4m3").scale == 1 / 64
    assert gl.quantize(x, "e4m3", margin=2).scale == 1 / 16
    assert gl.quantize(x, "e4m3", power_of_two=True).scale == 1 / 64
    assert gl.quantize([7.1], "e4m3", power_of_two=True).scale == 1 / 32
    assert gl.quantize(x, "e4m3", scale=0.5).codes.float().tolist() == [[6, -14]]
    stale = gl.quantize(x, "e4m3", amax_history=[1.0, torch.tensor(3.5), np.inf, np.nan])
    assert (stale.dequantize().tolist(), stale.saturated) == ([[3, -3.5]], 1)
    for useless in ([], [0, np.nan]):
        assert gl.quantize(x, "e4m3", amax_history=useless).scale == 1 / 64


def test_mx_can_round_up_and_nvfp4_takes_both_levels_outright():
    assert gl.quantize([500.0] * 32, "mxfp8").saturated == 32
    assert gl.quantize([500.0] * 32, "mxfp8", power_of_two=True).scale.float() == 2
    q = gl.quantize(X, "nvfp4")
    assert_same_bits(
        gl.quantize(X, "nvfp4", scale=[q.scale, q.global_scale]).dequantize(), q.dequantize()
    )


def test_counts_of_lost_values():
    q = gl.quantize([464, 465, -np.inf, 2.0**-10, 1.1 * 2.0**-10, 0], "e4m3", scale=1)
    assert (q.saturated, q.underflowed) == (2, 1)
    assert "2 saturated, 1 underflowed" in repr(q)


@pytest.mark.parametrize(("dtype", "granularity"), RECIPES)
@pytest.mark.parametrize("largest", [0, 1e-45, 1e-38, 3e38])
def test_an_extreme_amax_gives_a_finite_scale_and_no_nan(dtype, granularity, largest):
    x = torch.zeros(2, 64)
    x[0, 0] = largest
    q = gl.quantize(x, dtype, granularity=granularity)
    for scale in (q.scale.float(), 1 / q.scale.float()):
        assert (scale.isfinite() & (scale > 0)).all()
    assert (q.dequantize("float64") - x).abs().max() <= max(largest / 4, 1e-38)


@pytest.mark.parametrize(("dtype", "granularity"), RECIPES)
def test_non_finite_values_do_not_spoil_the_scale(dtype, granularity):
    x = torch.ones(3, 64)
    x[0, 0], x[1, 0] = torch.nan, -torch.inf
    values = gl.quantize(x, dtype, granularity=granularity).dequantize()
    assert values[0, 0].isnan() and values[1, 0] <= -0.99 and values[1:].isfinite().all()
    torch.testing.assert_close(values[2], torch.ones(64))


@pytest.mark.parametrize(
    "name", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4_e2m1"]
)
def test_mx_equals_gfloat(name):
    info, x = (
        getattr(gfloat.formats, f"format_info_{name}"),
        as_float64(X[:24, :64]).reshape(-1, 32),
    )
    expected = [gfloat.quantize_block(info, block, gfloat.compute_scale_amax) for block in x]
    assert_same_bits(gl.quantize(x, name[-4:], granularity="mx").dequantize("float64"), expected)


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["FLOOR", "RCEIL"])
@pytest.mark.parametrize(("dtype", "top"), [("mxfp8", 448), ("mxfp4", 6)])
def test_mx_equals_torchao(torchao, dtype, top, mode, source):
    element = torch.float8_e4m3fn if dtype == "mxfp8" else torch.float4_e2m1fn_x2
    x = X.to(source)
    scales, codes = torchao.mx_tensor.to_mx(
        x, element, 32, torchao.config.ScaleCalculationMode[mode]
    )
    q = gl.quantize(x, dtype, target=top if mode == "RCEIL" else None)
    assert_same_bits(q.scale, scales.reshape(q.scale.shape))
    assert_same_bits(
        q.codes, codes if dtype == "mxfp8" else unpack_fp4(codes.view(torch.uint8).numpy())
    )


@pytest.mark.parametrize("two_level", [False, True])
def test_nvfp4_equals_torchao(torchao, two_level):
    from torchao.prototype.mx_formats import nvfp4_tensor

    overall = nvfp4_tensor.per_tensor_amax_to_scale(X.abs().max()) if two_level else None
    scales, codes = nvfp4_tensor.nvfp4_quantize(X, per_tensor_scale=overall)
    q = gl.quantize(X, "nvfp4", two_level=two_level)
    assert q.global_scale == overall
    assert_same_bits(q.scale, scales)
    assert np.array_equal(pack_fp4(q.codes.numpy()), codes.view(torch.uint8))


def test_tiled_scales_equal_torchaos(torchao):
    scales = np.arange(1.0, 1 + 130 * 7).reshape(130, 7)
    expected = torchao.utils.to_blocked(torch.from_numpy(scales)).numpy().ravel()
    assert_same_bits(tile_scales(scales), expected)
    assert_same_bits(untile_scales(expected.reshape(tiled_shape(130, 7)), 130, 7), scales)


def test_to_fnuz_keeps_every_value_and_all_bytes_but_negative_zero_and_nan():
    codes = torch.arange(256, dtype=torch.uint8).reshape(2, 128)
    q = gl.to_fnuz(codes.view(torch.float8_e4m3fn), [[0.25], [3.0]])
    expected = codes.flatten().clone()
    expected[[0x80, 0x7F, 0xFF]] = torch.tensor([0, 0x80, 0x80], dtype=torch.uint8)
    assert torch.equal(q.codes.view(torch.uint8).flatten(), expected)
    assert q.scale.tolist() == [[0.5], [6.0]]
    values = codes.view(torch.float8_e4m3fn).float() * torch.tensor([[0.25], [3.0]])
    assert_same_bits(q.dequantize(), values + 0.0)


def test_224_in_fnuz_is_448_in_ocp_and_240_is_something_else():
    ocp, low, high = (
        gl.quantize(X, dtype, target=target, granularity="row")
        for dtype, target in [("e4m3", 448), ("e4m3fnuz", 224), ("e4m3fnuz", 240)]
    )
    assert torch.equal(gl.to_fnuz(ocp).codes.view(torch.uint8), low.codes.view(torch.uint8))
    assert (low.dequantize() != high.dequantize()).float().mean() > 0.5


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("mxpf8", {}, "did you mean mxfp8"),
        ("fp16", {}, "use gl.cast"),
        ("e4m3", {"granularity": "rows"}, "did you mean row"),
        ("e4m3", {"granularity": "nvfp4"}, "is for float4"),
        ("mxfp4", {"granularity": "row"}, "has the granularity 'mx'"),
        ("e4m3fnuz", {"target": 448}, "at most 240"),
        ("e4m3", {"margin": np.nan}, "binades"),
        ("e4m3", {"granularity": "row", "axis": 2}, "not an axis"),
        ("e4m3", {"scale": 0}, "positive and finite"),
        ("e4m3", {"scale": 1, "margin": 1}, "leave out"),
        ("e4m3", {"granularity": "row", "scale": [1, 2]}, r"\(130, 1\)"),
        ("mxfp8", {"scale": 3}, "must be float8_e8m0fnu numbers"),
        ("e4m3", {"granularity": "row", "amax_history": [1]}, "needs the granularity 'tensor'"),
        ("e4m3", {"amax_history": [-1]}, "negative"),
    ],
)
def test_bad_options(dtype, options, message):
    with pytest.raises(gl.InputError, match=message):
        gl.quantize(X, dtype, **options)
