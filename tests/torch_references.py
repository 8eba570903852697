"""References in plain torch, and kernels for them, for the tests of assert_accurate."""

import math

import pytest
import torch
import torch.nn.functional as F

from gemmlab.testing import assert_accurate

from support import randn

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


def heads(dtype, count=3):
    return randn(*[(1, 3, 40, 16)] * count, dtype=dtype)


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
