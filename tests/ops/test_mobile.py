import numpy as np
import pytest
import torch
from torch.nn import functional

import gemmlab as gl
from gemmlab.formats.records import FLOAT16, FLOAT32
from gemmlab.units.exact import flushed

from support import REGIMES, TARGETS, as_float64, assert_same_bits, draw, randn

BINARY = ["add", "subtract", "multiply", "divide", "minimum", "maximum"]
POOLS = [
    ("max_pool2d", {"kernel_size": 3, "stride": 2}),
    ("max_pool2d", {"kernel_size": (2, 3), "padding": 1}),
    ("avg_pool2d", {"kernel_size": 3, "stride": (1, 2), "padding": 1, "count_include_pad": False}),
    ("avg_pool2d", {"kernel_size": 3, "padding": 1, "count_include_pad": True}),
]


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_gpu_gives_torchs_bits(name, dtype):
    rng = np.random.default_rng(0)
    a, b = (
        gl.cast(np.stack([draw(rng, shape, dtype, regime) for regime in REGIMES]), dtype)
        for shape in [(3, 40), (1, 40)]
    )
    result, expected = getattr(gl.mobile, name)(a, b, device="h100"), getattr(torch, name)(a, b)
    either_zero = 0.0 if "imum" in name else -0.0  # the lesser of 0 and -0 is not specified
    assert_same_bits(result.values + either_zero, expected + either_zero)


@pytest.mark.parametrize("name", BINARY[:4])
@pytest.mark.parametrize("fmt", [FLOAT16, FLOAT32], ids=lambda fmt: fmt.name)
def test_adreno_flushes_operands_and_results(name, fmt):
    rng = np.random.default_rng(0)
    a, b = (np.concatenate([draw(rng, 40, fmt, regime) for regime in REGIMES]) for _ in "ab")
    flush = np.vectorize(lambda x: flushed(float(x), fmt), otypes=[np.float32])
    with np.errstate(all="ignore"):
        expected = flush(getattr(np, name)(flush(a), flush(b)))
    assert_same_bits(getattr(gl.mobile, name)(a, b, dtype=fmt, device="adreno").values, expected)


@pytest.mark.parametrize("target", ["emulated", *TARGETS])
@pytest.mark.parametrize("batch", [(), (0,), (2,)])
def test_every_operator_means_what_torchs_does(target, batch):
    device = "adreno" if target == "emulated" else gl.live_device(target)
    x, y, mean, var, gamma = randn((*batch, 3, 8, 7), (7,), (3,), (3,), (3,))
    wide, mobile = x.double(), gl.mobile
    pairs = [
        (mobile.relu(x, device=device), wide.relu()),
        (mobile.global_max_pool(x, device=device), wide.amax((-2, -1), True)),
        (mobile.global_avg_pool(x, keepdims=False, device=device), wide.mean((-2, -1))),
        (mobile.reshape(x, (-1, 4, 6), device=device), wide.reshape(-1, 4, 6)),
        (mobile.multiply(x, 0.5, device=device), wide / 2),
    ]
    pairs += [(getattr(mobile, n)(x, y, device=device), getattr(torch, n)(wide, y)) for n in BINARY]
    pairs += [
        (getattr(mobile, n)(x, **given, device=device), getattr(functional, n)(wide, **given))
        for n, given in POOLS
    ]
    if batch:
        precise = (v.double() for v in (mean, var.abs(), gamma))
        result = mobile.batch_norm(x, mean, var.abs(), gamma, eps=3e-4, device=device)
        pairs.append((result, functional.batch_norm(wide, *precise, eps=3e-4)))
    for result, expected in pairs:
        torch.testing.assert_close(result.reference, expected, rtol=1e-13, atol=1e-14)
        torch.testing.assert_close(result.values, expected.float())
        assert not result.errors().componentwise_max > 3e-7
        assert result.evidence == ("assumed" if target == "emulated" else "measured")


def test_a_float16_average_is_summed_in_order_and_stalls():
    (x,) = randn((1, 1, 9, 9), dtype=torch.float16)
    total = np.float16(0)
    for value in x.numpy().ravel():
        total += value
    average = gl.mobile.global_avg_pool(x, device="adreno").values
    assert average == np.float16(float(total) / 81)

    ones = torch.ones(1, 1, 256, 256).half()  # 2048 + 1 is 2048, and 65536 is past float16
    found = [gl.mobile.global_avg_pool(ones, device=d).values for d in ("adreno", "mi250")]
    assert found == [2048 / 65536, 1]


def test_reshape_moves_subnormals_and_relu_does_not():
    x = torch.full((2, 3), 2.0**-20).half()
    assert as_float64(gl.mobile.reshape(x, -1, device="adreno").values).tolist() == [2.0**-20] * 6
    assert not gl.mobile.relu(x, device="adreno").values.any()


X = torch.ones(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("add", (X, torch.ones(3)), gl.InputError, "do not broadcast"),
        ("add", (X, X.half()), gl.RefusedError, "pass dtype="),
        ("relu", (X.double(),), gl.NotModelledError, "pass dtype="),
        ("relu", (X.bfloat16(),), gl.NotModelledError, "no unit for bfloat16"),
        ("max_pool2d", (X, 5), gl.InputError, "larger than the padded input"),
        ("avg_pool2d", (X[0, 0], 2), gl.InputError, "must have the shape"),
        ("global_avg_pool", (X[..., :0],), gl.InputError, "must have the shape"),
        ("reshape", (X, (-1, 5)), gl.InputError, "has 32 elements"),
        ("reshape", (X, (-1, -1)), gl.InputError, "only one may be -1"),
        ("batch_norm", (X, [0], [1]), gl.InputError, "each of the 2 channels"),
    ],
)
def test_bad_input(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(gl.mobile, name)(*arguments, device="adreno")
