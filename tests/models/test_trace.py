"""gl.trace, on plain modules and on tiny random models of transformers. The faults are planted."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import gemmlab as gl

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = torch.randn(2, 6, 32, generator=torch.Generator().manual_seed(0))
IDS = torch.randint(50, (2, 6), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(32), nn.Linear(32, 64), nn.ReLU(inplace=True)
        self.down, self.between = nn.Linear(64, 32), 1.0

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))) * self.between)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block()).eval()


def traced(model, *args, **options):
    with gl.trace(model, **options) as run, torch.no_grad():
        model(*args)
    return run


def scale_output(model, layer, factor):
    def scaled(module, args, output):
        is_tuple = isinstance(output, tuple)
        return (output[0] * factor, *output[1:]) if is_tuple else output * factor

    model.get_submodule(layer).register_forward_hook(scaled)
    return model


def tiny(name, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    sizes |= {"intermediate_size": 64, "image_size": 8, "patch_size": 4, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(name, **sizes, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config, **options).eval()


def test_it_records_each_call_as_it_ended(model):
    run = traced(model, X)
    assert list(run.table.layer[:5]) == ["0.norm", "0.up", "0.act", "0.down", "0"]
    assert list(run.outputs) == list(run.table.layer) and list(run.outputs)[-1] == "(model)"
    before_relu = model[0].up(model[0].norm(X))
    assert torch.equal(run.outputs["0.up"], before_relu) and before_relu.min() < 0
    row = run.table.iloc[1]
    assert (row["dtype"], row.amax, row.nonfinite) == ("float32", before_relu.abs().max().item(), 0)


def test_it_changes_no_bit_and_leaves_nothing_behind():
    """A hook would take this layer off its fast path."""
    layer, call = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), nn.Module._call_impl
    with torch.no_grad():
        assert torch.equal(layer.eval()(X), traced(layer, X).outputs["(model)"])

    def step():
        torch.manual_seed(1)
        output = torch.utils.checkpoint.checkpoint(layer.train(), X, use_reentrant=False)
        return output, *torch.autograd.grad(output.square().sum(), layer.linear1.weight)

    with gl.trace(layer) as run:
        results = step()
    assert all(map(torch.equal, results, step())) and list(run.table.layer).count("linear1") == 1
    with pytest.raises(AssertionError), gl.trace(layer):
        layer(X[..., :3])
    assert nn.Module._call_impl is call


def test_the_first_overflow_is_predicted_and_then_seen():
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3)))
    for layer, weight in zip(model, (500.0, -256.0, 0.0), strict=True):
        nn.init.constant_(layer.weight, weight)
    wide, narrow = traced(model, torch.ones(1)), traced(model.half(), torch.ones(1).half())
    assert [wide.first_overflow(x) for x in ("e4m3", torch.float16, "bf16")] == ["0", "1", None]
    assert list(wide.headroom("float16")[:3]) == [65504 / 500, 65504 / 128000, math.inf]
    assert narrow.first_overflow("float16") == "1" and list(narrow.table.nonfinite) == [0, 1, 1, 1]
    assert wide.compare(narrow).first_fault == "1"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_masks_and_ids_are_no_overflow(dtype):
    for x in (torch.tensor([0, -math.inf]), torch.tensor([0, torch.finfo(dtype).min])):
        assert traced(nn.Identity(), x.to(dtype)).first_overflow("float16") is None
    assert traced(nn.Identity(), torch.tensor([100_000])).first_overflow("float16") is None


def test_memory_is_bounded_and_layers_narrow_it(model):
    run = traced(model, X, max_bytes=10_000)
    assert len(run.table) == 11 and run.first_overflow("float16") is None
    with pytest.raises(gl.InputError, match=r"max_bytes=10000.*layers="):
        run.compare(run)
    assert list(traced(model, X, layers="up", max_bytes=15_000).outputs) == ["0.up", "1.up"]
    with pytest.raises(gl.InputError, match=r"did you mean 0\.norm"):
        gl.trace(model, layers=["0.nrom"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_fault_goes_to_its_layer_and_one_between_layers_to_their_parent(model, dtype):
    wide, port = traced(model, X), copy.deepcopy(model).to(dtype)
    clean = wide.compare(traced(port, X.to(dtype)))
    assert clean.first_fault is None
    assert clean.first_difference == (None if dtype == torch.float32 else "0.norm")
    port[0].between = 1.05
    found = wide.compare(traced(scale_output(port, "1.up", 1.05), X.to(dtype)))
    assert "Argument 0 of 0.down:" in found.summary
    assert found.first_fault == "0" and "Later faults: 1.up." in found.summary
    assert list(found.table.query("verdict == 'fault'").layer) == ["0", "1.up"]


def test_other_inputs_are_the_models_fault(model):
    table = nn.Embedding(51, 4)
    for net, x, y, layers in [
        (model, X, X * 255, None),
        (model, X, -X, "up"),
        (table, IDS, IDS + 1, None),
    ]:
        found = traced(net, x, layers=layers).compare(traced(net, y, layers=layers))
        assert found.first_fault == "(model)"
        assert "inputs differ by more than rounding: see argument 0 of" in found.summary
    wide, port = traced(model, X), copy.deepcopy(model).bfloat16()
    assert "inputs differ" not in wide.compare(traced(port, X.bfloat16())).summary
    near = wide.compare(traced(port, (X * 1.01).bfloat16()))
    assert near.first_fault is None and "more than a cast" in near.summary


def test_a_narrowed_trace_says_what_it_did_not_check(model):
    before = traced(model, X, layers=["up", "down"])
    model[0].between = 2
    found = before.compare(traced(model, X, layers=["up", "down"]))
    assert found.first_fault is None and "between the traced layers was not" in found.summary
    with pytest.raises(gl.InputError, match=r"0.up \(2, 6, 64\).*other 0.up \(6, 64\)"):
        before.compare({key: x[0] for key, x in before.outputs.items()})


def test_one_model_may_change_between_its_traces(model):
    before, shared = traced(model, X), traced(model, X, layers="down", max_bytes=20_000)
    model[1].down.weight.data[3] *= 1.01
    assert before.compare(after := traced(model, X)).first_fault == "1.down"
    with pytest.warns(RuntimeWarning, match="1.down cannot be judged"):  # its weights did not fit
        assert shared.compare(after).first_fault is None


def test_bfloat16_against_float16_and_autocast(model):
    runs = [traced(copy.deepcopy(model).to(x), X.to(x)) for x in (torch.bfloat16, torch.float16)]
    with torch.autocast("cpu"):
        runs.append(traced(model, X))
    assert [runs[i].compare(runs[i - 1]).first_fault for i in range(3)] == [None] * 3


def test_saved_tensors_in_float32_and_layers_that_one_run_lacks(model):
    wide, port = traced(model, X), scale_output(copy.deepcopy(model).bfloat16(), "1.down", 1.1)
    saved = {key: x.float().numpy() for key, x in traced(port, X.bfloat16()).outputs.items()}
    saved["fused"] = saved.pop("0.act")
    found = wide.compare(saved)
    assert (found.first_difference, found.first_fault) == ("0.norm", "1.down")
    assert "Only in the reference: 0.act.\nOnly in the other run: fused." in found.summary
    error = np.linalg.norm(saved["1"] - wide.outputs["1"].numpy()) / wide.outputs["1"].norm()
    assert found.table.set_index("layer").normwise["1"] == pytest.approx(error.item(), rel=1e-4)
    assert "fault in 1.down" in set(found.plot().rows.verdict) and found.to_dict()["first_fault"]
    for bad, message in [("a.npz", "load_tensors"), ({"0": "a"}, "tensor"), ({"0": X[0]}, "shape")]:
        with pytest.raises(gl.InputError, match=message):
            wide.compare(bad)


def test_outputs_are_copies_that_can_be_saved(model, tmp_path):
    run = traced(model, X.transpose(0, 1))
    pytest.importorskip("safetensors.torch").save_file(run.outputs, tmp_path / "run.safetensors")
    run.outputs["1.up"].zero_()
    assert run.compare(gl.load_tensors(tmp_path / "run.safetensors")).first_difference is None


def test_under_emulate_only_quantisation_is_more_than_rounding(model):
    plain, faults = traced(model, X), []
    for recipe in (None, "tf32", "bf16", {"1.up": "int4"}):
        with gl.emulate("h100", recipe=recipe):
            run = traced(model, X)
            assert torch.equal(run.outputs["(model)"], model(X))
        faults.append(plain.compare(run).first_fault)
    assert faults == [None, None, None, "1.up"]


def test_dropout_is_not_blamed_and_hides_no_fault(model):
    model.insert(1, nn.Dropout(0.5))
    first, second = traced(model, X), traced(model, X)
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="1 cannot be judged.*dropout"):
        assert first.compare(second).first_fault is None
    assert torch.equal(state, torch.get_rng_state())
    assert first.compare(traced(scale_output(model, "2.up", 1.01), X)).first_fault == "2.up"


@dataclass
class Pair:
    first: torch.Tensor
    rest: dict


class Cumulative(nn.Module):
    """It keeps its past in a dict, calls one module twice, and returns a dataclass."""

    def __init__(self):
        super().__init__()
        self.shared, self.factor = nn.Linear(32, 32), 1.0

    def forward(self, x, cache):
        sums = self.shared(x).cumsum(1) + cache.get("sum", 0)
        cache["sum"] = sums[:, -1:]
        return Pair(self.shared(sums), {"twice": 2 * self.factor * sums})


def test_steps_with_a_cache_are_joined():
    def run(*pieces):
        with gl.trace(model) as steps:
            cache = {}
            for piece in pieces:
                model(piece, cache)
        return steps

    torch.manual_seed(0)
    model = Cumulative()
    whole, steps = run(X), run(*X.split(1, 1))
    torch.testing.assert_close(steps.outputs["(model)"], whole.outputs["(model)"])
    assert whole.compare(steps).first_fault is steps.compare(whole).first_fault is None
    model.factor = 1.01
    assert whole.compare(run(*X.split([4, 1, 1], 1))).first_fault == "(model)"


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("llama", "layers.0.self_attn"),
        ("gpt2", "h.0.mlp.c_fc"),
        ("bert", "encoder.layer.0.output.LayerNorm"),
        ("vit", "embeddings.patch_embeddings.projection"),
    ],
)
def test_a_port_with_other_attention_has_just_the_planted_fault(name, layer):
    x = X.view(2, 3, 8, 8) if name == "vit" else IDS
    port = scale_output(tiny(name, attn_implementation="sdpa").bfloat16(), layer, 1.1)
    found = traced(tiny(name, attn_implementation="eager"), x).compare(traced(port, x))
    assert found.first_fault == layer
    assert list(found.table.query("verdict not in ('rounding', 'same bits')").layer) == [layer]


def test_decoding_at_a_wrong_position_is_found():
    def decoded(model, late=0):
        with gl.trace(model) as run, torch.no_grad():
            cache = model(IDS[:, :5])[1]
            model(IDS[:, 5:], None, torch.tensor([[5 + late]]), cache)
        return run

    model, port = tiny("llama"), tiny("llama").half()
    assert decoded(model).compare(decoded(port)).first_fault is None
    assert traced(model, IDS).compare(decoded(port, late=1)).first_fault == "(model)"


def test_experts_that_count_their_tokens_in_floats_can_be_judged():
    class Experts(nn.Module):
        def forward(self, x):
            end = torch.histc(torch.arange(2).float(), 2, 0, 1).cumsum(0, dtype=torch.int32)[0]
            return torch.cat([x[:end].sin(), x[end:].cos()])

    assert traced(Experts(), X).compare(traced(Experts(), X.bfloat16())).first_fault is None


class Routed(nn.Module):
    class Gate(nn.Module):
        top = 2

        def forward(self, x):
            return x.softmax(-1), x.softmax(-1).topk(self.top).values

    class Mixer(nn.Module):
        def forward(self, x, shares):
            return x * shares.sum(-1, keepdim=True)

    def __init__(self):
        super().__init__()
        self.gate, self.mixer = self.Gate(), self.Mixer()

    def forward(self, x):
        return self.mixer(x, self.gate(x)[1])


def test_a_wrong_layer_with_an_input_of_another_shape_names_its_maker():
    model, port, x = Routed(), Routed(), torch.arange(128.0).view(16, 8).sin()
    port.gate.top = 1
    with gl.trace(model) as ours:
        model(x)
    with gl.trace(port) as theirs:
        port(x)
    found = ours.compare(theirs)
    assert found.first_fault == "mixer"
    assert "output 1 of gate has the shape (16, 1)" in found.summary
