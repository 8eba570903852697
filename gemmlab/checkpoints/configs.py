"""From a checkpoint's configuration to a layout. What the files do not say is not guessed."""

from pathlib import Path
from typing import Any

import numpy as np

from gemmlab.checkpoints.shards import read_object
from gemmlab.errors import InputError, warn
from gemmlab.quant.codecs.common import Stored
from gemmlab.quant.codecs.hub import gptq_zeros
from gemmlab.quant.packing import unpack
from gemmlab.quant.quantized import Quantized

Config = dict[str, Any]

# Each method, and the tensor that marks a quantised layer.
METHODS = {"gptq": "qweight", "awq": "qweight", "compressed-tensors": "weight_packed"}
# The tensors that make up a weight, under any of the methods.
WEIGHT_PARTS = (
    "qweight", "qzeros", "scales", "g_idx",
    "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape",
)  # fmt: skip
_OLDER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "checkpoint_format": "format"}
_AWQ_VERSIONS = ("gemm", "gemv", "gemv_fast", "marlin", "exllama", "ipex", "llm-awq")
_MUST_AGREE = ("quant_method", "bits", "group_size", "format", "sym", "desc_act")


def read_config(folder: Path) -> Config:
    """config.json's quantization_config, together with the quantiser's own file."""
    parts = []
    if (folder / "config.json").is_file():
        model = read_object(folder / "config.json")
        text = model["text_config"] if isinstance(model.get("text_config"), dict) else {}
        found = model.get("quantization_config") or text.get("quantization_config")
        parts.append(found or model.get("compression_config"))
    for name, method in [("quantize_config.json", "gptq"), ("quant_config.json", "awq")]:
        if (folder / name).is_file():
            named = {} if any(parts) else {"quant_method": method}
            parts.append(named | read_object(folder / name))
    config: Config = {}
    for part in (part for part in parts if isinstance(part, dict)):
        for key, value in part.items():
            value = value.strip().lower() if isinstance(value, str) else value
            key = _OLDER_NAMES.get(key, key)
            if key == "version" and value in _AWQ_VERSIONS:
                key = "format"
            if value is None:
                continue
            if key in _MUST_AGREE and config.get(key, value) != value:
                raise InputError(
                    f"its configuration files give {key} as {config[key]!r} and {value!r}"
                )
            config[key] = value
    if not config:
        raise InputError(
            "it has no config.json with a quantization_config, and no quantize_config.json"
        )
    method = str(config.get("quant_method", "not given")).replace("_", "-")
    if method not in METHODS:
        raise InputError(f"its quant_method is {method!r}; {', '.join(METHODS)} are supported")
    layout = config.get("format")
    if method == "compressed-tensors" and layout not in ("pack-quantized", "mixed-precision"):
        raise InputError(f"its format is {layout!r}; pack-quantized is supported")
    return config | {"quant_method": method}


def decode(
    config: Config, tensors: dict[str, Any], gptq_version: int | None, wrap_zeros: bool | None
) -> Quantized:
    if config["quant_method"] == "compressed-tensors":
        return _decode_compressed(config, tensors)
    # GPTQModel's `dynamic` overrides these for some layers, whose shapes then tell.
    sizes = (
        {} if config.get("dynamic") else {key: config.get(key) for key in ("bits", "group_size")}
    )
    if config["quant_method"] == "awq":
        variant = config.get("format", config.get("version", "gemm"))
        if variant != "gemm":
            raise InputError(f"its AWQ version is {variant!r}; gemm is supported")
        return unpack(tensors, "awq", **sizes)
    if config.get("desc_act") and "g_idx" not in tensors and config.get("group_size") != -1:
        raise InputError("it says desc_act, but this layer has no g_idx")
    version = gptq_version or _gptq_version(config, tensors)
    weight = unpack(tensors, f"gptq_v{version}", **sizes, wrap_zeros=wrap_zeros)
    if config.get("sym") and weight.zero_point is not None and not config.get("dynamic"):
        warn(
            "the checkpoint says sym, but this layer's zero points are not the middle code: they "
            "are used as stored, although a kernel for symmetric weights would ignore them"
        )
    return weight


def _gptq_version(config: Config, tensors: dict[str, Any]) -> int:
    stated = "marlin" if config.get("is_marlin_format") else config.get("format")
    if stated not in (None, "gptq", "gptq_v2"):
        raise InputError(f"its GPTQ format is {stated!r}; gptq and gptq_v2 are supported")
    bits, zeros = gptq_zeros(Stored(tensors))
    middle, stored = 1 << (bits - 1), np.unique(zeros).tolist()
    # A symmetric layer's zero points all mean the middle code, which version 1 stores less one.
    by_zeros = {(middle - 1,): 1, (middle,): 2}.get(tuple(stored))
    version = {"gptq": 1, "gptq_v2": 2}.get(str(stated))
    if version is None or (config.get("sym") and by_zeros not in (None, version)):
        says = f"says GPTQ version {version}" if version else "does not say its GPTQ version"
        if by_zeros:
            says += f"; its stored zero points are all {stored[0]}, as in version {by_zeros}"
        raise InputError(
            f"it {says}. The versions' zero points differ by one: pass gptq_version=1 "
            "(AutoGPTQ's) or 2"
        )
    return version


def _decode_compressed(config: Config, tensors: dict[str, Any]) -> Quantized:
    """Decode by each scheme of the configuration that this layer's shapes fit. They must agree."""
    groups = config.get("config_groups")
    listed = groups.values() if isinstance(groups, dict) else ()
    schemes = (group.get("weights") for group in listed if isinstance(group, dict))
    readings, faults = {}, []
    if config.get("transform_config"):
        warn("the checkpoint has a transform_config: its weights may expect rotated activations")
    ordered = "weight_g_idx" in tensors and bool((tensors["weight_g_idx"] >= 0).any())
    for scheme in (scheme for scheme in schemes if isinstance(scheme, dict)):
        try:
            if scheme.get("type", "int") != "int" or scheme.get("strategy") == "block":
                raise InputError(
                    f"{scheme.get('strategy')} {scheme.get('type')} weights are not supported"
                )
            if scheme.get("symmetric") is False and "weight_zero_point" not in tensors:
                raise InputError(
                    "its weights are asymmetric, but this layer has no weight_zero_point"
                )
            if scheme.get("actorder") in ("group", "dynamic", True) and not ordered:
                raise InputError("its groups follow actorder, but this layer has no weight_g_idx")
            sizes: Config = {
                "bits": scheme.get("num_bits"),
                "group_size": scheme.get("group_size") or -1,
            }
            readings[tuple(sizes.values())] = unpack(tensors, "compressed_tensors", **sizes)
        except InputError as error:
            faults.append(error)
    distinct = {(weight.format, weight.block): weight for weight in readings.values()}
    if len(distinct) == 1:
        return next(iter(distinct.values()))
    if distinct:
        raise InputError(f"this layer fits several schemes (bits, group size): {list(readings)}")
    raise faults[0] if faults else InputError("its config_groups describe no weights")
