import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gemmlab as gl
from gemmlab.cli import main

from projects import arguments, pdf_text
from support import assert_same_bits

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((3, 5)), RNG.standard_normal((4, 5))
SQUARE = RNG.standard_normal((5, 5))


def load(tmp_path, operands=None, **arrays):
    np.savez(tmp_path / "layer.npz", **arrays)
    return gl.studies.load_layer(tmp_path / "layer.npz", operands=operands)


@pytest.mark.parametrize(
    ("arrays", "operands"),
    [
        ({"x": X, "w": W, "bias": W[:, 0]}, None),
        ({"Weight": W, "input": X[None]}, None),
        ({"A": X, "B": W.T}, None),
        ({"down_proj.weight": W, "x": X}, None),
        ({"weight": W, "x_in": X}, None),
        ({"w": W, "h": X}, None),
        ({"fc": W, "hiddenStates": X}, None),
        ({"input_proj.weight": W, "input_proj.input": X}, None),
        ({"W1": W, "y": X @ W.T, "x0": X}, None),
        ({"c_proj.weight": W.T, "x": X}, None),
        ({"second": W.T, "first": X}, None),
        ({"p": X, "q": W.T, "r": SQUARE}, {"a": "p", "b": "q"}),
    ],
)
def test_operands_by_name_by_shape_or_by_choice(tmp_path, arrays, operands):
    layer = load(tmp_path, operands, **arrays)
    assert_same_bits(layer.a, X)
    assert_same_bits(layer.b, W.T)


def test_a_guess_from_the_order_alone_is_said_to_be_one(tmp_path):
    with pytest.warns(RuntimeWarning, match="second is only guessed to be the weight.*--operands"):
        layer = load(tmp_path, first=X, second=W)
    assert_same_bits(layer.a, X)


def test_the_files_names_count_for_more_than_their_order(tmp_path):
    np.save(tmp_path / "w.npy", W)
    np.save(tmp_path / "hidden.npy", X)
    assert_same_bits(gl.studies.load_layer([tmp_path / "w.npy", tmp_path / "hidden.npy"]).a, X)


def test_a_layer_says_what_it_leaves_out(tmp_path):
    layer = load(tmp_path, x=X, w=W, bias=W[:, 0], note="step 3")
    assert layer.description.endswith("leaving out bias (4,), note (text)")
    weight = gl.quantize(np.ones((4, 8), np.float32), "int8")
    with pytest.warns(RuntimeWarning, match="x has 5 features and the weight takes 8"):
        assert "5 features" in gl.studies.stored_layer(weight, tmp_path / "layer.npz").description
    with pytest.warns(RuntimeWarning, match="operands is not used"):
        gl.studies.stored_layer(weight, operands={"x": "x", "w": "w"})


def test_a_report_says_which_tensors_it_takes(project, capsys, in_process):
    (project / "notebooks/tensors.ipynb").write_text((project / "notebooks/mine.ipynb").read_text())
    np.savez(project / "l.npz", x=X, w=W, bias=W[:, 0])
    assert main(arguments(project, f"--tensors={project}/l.npz")) == 0
    assert "took x (3, 5) as x, w (4, 5) as w; left bias (4,)" in capsys.readouterr().out


def save_linear(tmp_path, weight="w", bias="bias"):
    """Small integers, so that every correct kernel returns the exact output."""
    x, w, b = (np.rint(2 * values).astype(np.float16) for values in (X, W, W[:, 0] + 5))
    np.savez(tmp_path / "dump.npz", **{weight: w, "x": x, bias: b, "y": x @ w.T + b, "ids": [1]})
    return str(tmp_path / "dump.npz")


@pytest.mark.parametrize(("weight", "bias"), [("W", "b"), ("fc.weight", "fc.bias")])
def test_diagnose_takes_the_bias_that_goes_with_the_weight(tmp_path, capsys, weight, bias):
    assert main(["diagnose", save_linear(tmp_path, weight, bias), "--devices=t4", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["table"][0]["matching_share"] == 1
    assert f"{bias} (4,) as bias, y (3, 4) as output; left ids (1,)" in printed.err


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("compare --devices=t4", "bias (4,) as bias; left y (3, 4), ids (1,)"),
        ("explain --device=t4 --operands=output=y", "left y (3, 4), ids (1,)"),
        ("tolerance --devices=t4 --seeds=5 --inputs=Gaussian", "--inputs is not used"),
    ],
)
def test_a_command_names_what_it_does_not_use(tmp_path, capsys, command, line):
    assert main([*command.split(), save_linear(tmp_path), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["summary"] and line in printed.err


def test_a_repeated_flag_says_which_value_counts(tmp_path):
    with pytest.warns(RuntimeWarning, match="--devices is given twice: t4 is used, and v100 is"):
        assert main(["compare", save_linear(tmp_path), "--devices=v100", "--devices=t4"]) == 0


@pytest.mark.parametrize(
    "command",
    [
        "tolerance --devices=t4 --seeds=5 --shape=1,024x16",
        "tolerance --devices=t4 --seeds=5 --shape=8x16,384",
        "explain --device=t4 --element=1,002 dump.npz",
    ],
)
def test_a_flag_does_not_split_a_number_at_its_thousands(capsys, command):
    assert main(command.split()) == 2
    assert "thousands separators" in capsys.readouterr().err


def test_beside_a_checkpoint_a_named_weight_is_not_taken_for_the_activations(tmp_path, capsys):
    weight = gl.quantize(torch.ones(8, 32).half(), "int4", group_size=32)
    packed = {f"fc.{name}": x for name, x in gl.pack(weight, "awq").items()}
    save_file(packed, tmp_path / "model.safetensors")
    (tmp_path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32}')
    np.savez(tmp_path / "l.npz", h=np.ones((2, 32), np.float16), q=np.ones((8, 32), np.float16))
    command = ["compare", f"{tmp_path}/l.npz", f"--checkpoint={tmp_path}", "--layer=fc"]
    assert main([*command, "--devices=adreno", "--operands=w=q,x=h"]) == 0
    assert "took h (2, 32) as x; left q (8, 32); w is fc" in capsys.readouterr().err


def test_extract_keeps_a_file_that_it_did_not_write(tmp_path, capsys):
    save_file({"mine": torch.ones(2)}, file := tmp_path / "model.safetensors")
    before = file.read_bytes()
    assert main(["extract", str(tmp_path), "--layer=fc", f"--out={file}"]) == 2
    assert "is not from gemmlab extract" in capsys.readouterr().err and file.read_bytes() == before


def test_one_token_is_a_real_activation(tmp_path):
    assert_same_bits(load(tmp_path, x=X[0], w=W).a, X[:1])


def test_two_npy_files_and_weights_alone(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "w.npy", W)
    assert gl.studies.load_layer([tmp_path / "x.npy", tmp_path / "w.npy"]).shape == (3, 5, 4)
    alone = gl.studies.load_layer(tmp_path / "w.npy")
    assert_same_bits(alone.b, W.T)
    assert "synthetic Gaussian activations" in alone.description


@pytest.mark.parametrize(
    ("arrays", "operands", "message"),
    [
        ({"p": X, "q": SQUARE}, None, r"cannot tell.*p \(3, 5\), q \(5, 5\)"),
        ({"x": X, "w": W.T}, None, "5 and 4 differ; if it is transposed, pass --operands x=x,b=w"),
        ({"x": X, "w": W * np.nan}, None, "20 NaN or infinite"),
        ({"activations": X}, None, "cannot tell"),
        ({"weight": X, "h": W.T}, None, "cannot tell.*--operands"),
        ({"x": X, "up.weight": W, "gate.weight": W}, None, "cannot tell.*--operands"),
        ({"x": X.astype(complex), "w": W}, None, "x is of the type complex128"),
        ({"x": X, "w": W}, {"x": "x", "X": "w", "w": "w"}, "repeats a role"),
        ({"x": X, "w": W * 0}, None, "all zeros"),
        ({"x": X, "w": W.astype(int)}, None, "floating point"),
        ({"x": X[:0], "w": W}, None, "not empty"),
        ({"x": X, "weight": W}, {"x": "x", "w": "wieght"}, "did you mean weight"),
        ({"x": X, "w": W}, {"x": "x"}, "x=NAME,w=NAME"),
    ],
)
def test_nothing_is_guessed(tmp_path, arrays, operands, message):
    with pytest.raises(gl.InputError, match=message):
        load(tmp_path, operands, **arrays)


@pytest.mark.network
def test_a_distilgpt2_layer_goes_from_the_hub_to_a_report(
    distilgpt2, tmp_path, capsys, in_process, small_cases, no_rendering
):
    import transformers

    file = tmp_path / "layer.safetensors"
    command = ["extract", distilgpt2, "--out", str(file), "--layer"]
    assert main([*command, "transformer.h.0.mlp.cproj"]) == 2
    assert "did you mean transformer.h.0.mlp.c_proj" in capsys.readouterr().err
    with pytest.MonkeyPatch.context() as patch:  # a model that takes four tokens
        load_tokenizer = partial(transformers.AutoTokenizer.from_pretrained, model_max_length=4)
        patch.setattr(transformers.AutoTokenizer, "from_pretrained", load_tokenizer)
        with pytest.warns(RuntimeWarning, match="has 6 tokens, and the model takes 4"):
            assert main([*command, "h.1.mlp.c_proj", "--text", "Two and two make four."]) == 0
    with pytest.warns(RuntimeWarning, match=r"earlier extraction \(.*h.1.mlp.c_proj\)"):
        assert main([*command, "h.0.mlp.c_proj", "--text", "Two and two make four."]) == 0

    model = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2).eval()
    mlp, outputs = model.transformer.h[0].mlp, []
    mlp.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(distilgpt2)
    with torch.no_grad():
        model(**tokenizer("Two and two make four.", return_tensors="pt"))
        saved = gl.load_tensors(file)
        product = saved["x"] @ saved["w"].T + mlp.c_proj.bias
    torch.testing.assert_close(product, outputs[0], atol=1e-3, rtol=1e-4)

    packed = gl.pack(gl.quantize(saved["w"].half(), "int4", group_size=128), "awq")
    (tmp_path / "awq").mkdir()
    save_file({f"h.0.c_proj.{k}": v for k, v in packed.items()}, tmp_path / "awq/model.safetensors")
    (tmp_path / "awq/quant_config.json").write_text('{"w_bit": 4, "q_group_size": 128}')
    options = ["--preset=quick", "--study=tensors", f"--tensors={file}", f"--out={tmp_path}"]
    (tmp_path / "p.yaml").write_text("{sample_work: 1e6, length: 64, seeds: 0, sum_lengths: 64}")
    options += [f"--params={tmp_path}/p.yaml", f"--checkpoint={tmp_path}/awq", "--layer=c_proj"]
    assert main(["report", "--device=mi300", *options]) == 0
    text = " ".join(pdf_text(tmp_path / "mi300"))
    assert "6×3072×768" in text and "layer.safetensors" in text
    assert "layer int4" in text and "768×3072 int4 weights" in text


def test_a_sample_holds_the_row_and_the_column_that_make_most_of_the_output(tmp_path):
    x, w = np.random.default_rng(0).standard_normal((2, 1024, 512))
    x[700] *= 1000
    w[300] = x[700] / 1000
    np.savez(tmp_path / "layer.npz", x=x, w=w * np.where(np.arange(1024) == 300, 3, 1)[:, None])
    layer = gl.studies.load_layer(tmp_path / "layer.npz", sample_work=512 * 256)
    assert layer.outputs == "16×16 sample"
    assert (layer.a @ layer.b).max() == pytest.approx(3 * x[700] @ w[300])
