"""The public loader."""

import os
from pathlib import Path
from typing import Any

import torch

from gemmlab.checkpoints import configs
from gemmlab.checkpoints.gguf import load_gguf_layer
from gemmlab.checkpoints.names import find_layer
from gemmlab.checkpoints.shards import folder_of, locate_tensors, read_tensor
from gemmlab.errors import InputError, prefixed, warn
from gemmlab.quant.quantized import Quantized


def load_quantized(
    path: str | os.PathLike[str],
    layer: str,
    *,
    gptq_version: int | None = None,
    wrap_zeros: bool | None = None,
) -> Quantized:
    """One layer's weight from a quantised checkpoint. No other layer's data is read.

    A warning names the layer's other tensors, such as a bias, which are not loaded.

    Parameters
    ----------
    path : str or path
        A GPTQ, AWQ or compressed-tensors folder with its configuration, one of its .safetensors
        files, or a .gguf file.
    layer : str
        A full name, or an ending that only one layer has.
    gptq_version : {1, 2}, optional
        By default the configuration tells. The error says when it does not.
    wrap_zeros : bool, optional
        For GPTQ version 1, whose stored zero points are one too low: whether the largest means 0
        (True) or 2**bits (False). It is needed only if that value occurs.

    Returns
    -------
    Quantized
        int4 or int8, of the shape (out, in).
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a folder or a .gguf file, not {path!r}")
    place = Path(path).expanduser()
    if gptq_version not in (None, 1, 2):
        raise InputError(f"gptq_version is 1 or 2, not {gptq_version!r}")
    for_gptq: dict[str, Any] = {"gptq_version": gptq_version, "wrap_zeros": wrap_zeros}
    with prefixed(f"cannot load {place}"):
        if not place.exists():
            raise InputError("there is no such file or folder")
        if place.is_file() and place.suffix.lower() == ".gguf":
            _warn_if_given("GGUF", for_gptq)
            return load_gguf_layer(place, str(layer))
        if place.is_file() and place.suffix.lower() != ".safetensors":
            raise InputError("a checkpoint is a folder of .safetensors files, or a .gguf file")
        if (
            place.is_dir()
            and not any(place.glob("*.safetensors*"))
            and (inside := sorted(place.glob("*.gguf")))
        ):
            raise InputError(f"name one of its files, such as {inside[0]}")
        return _load_from_shards(place, layer, for_gptq)


def _load_from_shards(place: Path, layer: str, for_gptq: dict[str, Any]) -> Quantized:
    config = configs.read_config(folder_of(place))
    tensors = {name.rpartition(".")[2]: x for name, x in layer_tensors(place, layer).items()}
    parts = {name: x for name, x in tensors.items() if name in configs.WEIGHT_PARTS}
    weight = configs.decode(config, parts, **for_gptq)
    if config["quant_method"] != "gptq":
        _warn_if_given(config["quant_method"], for_gptq)
    if others := [name for name in tensors if name not in parts]:
        warn(f"only the weight of {layer} is loaded, and not its {', '.join(others)}")
    return weight


def _warn_if_given(method: str, for_gptq: dict[str, Any]) -> None:
    for name, value in for_gptq.items():
        if value is not None:
            warn(f"{name} is not used: it is for GPTQ, and this checkpoint is {method}")


def layer_tensors(place: Path, layer: str) -> dict[str, torch.Tensor]:
    """The tensors of one quantised layer of a safetensors checkpoint, by their full names."""
    config = configs.read_config(folder_of(place))
    files = locate_tensors(place)
    owners = {name: name.rpartition(".") for name in files}
    marker = configs.METHODS[config["quant_method"]]
    quantised = [owner for owner, _, part in owners.values() if part == marker]
    plain = {owner for owner, _, part in owners.values() if part == "weight"}.difference(quantised)
    chosen = find_layer(layer, quantised, plain)
    return {name: read_tensor(name, files[name]) for name in files if owners[name][0] == chosen}
