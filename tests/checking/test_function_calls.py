"""The references and operands that assert_accurate takes, and those that it refuses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmlab as gl

from support import TARGETS, randn
from torch_references import BF16, fails, passes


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


def test_it_fails_closed():
    (x,) = randn((16, 64), dtype=BF16)
    for op, words in [
        (lambda x: (x + 300).square().mean(1) - (x + 300).mean(1).square(), "ill-conditioned"),
        (lambda x: (x * 999).sin(), "ill-conditioned"),
        (lambda x: x.where((x + 1) * 3 - 3 * x > 3, -x), "discontinuous"),
        (lambda x: F.dropout(x), "random numbers"),
        (lambda x: torch.from_numpy(np.tanh(x.float().numpy())).bfloat16(), "NumPy"),
        (lambda x: (x - 9).log(), "nothing but NaN"),
        (lambda x: x.to_sparse() @ x.T, "dense tensors"),
    ]:
        message = fails(op(x), x, op=op)
        assert words in message and "cannot be judged" in message


def test_arithmetic_in_python_is_not_taken_for_exact():
    def summed(x):
        return torch.tensor([sum(row) for row in x.tolist()])

    (x,) = randn((16, 256))
    assert "Python's numbers" in fails(x.sum(1), x, op=summed)
    assert "are wrong" in fails(x, x, op=lambda x: x / x.amax().item())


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
