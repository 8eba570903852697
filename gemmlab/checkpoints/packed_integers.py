"""Integers packed into 32-bit words: GPTQ, AWQ and compressed-tensors' pack-quantized."""

from typing import Any

import numpy as np

from gemmlab.checkpoints.configs import Config, weight_schemes
from gemmlab.errors import InputError, warn
from gemmlab.quant.codecs.common import Stored
from gemmlab.quant.codecs.hub import add_ones, gptq_zeros
from gemmlab.quant.packing import unpack
from gemmlab.quant.quantized import Quantized

PARTS = (
    "qweight", "qzeros", "scales", "g_idx",
    "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape",
)  # fmt: skip


def decode(
    config: Config, parts: dict[str, Any], gptq_version: int | None, wrap_zeros: bool | None
) -> Quantized:
    """The weight that a layer's tensors hold. Those that it takes are removed from `parts`."""
    tensors = {name: parts.pop(name) for name in PARTS if name in parts}
    if config["quant_method"] not in ("gptq", "awq"):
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
    if version == 1 and _is_from_gptqmodel(config):
        if wrap_zeros is not None:
            warn("wrap_zeros is not used: GPTQModel wrote this checkpoint, and has one reading")
        stored = Stored(tensors)
        tensors["qzeros"] = add_ones(stored.integers("qzeros", 4), gptq_zeros(stored)[0])
        version, wrap_zeros = 2, None
    weight = unpack(tensors, f"gptq_v{version}", **sizes, wrap_zeros=wrap_zeros)
    if config.get("sym") and weight.zero_point is not None and not config.get("dynamic"):
        warn(
            "the checkpoint says sym, but this layer's zero points are not the middle code: they "
            "are used as stored, although a kernel for symmetric weights would ignore them"
        )
    return weight


def _is_from_gptqmodel(config: Config) -> bool:
    """It signs as "gptqmodel:VERSION", alone or in a list."""
    meta = config.get("meta")
    return isinstance(meta, dict) and "gptqmodel:" in str(meta.get("quantizer")).lower()


def _gptq_version(config: Config, tensors: dict[str, Any]) -> int:
    """As stated, or else 1, as its readers assume. The zero points must not contradict it."""
    stated = "marlin" if config.get("is_marlin_format") else config.get("format")
    if stated not in (None, "gptq", "gptq_v2"):
        raise InputError(f"its GPTQ format is {stated!r}; gptq and gptq_v2 are supported")
    bits, zeros = gptq_zeros(Stored(tensors))
    middle, stored = 1 << (bits - 1), np.unique(zeros).tolist()
    # A symmetric layer's zero points all mean the middle code, which version 1 stores less one.
    by_zeros = {(middle - 1,): 1, (middle,): 2}.get(tuple(stored))
    version = 2 if stated == "gptq_v2" else 1
    if (config.get("sym") or stated is None) and by_zeros not in (None, version):
        says = f"says GPTQ version {version}" if stated else "states no GPTQ version, which means 1"
        raise InputError(
            f"it {says}, but its stored zero points are all {stored[0]}, as in version {by_zeros}. "
            "The versions' zero points differ by one: pass gptq_version=1 (AutoGPTQ's) or 2"
        )
    return version


def _decode_compressed(config: Config, tensors: dict[str, Any]) -> Quantized:
    """Decode by each scheme of the configuration that this layer's shapes fit. They must agree."""
    readings, faults = {}, []
    ordered = "weight_g_idx" in tensors and bool((tensors["weight_g_idx"] >= 0).any())
    for scheme in weight_schemes(config):
        try:
            if scheme.get("type", "int") != "int" or scheme.get("strategy") == "block":
                raise InputError(
                    f"{scheme.get('strategy')} {scheme.get('type')} weights are not supported "
                    "in 32-bit words"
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
