"""What a failure against a torch reference says, and which cause it names."""

import re
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

import gemmlab as gl

from support import randn
from torch_references import (
    BF16,
    FP16,
    FP32,
    attention,
    fails,
    flash,
    fused,
    gated,
    gradients,
    heads,
    passes,
)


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


def test_rows_that_are_added_up_in_16_bits_are_named_with_their_keyword():
    """As torch's layer norm backward does on a CPU."""
    op = gradients(lambda x, weight, bias: F.layer_norm(x, (32,), weight, bias))
    operands = randn((200, 32), (32,), (32,), (200, 32), dtype=BF16)
    dx, dw, _ = fused(op, *operands)
    message = fails((dx, dw, sum(operands[-1])), *operands, op=op)
    assert "one by one to a bfloat16 sum" in message and "allow_16_bit_partials=True" in message
    passes((dx, dw, sum(operands[-1])), *operands, op=op, allow_16_bit_partials=True)
    assert "16-bit" not in fails((dx, dw, operands[-1][1:].sum(0)), *operands, op=op)


def test_a_cheap_sum_is_no_cause_for_predicting_an_output_that_is_right():
    x, w = randn((32, 64), (64, 32), dtype=FP16)

    def reference(x, w):
        return x.softmax(-1) @ w, x * 3

    right, thrice = reference(x, w)
    assert "TF32" not in fails((right, thrice + x.roll(1, 0) / 4), x, w, op=reference)
    assert "output[1] is about 1.1 times" in fails((right, thrice * 1.1), x, w, op=reference)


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


def test_a_scan_in_16_bits_is_named_and_passes_with_its_keyword():
    (x,), scan = randn((512, 32), dtype=BF16), lambda x: x.cumsum(0)
    out = torch.stack(list(accumulate(x)))
    assert "one by one to a bfloat16 sum" in fails(out, x, op=scan)
    passes(out, x, op=scan, allow_16_bit_partials=True)


def test_no_right_value_is_listed_beside_a_wrong_tile():
    x, w = randn((384, 384), (384, 384))
    op = lambda x, w: F.silu(x @ w / 8)  # noqa: E731
    out = op(x, w)
    out[-16:, -16:] *= 0.95
    assert "tile: rows 368 to 383, columns 368 to 383" in fails(out, x, w, op=op)
