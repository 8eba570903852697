"""gl.evaluate against the same measures in plain torch."""

import copy
import json
import math

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from torch import nn
from torch.nn import functional

import gemmlab as gl
from gemmlab.backends.live.torch_flags import precision_flags
from gemmlab.cli import main
from gemmlab.files.extract import DEFAULT_TEXT, load_model
from gemmlab.models.evaluation import Evaluation, Scores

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
    with gl.emulate("mi300", recipe="int4"):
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


def test_exact_integer_sums_still_have_the_noise_of_attention_on_a_short_text(model):
    half = copy.deepcopy(model).bfloat16()
    assert gl.evaluate(half, IDS.flatten(), devices="h100", recipes="w8a8").table.noise_floor[0] > 0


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


@pytest.mark.parametrize(
    ("errors", "floors", "is_real"),
    [(2.9, 9, False), (3.1, 9, True), (9, 1.9, False), (9, 2.1, True)],
)
def test_a_gap_needs_three_standard_errors_and_twice_the_floor(errors, floors, is_real):
    spread = np.tile([1.0, -1.0], 50)  # whose mean has the standard error 1/√99
    gap = errors / math.sqrt(99)
    kls = {"first": np.full(100, 2.0), "second": 2 + gap + spread}
    scores = {("row", name): Scores(kl, kl, kl > 0) for name, kl in kls.items()}
    reference, rest = scores["row", "first"], {"noise_floor": gap / floors, "note": ""}
    rows = [
        {"recipe": recipe, "device": name} | rest | x.measures(reference)
        for (recipe, name), x in scores.items()
    ]
    assert ("exceeds the noise" in Evaluation(rows, [], reference, scores, []).summary) == is_real


@pytest.mark.parametrize(("recipe", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@torch.no_grad()
def test_a_16_bit_recipe_gives_what_that_16_bit_model_gives(model, recipe, dtype):
    recipes = [recipe, {"*": recipe, "down_proj": "int8"}, {"*": recipe, "down_proj": None}]
    answer = gl.evaluate(model, IDS, devices="h100", recipes=recipes, noise_runs=0)
    narrow = copy.deepcopy(model).to(dtype)
    ways = (narrow, None), (narrow, {"down_proj": "int8"}), (model, recipes[2])
    for kl, (own, own_recipe) in zip(answer.table.kl, ways, strict=True):
        with gl.emulate("h100", recipe=own_recipe):
            logits = torch.cat([own(ids[None]).logits for ids in IDS])
        assert kl == pytest.approx(kl_of_tokens(logits, model(IDS).logits).mean(), 1e-3)
    assert answer.summary.count("whole model is converted") == 2 and model.dtype == torch.float32


@pytest.mark.filterwarnings("error::RuntimeWarning")
@torch.no_grad()
def test_a_residual_stream_that_passes_float16s_range_is_not_finite(model):
    large = copy.deepcopy(model)
    large.model.embed_tokens.weight[:, 0] = 4e4
    large.model.layers[0].mlp.down_proj.bias = nn.Parameter(torch.eye(64)[0] * 4e4)
    answer = gl.evaluate(
        large, IDS, devices="h100", recipes=["fp16", "bf16", {"*": "fp16", "mlp": "int8"}]
    )
    assert list(np.isfinite(answer.table.kl)) == [False, True, False]
    assert list(answer.table.note.str.endswith("float16 is in model.layers.0")) == [
        True,
        False,
        True,
    ]
    assert "KL is not finite" in answer.summary and "nan" not in answer.summary
    assert large.half()(IDS).logits.isnan().all()


SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
T5 = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 96}
MASK = (torch.arange(24) < torch.tensor([[24], [10]])).long()
PADDED = {"input_ids": IDS, "attention_mask": MASK}
IMAGES = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
SHIFTED = functional.pad(IDS[:, :-1], (1, 0))
BERT, VIT = SMALL | {"vocab_size": 96}, SMALL | {"image_size": 8, "patch_size": 4}
# The class, its config, the inputs, the same as the model takes them, and the logits that count.
OTHER_MODELS = {
    "masked": ("BertForMaskedLM", BERT, IDS, {"input_ids": IDS}, ...),
    "padded": ("BertForMaskedLM", BERT, transformers.BatchEncoding(PADDED), PADDED, MASK > 0),
    "a decoder in name only": ("BertLMHeadModel", BERT, IDS, {"input_ids": IDS}, ...),
    "causal tags": (
        "BertForTokenClassification", BERT | {"is_decoder": True, "num_labels": 99}, IDS,
        {"input_ids": IDS}, ...,
    ),
    "sentences": ("BertForSequenceClassification", BERT, PADDED, PADDED, ...),
    "t5": (
        "T5ForConditionalGeneration", T5, IDS,
        {"input_ids": IDS, "decoder_input_ids": SHIFTED}, ...,
    ),
    "t5 with labels": (
        "T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0},
        *[{"input_ids": IDS, "labels": IDS.where(MASK > 0, -100)}] * 2, MASK > 0,
    ),
    "images": ("ViTForImageClassification", VIT, IMAGES.numpy(), {"pixel_values": IMAGES}, ...),
    "images by name": ("ViTForImageClassification", VIT, *[{"pixel_values": IMAGES}] * 2, ...),
}  # fmt: skip


@pytest.mark.parametrize("name", OTHER_MODELS)
@torch.no_grad()
def test_any_model_with_logits_gets_kl_and_agreement_and_no_perplexity(name):
    class_name, sizes, given, inputs, counts = OTHER_MODELS[name]
    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**sizes)).eval()
    answer = gl.evaluate(model, given, devices="h100", recipes=["int4", "bf16"], noise_runs=0)
    with gl.emulate("h100", recipe="int4"):
        own = model(**inputs).logits
    own, wanted = (x[counts].flatten(0, -2).double() for x in (own, model(**inputs).logits))
    kl = functional.kl_div(own.log_softmax(1), wanted.softmax(1), reduction="batchmean")
    row = answer.table.iloc[0]
    assert row.tokens == len(own) and row.kl == pytest.approx(float(kl), 1e-2)
    assert row.note == "torch's flags made some products TF32" * ("images" in name)  # by cuDNN's
    assert row.top1_agreement == float((own.argmax(1) == wanted.argmax(1)).double().mean())
    assert (answer.table.kl > 0).all() and answer.table.perplexity.isna().all()
    assert "no perplexity" in answer.summary and "perplexity_ratio" not in repr(answer)
    assert ("it reads the encoder's" in answer.summary) == (name == "t5")
    if name == "images":
        assert len(answer.plot().axes) == 2


def test_an_answers_start_and_end_are_two_predictions():
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**BERT))
    table = gl.evaluate(model, PADDED, devices="h100", recipes="int4", noise_runs=0).table
    assert table.tokens[0] == 2 * len(IDS) and table.kl[0] > 0


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_padding_is_not_scored(model, side):
    ids, mask = (x.flip(1) if side == "left" else x for x in (IDS, MASK))
    inputs = {"input_ids": ids.tolist(), "attention_mask": mask, "use_cache": False}
    answer = gl.evaluate(model, inputs, devices="h100", noise_runs=0)
    texts = [row[real > 0][None] for row, real in zip(ids, mask, strict=True)]
    total = sum(model(text, labels=text).loss * (text.shape[1] - 1) for text in texts)
    assert answer.table.tokens[0] == 23 + 9
    assert answer.reference_perplexity == pytest.approx(math.exp(total / 32), 1e-5)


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
        ({"model": nn.Embedding(96, 1)}, "two classes or more"),
        ({"input_ids": {"pixel_values": IMAGES}}, "the model fails on these inputs"),
        ({"input_ids": {}}, "no sample"),
        ({"input_ids": PADDED | {"attention_mask": 0 * MASK}}, "no position to score"),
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


@pytest.mark.parametrize("adds_bos", [False, True])
@torch.no_grad()
def test_the_command_cuts_the_users_text_as_llama_cpp_does(model, adds_bos, tmp_path, capsys):
    words = {"<s>": 0} | {f"w{i}": i for i in range(1, 96)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if adds_bos:
        template = tokenizers.processors.TemplateProcessing
        tokenizer.post_processor = template("<s> $A", special_tokens=[("<s>", 0)])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")
    for part in (wrapped, model):
        part.save_pretrained(tmp_path)
    (text := tmp_path / "my text.txt").write_text(" ".join(list(words)[1:]), "utf-8-sig")
    flags = ["--text", str(text), "--context", "16", "--tokens", "40", "--noise-runs", "0"]
    flags += ["--recipes", "row,int4:group_size=32", "--json"]
    flags += ["--plot", str(tmp_path / "q.png")] * adds_bos
    assert main(["evaluate", str(tmp_path), *flags]) == 0
    printed = capsys.readouterr()
    answer = json.loads(printed.out)
    assert [(x["device"], x["tokens"]) for x in answer["table"]] == [
        ("h100", 30),
        ("mi300", 30),
    ] * 2
    assert f"the first 32 of the text's {95 + adds_bos} tokens" in printed.err
    assert (tmp_path / "q.png").exists() == adds_bos
    ids = torch.tensor([0, *range(1, 16), 0, *range(17, 32)] if adds_bos else range(1, 33))
    loss = model(ids.view(2, 16), labels=ids.view(2, 16)).loss
    assert answer["reference_perplexity"] == pytest.approx(math.exp(loss), 1e-5)


def test_the_command_refuses_what_it_can_before_it_runs(model, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    for flags, words in [
        (["--plot", str(tmp_path / "missing" / "q.png")], "there is no folder"),
        (["--plot", str(tmp_path / "q.pgn")], "did you mean"),
        (["--recipes", "rwo"], "did you mean row"),
        ([], "tokenizer"),
    ]:
        assert main(["evaluate", str(tmp_path), *flags]) == 2
        message = capsys.readouterr().err.strip()
        assert words in message and not message.endswith(":")


def kl_of(model, x, recipes=("none", "row")):
    return gl.evaluate(model, x, devices=["h100", "mi300"], recipes=recipes, noise_runs=0).table


def test_a_model_that_changes_its_input_in_place_gets_a_copy_each_time():
    layer, x = nn.Linear(64, 8), torch.arange(256.0).view(4, 64).sin()
    before, expected = x.clone(), kl_of(nn.Sequential(nn.SiLU(), layer), x).kl
    assert kl_of(nn.Sequential(nn.SiLU(inplace=True), layer), x).kl.equals(expected)
    assert x.equal(before)


def test_autocast_does_not_replace_a_recipe_and_tf32_by_a_flag_is_noted():
    model, x = nn.Linear(64, 8), torch.arange(256.0).view(4, 64).sin()
    expected = kl_of(model, x, ["none", "tf32", "fp16"])
    with torch.autocast("cpu"):
        assert kl_of(model, x, ["none", "tf32", "fp16"]).kl.equals(expected.kl)
    assert not expected.note.any()
    with precision_flags(tf32=True):
        assert kl_of(model, x, "none").note.str.contains("TF32").all()


class Buffered(nn.Linear):
    """It writes each output to one buffer. With a `memory`, the last output counts too."""

    def __init__(self, memory):
        super().__init__(64, 8)
        self.memory, self.out = memory, torch.zeros(1, 8)

    def forward(self, x):
        return self.out.copy_(super().forward(x) + self.memory * self.out)


def test_a_reused_output_is_copied_and_a_model_with_a_memory_is_refused():
    x = torch.arange(256.0).view(4, 64).sin()
    assert (kl_of(Buffered(0), x, "none").kl < 1e-10).all()
    with pytest.raises(gl.InputError, match="keeps state"):
        kl_of(Buffered(0.5), x)


def test_each_pass_gets_the_cache_as_it_was_given():
    class Cached(nn.Linear):
        def forward(self, x, cache):
            cache["inputs"].append(x)
            return super().forward(sum(cache["inputs"]))

    given = {"x": torch.arange(256.0).view(4, 64).sin(), "cache": {"inputs": []}}
    assert (kl_of(Cached(64, 8), given, "none").kl < 1e-10).all()
    assert given["cache"] == {"inputs": []}
