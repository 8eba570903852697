"""A user's product, which each device runs in its own formats."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gemmlab.analysis.rows import AnyDevice, own_format
from gemmlab.devices import registry
from gemmlab.errors import InputError, choose, warn
from gemmlab.formats.cast import cast
from gemmlab.formats.records import E2M1, E4M3, FLOAT32, get_format
from gemmlab.formats.rounding import round_array
from gemmlab.formats.tensors import read_values, require_dense, type_name
from gemmlab.metrics.closeness import same_values
from gemmlab.ops.dequant import dequant_problem
from gemmlab.ops.gemm import library_problem
from gemmlab.ops.operands import format_pair
from gemmlab.ops.options import Options
from gemmlab.ops.reference import ProductReference
from gemmlab.ops.scaled import scaled_problem
from gemmlab.ops.shapes import lower, lower_addend
from gemmlab.ops.unused import check_result_scale, read_schedule
from gemmlab.program.operand import Operand
from gemmlab.program.problem import Problem
from gemmlab.program.quantised import Scaled
from gemmlab.program.schedule import in_effect
from gemmlab.quant.integer_weight import INTEGER_BITS
from gemmlab.quant.quantize import quantize
from gemmlab.quant.quantized import Quantized
from gemmlab.quant.recipes import RECIPES

OPERATORS = ("matmul", "addmm", "baddbmm", "linear", "scaled_mm", "dequant_matmul")

_SHARED = ("dtype", "out_dtype", "schedule")
_LIBRARY = (*_SHARED, "alpha", "activation", "fused", "accumulate", "mode")
_SCALED = (*_SHARED, "bias", "scale_result", "use_fast_accum")
_DEQUANT = (*_SHARED, "bias", "activation", "order", "accumulate")
_KEYWORDS = {
    "matmul": _LIBRARY,
    "addmm": (*_LIBRARY, "c", "beta"),
    "baddbmm": (*_LIBRARY, "c", "beta"),
    "linear": (*_LIBRARY, "bias"),
    "scaled_mm": (*_SCALED, "scale_a", "scale_b"),
    "dequant_matmul": _DEQUANT,
}
_FP8_QUANTISER = ("target", "margin", "power_of_two", "scale_rule")
_INTEGER_QUANTISER = ("group_size", "symmetric")
_FP4_RECIPES = ("mxfp4", "nvfp4")
_NEAR_A_TIE = 2.0**-21  # binades: five or six roundings in float32


@dataclass(frozen=True)
class Computation:
    """`kind` is the operator that runs. With `is_linear`, b is a weight of shape (out, in).

    With a `recipe`, a and b are unquantised, and each device quantises them for itself.
    """

    kind: str
    a: Any
    b: Any
    is_linear: bool
    recipe: str | None
    options: Mapping[str, Any]
    has_out_dtype: bool = False  # whether the caller gave one

    @classmethod
    def of(
        cls, a: object, b: object, op: str | Callable[..., Any] | None, options: Mapping[str, Any]
    ) -> "Computation":
        options = {key: value for key, value in options.items() if value is not None}
        for role, given in {"a": a, "b": b, **options}.items():
            if isinstance(given, torch.Tensor):
                require_dense(given, role)
        if "device" in options:
            raise InputError("this call takes devices=, with one device or a list, and no device=")
        recipe = options.pop("recipe", None)
        is_fp8 = str(options.get("dtype")).lower() == "fp8"
        options |= {"dtype": E4M3} if is_fp8 else {}
        name = _implied(a, b, options, recipe) if op is None else _operator(op)
        if is_fp8:
            recipe = recipe or ("tensor" if not _is_quantised(a) else None)
        if recipe is None and not _is_quantised(b) and not {"scale_a", "scale_b"} & options.keys():
            recipe = {"scaled_mm": "tensor", "dequant_matmul": "int4"}.get(name)

        kind, valid = name, _KEYWORDS[name]
        if recipe is not None:
            recipe = _read_recipe(recipe)
            kind = "dequant_matmul" if recipe in INTEGER_BITS else "scaled_mm"
            if name not in ("matmul", "linear", kind):
                raise InputError(
                    f"the recipe {recipe} goes with matmul, linear or {kind}, not {name}"
                )
            if _is_quantised(a) or _is_quantised(b):
                raise InputError("recipe quantises the operands, and these are quantised already")
            valid = (*_SCALED, *_FP8_QUANTISER)
            valid = (*_DEQUANT, *_INTEGER_QUANTISER) if recipe in INTEGER_BITS else valid
        elif name in ("matmul", "linear") and _implied(a, b, options, None) in OPERATORS[-2:]:
            kind = _implied(a, b, options, None)
            valid = _KEYWORDS[kind]
        options = {choose(f"{kind} option", key, valid): value for key, value in options.items()}
        has_out_dtype = "out_dtype" in options
        if kind == "scaled_mm":
            options.setdefault("out_dtype", "bfloat16")
        if "schedule" in options:
            options["schedule"] = in_effect(read_schedule(options["schedule"]))
        return cls(kind, a, b, name in ("linear", "dequant_matmul"), recipe, options, has_out_dtype)

    def name_unused(self) -> None:
        """Warn of the options that cannot change the result, once the output's type is settled."""
        if self.kind != "scaled_mm":
            return
        check_result_scale(self.options.get("scale_result"), get_format(self.options["out_dtype"]))
        if self.recipe in _FP4_RECIPES and {*format_pair(self.options.get("dtype"))} - {None, E2M1}:
            warn(f"dtype is not used: the recipe {self.recipe} quantises to {E2M1.name}")

    def varied(self, **options: Any) -> "Computation":
        return replace(self, options={**self.options, **options})

    def problem(self, device: AnyDevice) -> Problem:
        """What this device is asked to compute. A scaled product's rows are flattened."""
        options = dict(self.options)
        if self.kind == "dequant_matmul":
            return self._dequantising(device, options)
        if self.kind == "scaled_mm":
            return _ported(self._scaled(device, options), device)
        if "dtype" in options:
            formats = format_pair(options["dtype"])
            options["dtype"] = [fmt and own_format(fmt, device) for fmt in formats]
        c = options.pop("bias", options.pop("c", None))
        given = Options(device, **options)
        return _ported(library_problem(self.kind, self.a, self.b, c, given), device)

    def as_given(self, device: AnyDevice) -> Problem:
        """The same, unless the device's FP8 formats would change the codes or the output's type."""
        own = self.problem(device)
        is_8_bit = any(fmt.bits == 8 for fmt in (*own.formats, own.output))
        if self.recipe or "dtype" in self.options or not is_8_bit:
            return own
        given = self.problem(registry.device("ieee", library=False))
        is_kept = own.output == given.output and all(
            any(same_values(codes * factor, before).all() for factor in (1, 2, 0.5))
            for codes, before in ((own.left, given.left), (own.right, given.right))
        )
        return own if is_kept else given

    def near_ties(self, device: AnyDevice) -> list[Problem]:
        """With the codes that lie at a tie rounded up, and then down, if gemmlab chose the codes.

        Quantisers differ there, as x / (amax / 448) and x * (448 / amax) do in their last bits.
        """
        has_ties = self.recipe in RECIPES and RECIPES[self.recipe].scale_format == FLOAT32
        if not has_ties or self.options.get("power_of_two"):
            return []
        margin = self.options.get("margin", 0)
        return [self.varied(margin=margin + x).problem(device) for x in (-_NEAR_A_TIE, _NEAR_A_TIE)]

    def ideal(self) -> ProductReference:
        """The meaning of the operands as they were given, before any cast or quantisation."""
        problem = self.problem(registry.device("ieee"))
        scaling = problem.scaling if isinstance(problem, Scaled) else None
        if scaling and self.recipe is None:
            return ProductReference(problem)
        a = _exact(self.a, "a")
        a = a.reshape(problem.left.shape) if scaling else a
        lowered = lower(a, _exact(self.b, "b"), linear=self.is_linear)
        left, right = lowered[:2] if problem.left.size else (problem.left, problem.right)
        c, addend = self.options.get("bias", self.options.get("c")), None
        if c is not None:
            values = _exact(c, "bias")
            addend = lower_addend(values.ravel() if scaling else values, "bias", lowered)
        factor, epilogue = float(scaling.result or 1) if scaling else 1.0, problem.epilogue
        if self.kind == "dequant_matmul":  # its alpha is a global scale, which b's values include
            epilogue = replace(epilogue, alpha=1.0)
        plain = problem.as_gemm(left=left, right=right).with_epilogue(
            addend=addend, alpha=epilogue.alpha * factor, beta=epilogue.beta * factor
        )
        return ProductReference(plain)

    def _dequantising(self, device: AnyDevice, options: dict[str, Any]) -> Problem:
        weight = self.b
        if self.recipe:
            how = _taken(options, _INTEGER_QUANTISER)
            if "group_size" not in how:
                how["granularity"] = "channel"
            stored = options.get("dtype") or getattr(self.a, "dtype", "float32")
            if get_format(stored).bits == 16:
                how["scale_dtype"] = stored
            w = _exact(self.b, "b")
            weight = quantize(w if self.is_linear else w.T, self.recipe, **how)
        elif not self.is_linear:
            weight = weight.T
        bias, order = options.pop("bias", None), options.pop("order", None)
        return dequant_problem(self.a, weight, bias, order, Options(device, **options))

    def _scaled(self, device: AnyDevice, options: dict[str, Any]) -> Problem:
        a, b = self.a, self.b
        output = get_format(options["out_dtype"])
        options["out_dtype"] = own_format(output, device)
        if self.recipe is None:
            if self.is_linear and getattr(options.get("scale_b"), "ndim", 0) == 2:
                options["scale_b"] = options["scale_b"].T  # it lies as the weight does
            shared = Options(device, **_taken(options, _SHARED))
            return scaled_problem(a, b.T if self.is_linear else b, shared, **options)

        how = _taken(options, _FP8_QUANTISER)
        formats = [
            own_format(fmt or E4M3, device) for fmt in format_pair(options.pop("dtype", None))
        ]
        left, right, _ = lower(_exact(a, "a"), _exact(b, "b"), linear=self.is_linear)
        left = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        recipe = self.recipe
        if recipe in _FP4_RECIPES:
            a, b = (quantize(x, recipe, axis=axis, **how) for x, axis in ((left, 1), (right, 0)))
        else:
            first, second = {"128x128": ("1x128", recipe), "mxfp8": ("mx", "mx")}.get(
                recipe, (recipe, recipe)
            )
            a = quantize(left, formats[0], granularity=first, **how)
            b = quantize(right, formats[1], granularity=second, axis=0, **how)
        if "bias" in options:
            options["bias"] = cast(options["bias"], "bfloat16" if output.bits == 8 else output)
        return scaled_problem(a, b, Options(device, **_taken(options, _SHARED)), **options)


def _taken(options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Remove the entries that have these keys, and return them."""
    return {key: options.pop(key) for key in keys if key in options}


def _read_recipe(name: object) -> str:
    try:
        return choose("recipe", name, (*RECIPES, *INTEGER_BITS))
    except InputError as error:
        other = "For any other, such as w8a8, pass operands from gl.quantize"
        raise InputError(f"{error}. {other}") from None


def _operator(op: str | Callable[..., Any]) -> str:
    return choose("operator", getattr(op, "__name__", op), OPERATORS)


def _implied(a: object, b: object, options: Mapping[str, Any], recipe: object) -> str:
    # Only the weight is quantised, unless a's scale or a narrow dtype says that a is codes too.
    formats = [fmt for fmt in format_pair(options.get("dtype")) if fmt and fmt.bits <= 8]
    if isinstance(b, Quantized) and not (_is_quantised(a) or formats or "scale_a" in options):
        return "dequant_matmul"
    scaled = {"scale_a", "scale_b", "scale_result", "use_fast_accum"} & options.keys()
    if recipe is None and (scaled or isinstance(a, Quantized) or isinstance(b, Quantized)):
        return "scaled_mm"
    return "addmm" if "c" in options else "matmul"


def _is_quantised(x: object) -> bool:
    return isinstance(x, Quantized) or type_name(x).startswith(("float8", "float4", "int8"))


def _exact(x: object, name: str) -> np.ndarray:
    return x.dequantize("float64").numpy() if isinstance(x, Quantized) else read_values(x, name)[0]


def _ported(problem: Problem, device: AnyDevice) -> Problem:
    """With FP8 codes in the device's own format.

    The OCP and fnuz formats differ by one in their exponent bias, so a scaled product halves or
    doubles its codes where that loses nothing. Otherwise they are rounded, and clipped.
    """
    for side, (name, view) in enumerate([("a", "left"), ("b", "right")]):
        operand: Operand = getattr(problem, name)
        fmt = own_format(operand.format, device)
        scaling = problem.scaling if isinstance(problem, Scaled) else None
        if fmt == operand.format:
            continue
        factor = np.float32(2.0 ** (fmt.min_exponent - operand.format.min_exponent))
        if not scaling or (np.abs(operand.values) * factor > fmt.max_value).any():
            factor = np.float32(1)
        values, lowered = (
            round_array(x * factor, fmt, overflow="saturate")
            for x in (operand.values, getattr(problem, view))
        )
        changes: dict[str, Any] = {name: Operand(values, fmt), view: lowered}
        if scaling and factor != 1:
            changes["scaling"] = scaling.times(side, 1 / factor)
        problem = replace(problem, **changes)
    return problem.with_epilogue(output=own_format(problem.output, device))
