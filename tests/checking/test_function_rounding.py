"""The rounding that a kernel may have beside a torch reference, and what is too much."""

import math

import pytest
import torch
import torch.nn.functional as F

import gemmlab as gl
from gemmlab.checking.functions import check_function

from support import rand, randn
from torch_references import (
    BF16,
    E4M3,
    FP16,
    FP32,
    TYPES,
    attention,
    fails,
    flash,
    fused,
    gated,
    gradients,
    heads,
    passes,
)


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


@pytest.mark.parametrize("kind", ["TensorWise", "RowWise"])
@pytest.mark.parametrize("name", ["_scaled_mm", "scaled_mm"])
def test_a_reference_that_calls_torchs_scaled_product(name, kind):
    if name == "scaled_mm" and not hasattr(F, name):
        pytest.skip("needs torch 2.10")

    def reference(x, w, x_scale, w_scale, bias):
        if name == "_scaled_mm":
            return F.silu(torch._scaled_mm(x, w.T, x_scale, w_scale, bias, out_dtype=BF16))
        scaling = getattr(F.ScalingType, kind)
        return F.silu(F.scaled_mm(x, w.T, x_scale, scaling, w_scale, scaling, bias=bias))

    def kernel(x, w, x_scale, w_scale, bias):
        return F.silu(x.float() @ w.float().T * x_scale * w_scale + bias).to(BF16)

    x, w, x_scale, w_scale, bias = randn((32, 64), (48, 64), (32, 1), (1, 48), (48,))
    scales = (x_scale, w_scale) if kind == "RowWise" else (x_scale[0, 0], w_scale[0, 0])
    operands = [*(y.to(torch.float8_e4m3fn) for y in (x, w)), *scales, bias.to(BF16)]
    passes(kernel(*operands), *operands, op=reference)
    assert "is left out" in fails(kernel(*operands[:4], 0), *operands, op=reference)


def test_a_scaled_product_with_block_scales_is_not_judged():
    def reference(x, w, scale):
        return torch._scaled_mm(x, w.T, scale, scale.T, out_dtype=BF16)

    x, w = (y.to(torch.float8_e4m3fn) for y in randn((16, 256), (16, 256)))
    out = (x.float() @ w.float().T).to(BF16)
    assert "has block scales" in fails(out, x, w, torch.ones(16, 2), op=reference)


def test_distances_between_near_rows_may_cancel():
    (x,) = randn((32, 32))
    passes(torch.cdist(x, x), x, x, op=torch.cdist)
    fails(torch.cdist(x, x) * 1.001, x, x, op=torch.cdist)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resampling_may_round_its_coordinates(mode):
    def resized(x, align_corners=False):
        return F.interpolate(x, size=(96, 96), mode=mode, align_corners=align_corners)

    (x,) = randn((1, 1, 224, 224))
    passes(resized(x), x, op=resized)
    fails(resized(x, True), x, op=resized)
    fails(resized(x.half().float()), x, op=resized)


def test_a_convolutions_gradients():
    op = gradients(lambda x, w: F.conv2d(x, w).tanh())
    operands = [x / 2 for x in randn((2, 4, 8, 8), (6, 4, 3, 3), (2, 6, 6, 6))]
    passes(op(*operands), *operands, op=op)
    fails(op(*(x.half().float() for x in operands)), *operands, op=op)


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


def test_a_scatter_and_a_convolutions_gradient_may_store_each_partial_sum():
    table, grad = randn((8, 32), (200, 32), dtype=BF16)
    op, ids = gradients(lambda table, ids: F.embedding(ids, table)), torch.arange(200) % 8
    passes(sum(grad.view(-1, 8, 32)), table, grad, op=op, ids=ids)
    fails(sum(grad.view(-1, 8, 32)[1:]), table, grad, op=op, ids=ids)
    op = gradients(lambda x, w: F.conv3d(x, w, padding=1))
    operands = randn((1, 4, 6, 6, 6), (8, 4, 3, 3, 3), (1, 8, 6, 6, 6), dtype=FP16)
    passes(op(*operands), *operands, op=op)


def test_a_loss_may_err_by_its_labels_and_not_by_its_vocabulary():
    (logits,) = randn((16, 32000), dtype=BF16)
    labels = torch.arange(16)

    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    passes(loss(logits, labels), logits, labels, op=loss)
    fails(loss(logits, labels) * (1 + 4e-5), logits, labels, op=loss)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_gradient_of_a_mean_of_embeddings_may_store_each_partial_sum(dtype):
    table, grad = randn((50, 32), (32, 32), dtype=dtype)
    op = gradients(lambda table, ids: F.embedding_bag(ids, table, mode="mean"))
    ids = torch.arange(32 * 7).view(32, 7) % 50
    passes(op(table, grad, ids=ids), table, grad, op=op, ids=ids)
    fails(op(table, grad, ids=ids[:, 1:]), table, grad, op=op, ids=ids)


@pytest.mark.parametrize("form", ["none", "tanh"])
@pytest.mark.parametrize("mean", [0, -4])
def test_torchs_gelu_passes_where_its_terms_cancel(form, mean):
    x, grad = randn((256, 512), (256, 512))
    x, gelu = x + mean, lambda x: F.gelu(x, approximate=form)
    passes(gelu(x), x, op=gelu)
    passes(gradients(gelu)(x, grad), x, grad, op=gradients(gelu))
    fails(gelu(x + 1e-3), x, op=gelu)


def test_exp_may_be_a_power_of_two_as_it_is_in_triton():
    x = randn((64, 256))[0] - 40
    passes(torch.exp2(x * math.log2(math.e)), x, op=torch.exp)
    passes(1 / (1 + torch.exp2(x * -math.log2(math.e))), x, op=lambda x: x.clone().sigmoid_())
    fails(torch.exp2(x * 1.4427), x, op=torch.exp)


def test_torchs_16_bit_log_sum_exp_passes_where_it_is_small():
    x, op = (randn((128, 256))[0] - 5).to(BF16), lambda x: x.logsumexp(-1)
    passes(op(x), x, op=op)
    fails(op(x) + 0.2, x, op=op)
