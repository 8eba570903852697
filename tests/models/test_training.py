"""Recipes in the backward pass. torchao is run; Transformer Engine's formulas are written out."""

import copy
import dataclasses
import gc
from functools import partial
from inspect import ismodule

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gemmlab as gl
from gemmlab.quant.recipes import TRAINING_RECIPES

from support import assert_same_bits, randn

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
SIGNS = torch.tensor([{"+": 1.0, "-": -1.0}[sign] for sign in "+++-+------+-+--"])
FP4 = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])  # the even codes first, which win a tie


def tensors(m=64, k=96, n=128, dtype=torch.float32):
    x, w, g, spread = randn((m, k), (n, k), (m, n), (m, 1))
    return (x * spread.exp()).to(dtype), (w / 16).to(dtype), (g * 1e-3).to(dtype)


def products(call, x, w, g):
    """The output, and the gradients of the input and of the weight."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = call(x, w)
    return [y.detach(), *torch.autograd.grad(y, (x, w), g)]


def emulated(device, recipe, x, w, g, call=functional.linear, **options):
    with gl.emulate(device, recipe=recipe, **options):
        return products(call, x, w, g)


def by_hand(device, x, w, g, casts, **options):
    """`casts` has a function for each operand of each product."""
    pairs = zip(casts, [(x, w), (g, w.T), (g.T, x.T)], strict=True)
    chip, options = gl.device(device, library=False), {"out_dtype": x.dtype} | options
    return [gl.scaled_mm(p(a), q(b).T, device=chip, **options).values for (p, q), (a, b) in pairs]


def assert_close(found, expected, limit=2e-6):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.double() - theirs).norm() <= limit * theirs.double().norm()


@pytest.mark.parametrize(
    ("device", "recipe", "dtype", "options"),
    [
        ("h100", "tensor", "e4m3", {}),
        ("mi300", "row:margin=1", "e4m3fnuz", {"granularity": "row", "margin": 1}),
        ("mi300", "row:format=e5m2", "e5m2fnuz", {"granularity": "row"}),
        ("b200", "mxfp4", "mxfp4", {}),
        ("b200", "nvfp4", "nvfp4", {}),
        ("a100", "w8a8", "int8", {"granularity": "row", "scale_dtype": "float32"}),
    ],
)
def test_a_recipe_casts_each_product_along_the_axis_that_it_sums(device, recipe, dtype, options):
    operands, cast = tensors(40, 48, 24, BF16), partial(gl.quantize, dtype=dtype, **options)
    expected = by_hand(device, *operands, [(cast, cast)] * 3)
    spelt = gl.Recipe(forward=recipe, input_gradient=(recipe, recipe), weight_gradient=recipe)
    for given in (recipe, spelt):
        for pair in zip(emulated(device, given, *operands), expected, strict=True):
            assert_same_bits(*pair)
    plain, straight = (emulated(device, x, *operands) for x in (None, f"{recipe}:backward=false"))
    for pair in zip(straight, [expected[0], *plain[1:]], strict=True):
        assert_same_bits(*pair)


def test_only_a_weight_gets_square_blocks():
    operands = tensors(130, 136, 144)
    line, tile = (partial(gl.quantize, dtype="e4m3", granularity=x) for x in ("1x128", "128x128"))
    expected = by_hand("h100", *operands, [(line, tile), (line, tile), (line, line)])
    for pair in zip(emulated("h100", "128x128", *operands), expected, strict=True):
        assert_same_bits(*pair)


def test_a_16_bit_recipe_has_autocasts_gradients_and_one_for_weights_has_plain_ones():
    x, w, g = randn((2, 3, 8, 8), (4, 3, 3, 3), (2, 4, 6, 6))
    for call, operands in [(functional.linear, tensors(8, 16, 24)), (functional.conv2d, (x, w, g))]:
        expected = emulated("h100", None, *(x.bfloat16() for x in operands), call)
        for pair in zip(emulated("h100", "bf16", *operands, call), expected, strict=True):
            assert_same_bits(*pair)
    plain, weights = (emulated("h100", x, *tensors(8, 16, 24))[1:] for x in (None, "int4"))
    assert all(map(torch.equal, plain, weights))


class Layer(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, w):
        self._parameters["weight"] = w
        return self.call(x, w)


def by_columns(x):
    return x.mT.contiguous().mT


@pytest.mark.parametrize("layout", [torch.clone, by_columns])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: x @ w.T,
        lambda x, w: (w @ x.T).T,
        lambda x, w: torch.addmm(x.new_zeros(32), by_columns(x), w.T),
        lambda x, w: torch.einsum("mk,nk->mn", x, w),
        lambda x, w: torch.bmm(w[None], x.T[None])[0].T,
        lambda x, w: torch._grouped_mm(x, w[None].mT, torch.tensor([32], dtype=torch.int32)),
    ],
)
def test_the_gradients_are_told_apart_however_a_square_layer_is_written(call, layout):
    recipe = gl.Recipe(
        forward="row",
        input_gradient=("row:format=e5m2", "tensor"),
        weight_gradient=("mxfp4", "mxfp8"),
    )
    x, w, g = tensors(32, 32, 32, BF16)
    cast = {name: partial(gl.quantize, dtype=name) for name in ("e4m3", "mxfp4", "mxfp8")}
    row, wide = (partial(gl.quantize, dtype=name, granularity="row") for name in ("e4m3", "e5m2"))
    casts = [(row, row), (wide, cast["e4m3"]), (cast["mxfp4"], cast["mxfp8"])]
    found = emulated("b200", recipe, x, layout(w), layout(g), Layer(call))
    for pair in zip(found, by_hand("b200", x, w, g, casts), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("form", [torch.Tensor.detach, lambda x: x])
def test_torch_func_gets_the_same_gradients(form):
    x = tensors(16, 32, 16)[0].view(2, 8, 32)
    model = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 16))
    given = {name: form(x) for name, x in model.named_parameters()}
    loss = lambda given, x: torch.func.functional_call(model, given, x).square().sum()  # noqa: E731
    by_sample = torch.vmap(torch.func.grad(loss), (None, 0))
    with gl.emulate("h100", recipe="row"):
        model(x[0]).square().sum().backward()
        assert_same_bits(torch.func.grad(loss)(given, x[0])["0.weight"].data, model[0].weight.grad)
        assert_same_bits(by_sample(given, x)["0.weight"][0].data, model[0].weight.grad)
        with pytest.raises(gl.InputError, match="vmap over one sample"):
            by_sample(given, x[:1])


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("name", ["tensorwise", "rowwise"])
def test_torchaos_fp8_recipes(name, dtype):
    float8 = pytest.importorskip("torchao.float8")
    x, w, g = tensors(dtype=dtype)
    layer = nn.Linear(96, 128, dtype=dtype)
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(name), emulate=True)
    theirs = float8.convert_to_float8_training(nn.Sequential(copy.deepcopy(layer)), config=config)
    layer.bias.data = theirs[0].bias.data.mul_(dtype == BF16)
    call = lambda x, w: torch.func.functional_call(theirs, {"0.weight": w}, x)  # noqa: E731
    expected = products(call, x, w, g)
    if name == "rowwise":  # the GPU's kernel writes bfloat16, which torchao's emulation leaves out
        expected = [x.bfloat16() for x in expected]
    ours = partial(functional.linear, bias=layer.bias)
    found = emulated("ieee", f"torchao_{name}", x, w, g, ours)
    assert_close(found, expected, 2e-6 if expected[0].dtype == torch.float32 else 2e-4)


def test_torchaos_mxfp8_recipe():
    training = pytest.importorskip("torchao.prototype.moe_training.mxfp8_linear")
    options = training.KernelPreference.EMULATED, training.ScaleCalculationMode.RCEIL
    x, w, g = tensors()
    x[0, :32], x[1, 0], x[2, :32] = 0, 448 * 2.0**20 * (1 + 2.0**-22), 1e-37
    expected = products(lambda x, w: training._to_mxfp8_then_scaled_mm(x, w, *options), x, w, g)
    for pair in zip(emulated("b200", "torchao_mxfp8", x, w, g), expected, strict=True):
        assert_close(*pair, 1e-5)  # row by row


@pytest.mark.parametrize("fmt", [E4M3, E5M2])
def test_torchaos_codes_and_scales_bit_for_bit(fmt):
    utils = pytest.importorskip("torchao.float8.float8_utils")
    (x,) = randn((96, 64), dtype=BF16)
    x = x.float()
    x[0], x[1], x[2, 0], x[3, 0] = 0, 1e-20, torch.finfo(fmt).max * (1 + 2.0**-22) * 2**20, 2**-9
    for power in (False, True):
        factor = utils.amax_to_scale(x.abs().amax(1, keepdim=True), fmt, power)
        ours = gl.quantize(x, fmt, granularity="row", power_of_two=power, quantizer="torchao")
        assert_same_bits(ours.codes, utils.to_fp8_saturated(x * factor, fmt))
        assert_same_bits(ours.scale, factor.reciprocal())


def amax_of(x, height, width):
    tiles = functional.max_pool2d(x.abs().float()[None], (height, width), ceil_mode=True)[0]
    return tiles.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(x), : x.shape[1]]


def times(x, factor, fmt):
    top = torch.finfo(fmt).max
    return (x.float() * factor).clamp(-top, top).to(fmt).double() * (1 / factor)


def te_current(x, fmt=E4M3, amax=None):
    amax = x.abs().max().float() if amax is None else amax
    return times(x, torch.tensor(torch.finfo(fmt).max) / amax if amax else torch.ones(()), fmt)


def te_blocks(x, height=1):
    factor = torch.tensor(448.0) / amax_of(x, height, 128)
    return times(x, (factor.view(torch.int32) & -(1 << 23)).view(torch.float32), E4M3)


def te_mx(x):
    ratio = amax_of(x, 1, 32) * torch.tensor(1 / 448)
    return times(x, 2.0 ** -ratio.double().log2().ceil().float(), E4M3)


def te_fp4(x, height=1):
    overall = torch.tensor(2688.0) / x.abs().max().float()
    block = (amax_of(x, height, 16) * (overall * torch.tensor(1 / 6))).to(E4M3).float()
    scaled = x.float() * (1 / (block * (1 / overall))).clamp(max=3.4e38)
    codes = FP4[(scaled.abs().clamp(max=6)[..., None] - FP4).abs().argmin(-1)] * scaled.sign()
    return codes.double() * block * x.abs().max().double() / 2688


def rotated(x):
    matrix = [[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)]
    runs = functional.pad(x, (0, -x.shape[1] % 16)).double().unflatten(1, (-1, 16))
    return ((runs * SIGNS) @ torch.tensor(matrix).double() / 4).flatten(1).bfloat16()


def exactly(casts, x, w, g):
    pairs = zip(casts, [(x, w), (g, w.T), (g.T, x.T)], strict=True)
    return [p(a) @ q(b).T for (p, q), (a, b) in pairs]


WIDE, TILES = partial(te_current, fmt=E5M2), partial(te_blocks, height=128)
TE = {
    "te_current": [(te_current, te_current), (WIDE, te_current), (WIDE, te_current)],
    "te_blockwise": [(te_blocks, TILES), (te_blocks, TILES), (te_blocks, te_blocks)],
    "te_mxfp8": [(te_mx, te_mx)] * 3,
    "te_nvfp4:rounding=nearest_even": [(te_fp4, partial(te_fp4, height=16))] * 2
    + [(lambda x: te_fp4(rotated(x)),) * 2],
}


@pytest.mark.parametrize("device", ["ieee", "b200"])
@pytest.mark.parametrize("recipe", TE)
def test_transformer_engines_recipes(recipe, device):
    x, w, g = (x.float() for x in tensors(136, 144, 160, BF16))
    x[5] *= 2.0**-16  # NVFP4's block scales are subnormal or zero there
    found, expected = emulated(device, recipe, x, w, g), exactly(TE[recipe], x, w, g)
    assert_close(found, expected)
    assert_close(found[0], expected[0], 1e-5)


def test_only_the_forward_product_accumulates_fast():
    x, w, g = (x.abs() for x in tensors(512, 512, 16))
    cast = {name: partial(gl.quantize, dtype=name, quantizer="te") for name in ("e4m3", "e5m2")}
    casts = [(cast["e4m3"],) * 2, *[(cast["e5m2"], cast["e4m3"])] * 2]
    fast, slow = (by_hand("h100", x, w, g, casts, use_fast_accum=flag) for flag in (True, False))
    y, _, dw = emulated("h100", "te_current", x, w, g)
    assert y.equal(fast[0]) and dw.equal(slow[2]) and not (y.equal(slow[0]) or dw.equal(fast[2]))


def test_delayed_scales_come_from_earlier_steps():
    x, w, g = tensors(16, 32, 16)
    layer, run = nn.Linear(32, 16, bias=False), gl.emulate("ieee", recipe="te_delayed:history=2")
    layer.weight.data = w
    # A tensor that has grown saturates; a zero moves nothing; the 8 leaves after two more steps.
    for size, in_force in [(1, 0), (8, 1), (0, 8), (0.5, 8), (0.25, 8), (1, 0.5)]:
        inputs = (x * size).requires_grad_()
        with run:
            y = layer(inputs)
            found = [y, *torch.autograd.grad(y, (inputs, layer.weight), g * size)]
        of_x = partial(te_current, amax=x.abs().max() * in_force)
        of_w = partial(te_current, amax=w.abs().max() * bool(in_force))
        of_g = partial(WIDE, amax=g.abs().max() * in_force)
        casts = [(of_x, of_w), (of_g, of_w), (of_g, of_x)]
        assert_close(found, exactly(casts, x * size, w, g * size))


def test_stochastic_gradients_are_unbiased_and_depend_on_the_seed_the_layer_and_the_step():
    x, w, g = tensors(16, 16, 16)
    recipe = gl.Recipe(input_gradient="mxfp4:scale_rule=rceil:rounding=stochastic")
    with gl.emulate("b200", recipe=recipe):
        w = nn.Parameter(w)
        y = (functional.linear(x.requires_grad_(), w) for _ in range(100))
        steps = torch.stack([torch.autograd.grad(y, x, g)[0] for y in y])
    errors = (steps - g @ w).detach()
    assert 0.08 < errors.mean(0).norm() / errors[0].norm() < 0.125  # it falls as the root of 100

    def gradients(seed):
        model = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        model[0].weight = model[1].weight = w
        with gl.emulate("b200", recipe="te_nvfp4", seed=seed):
            return [torch.autograd.grad(layer(x), x, g)[0] for layer in model]

    first, again, other = gradients(0), gradients(0), gradients(1)
    assert first[0].equal(again[0]) and not (first[0].equal(other[0]) or first[0].equal(first[1]))


class Experts(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.weight = how, nn.Parameter(randn((3, 32, 32))[0] / 6)

    def forward(self, x):
        if self.how == "loop":
            return torch.cat(list(map(functional.linear, x.chunk(3), self.weight)))
        if self.how == "bmm":
            return torch.bmm(x.unflatten(0, (3, -1)), self.weight.mT).flatten(0, 1)
        ends = torch.tensor([16, 32, 48], dtype=torch.int32)
        return torch._grouped_mm(x, self.weight.to(x.dtype).mT, ends)


def train(recipe, experts="loop", wrap=lambda call, x: call(x), steps=2):
    """With autocast, a layer that is used twice, and two forward passes before a backward one."""
    torch.manual_seed(0)
    shared = nn.Linear(32, 32)
    model = nn.Sequential(shared, nn.GELU(), Experts(experts), nn.GELU(), shared)
    optimiser, (x,) = torch.optim.AdamW(model.parameters(), 1e-2), randn((48, 32))
    x = (x * torch.arange(1, 49)[:, None] / 16).requires_grad_()
    with gl.emulate("b200", recipe=recipe) as run:
        for _ in range(steps):
            with torch.autocast("cpu", cache_enabled=False):
                outputs = [wrap(model, x), wrap(model, x)]
            for y in outputs:
                y.float().square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    assert run.not_emulated.empty and "none" not in run.layers.to_numpy()
    return torch.cat([x.detach().flatten() for x in (*model.parameters(), x.grad)])


@pytest.mark.parametrize("recipe", ["te_delayed", "te_nvfp4", "nvfp4:rounding=stochastic"])
def test_checkpointing_and_the_layout_of_experts_change_no_bit(recipe):
    expected = train(recipe)
    for reentrant in (False, True):
        assert_same_bits(train(recipe, wrap=partial(checkpoint, use_reentrant=reentrant)), expected)
    for experts in ("bmm", "grouped"):
        assert_same_bits(train(recipe, experts), expected)


@pytest.mark.parametrize("recipe", ["te_delayed", "te_blockwise", "te_nvfp4", "torchao_rowwise"])
def test_an_expert_without_tokens_has_a_gradient_of_zero(recipe):
    found = emulated("b200", recipe, torch.ones(0, 32), torch.ones(16, 32), torch.ones(0, 16))
    assert [len(x) for x in found] == [0, 0, 16] and not found[2].any()


def test_memory_stays_level(monkeypatch):
    monkeypatch.setattr("gemmlab.models.steps._STEPS_KEPT", 4)
    model = nn.Sequential(nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 16))
    x, sizes = torch.ones(16, 16), []
    with gl.emulate("b200", recipe="te_delayed:history=4") as run:
        for _ in range(12):
            checkpoint(model, x, use_reentrant=False).sum().backward()
            with torch.no_grad():
                model(x)
            sizes.append(count_objects(run._state))
    assert sizes[-1] <= sizes[5]


def count_objects(root):
    """All the containers' entries that can be reached from it, short of classes and modules."""
    seen, found, count = set(), [root], 0
    while found := [x for x in gc.get_referents(*found) if not (callable(x) or ismodule(x))]:
        count += len(found)
        found = list({id(x): x for x in found if id(x) not in seen}.values())
        seen.update(map(id, found))
    return count


def test_the_tables_show_what_each_product_got():
    model = nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    own = gl.Recipe(forward="bf16", weight_gradient=("row:format=e5m2", "row"))
    with gl.emulate("b200", recipe={"0": "te_mxfp8", "1": own}, log=True) as run:
        model(torch.ones(4, 32)).sum().backward()
    mx, pair = "mxfp8:quantizer=te", "(row:format=e5m2, row)"
    assert run.layers.drop(columns="calls").to_numpy().tolist() == [
        ["0", "te_mxfp8", mx, "", mx],
        ["1", str(own), "bf16", "none", pair],
        ["2", "none", "none", "none", "none"],
    ]
    rows = run.log[run.log.layer == "Sequential.1"].set_index("product")
    assert rows.casts.to_dict() == {
        "forward": "bf16", "input_gradient": "none", "weight_gradient": pair,
    }  # fmt: skip
    assert rows.format["weight_gradient"] == "float8_e5m2"
    assert "2 of the backward pass's 5" in run.summary and "and not run" in run.summary


def into_a_buffer(x, w, buffer):
    buffer[0] = functional.linear(x, w)
    return buffer


def checkpointed(x, w, reentrant):
    """Its last node is no product's, and is the one that asks for the recomputation."""
    call = lambda x, w: functional.linear(x[None], w, w[:, 0]).sin()  # noqa: E731
    return checkpoint(call, x, w, use_reentrant=reentrant)


@pytest.mark.parametrize("recipe", [None, "te_nvfp4", "te_delayed"])
@pytest.mark.parametrize(
    "call",
    [
        functional.linear,
        lambda x, w: torch.addmm(x[0], x, w.T).T,
        lambda x, w: torch.einsum("mk,nk->mn", x, w).chunk(2)[1],
        lambda x, w: torch._grouped_mm(x, w[None].mT, torch.tensor([32], dtype=torch.int32)),
        lambda x, w: functional.conv1d((x @ w.T)[None], w[..., None]),
        lambda x, w: functional.scaled_dot_product_attention(*[(x @ w.T)[None]] * 3),
        into_a_buffer,
        partial(checkpointed, reentrant=False),
        partial(checkpointed, reentrant=True),
    ],
)
def test_a_backward_pass_after_the_block_is_that_of_its_forward_pass(call, recipe):
    def gradients(is_late):
        x, w = (x.requires_grad_() for x in tensors(32, 32, 32, BF16)[:2])
        buffer = {"buffer": x.new_zeros(1, 32, 32)} if call is into_a_buffer else {}
        layer = Layer(partial(call, **buffer))
        with gl.emulate("b200", recipe=recipe, log=True) as run:
            y = layer(x, w)
            if not is_late:
                y.square().sum().backward()
        if is_late:
            y.square().sum().backward()
        return x.grad, w.grad, run.log

    (*inside, log), (*late, late_log) = gradients(False), gradients(True)
    assert all(map(torch.equal, inside, late)) and log.equals(late_log)
    assert "backward" in set(log["pass"]) and torch.backends.mkldnn.enabled


@pytest.mark.parametrize("call", [functional.linear, lambda x, w: (x @ w.T).tanh().T[None]])
def test_the_function_from_vjp_may_follow_the_block(call):
    x, w, _ = tensors(8, 300, 300, torch.float16)
    with gl.emulate("adreno") as run:
        y, backward = torch.func.vjp(call, x, w)
        expected = products(call, x, w, y)[1:]
    assert all(map(torch.equal, backward(y), expected)) and run.products == 6


def test_the_function_from_vjp_keeps_its_recipe_from_call_to_call():
    x, w, g = tensors(16, 32, 16)
    model = nn.Linear(32, 16, bias=False)
    call = lambda x, w: torch.func.functional_call(model, {"weight": w}, x)  # noqa: E731
    with gl.emulate("h100", recipe="row"):
        _, backward = torch.func.vjp(call, x, w)
        expected = products(functional.linear, x, w, g)[1:]
        functional.linear(x, w)  # which forgets the nodes whose backward pass is over
    for _ in range(2):
        assert all(map(torch.equal, backward(g), expected))


def test_a_late_backward_pass_has_each_blocks_device_and_leaves_the_rest_to_torch():
    x, w, g = tensors(8, 300, 300, torch.float16)
    back = lambda g, device: gl.matmul(g, w, device=device).values  # noqa: E731
    before = x.requires_grad_() @ w.T
    with gl.emulate("v100") as outer:
        y = before @ w.T
        with gl.emulate("adreno") as inner:
            y = y @ w.T
        assert_same_bits(
            torch.autograd.grad(y, before, g, True)[0], back(back(g, "adreno"), "v100")
        )
    (found,) = torch.autograd.grad(y @ w.T, x, g.requires_grad_(), create_graph=True)
    assert outer.products == inner.products == 3
    found.sum().backward()  # a second derivative
    assert outer.products == inner.products == 4


def test_a_backward_pass_that_is_refused_or_fails_leaves_nothing_switched():
    layer, x = nn.Linear(16, 16), torch.ones(2, 16, requires_grad=True)
    with gl.emulate("h100", recipe="te_current"):
        y = layer(x).sum()
    with pytest.raises(gl.InputError, match="another emulate block"), gl.emulate("h100"):
        y.backward()
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    assert torch.backends.mkldnn.enabled and not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize("recipe", ["te_nvfp4", "te_delayed"])
def test_a_layer_without_tokens_has_zero_gradients(recipe):
    layer = nn.Linear(32, 32)
    with gl.emulate("b200", recipe=recipe):
        layer(torch.ones(0, 32, requires_grad=True)).sum().backward()
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


@pytest.mark.parametrize(("device", "named"), [("amx", "bf16"), ("mi350", "te_mxfp8")])
def test_a_refusal_offers_recipes_that_run(device, named):
    with pytest.raises(gl.RefusedError, match=f"Choose from .*{named}") as refusal:
        gl.emulate(device, recipe="te_nvfp4")
    for recipe in str(refusal.value).partition("Choose from ")[2].split(", "):
        with gl.emulate(device, recipe=recipe) as run:
            nn.Linear(32, 32, dtype=BF16)(torch.ones(2, 32, dtype=BF16))
        assert run.products == 1


@pytest.mark.parametrize("wrap", [lambda call, x: call(x), partial(checkpoint, use_reentrant=True)])
def test_delayed_scales_refuse_a_new_block_for_each_step_but_not_a_repeated_experiment(wrap):
    def step(layer, seed=0):
        with gl.emulate("h100", recipe="te_delayed", seed=seed):
            y = wrap(layer, torch.ones(2, 16, requires_grad=True)).sum()
        y.backward()
        return y

    layer = nn.Linear(16, 16)
    assert step(layer) == step(layer)
    layer.weight.data *= 2
    with pytest.raises(gl.InputError, match="enter `with run:` at each step"):
        step(layer, seed=1)
    step(copy.deepcopy(layer))
    with torch.no_grad(), gl.emulate("h100", recipe="te_delayed"):
        layer(torch.ones(2, 16))


def test_a_new_block_for_each_step_draws_new_chances():
    def weight_gradient(layer):
        with gl.emulate("b200", recipe="te_nvfp4"):
            return torch.autograd.grad(layer(x), layer.weight, g)[0]

    (x, _, g), layer = tensors(16, 16, 16), nn.Linear(16, 16)
    first, untrained = weight_gradient(layer), copy.deepcopy(layer)
    layer.weight.data -= first  # on which this gradient does not depend, but for its chances
    assert not weight_gradient(layer).equal(first) and weight_gradient(untrained).equal(first)


def test_a_frozen_layer_draws_new_chances_only_when_the_trained_weights_change():
    def input_gradient(x):
        with gl.emulate("b200", recipe="te_nvfp4"):
            return torch.autograd.grad(model[0](x.requires_grad_()), x, g)[0]

    x, _, g = tensors(16, 16, 16)
    model = nn.Sequential(nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 16))
    first = input_gradient(x)  # which depends on neither, but for its chances
    assert input_gradient(x.detach() + 1).equal(first)
    model[1].weight.data += 1
    assert not input_gradient(x).equal(first)


@pytest.mark.parametrize("recipe", [*TRAINING_RECIPES, gl.Recipe(forward="nvfp4:hadamard=32")])
def test_the_analyses_take_the_forward_product(recipe):
    x, w, _ = tensors(8, 144, 16, BF16)
    with gl.emulate("b200", recipe=recipe):
        expected = functional.linear(x, w)
    options = {"op": "linear", "recipe": recipe}
    chip = gl.device("b200", library=False)
    assert_same_bits(gl.explain(x, w, device=chip, **options).result.values, expected)
    gl.testing.assert_accurate(expected, x, w, device=chip, **options)
    with pytest.raises(AssertionError):
        gl.testing.assert_accurate(expected * 1.05, x, w, device=chip, **options)


@pytest.mark.parametrize(
    ("device", "recipe", "error", "message"),
    [
        ("h100", "te_nvfp4", gl.RefusedError, "no nvfp4 product, which the recipe te_nvfp4 needs"),
        ("a100", "te_current", gl.RefusedError, "no tensor product"),
        ("mi300", "te_blockwise", gl.RefusedError, "library=False"),
        ("h100", {"forward": "row", "weight_gradient": "mxfp8"}, gl.RefusedError, "no mxfp8"),
        ("b200", {"forward": ("row", "nvfp4")}, gl.InputError, "scales of one type"),
        ("b200", {"forward": ("row", None)}, gl.InputError, "the first is 'none'"),
        ("b200", {"input_gradient": ("row:hadamard=16", "row")}, gl.InputError, "cancels only"),
        ("b200", {"input_gradient": "rwo"}, gl.InputError, "input_gradient: .*did you mean row"),
        ("b200", "nvfp4:hadamard=12", gl.InputError, "a power of two"),
        ("b200", "nvfp4:rounding=random", gl.InputError, "unknown rounding"),
        ("b200", "te_nvfp4:margin=1", gl.InputError, "without target"),
        ("b200", "row:backward=no", gl.InputError, "true or false"),
        ("b200", "te_delayed:hadamard=16", gl.InputError, "do not go together"),
    ],
)
def test_a_recipe_that_cannot_run_is_refused_at_once(device, recipe, error, message):
    with pytest.raises(error, match=message):
        gl.emulate(device, recipe=gl.Recipe(**recipe) if isinstance(recipe, dict) else recipe)
