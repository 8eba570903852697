"""Each rounding of the epilogues, against NumPy's arithmetic on sums that are exact."""

import ml_dtypes
import numpy as np
import pytest

import gemmlab as gl

from support import assert_same_bits


@pytest.mark.parametrize(
    ("device", "kind", "options"),
    [
        ("h100", np.float16, {"accumulate": "fp16"}),
        ("h100", np.float16, {"accumulate": "fp16", "alpha": 1.3}),
        ("adreno", np.float16, {}),
        ("h100", np.float32, {}),
    ],
)
def test_beta_times_c_is_rounded_to_the_accumulators_type(device, kind, options):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-1, 2, (2, 32, 32)).astype(kind)
    c = rng.uniform(1, 2, (32, 32)).astype(kind)
    product = float(kind(options.get("alpha", 1))) * (a @ b).astype(np.float64)
    expected = (product + kind(2.7) * c).astype(kind)
    unrounded = (product + float(kind(2.7)) * c.astype(np.float64)).astype(kind)
    assert (expected != unrounded).mean() > 0.2
    assert_same_bits(gl.addmm(c, a, b, beta=2.7, device=device, **options).values, expected)


def test_scale_result_is_one_float32_product():
    # 3·float32(23/3) is just under 23. float32 rounds it to 23, a tie between 22 and 24 in e4m3.
    ones, scale = np.ones((16, 16), ml_dtypes.float8_e4m3fn), np.float32(23 / 3)
    assert 3 * float(scale) < 23 == np.float32(3) * scale
    result = gl.scaled_mm(ones, ones, 3 / 16, scale_result=scale, device="h100")
    assert_same_bits(result.values, np.full((16, 16), 24))


def test_two_tensor_scales_are_multiplied_in_float32_first():
    ones = np.ones((16, 16), ml_dtypes.float8_e4m3fn)
    sevens = np.diag([7.0] * 16).astype(ones.dtype)
    for first, second in np.random.default_rng(0).uniform(1, 2, (8, 2)).astype(np.float32):
        result = gl.scaled_mm(ones, sevens, first, second, out_dtype="float32", device="h100")
        assert_same_bits(result.values, np.full((16, 16), np.float32(7) * (first * second)))
