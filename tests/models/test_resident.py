"""Under `emulate`, tensors on the engine's GPU stay there, and get the CPU engine's bits."""

import pytest
import torch

import gemmlab as gl
from gemmlab.backends.emulated import Emulated
from gemmlab.engines.gpu.place import find_place
from gemmlab.formats.records import TF32
from gemmlab.formats.rounding import round_array
from gemmlab.models import resident

from support import assert_same_bits, randn

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture
def both(engine, monkeypatch):
    """Compares a function's bits on both engines, and counts the GPU's trips to the executor."""
    runs, plain, place = [], Emulated.run, find_place(engine).device
    monkeypatch.setattr(
        Emulated, "run", lambda self, p: runs.append(self.device.engine) or plain(self, p)
    )

    def run(function, *tensors, device="mi300", **options):
        with gl.emulate(device, **options) as on_cpu:
            expected = function(*tensors)
        with gl.emulate(gl.device(device, engine=engine), **options) as on_gpu:
            found = function(*(x.to(place) for x in tensors))
        assert on_gpu.products == on_cpu.products > 0 and found.device == place
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert found.is_contiguous()
        assert torch.equal(*(x.cpu().flatten().view(torch.uint8) for x in (found, expected)))
        return runs.count(engine)

    return run


def test_a_layer_forward_and_backward(both):
    def gradient(x, w, bias):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        y = torch.nn.functional.linear(x, w, bias)
        return torch.cat([g.flatten() for g in (y, *torch.autograd.grad(y, (x, w), y))]).detach()

    assert both(gradient, *randn((2, 3, 12), (5, 12), (5,), dtype=BF16)) == 0


@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (torch.dot, [(9,), (9,)], {}),
        (torch.mv, [(3, 9), (9,)], {}),
        (lambda *x: torch.baddbmm(*x, alpha=0.3, beta=-1.7), [(4,), (2, 3, 9), (2, 9, 4)], {}),
        (lambda c, a, b: torch.addmm(c * torch.nan, a, b, beta=0), [(4,), (3, 9), (9, 4)], {}),
        (lambda a, b: (a / (a > -1)) @ b, [(9, 8), (8, 4)], {}),
        (
            torch.mm,
            [(3, 24), (24, 4)],
            {"schedule": {"splits": 2, "tile": 8, "order": "interleaved"}},
        ),
        (torch.mm, [(3, 24), (24, 4)], {"schedule": {"cuts": [8], "promote_every": 8}}),
        (torch.mm, [(3, 24), (24, 4)], {"schedule": lambda m, k, n: {"cuts": [k // m]}}),
    ],
    ids=["dot", "mv", "alpha, beta", "beta of 0", "infinities", "splits", "promotion", "by shape"],
)
def test_products_that_stay(function, shapes, options, both):
    assert both(function, *randn(*shapes, dtype=BF16), **options) == 0


def test_tf32(both):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert both(torch.mm, *randn((3, 5), (5, 4)), device="a100") == 0
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("shapes", [[(), ()], [(3, 1), (1, 16)]], ids=["tensor", "row"])
def test_scaled_products(shapes, both):
    def scaled(a, w, scale_a, scale_b, bias):
        return torch._scaled_mm(a, w.T, scale_a, scale_b, bias, out_dtype=BF16)

    given = *randn((3, 16), (16, 16), dtype=E4M3), *randn(*shapes), *randn((16,), dtype=BF16)
    assert both(scaled, *given, device="l40s") == 0


@pytest.mark.parametrize(
    "options", [{"log": True}, {"schedule": {"splits": 2, "tile": 8, "reduction": "output"}}]
)
def test_other_products_go_through_the_executor(options, both):
    assert both(torch.mm, *randn((3, 16), (16, 4), dtype=BF16), **options) == 1


def test_a_unit_without_a_kernel_is_named(both):
    with pytest.warns(RuntimeWarning, match="emulated on the CPU, not on cuda:0"):
        assert both(torch.mm, *randn((3, 8), (8, 4), dtype=torch.float16), device="mi250") == 1


def test_a_call_that_the_library_refuses_is_refused(engine):
    place = find_place(engine).device
    a, one = torch.ones(16, 16, device=place).to(torch.float8_e5m2), torch.ones((), device=place)
    with pytest.raises(gl.RefusedError, match="e5m2"), gl.emulate(gl.device("h100", engine=engine)):
        torch._scaled_mm(a, a.T, one, one, out_dtype=BF16)


def test_the_roundings_in_torch_equal_their_twins(engine):
    place = find_place(engine).device
    upper = torch.arange(-(1 << 19), 1 << 19, 7, dtype=torch.int32) << 12
    x = torch.cat([upper, upper + 1, upper - 1]).view(torch.float32)
    assert_same_bits(resident._to_tf32(x.to(place)).cpu(), round_array(x.numpy(), TF32))

    # In float64 these sums round to a tie of float32, which the exact ones miss by 2**-70.
    factor, values = 1 + 2.0**-23, torch.tensor([1.0, -1, -1, 1]) * (1 - 2.0**-23) * 2.0**-24
    addend = torch.tensor([1.0, 1, -1, -1]) * (1 + 2.0**-23)
    assert_same_bits(resident._fma(factor, values.to(place), addend.to(place)).cpu(), addend)
