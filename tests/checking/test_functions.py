"""assert_accurate with a reference in plain torch. The kernels are torch's own, or written here."""

import math
import re
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmlab as gl
from gemmlab.checking.functions import check_function
from gemmlab.checking.reruns import Reruns
from gemmlab.checking.sums import Allowed
from gemmlab.testing import assert_accurate

from support import TARGETS, rand, randn

TYPES = BF16, FP16, FP32 = [torch.bfloat16, torch.float16, torch.float32]
E4M3 = torch.float8_e4m3fn


def passes(out, *operands, op, device="h100", **options):
    assert_accurate(out, *operands, op=op, device=device, **options)


def fails(out, *operands, **options):
    with pytest.raises(AssertionError) as caught:
        passes(out, *operands, **options)
    return str(caught.value)


def fused(function, *operands, **options):
    """In float32 throughout, and rounded once."""
    wide = (x.float() if x.is_floating_point() else x for x in operands)
    found, dtype = function(*wide, **options), operands[0].dtype
    return tuple(x.to(dtype) for x in found) if isinstance(found, tuple) else found.to(dtype)


def gradients(function):
    def of(*operands, **options):
        leaves = [x.detach().requires_grad_() for x in operands[:-1]]
        return torch.autograd.grad(function(*leaves, **options), leaves, operands[-1])

    return of


def attention(q, k, v, window=16, scale=0.25):
    gaps = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    scores = (q @ k.mT * scale).masked_fill((gaps < 0) | (gaps >= window), -math.inf)
    return scores.softmax(-1) @ v


def flash(q, k, v):
    mask = torch.ones(40, 40, dtype=torch.bool).tril().triu(-15)
    return F.scaled_dot_product_attention(q, k, v, mask)


def gated(x, w, act=F.silu, eps=1e-6):
    normed = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    gate, up = (normed.to(x.dtype) @ w).chunk(2, -1)
    return act(gate) * up


def experts(x, router, w, skip=None):
    weights, chosen = (x @ router).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for expert in range(len(w)):
        tokens, slots = (chosen == expert).nonzero(as_tuple=True)
        if len(tokens) and expert != skip:
            out.index_add_(0, tokens, x[tokens] @ w[expert] * weights[tokens, slots, None])
    return out


def quantise(x):
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return (x / scale).to(E4M3), scale


def heads(dtype, count=3):
    return randn(*[(1, 3, 40, 16)] * count, dtype=dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_eager_and_fused_kernels_pass_and_a_small_factor_does_not(dtype):
    x, w = randn((24, 64), (64, 48), dtype=dtype)
    for op, operands in [(attention, heads(dtype)), (gated, (x, w / 8))]:
        for out in (op(*operands), fused(op, *operands)):
            passes(out, *operands, op=op)
        factor = {BF16: 1.015, FP16: 1.002, FP32: 1.00002}[dtype]
        off = fused(lambda *xs, op=op, factor=factor: op(*xs) * factor, *operands)
        assert (
            check_function(off, op, operands, device=gl.device("h100"), find_cause=False).verdict
            == "fault"
        )
    passes(flash(*heads(dtype)), *heads(dtype), op=attention)
    passes(attention(*heads(dtype)), *heads(dtype), op=flash)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("sharpness", [1, 8])
def test_flash_attentions_gradients_pass(sharpness, dtype):
    q, *others = heads(dtype, 4)
    operands = sharpness * q, *others
    passes(gradients(flash)(*operands), *operands, op=gradients(attention))


def test_a_failure_says_which_output_where_and_to_which_side():
    operands = heads(BF16, 4)
    dq, dk, dv = gradients(flash)(*operands)
    dk[:, 1, 32:] = 0
    names = ("dq", "dk", "dv")
    message = fails(
        {"dv": dv, "dk": dk, "dq": dq},
        *operands,
        op=lambda *xs: dict(zip(names, gradients(attention)(*xs), strict=True)),
    )
    for words in (
        "output['dk']:",
        "rows 32 to 39",
        "layout): only position 1",
        "toward zero",
        "No known cause",
    ):
        assert words in message
    assert "explains output['dv'], output['dq']" in message


def test_a_cause_is_named_if_it_predicts_the_values():
    q, k, v = heads(BF16)
    x, w = randn((24, 72), (72, 48), dtype=BF16)
    w = w / 8
    for op, operands, out, words in [
        (attention, (q, k, v), fused(attention, q, k, v, window=17), "one position to the left"),
        (attention, (q, k, v), fused(attention, q, k, v, window=15), "one position to the right"),
        (attention, (q, k, v), fused(attention, q, k, v, scale=0.3), "is about 1.2 times"),
        (
            attention,
            (q, k, v),
            fused(attention, q, k, v, scale=1),
            "of attention is left out",
        ),
        (attention, (q, k, v), fused(attention, q, k, 2 * v), "output is about 2 times"),
        (attention, (q, k, v), fused(attention, q, k.flip(1), v), "No known cause"),
        (gated, (x, w), fused(gated, x, w, act=F.gelu), "another activation, gelu"),
        (gated, (x, w), fused(gated, x, F.pad(w[:64], (0, 0, 0, 8))), "last 8 of its 72 terms"),
        (gated, (x / 256, w), fused(gated, x / 256, w, eps=1e-5), ""),
    ]:
        assert words in fails(out, *operands, op=op)


def test_an_offset_or_an_epsilon_is_not_called_a_factor():
    def norm(x, eps=1e-6):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)

    def layer_norm(x, eps=1e-6):
        return F.layer_norm(x, (64,), eps=eps)

    (x,) = randn((8, 64), dtype=BF16)
    message = fails(x.log_softmax(-1) + 0.05, x, op=lambda x: x.log_softmax(-1))
    assert re.search(r"cause: the output has an offset of about \+0.0(4[789]|5)", message)
    for op in (norm, layer_norm):
        message = fails(fused(op, x / 50, eps=1e-5), x / 50, op=op)
        assert re.search(r"cause: the epsilon of .* about (1e-05|9.\de-06), not 1e-06", message)
        assert "about 1.03" in fails(fused(lambda x, op=op: op(x) * 1.033, x), x, op=op)


def test_truncated_integers_and_a_reference_without_lines_are_called_so():
    (x,) = randn((8, 64), dtype=BF16)
    out = (x.float() * 20).to(torch.int8)
    message = fails(out, x, op=lambda x: (x.float() * 20).round().to(torch.int8))
    assert "truncates" in message and "of int8" in message
    assert "in place of gelu in the reference" in fails(F.silu(x), x, op=F.gelu)


def test_an_output_that_is_truncated_fails():
    x, y = randn((32, 64), (32, 64), dtype=BF16)
    words = (F.silu(x.float()) * y).view(torch.int32) & -65536
    assert "truncated" in fails(words.view(FP32).bfloat16(), x, y, op=lambda x, y: F.silu(x) * y)


@pytest.mark.parametrize("cast", [torch.Tensor.float, torch.Tensor.clone])
def test_log_probabilities_from_a_16_bit_head_fail(cast):
    def log_probabilities(h, w, labels, cast=cast):
        return (cast(h) @ cast(w).T).log_softmax(-1).gather(1, labels[:, None])[:, 0]

    h, w = randn((32, 64), (200, 64), dtype=BF16)
    operands = h, w / 4, torch.arange(32)
    passes(log_probabilities(*operands, torch.Tensor.float), *operands, op=log_probabilities)
    out = -F.cross_entropy((h @ w.T / 4).float(), operands[2], reduction="none")
    assert "rounded to bfloat16" in fails(out, *operands, op=log_probabilities)


def test_a_float32_reference_allows_16_bit_steps_but_not_of_positions():
    def rotated(x, angles=FP32):
        turns = (torch.arange(300.0, 332)[:, None] * 0.7 ** torch.arange(8.0)).to(angles).float()
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(turns**0, turns)).flatten(-2).to(x.dtype)

    (x,) = randn((4, 32, 16), dtype=BF16)
    passes(rotated(x), x, op=rotated)
    fails(rotated(x, BF16), x, op=rotated)
    operands = heads(BF16)
    passes(attention(*operands), *operands, op=lambda *xs: fused(attention, *xs))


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


def test_a_grouped_product_and_its_gradients():
    def grouped(x, w, counts):
        return torch._grouped_mm(x, w, counts)

    def looped(x, w, counts):
        return torch.cat([x[:8] @ w[0], x[8:] @ w[2]])

    operands = randn((24, 16), (3, 16, 32), (24, 32), dtype=BF16)
    options = {"counts": torch.tensor([8, 8, 24], dtype=torch.int32)}
    dx, dw = gradients(looped)(*operands, **options)
    passes((dx, dw), *operands, op=gradients(grouped), **options)
    dw[1] = 1e-6  # the empty expert's is not written
    assert "matrix 1 of the batch" in fails((dx, dw), *operands, op=gradients(grouped), **options)


def test_a_convolutions_gradients():
    op = gradients(lambda x, w: F.conv2d(x, w).tanh())
    operands = [x / 2 for x in randn((2, 4, 8, 8), (6, 4, 3, 3), (2, 6, 6, 6))]
    passes(op(*operands), *operands, op=op)
    fails(op(*(x.half().float() for x in operands)), *operands, op=op)


def test_equal_scores_may_be_chosen_in_either_order():
    scores = torch.tensor([[1.0, 3, 3, 2], [5, 4, 0, 1]])
    for first in (1, 2):
        passes(torch.tensor([first, 0]), scores, op=lambda x: x.topk(1).indices[:, 0])
    fails(torch.tensor([1, 1]), scores, op=lambda x: x.topk(1).indices[:, 0])


def test_what_the_function_writes_in_place_is_restored():
    x, residual = randn((16, 32), (16, 32), dtype=BF16)
    norm, before = torch.nn.BatchNorm1d(32, affine=False).bfloat16(), residual.clone()

    def add_and_norm(x, residual, *, halves):
        residual += x
        out = torch.empty(0, dtype=x.dtype)
        torch.mul(norm(residual), 2, out=out)
        out[:, :halves].mul_(0.5)
        return out, residual

    total = x + residual
    out = F.batch_norm(total, None, None, training=True) * torch.tensor([1] * 4 + [2] * 28)
    passes((out, total), x, residual, op=add_and_norm, halves=4)
    assert torch.equal(residual, before) and not norm.running_mean.any()
    assert norm.num_batches_tracked == 0 and torch.backends.mkldnn.enabled


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_module_is_a_function(mode):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).bfloat16().eval()
    (x,) = randn((2, 8, 16), dtype=BF16)
    with mode():
        passes(layer(x), x, op=layer)


def test_special_values_must_be_those_of_the_reference():
    (x,) = randn((8, 16), dtype=FP16)
    x[0, :3] = torch.tensor([math.nan, math.inf, 12])
    passes(x.exp(), x, op=torch.exp)
    for column, value in [(0, 1), (1, 65504), (3, math.nan), (3, math.inf)]:
        out = x.exp()
        out[0, column] = value
        assert "1 of 128" in fails(out, x, op=torch.exp)


def test_a_copy_must_be_exact():
    (x,) = randn((8, 16), dtype=BF16)
    out = x.flip(0)
    passes(out, x, [0], op=torch.flip)
    out.view(torch.int16)[3, 3] += 1
    assert "1 of 128" in fails(out, x, [0], op=torch.flip)


def test_it_fails_closed():
    (x,) = randn((16, 64), dtype=BF16)
    for op, words in [
        (lambda x: (x + 300).square().mean(1) - (x + 300).mean(1).square(), "ill-conditioned"),
        (lambda x: (x * 999).sin(), "ill-conditioned"),
        (lambda x: x.where((x + 1) * 3 - 3 * x > 3, -x), "discontinuous"),
        (lambda x: F.dropout(x), "random numbers"),
        (lambda x: torch.from_numpy(np.tanh(x.float().numpy())).bfloat16(), "NumPy"),
        (lambda x: (x - 9).log(), "nothing but NaN"),
    ]:
        message = fails(op(x), x, op=op)
        assert words in message and "cannot be judged" in message


def test_products_take_their_error_from_the_device():
    a, b = (x.to(E4M3) for x in rand((12, 2048), (2048, 12)))

    def op(a, b):
        return (a.float() @ b.float()).sqrt()

    chip = gl.device("h100", library=False)
    ones = {"scale_a": 1.0, "scale_b": 1.0, "out_dtype": "fp32", "device": chip}
    promoted, fast = (
        gl.scaled_mm(a, b, use_fast_accum=x, **ones).values.sqrt() for x in (False, True)
    )
    passes(promoted, a, b, op=op)
    fails(promoted, a, b, op=op, device="cpu")
    fails(fast, a, b, op=op)
    passes(fast, a, b, op=op, use_fast_accum=True)

    a, b = randn((12, 256), (256, 12))
    tf32 = gl.matmul(a, b, device="a100", mode="tf32_toward_zero").values.tanh()
    message = fails(tf32, a, b, op=lambda a, b: (a @ b).tanh())
    assert "truncated (if that is meant, pass allow_tf32=True)" in message
    passes(tf32, a, b, op=lambda a, b: (a @ b).tanh(), allow_tf32=True)


def test_a_16_bit_accumulator_fails_unless_allowed():
    a, b = randn((16, 1024), (1024, 32), dtype=BF16)
    out = sum(a[:, k : k + 16] @ b[k : k + 16] for k in range(0, 1024, 16))
    assert "each 16 products are added to a bfloat16 sum" in fails(out, a, b, op=torch.mm)
    passes(out, a, b, op=torch.mm, allow_16_bit_partials=True)


def test_rows_that_are_added_up_in_16_bits_are_named_with_their_keyword():
    """As torch's layer norm backward does on a CPU."""
    op = gradients(lambda x, weight, bias: F.layer_norm(x, (32,), weight, bias))
    operands = randn((200, 32), (32,), (32,), (200, 32), dtype=BF16)
    dx, dw, _ = fused(op, *operands)
    message = fails((dx, dw, sum(operands[-1])), *operands, op=op)
    assert "one by one to a bfloat16 sum" in message and "allow_16_bit_partials=True" in message
    passes((dx, dw, sum(operands[-1])), *operands, op=op, allow_16_bit_partials=True)
    assert "16-bit" not in fails((dx, dw, operands[-1][1:].sum(0)), *operands, op=op)


def test_a_scatter_and_a_convolutions_gradient_may_store_each_partial_sum():
    table, grad = randn((8, 32), (200, 32), dtype=BF16)
    op, ids = gradients(lambda table, ids: F.embedding(ids, table)), torch.arange(200) % 8
    passes(sum(grad.view(-1, 8, 32)), table, grad, op=op, ids=ids)
    fails(sum(grad.view(-1, 8, 32)[1:]), table, grad, op=op, ids=ids)
    op = gradients(lambda x, w: F.conv3d(x, w, padding=1))
    operands = randn((1, 4, 6, 6, 6), (8, 4, 3, 3, 3), (1, 8, 6, 6, 6), dtype=FP16)
    passes(op(*operands), *operands, op=op)


def test_a_large_output_takes_few_whole_runs_and_its_cause_is_sought_on_some_rows():
    x, w = randn((256, 256), (256,), dtype=BF16)
    heights = []

    def op(x, w):
        heights.append(len(x))
        return F.silu(x) * w

    passes(F.silu(x) * w, x, w, op=op)
    assert heights == [256, 64, 64, 64]
    assert "another activation, gelu" in fails(F.gelu(x) * w, x, w, op=op)
    assert heights.count(256) <= 8
    out = F.silu(x) * w
    out[7] *= 2
    assert "No known cause" in fails(out, x, w, op=op)
    assert "gelu" in fails(F.gelu(x).cumsum(0), x, op=lambda x: F.silu(x).cumsum(0))


@pytest.mark.parametrize("target", TARGETS)
def test_operands_of_any_kind(target):
    def linear(x, table, *, options):  # the name of an operator
        return F.embedding(x["ids"], table).sum(options["axis"]), None, x["ids"].max()

    ids, table = torch.arange(12, device=target).view(3, 4), randn((12, 8))[0].to(target)
    out = linear({"ids": ids}, table, options={"axis": 1})
    passes(out, {"ids": ids}, table, op=linear, options={"axis": 1}, device=table.device)
    x = np.linspace(0, 3, 20)
    passes(np.sin(x), x, op=torch.sin)
    fails(np.sin(x) + 1e-12, x, op=torch.sin)
    passes(torch.ones(0, 3), torch.ones(0, 3), op=torch.exp)


def test_no_run_keeps_the_tensors_of_an_earlier_one():
    (x,) = randn((8, 16), dtype=BF16)
    made, alive = [], []

    def op(x):
        alive.append(sum(ref() is not None for ref in made))
        out = gradients(lambda x: x.softmax(-1))(x, x)[0]
        made.append(weakref.ref(out.untyped_storage()))
        return out

    fails(1.05 * gradients(lambda x: x.softmax(-1))(x, x)[0], x, op=op)
    assert len(alive) > 6 and max(alive) <= 1


def test_bad_calls_and_the_limits(monkeypatch):
    x = torch.ones(4, 4)
    for out, operands, op, words in [
        (x[0], [x], torch.exp, r"shape \(4,\)"),
        ((x, x), [x], torch.exp, r"gave 2 \(output\[0\], output\[1\]\).* gave 1 \(output\)"),
        ("x", [x], torch.exp, "output must be a tensor"),
        (x, [x, x, x], "attention", "two operands, not 3"),
        (x[0, 0], [torch.ones(1 << 20)], lambda x: (x[:, None] - x).sum(), "GB.*a few heads"),
    ]:
        with pytest.raises(gl.InputError, match=words):
            passes(out, *operands, op=op)
    monkeypatch.setenv("GEMMLAB_MAX_WORK", "1e6")
    with pytest.raises(gl.InputError, match=r"multiply-adds.*a few heads"):
        passes(torch.ones(64, 64), torch.ones(64, 64), op=lambda x: x @ x / 64)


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


def test_a_loss_may_err_by_its_labels_and_not_by_its_vocabulary():
    (logits,) = randn((16, 32000), dtype=BF16)
    labels = torch.arange(16)

    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    passes(loss(logits, labels), logits, labels, op=loss)
    fails(loss(logits, labels) * (1 + 4e-5), logits, labels, op=loss)


def test_a_cheap_sum_is_no_cause_for_predicting_an_output_that_is_right():
    x, w = randn((32, 64), (64, 32), dtype=FP16)

    def reference(x, w):
        return x.softmax(-1) @ w, x * 3

    right, thrice = reference(x, w)
    assert "TF32" not in fails((right, thrice + x.roll(1, 0) / 4), x, w, op=reference)
    assert "output[1] is about 1.1 times" in fails((right, thrice * 1.1), x, w, op=reference)


def test_the_first_two_runs_with_moved_ties_swap_all_near_neighbours():
    scores = torch.tensor([1.0, 1.0, 0.0]).repeat(40, 1).T
    reruns = Reruns(lambda: {"best": scores.argmax(0)}, gl.device("h100"), Allowed())
    reruns.run()
    first, second = (reruns.run(deviations=move)["best"] for move in (5, -5))
    assert (first + second == 1).all()


def test_a_vector_is_described_by_its_positions_and_slips_get_their_cause():
    (x,) = randn((64,), dtype=FP32)
    out = x.exp().index_fill(0, torch.tensor([3, 9]), 0)
    assert "Where: positions 3 and 9." in fails(out, x, op=torch.exp)
    with pytest.raises(gl.InputError, match="the outputs do not match"):
        passes({"x": x.exp()}, x, op=lambda x: {"y": x.exp()})
    with pytest.raises(gl.InputError, match="not its result"):
        passes(out, x, op=x.exp())
    with pytest.raises(gl.InputError, match="leave atol out"):
        passes(out, x, op=torch.exp, atol=1e-3)


def test_rows_that_are_plainly_right_take_no_runs_and_hide_no_fault():
    (x,) = randn((1024, 512), dtype=BF16)
    heights = []

    def op(x):
        heights.append(len(x))
        return F.silu(x)

    passes(out := F.silu(x), x, op=op)
    assert heights == [1024, 32, 32, 32]
    for row in (1, 2, 1023):
        assert f"row {row}," in fails(out.index_fill(0, torch.tensor(row), math.nan), x, op=op)
    out[5, x[5].argmax()] *= 1.1
    assert "1 of 524,288" in fails(out, x, op=op)
    assert "too large" in fails((F.silu(x.float()) * 1.008).bfloat16(), x, op=op)
    copy = x.clone()
    copy.view(torch.int16)[5, 5] += 1
    assert "1 of 524,288" in fails(copy, x, op=torch.clone)
    passes(x.float().cumsum(0).bfloat16(), x, op=lambda x: x.cumsum(0))
