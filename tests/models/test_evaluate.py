"""gl.evaluate against the same measures in plain torch."""

import copy
import json
import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import gemmlab as gl
from gemmlab.cli import main
from gemmlab.files.extract import DEFAULT_TEXT, load_model

IDS = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=256, num_hidden_layers=1,
        num_attention_heads=2, initializer_range=0.1,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval()


def with_fake_fp8(model):
    """Row-wise FP8 as people simulate it: round both operands, and multiply in float32."""

    def faked(x):
        scale = x.abs().amax(-1, keepdim=True) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name != "lm_head":
            layer.weight.data = faked(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: faked(inputs[0]))
    return model


@torch.no_grad()
def kl_of_tokens(logits, reference):
    own, wanted = (x[:, :-1].flatten(0, 1).double().log_softmax(1) for x in (logits, reference))
    return functional.kl_div(own, wanted, log_target=True, reduction="none").sum(1).numpy()


@torch.no_grad()
def test_the_measures_are_those_of_the_emulated_logits(model):
    answer = gl.evaluate(model, IDS, devices="mi300", recipes="int4", noise_runs=0)
    with gl.emulate("mi300", recipe="int4", attention_block=64):
        own = model(IDS, labels=IDS)
    reference, (row,) = model(IDS, labels=IDS), answer.table.itertuples()
    kl = kl_of_tokens(own.logits, reference.logits)
    agrees = float((own.logits.argmax(2) == reference.logits.argmax(2))[:, :-1].double().mean())
    losses = functional.cross_entropy(own.logits[:, :-1].mT, IDS[:, 1:], reduction="none")
    assert (row.tokens, row.top1_agreement) == (46, agrees) and 0.2 < agrees < 1
    assert row.top1_error == pytest.approx(math.sqrt(agrees * (1 - agrees) / 45))
    assert (row.kl, row.kl_error) == pytest.approx((kl.mean(), kl.std(ddof=1) / 46**0.5), 1e-4)
    assert row.perplexity == pytest.approx(math.exp(own.loss), 1e-5)
    assert row.perplexity_error == pytest.approx(
        row.perplexity * float(losses.std()) / 46**0.5, 1e-5
    )
    assert row.perplexity_ratio == pytest.approx(math.exp(own.loss - reference.loss), 1e-5)
    assert answer.reference_perplexity == pytest.approx(math.exp(reference.loss), 1e-5)
    assert math.isnan(row.noise_floor)


def test_each_device_and_recipe_has_a_row_and_noise_is_not_a_finding(model):
    half = copy.deepcopy(model).bfloat16().train()
    before = copy.deepcopy(half.state_dict())
    recipes = [None, "row", {"mlp": "nvfp4"}]
    answer = gl.evaluate(half, IDS, devices=["b200", "mi300"], recipes=recipes)
    table = answer.table.set_index(["recipe", "device"])
    assert len(table) == 6 and math.isnan(table.kl["mlp: nvfp4", "mi300"])
    assert "use nvfp4_weights" in table.note["mlp: nvfp4", "mi300"]
    assert table.kl["none"].max() < table.kl["row"].min() < table.kl["mlp: nvfp4", "b200"]
    assert table.noise_floor["row", "b200"] > 10 * table.noise_floor["none", "b200"]
    assert answer.summary.count("cannot be told apart") == 2
    assert set(table.library_evidence) == {"assumed", ""} and "emulated" in repr(answer)
    assert half.training and all(torch.equal(x, half.state_dict()[k]) for k, x in before.items())
    assert len(answer.plot().rows) == 5 and json.dumps(answer.to_dict())
    assert "none on mi300" in answer.plot().axes[0].get_yticklabels()[2].get_text()
    assert "own bfloat16 weights" in answer.summary


def test_a_recipe_that_a_layer_cannot_take_loses_no_other_row(model):
    with pytest.warns(
        RuntimeWarning,
        match="q_proj', under [^ ]* recipe [^ ]* group_size=48 does not divide the 64",
    ):
        answer = gl.evaluate(
            model, IDS, devices="h100", recipes=["none", "int4:group_size=48"], noise_runs=0
        )
    assert list(answer.table.kl.isna()) == [False, True] and "a divisor" in answer.table.note[1]


def test_a_real_difference_between_devices_stands_out(model, tmp_path):
    profile = tmp_path / "coarse.yaml"
    profile.write_text(
        "format_version: 1\nbase: h100\nname: coarse\ntitle: Coarse\n"
        "vary: [{formats: [bf16], alignment_bits: 3}]"
    )
    half = copy.deepcopy(model).bfloat16()
    assert "exceeds the noise" in gl.evaluate(half, IDS, devices=["h100", profile]).summary


@torch.no_grad()
def test_the_layer_with_an_outlier_is_the_most_sensitive(model):
    spoilt = copy.deepcopy(model)
    mlp = spoilt.model.layers[0].mlp
    mlp.up_proj.weight[0], mlp.down_proj.weight[:, 0] = 0, 5  # harmless, until it sets the scales
    layers = gl.evaluate(spoilt, IDS, devices="h100", recipes="int4", per_layer=True).layers
    assert len(layers) == 7 and layers.layer[0] == "model.layers.0.mlp.down_proj"
    reference = spoilt(IDS).logits
    step = mlp.down_proj.weight.abs().amax(1, keepdim=True) / 7
    mlp.down_proj.weight.copy_((mlp.down_proj.weight / step).round() * step)
    assert layers.kl[0] == pytest.approx(kl_of_tokens(spoilt(IDS).logits, reference).mean(), 1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": "some text"}, "tokenizer"),
        ({"input_ids": [5]}, "two tokens or more"),
        ({"input_ids": [5, 96]}, "vocabulary"),
        ({"input_ids": [5] * 3000}, "the model takes 2048"),
        ({"model": "gpt2"}, "torch.nn.Module"),
        ({"model": nn.Flatten()}, "must give logits"),
        ({"recipes": "int4:group_size=48"}, "does not divide"),
        ({"recipes": []}, "is empty"),
        ({"recipes": ["nvfp4"]}, "nvfp4_weights"),
    ],
)
def test_bad_arguments_name_their_cause(model, changes, message):
    with pytest.raises(gl.GemmlabError, match=message):
        gl.evaluate(**{"model": model, "input_ids": IDS, "devices": "h100"} | changes)


@pytest.mark.network
def test_smollm2s_kl_agrees_with_fake_quantisation(smollm2):
    tokenizer, model = load_model(smollm2, torch.float32)
    ids = tokenizer(DEFAULT_TEXT, return_tensors="pt").input_ids
    answer = gl.evaluate(model, ids, devices="h100", recipes="row", noise_runs=0)
    with torch.no_grad():
        kl = kl_of_tokens(with_fake_fp8(model)(ids).logits, model(ids).logits)
    (row,) = answer.table.itertuples()
    assert abs(row.kl - kl.mean()) < 3 * math.hypot(row.kl_error, kl.std() / len(kl) ** 0.5)


@pytest.mark.network
def test_the_command_reads_the_users_text(smollm2, model, tmp_path, capsys):
    config = copy.deepcopy(model.config)
    config.vocab_size = 49152
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(smollm2).save_pretrained(tmp_path)
    (text := tmp_path / "my text.txt").write_text(DEFAULT_TEXT, "utf-16")
    flags = ["--text", str(text), "--context", "16", "--tokens", "40", "--noise-runs", "0"]
    flags += ["--recipes", "row,int4:group_size=32", "--json", "--plot", str(tmp_path / "q.png")]
    assert main(["evaluate", str(tmp_path), *flags]) == 0
    printed = capsys.readouterr()
    rows = json.loads(printed.out)["table"]
    assert [(row["device"], row["tokens"]) for row in rows] == [("h100", 30), ("mi300", 30)] * 2
    assert "the first 32 of the text's 127 tokens" in printed.err and (tmp_path / "q.png").exists()
    assert main(["evaluate", "no/such-model", "--recipes", "rwo"]) == 2
    assert "did you mean row" in capsys.readouterr().err


def test_the_command_refuses_what_it_can_before_it_runs(model, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    for flags, words in [
        (["--plot", str(tmp_path / "missing" / "q.png")], "there is no folder"),
        (["--plot", str(tmp_path / "q.pgn")], "did you mean"),
        ([], "tokenizer"),
    ]:
        assert main(["evaluate", str(tmp_path), *flags]) == 2
        message = capsys.readouterr().err.strip()
        assert words in message and not message.endswith(":")
