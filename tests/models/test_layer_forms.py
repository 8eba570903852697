"""A layer keeps its recipe and its type, however it is written and whatever mode torch is in."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gemmlab as gl

from support import assert_same_bits, randn

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def squashed(function, *operands):
    """tanh keeps its output, so a checkpoint must recompute the product before it."""
    return function(*operands).tanh()


class Written(nn.Module):
    """`form(self, x, run)` hands its product to `run`, which may be a checkpoint."""

    def __init__(self, form, seed):
        super().__init__()
        self.form, self.run = form, squashed
        self.w = nn.Parameter(randn((32, 32))[0].roll(seed, 0) / 4)

    def forward(self, x):
        return self.form(self, x, self.run)


def doubled(x, w):
    return functional.linear(x, 2 * w)


CHECKPOINTED = {
    "a closure": lambda layer, x, run: run(lambda x: x @ layer.w, x),
    "an argument": lambda layer, x, run: run(torch.matmul, x, layer.w),
    "a copy": lambda layer, x, run: run(lambda x: x @ layer.w.T.contiguous(), x),
    "a computed weight": lambda layer, x, run: run(lambda x: doubled(x, layer.w), x),
}


def gradients(form, recipe, reentrant=None, retain_graph=False):
    model, (x,) = nn.Sequential(Written(form, 0), Written(form, 1)), randn((16, 32))
    for layer in model if reentrant is not None else ():
        layer.run = partial(checkpoint, squashed, use_reentrant=reentrant)
    with gl.emulate("h100", recipe=recipe):
        for _ in range(2):
            model(x.requires_grad_()).square().sum().backward(retain_graph=retain_graph)
    return torch.cat([x.grad, *(w.grad for w in model.parameters())])


@pytest.mark.parametrize("form", CHECKPOINTED)
@pytest.mark.parametrize("recipe", ["int4", "te_delayed", {"1": "row"}], ids=str)
def test_a_checkpointed_function_is_recomputed_under_its_layers_recipe(form, recipe):
    expected = gradients(CHECKPOINTED[form], recipe)
    assert not expected.allclose(gradients(CHECKPOINTED[form], None), 1e-3)
    for reentrant, retain_graph in [(False, False), (False, True), (True, False), (True, True)]:
        assert_same_bits(gradients(CHECKPOINTED[form], recipe, reentrant, retain_graph), expected)


def test_a_recomputed_weight_of_no_known_layer_is_refused():
    with pytest.raises(gl.InputError, match="not clear for which layer"):
        gradients(lambda layer, x, run: run(doubled, x, layer.w), "int4", reentrant=False)


class OwnGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return functional.linear(x, w)

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w, g.t() @ x


def test_gradients_of_a_users_own_function_are_not_left_uncast_in_silence():
    def own(layer, x, _):
        return OwnGradients.apply(x, layer.w)

    with pytest.raises(gl.InputError, match="autograd Function of your own"):
        gradients(own, "row")
    expected = gradients(lambda layer, x, _: functional.linear(x, layer.w), "row:backward=false")
    assert_same_bits(gradients(own, "row:backward=false"), expected)


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "weight", [lambda w: w.T, lambda w: w.T.contiguous(), lambda w: w.detach().clone().mT]
)
def test_a_view_or_a_copy_of_a_weight_is_a_weight(weight, mode, autocasts):
    model, (x,) = Written(lambda layer, x, _: x @ weight(layer.w), 0), randn((16, 32))
    plain = copy.deepcopy(model)
    plain.form = lambda layer, x, _: functional.linear(x, layer.w)
    with gl.emulate("h100", recipe="row"), torch.autocast("cpu", enabled=autocasts):
        expected = plain(x).detach()
        with mode():
            assert_same_bits(model(x), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: torch.einsum("ij,jk->ik", a, b),
        lambda a, b: torch.einsum("ij,jk->ik", a.bfloat16(), b),
        lambda a, b: torch.tensordot(a, b, 1),
        lambda a, b: torch.linalg.multi_dot([a, b, torch.eye(32)]),
    ],
)
def test_autocast_reaches_an_operators_parts_in_inference_mode(call):
    a, b = randn((16, 32), (32, 32))
    with gl.emulate("h100"), torch.inference_mode(), torch.autocast("cpu"):
        found = call(a, b)
    assert_same_bits(found, gl.matmul(a, b, device="h100", dtype="bf16").values)
