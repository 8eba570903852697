"""Write tests/data/checkpoints with each format's own tools, from a layer of SmolLM2-135M-Instruct.

    python tools/checkpoint_fixtures.py [--out FOLDER] [--whole]

It needs the test extra, nvidia-modelopt with accelerate, and llama.cpp's llama-quantize on PATH.
Each folder gets the writer's configuration, its tensors for one layer, and expected.npy: the
writer's own values for nine evenly spaced rows. `--whole` takes the whole layer, not a corner
of it; set GEMMLAB_CHECKPOINTS to the folder to test on that.
"""

import argparse
import copy
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import modelopt.torch.quantization as mtq
import numpy as np
import torch
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import hf_hub_download
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file, save_file
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import Float8WeightOnlyConfig, quantize_
from transformers import LlamaConfig, LlamaForCausalLM, TorchAoConfig

LAYER = "model.layers.0.mlp.down_proj"
COMPRESSED = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16_ASYM", "NVFP4", "MXFP4", "MXFP8")
MODELOPT = {
    "fp8": mtq.FP8_DEFAULT_CFG,
    "fp8_channel": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "fp8_block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "mxfp8": mtq.MXFP8_DEFAULT_CFG,
    "mxfp4": mtq.W4A8_MXFP4_FP8_CFG,
}
GGUF = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4")


def llama_around(weight: torch.Tensor) -> LlamaForCausalLM:
    """A model of one block, whose down projection is this weight."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32, hidden_size=weight.shape[0], intermediate_size=weight.shape[1],
        num_hidden_layers=1, num_attention_heads=2, architectures=["LlamaForCausalLM"],
    )  # fmt: skip
    model = LlamaForCausalLM(config).to(weight.dtype)
    model.get_submodule(LAYER).weight.data = weight.clone()
    return model


def save(folder: Path, tensors: dict, config: dict, values: torch.Tensor) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    own = {name: x.contiguous() for name, x in tensors.items() if name.startswith(LAYER)}
    save_file(own, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}) + "\n")
    rows = np.linspace(0, len(values) - 1, 9).astype(int)
    np.save(folder / "expected.npy", values.detach().float().numpy()[rows])


def write_compressed(folder: Path, weight: torch.Tensor, preset: str) -> None:
    model, scheme = llama_around(weight), ct.preset_name_to_scheme(preset, [LAYER])
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    layer, how, (rows, length) = model.get_submodule(LAYER), scheme.weights, weight.shape

    # The calibration that llm-compressor would do: each block's least and greatest value.
    shapes = {"tensor": (rows, length), "channel": (1, length), "block": how.block_structure}
    block = shapes.get(how.strategy) or (1, how.group_size)
    high, low = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
        for sign in (1, -1)
    )
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, how, global_scale=overall)
    for name, parameter in layer.named_parameters():
        if name.startswith("input"):
            parameter.data = torch.full(parameter.shape, float("scale" in name)).to(parameter.dtype)
        elif name in ("weight_scale", "weight_zero_point"):
            found = scale if name == "weight_scale" else zero
            parameter.data = found.reshape(parameter.shape).to(parameter.dtype)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = copy.deepcopy(model.state_dict())
    with tempfile.TemporaryDirectory() as scratch:
        model.config.save_pretrained(scratch)
        compressor.update_config(scratch)
        config = json.loads(Path(scratch, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    save(folder, tensors, config, layer.weight)


def write_modelopt(folder: Path, weight: torch.Tensor, recipe: dict) -> None:
    model = mtq.quantize(llama_around(weight), recipe, lambda m: m(torch.arange(32)[None]))
    with tempfile.TemporaryDirectory() as scratch:
        export_hf_checkpoint(model, export_dir=scratch)
        tensors = load_file(Path(scratch, "model.safetensors"))
        config = json.loads(Path(scratch, "config.json").read_text())["quantization_config"]
        save(folder, tensors, config, modelopt_values(tensors, config["quant_algo"], weight.shape))
        shutil.copy(Path(scratch, "hf_quant_config.json"), folder)


def modelopt_values(tensors: dict, algorithm: str, shape: torch.Size) -> torch.Tensor:
    """The exported tensors, as ModelOpt's own classes dequantise them."""
    codes, scale = tensors[f"{LAYER}.weight"], tensors[f"{LAYER}.weight_scale"]
    if algorithm == "NVFP4":
        options = {"double_scale": tensors[f"{LAYER}.weight_scale_2"], "block_sizes": {-1: 16}}
        kind = qtensor.NVFP4QTensor
    elif "MXFP4" in algorithm:
        kind, options, scale = qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}, scale.reshape(-1, 1)
    elif algorithm == "MXFP8":
        kind, options = qtensor.MXFP8QTensor, {}
    elif algorithm == "FP8_PB_WO":
        kind, options = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}
        scale = scale.squeeze()
    else:
        kind, options, scale = qtensor.FP8QTensor, {}, scale.reshape(-1, 1)
    return kind(shape, torch.float32, codes).dequantize(torch.float32, scale=scale, **options)


def write_torchao(folder: Path, weight: torch.Tensor) -> None:
    layer, recipe = llama_around(weight).get_submodule(LAYER), Float8WeightOnlyConfig()
    quantize_(layer, recipe)
    tensors, _ = flatten_tensor_state_dict({f"{LAYER}.weight": layer.weight})
    save(folder, tensors, TorchAoConfig(recipe).to_dict(), layer.weight.dequantize(torch.float32))


def write_gguf(path: Path, weight: torch.Tensor) -> None:
    """blk.N.ffn_down has the Nth type, and blk.0.ffn_down_exps stacks two experts in Q4_K."""
    values, kinds = weight.float().numpy(), [*GGUF, "IQ4_NL"]
    with tempfile.TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(Path(scratch, "f32.gguf"), "llama")
        writer.add_block_count(len(kinds))
        writer.add_context_length(32)
        writer.add_embedding_length(len(values))
        writer.add_feed_forward_length(values.shape[1])
        writer.add_head_count(2)
        writer.add_layer_norm_rms_eps(1e-5)
        for number in range(len(kinds)):
            writer.add_tensor(f"blk.{number}.ffn_down.weight", values)
        writer.add_tensor("blk.0.ffn_down_exps.weight", values.reshape(2, -1, values.shape[1]))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        command = ["llama-quantize"]
        for number, kind in enumerate(kinds):
            command += ["--tensor-type", rf"blk\.{number}\.ffn_down\.={kind.lower()}"]
        command += ["--tensor-type", "exps=q4_k", f"{scratch}/f32.gguf", str(path), "Q8_0"]
        subprocess.run(command, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("tests/data/checkpoints"))
    parser.add_argument("--whole", action="store_true")
    arguments = parser.parse_args()
    model = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    whole = model["model.layers.10.mlp.down_proj.weight"]

    def corner(rows: int, length: int) -> torch.Tensor:
        return whole if arguments.whole else whole[:rows, :length].contiguous()

    for preset in COMPRESSED:
        weight = corner(144, 160) if "BLOCK" in preset else corner(32, 256)
        write_compressed(arguments.out / f"compressed_{preset.lower()}", weight, preset)
    for name, recipe in MODELOPT.items():
        weight = corner(256, 256)[:512] if "block" in name else corner(32, 256)
        write_modelopt(arguments.out / f"modelopt_{name}", weight, recipe)
    write_torchao(arguments.out / "torchao_fp8", corner(32, 256))
    write_gguf(arguments.out / "llama_cpp.gguf", corner(8, 512))


if __name__ == "__main__":
    main()
