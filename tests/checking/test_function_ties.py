"""References that jump: quantisers and routers, whose ties may go either way."""

import pytest
import torch
import torch.nn.functional as F

import gemmlab as gl
from gemmlab.checking.reruns import Reruns
from gemmlab.checking.sums import Allowed

from support import randn
from torch_references import BF16, E4M3, FP32, experts, fails, fused, passes, quantise


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_cast_to_fp8_is_kept_and_its_ties_go_either_way(dtype):
    def layer(x, w):
        codes, scale = quantise(F.silu(x))
        return (codes.float() * scale).to(w.dtype) @ w

    x, w = randn((32, 128), (128, 32), dtype=dtype)
    for out in (layer(x, w), fused(layer, x, w)):
        passes(out, x, w, op=layer)
    fails(F.silu(x) @ w, x, w, op=layer)

    x = x.bfloat16()
    x[:, 0] = 21  # many values then lie at ties
    scale = quantise(x)[1]
    for nudge in (1 - 2**-23, 1 + 2**-23):
        passes(((x / scale * nudge).to(E4M3), scale), x, op=quantise)
    truncated = ((x / scale).view(torch.int32) & -(1 << 20)).view(FP32).to(E4M3)
    assert "output[0]:" in fails((truncated, scale), x, op=quantise)


def test_a_router_near_a_tie_may_take_either_expert_and_nothing_else():
    x, router, w = randn((48, 32), (32, 4), (4, 32, 32), dtype=BF16)
    router = router / 4
    router[:, 1] = router[:, 0]
    router[0, 1] *= 1.02
    for out in (experts(x, router, w), fused(experts, x, router, w)):
        passes(out, x, router, w, op=experts)
    assert "are wrong" in fails(experts(x, router, w, skip=3), x, router, w, op=experts)
    tied = ((x @ router).topk(2).indices < 2).sum(1).eq(1).nonzero()[0]
    fails(out.index_fill(0, tied, 0), x, router, w, op=experts)


def test_equal_scores_may_be_chosen_in_either_order():
    scores = torch.tensor([[1.0, 3, 3, 2], [5, 4, 0, 1]])
    for first in (1, 2):
        passes(torch.tensor([first, 0]), scores, op=lambda x: x.topk(1).indices[:, 0])
    fails(torch.tensor([1, 1]), scores, op=lambda x: x.topk(1).indices[:, 0])


def in_fp8(x):
    scale = x.float().abs().amax(-1, True) / 448
    return ((x.float() / scale).to(E4M3).float() * scale).to(x.dtype)


@pytest.mark.parametrize("call", [1, 2])
def test_one_of_two_quantisers_that_is_left_out_is_named(call):
    q, k, v = randn(*[(2, 64, 64)] * 3, dtype=BF16)

    def plain(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    def reference(q, k, v):
        return plain(q, in_fp8(k), in_fp8(v))

    passes(fused(plain, q, in_fp8(k), in_fp8(v)), q, k, v, op=reference)
    out = fused(plain, q, *((k, in_fp8(v)) if call == 1 else (in_fp8(k), v)))
    assert f"in its call {call} of 2, is left out" in fails(out, q, k, v, op=reference)


@pytest.mark.parametrize("seed", range(3))
def test_a_truncating_quantiser_does_not_hide_among_its_ties(seed):
    x, w = (matrices[seed] for matrices in randn((3, 16, 256), (3, 64, 256), dtype=BF16))

    def w8a8(x, w, rounded=torch.round):
        scale = x.float().abs().amax(-1, True) / 127
        return (rounded(x.float() / scale) @ w.float().T * scale).to(x.dtype)

    assert "truncates" in fails(w8a8(x, w, torch.trunc), x, w, op=w8a8)


def w8a8(x, w, work=FP32, top=127):
    scales = [y.to(work).abs().amax(1, keepdim=True) / top for y in (x, w)]
    a, b = (
        (y / s).round().clamp(-top, top).to(torch.int8) for y, s in zip((x, w), scales, strict=True)
    )
    return (torch._int_mm(a, b.T) * scales[0].float() * scales[1].T).to(x.dtype)


def test_integer_codes_in_bfloat16_may_be_rounded_twice_but_not_left_out_or_shortened():
    x, w = randn((64, 256), (64, 256), dtype=BF16)
    passes(w8a8(x, w, BF16), x, w, op=w8a8)
    assert "is left out" in fails(x @ w.T, x, w, op=w8a8)
    fails(w8a8(x, w, top=63), x, w, op=w8a8)


def test_a_steady_factor_does_not_hide_among_a_quantisers_ties():
    def layer(x, w):
        (a, a_scale), (b, b_scale) = quantise(x), quantise(w)
        return (a.float() @ b.float().T * a_scale * b_scale.T).to(x.dtype)

    x, w = randn((32, 256), (32, 256), dtype=BF16)
    assert "about 1.02" in fails(layer(x, w) * 1.02, x, w, op=layer)


def quantised_product(x, w, fmt=E4M3, top=448, axes=(1,), work=FP32):
    scale = x.to(work).abs().amax(axes, keepdim=True) / top
    return ((x / scale).to(fmt).float() * scale @ w.float()).to(x.dtype)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"fmt": FP32}, "is left out"),
        ({"fmt": torch.float8_e5m2, "top": 57344}, "the other FP8 format"),
        ({"axes": (0, 1)}, "one scale for the whole tensor"),
        ({"top": 240}, "scales to 240, not to 448"),
    ],
)
def test_another_quantiser_is_named_in_the_few_rows_of_decoding(fault, cause):
    x, w = randn((3, 256), (256, 32), dtype=BF16)
    passes(quantised_product(x, w, work=BF16), x, w, op=quantised_product)
    assert cause in fails(quantised_product(x, w, **fault), x, w, op=quantised_product)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_clipped_gradient_may_meet_its_bounds_exactly_in_16_bits(seed):
    def gradient(new, old, advantage):
        ratio = ((new := new.detach().requires_grad_()) - old).exp()
        loss = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return torch.autograd.grad(loss, new)[0]

    new, step, advantage = torch.randn(3, 200, 32, generator=torch.Generator().manual_seed(seed))
    operands = [x.to(BF16) for x in (new, new + step / 5, advantage)]
    passes(gradient(*operands), *operands, op=gradient)


def test_a_routers_indices_may_differ_at_rare_ties():
    def router(x, gate):
        shares, chosen = (x @ gate.T).float().softmax(-1).topk(4)
        return shares.to(x.dtype), chosen

    for seed in range(20):
        x, gate = torch.randn(264, 64, generator=torch.Generator().manual_seed(seed)).split(200)
        operands = x.half(), (gate / 8).half()
        passes(router(*operands), *operands, op=router)


def test_the_first_two_runs_with_moved_ties_swap_all_near_neighbours():
    scores = torch.tensor([1.0, 1.0, 0.0]).repeat(40, 1).T
    reruns = Reruns(lambda: {"best": scores.argmax(0)}, gl.device("h100"), Allowed())
    reruns.run()
    first, second = (reruns.run(deviations=move)["best"] for move in (5, -5))
    assert (first + second == 1).all()
