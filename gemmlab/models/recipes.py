"""The ways in which a linear layer can be quantised and run."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gemmlab.devices.device import Device
from gemmlab.errors import InputError, RefusedError, choose, prefixed
from gemmlab.quant.quantize import quantize
from gemmlab.quant.quantized import Quantized
from gemmlab.quant.recipes import RECIPES

FP8 = "fp8"  # stands for the device's own e4m3
NONE = "none"


class Coding(NamedTuple):
    """The format and the granularity that `quantize` gets."""

    format: str
    granularity: str | None = None


class Kind(NamedTuple):
    """How the activations and the weight are quantised, and which options that takes."""

    activations: Coding | None
    weight: Coding | None
    options: tuple[str, ...] = ()


_AMAX = ("target", "margin", "power_of_two")
_FP8 = (*_AMAX, "use_fast_accum")
_MX = (*_AMAX, "scale_rule")
_NVFP4 = ("target", "margin", "two_level")
_INTEGER = ("group_size", "symmetric")

KINDS = {
    "tensor": Kind(Coding(FP8, "tensor"), Coding(FP8, "tensor"), _FP8),
    "row": Kind(Coding(FP8, "row"), Coding(FP8, "row"), _FP8),
    "1x128": Kind(Coding(FP8, "1x128"), Coding(FP8, "1x128"), _AMAX),
    "128x128": Kind(Coding(FP8, "1x128"), Coding(FP8, "128x128"), _AMAX),
    "mxfp8": Kind(Coding(FP8, "mx"), Coding(FP8, "mx"), _MX),
    "mxfp4": Kind(Coding("mxfp4"), Coding("mxfp4"), _MX),
    "nvfp4": Kind(Coding("nvfp4"), Coding("nvfp4"), _NVFP4),
    "w8a8": Kind(Coding("int8", "row"), Coding("int8", "row")),
    "int8": Kind(None, Coding("int8", "row"), _INTEGER),
    "int4": Kind(None, Coding("int4", "row"), _INTEGER),
    "fp8_weights": Kind(None, Coding(FP8, "row"), _AMAX),
    "mxfp4_weights": Kind(None, Coding("mxfp4"), _MX),
    "nvfp4_weights": Kind(None, Coding("nvfp4"), _NVFP4),
    # These only cast both operands.
    "bf16": Kind(None, None),
    "fp16": Kind(None, None),
    "tf32": Kind(None, None),
}


@dataclass(frozen=True)
class LayerRecipe:
    name: str
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    def __str__(self) -> str:
        return ":".join([self.name, *(f"{key}={value}" for key, value in self.options)])

    def quantised(self, x: torch.Tensor, coding: Coding, device: Device) -> Quantized:
        """A matrix whose rows run along K."""
        options = {key: value for key, value in self.options if key != "use_fast_accum"}
        if self.name == "w8a8":
            options["scale_dtype"] = "float32"
        fmt = device.fp8_formats[0] if coding.format == FP8 else coding.format
        granularity = None if "group_size" in options else coding.granularity
        return quantize(x, fmt, granularity=granularity, **options)

    def check(self, device: Device) -> None:
        """Raise at once if the device lacks this recipe, or an option is wrong."""
        if self.name in RECIPES and self.name not in device.recipes:
            weights = f"{self.name}_weights" if "fp4" in self.name else "fp8_weights"
            lacking = [name for name in RECIPES if name not in device.recipes]
            own_kernel = ""
            if self.name in Device(device.profile, has_library=False).recipes:
                own_kernel = f", or gl.device({device.name!r}, library=False) for your own kernel"
            raise RefusedError(
                f"{device.name} has no {self.name} product: use {weights} to quantise the weights "
                f"alone{own_kernel}. Choose from {', '.join(n for n in KINDS if n not in lacking)}"
            )
        if self.kind.weight:
            size = dict(self.options).get("group_size")
            length = size if isinstance(size, int) and 0 < size < 1 << 20 else 128
            with prefixed(f"the recipe {self} on {device.name}"):
                self.quantised(torch.ones(1, length, device="cpu"), self.kind.weight, device)


def read_recipe(text: object) -> LayerRecipe | None:
    """From a name and its options, as in "int4:group_size=64". None leaves a layer as it is."""
    if text is None or isinstance(text, LayerRecipe):
        return text
    if not isinstance(text, str):
        raise InputError(f"a recipe is text, not {text!r}. Choose from {', '.join(KINDS)}")
    name, *settings = text.replace("×", "x").split(":")
    name = choose("recipe", name, [*KINDS, NONE])
    valid = KINDS[name].options if name in KINDS else ()
    if settings and not valid:
        raise InputError(f"the recipe {name} takes no options, and {text!r} has some")
    options = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        if (key := choose(f"{name} option", key, valid)) in options or not value.strip():
            raise InputError(f"{text!r} must give {key} one value, as in int4:group_size=64")
        options[key] = value.strip()
        with suppress(ValueError):  # it stays a word
            options[key] = json.loads(value.lower())
    return None if name == NONE else LayerRecipe(name, tuple(options.items()))
