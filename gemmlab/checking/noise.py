"""Run one step of a function in float64, and add the errors that a correct kernel may make."""

import math
import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemmlab.analysis.computation import Computation
from gemmlab.checking import steps
from gemmlab.checking.expected import expected
from gemmlab.checking.readings import readings
from gemmlab.checking.shadows import Shadow, Shadows
from gemmlab.checking.steps import CASTS, HALVES, fits, is_float, is_real, rounding_error
from gemmlab.checking.sums import Allowed, cheap_sums, plain_sums
from gemmlab.devices.device import Device

_MOST_PARTIALS = 64  # of 16-bit partial sums along a row, where they are allowed
_SIDE = 12  # of the outputs of a product that are emulated
_CHUNK = 1 << 16  # values that take their noise at once
_MASKED = -1e38  # a score below it is the least number of its type
_AT_MOST_ONE = ("sigmoid", "tanh", "erf", "_softmax", "_safe_softmax", "sin", "cos")
# These multiply their first argument by a term such as 1 + erf(x) or 1 - tanh²(x). However small
# that is, it errs by so many roundings of 1.
_CANCELS = {"gelu": 3, "gelu_backward": 6}
# Kernels round a multiple of the argument first, as in exp2(x·log₂e).
_SCALES_FIRST = ("exp", "expm1", "sigmoid", "silu", "softplus", "erfc", "sinc", "special_log_ndtr")
_RESAMPLES = re.compile(r"upsample_(bi|tri|linear)|grid_sampler")
_SCATTERS = re.compile(r"index_add|scatter_(add|reduce)|_?index_put.*|_?embedding.*backward")


class Precision(NamedTuple):
    """The types that a correct kernel may round to.

    Any step may be rounded to `wide`, one that depends on 16-bit or 8-bit values to `working`, and
    a product's factors to `factors`. With `follows_types`, so may a step to the type that it has in
    the reference.
    """

    wide: torch.dtype
    working: torch.dtype
    factors: torch.dtype
    follows_types: bool

    def of_step(self, written: torch.dtype, is_narrow: bool) -> torch.dtype:
        own = [written] if self.follows_types and is_real(written) else []
        return steps.coarsest(self.working if is_narrow else self.wide, *own)


class Noise:
    """A run without a `precision` has none, but the shadows still say what is inexact."""

    def __init__(self, device: Device, allowed: Allowed, shadows: Shadows) -> None:
        self._device, self._allowed, self._shadows = device, allowed, shadows
        self._emulated: dict[Any, tuple[float, float]] = {}

    def begin(self, precision: Precision | None, seed: int) -> None:
        self.precision, self._rng = precision, np.random.default_rng(seed)

    def compute(
        self,
        func: Any,
        args: Any,
        wide: list[Any],
        kwargs: dict[str, Any],
        made: Shadow,
        dtype: torch.dtype,
    ) -> Any:
        """A step that does not jump. It sets `made.noise`."""
        traits, precision = steps.traits_of(func), self.precision
        name, before = traits.name, made.noise
        stored = precision.of_step(dtype, made.is_narrow) if precision else torch.float64
        if traits.moves_values:
            result = func(*wide, **kwargs)
            source = getattr(args[CASTS[name]], "dtype", dtype) if name in CASTS else dtype
            is_narrowed = is_real(dtype) and source != dtype and source.itemsize >= dtype.itemsize
            if is_narrowed and before < rounding_error(dtype) and not fits(result, dtype):
                made.noise = rounding_error(dtype)
                self._round(result, dtype, made.noise)
            return result

        size = rounding_error(stored)
        if traits.is_pointwise:
            lost = self._cancelled(name, wide[0]) if precision and name in _CANCELS else None
            if name in _SCALES_FIRST and precision and stored not in HALVES and not before:
                scaled = wide[0] if traits.written else wide[0].clone()
                wide = [self._round(scaled, torch.float64, size), *wide[1:]]
            result = func(*wide, **kwargs)
            result = result if lost is None else result.add_(lost)
            if name in steps.ARITHMETIC and not before and fits(result, dtype):
                return result  # such as 1 - mask
            # Kernels approximate exp and the like, and take an activation in several steps.
            size *= 2 if stored not in HALVES else 1
            size *= 1 if name in steps.ARITHMETIC else 1.5 if stored in HALVES else 2
        elif precision:
            result, size = self._sum(func, args, wide, kwargs, stored)
        else:
            result = func(*wide, **kwargs)
        made.noise = size or rounding_error(stored)
        for x in steps.tensors_among([result]):
            self._round(x, stored if stored == dtype else torch.float64, size, name == "add")
            if precision and name in _AT_MOST_ONE and not x.is_complex():
                x.clamp_(-1, 1)
        return result

    def _cancelled(self, name: str, factor: Tensor) -> Tensor:
        assert self.precision
        size = _CANCELS[name] * rounding_error(self.precision.wide)
        return self._round(factor.clone(), torch.float64, size).sub_(factor).nan_to_num_(0, 0, 0)

    def _sum(
        self, func: Any, args: Any, wide: list[Any], kwargs: dict[str, Any], stored: torch.dtype
    ) -> tuple[Any, float]:
        """A step that adds terms up, and the noise that its result still lacks.

        Noise on the terms stands for the errors of the partial sums, which outlast a cancellation.
        """
        assert self.precision
        traits, factors = steps.traits_of(func), self.precision.factors
        name, size, wide = traits.name, rounding_error(stored), list(wide)
        is_scatter = bool(_SCATTERS.fullmatch(name))
        reals = [i for i, x in enumerate(args) if isinstance(x, Tensor) and is_float(x.dtype)]
        if name in steps.PRODUCTS and set(pair := steps.PRODUCTS[name]) <= set(reals):
            first, second = (self._shadows.of(args[i]) for i in pair)
            fmt = first.code if first.code and second.code else factors
            a, b = (wide[i] for i in pair)
            terms = _terms_of_product(name, a, b)
            scatter, bias = self._of_product(name, a, b, fmt, stored)
            for i in pair if factors in HALVES and is_real(fmt) else ():
                noise = self._shadows.of(args[i]).noise
                is_rounded = noise >= rounding_error(factors) or (
                    not noise and args[i].dtype == factors
                )
                if not (is_rounded or fits(wide[i], factors)):
                    wide[i] = self._round(wide[i].clone(), factors, rounding_error(factors))
            reals, partials = [min(pair, key=lambda i: wide[i].numel())], terms / 16
        else:
            reals = [i for i in reals if i not in dict(traits.written)][: 2 + is_scatter]
            terms = max((_terms(wide[i], args) for i in reals), default=1)
            if name.startswith("nll_loss"):  # it sums a value for each label; its gradient, none
                reals, terms = ([], 1) if "backward" in name else (reals, args[1].numel())
            scatter, bias, partials = self._of_sum(terms), 0.0, 0 if "softmax" in name else terms
            if _RESAMPLES.search(name):  # it rounds the coordinates at which it reads
                longest = max(max(x.shape[2:]) for x in steps.tensors_among(args))
                scatter = max(scatter, 3 * rounding_error(self.precision.wide) * longest)
            size *= 1.5 if "norm" in name else 1  # a kernel takes several steps for it
        if self._allowed.allow_16_bit_partials:
            half = factors if factors in HALVES else torch.bfloat16
            partials = partials if steps.adds_rows(name, args) else min(partials, _MOST_PARTIALS)
            scatter = math.hypot(scatter, rounding_error(half) * math.sqrt(partials / 2))
        # Where a convolution spreads its inputs, torch stores the sum after each tap.
        if stored in HALVES and "convolution" in name and ("backward" in name or args[6]):
            weight = args[2 if "backward" in name else 1]
            scatter = math.hypot(scatter, size * math.sqrt(math.prod(weight.shape[2:]) / 4))
        is_hidden = "softmax" in name and stored in HALVES and scatter < size / 64
        for i in () if is_hidden else reals:
            if self._shadows.of(args[i]).noise < scatter:
                wide[i] = self._round(wide[i].clone(), torch.float64, scatter, "softmax" in name)

        if is_scatter:
            return self._scattered(func, wide, kwargs, stored, math.hypot(size, scatter)), 0.0
        made = steps.tensors_among([result := func(*wide, **kwargs)])
        for x in made if bias else ():
            x *= 1 + bias * self._rng.choice([-1, 1])
        if name == "logsumexp" and stored == args[0].dtype:  # torch stores the logarithm first
            result += self.uniform(result) * size * math.log(max(terms, 1))
        is_by_row = name.endswith(("softmax", "layer_norm", "_softmax_backward_data"))
        if is_by_row and made[0].ndim and made[0].numel():
            self._add_by_row(name, wide, made[0], rounding_error(stored))
        return result, math.hypot(size, scatter)

    def _of_sum(self, terms: int) -> float:
        """Its relative error in the worst order, which is one term after another."""
        assert self.precision
        return rounding_error(self.precision.wide) * math.sqrt(terms + 16)

    def _of_product(
        self, name: str, a: Tensor, b: Tensor, fmt: torch.dtype, stored: torch.dtype
    ) -> tuple[float, float]:
        """The relative error that differs from sum to sum, and the one that all share.

        They are emulated on the device, for factors in `fmt`, unless `stored` hides them.
        """
        terms = _terms_of_product(name, a, b)
        is_hidden = stored in HALVES and is_real(fmt) and terms * 2.0**-26 < rounding_error(stored)
        if is_hidden or a.is_complex() or fmt == torch.float64 or not (a.numel() and b.numel()):
            return self._of_sum(terms), 0.0
        if (key := (terms, b.shape[-1], fmt)) not in self._emulated:
            left, right = torch.atleast_2d(a), b.mT if b.ndim > 1 else b[None]
            if "convolution" in name:  # any of their values stand for a patch and a filter
                picks = torch.tensor(
                    np.random.default_rng(0).integers(1 << 40, size=(_SIDE, terms))
                )
                left, right = (x.take(picks.to(x.device) % x.numel()) for x in (a, b))
                right = right.flip(1)
            self._emulated[key] = self._emulate(_some_lines(left, fmt), _some_lines(right, fmt))
        scatter, bias = self._emulated[key]
        return max(scatter, self._of_sum(terms) / 2), bias

    @np.errstate(all="ignore")
    def _emulate(self, a: Tensor, b: Tensor) -> tuple[float, float]:
        call = Computation.of(a, b, "linear", {"out_dtype": torch.float32})
        problem, chips = next(readings(call, [self._device]))
        runs = plain_sums(problem, chips)
        for sums in cheap_sums(problem, chips, self._allowed._replace(allow_16_bit_partials=False)):
            runs += sums(problem)
        exact = expected(problem).exact[0]
        scale = np.sqrt(exact**2 + (a.double().square() @ b.double().square().T).numpy())
        shares, errors = np.nan_to_num(exact / scale), np.nan_to_num((runs - exact) / scale)
        slopes = np.nan_to_num((errors * shares).sum((1, 2)) / np.square(shares).sum())
        scatters = np.sqrt(np.square(errors - slopes[:, None, None] * shares).mean((1, 2)))
        return 1.5 * float(scatters.max()), float(np.abs(slopes).max())

    def _scattered(
        self, func: Any, wide: list[Any], kwargs: dict[str, Any], stored: torch.dtype, size: float
    ) -> Tensor:
        """It stores the sum after each term, and spares the values that it does not reach."""

        def of_each(change: Any) -> Tensor:
            args = steps.mapped(lambda x: change(x) if is_float(x.dtype) else x, wide)
            return func(*args, **kwargs).abs_()

        more: Any = 0.0
        if stored in HALVES and (counts := of_each(torch.ones_like)).any():
            weight = of_each(self.signs).square_().sum() / counts.sum()  # of a term, as in a mean
            if ((counts := counts.div_(weight).sub_(2)) > 0.5).any():
                # The partial sums wander about a line from zero to the whole sum.
                squares = of_each(torch.square) * weight + of_each(torch.clone).square_()
                partials = (counts.clamp_(min=0) / 2 * squares).nan_to_num_(0, 0)
                more = partials.sqrt_() * self.uniform(counts) * rounding_error(stored)
        old, result = wide[0].clone(), func(*wide, **kwargs)
        noisy = self._round(result + more, stored, size)
        return result.copy_(noisy.where(result != old, old) if old.shape == noisy.shape else noisy)

    def _add_by_row(self, name: str, wide: list[Any], result: Tensor, size: float) -> None:
        """Add the error of the sum that all the values of a row share."""
        assert self.precision
        axis = -1 if "norm" in name else wide[2 if "backward" in name else 1]
        shared = self.uniform(result.narrow(axis, 0, 1))
        if name == "_softmax_backward_data":  # FlashAttention takes it from the rounded output
            typical = wide[0].norm(dim=axis, keepdim=True) / math.sqrt(result.shape[axis])
            result.addcmul_(wide[1], shared * size * typical)
        elif "norm" in name:
            result *= 1 + shared * size
        elif "backward" not in name:  # a kernel may subtract the log-sum-exp, in float32
            top = wide[0].amax(axis, True)
            least = (
                4 * rounding_error(self.precision.wide) * (4 + top.where(top > _MASKED, 0).abs())
            )
            if "log" in name:
                result += shared * least
            else:
                result *= 1 + shared * (size + least)

    def _round(self, x: Tensor, dtype: torch.dtype, size: float, is_masked: bool = False) -> Tensor:
        """Add noise of this relative size in place, and that of float16's subnormal values.

        With `is_masked`, scores that a mask has set to the least number stay equal.
        """
        if not (self.precision and size and is_real(x.dtype) and x.numel()):
            return x
        values = torch.view_as_real(x) if x.is_complex() else x
        if not values.is_contiguous():
            values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
        flat, pool, count = values.contiguous(), _pool(x.device), values.numel()
        is_masked = is_masked and not flat.amin() >= _MASKED  # NaN may hide such scores
        factors = _factors(x.device, size) if count > _CHUNK and not is_masked else None
        for part in flat.view(-1).split(_CHUNK) if count > _CHUNK else [flat.view(-1)]:
            start = self._rng.integers(pool.numel() - part.numel())
            noise = pool[(some := slice(start, start + part.numel()))]
            if is_masked:
                noise = noise * (part > _MASKED)
            if dtype == torch.float16:
                part.addcmul_(part.clamp(-(2.0**-25), 2.0**-25), noise, value=3**-0.5)
            part.mul_((noise * size).add_(1) if factors is None else factors[some])
        if flat is not values:
            values.copy_(flat)
        return x

    def signs(self, like: Tensor) -> Tensor:
        draws = self._rng.integers(2, size=like.numel(), dtype=bool).view(np.int8) * 2 - 1
        return torch.from_numpy(draws).view(like.shape).to(like.device, torch.float64)

    def uniform(self, like: Tensor) -> Tensor:
        draws = self._rng.uniform(-(3**0.5), 3**0.5, like.numel())
        return torch.from_numpy(draws).view(like.shape).to(like.device)


def _terms_of_product(name: str, a: Tensor, b: Tensor) -> int:
    if name == "convolution_backward":
        return max(a.numel() // max(a.shape[1], 1), 9 * a.shape[1])
    return math.prod(b.shape[1:]) if name == "convolution" else a.shape[-1]


def _some_lines(x: Tensor, fmt: torch.dtype) -> Tensor:
    """Rows from all over the middle matrix, scaled into the format's range."""
    x = x[len(x) // 2] if x.ndim > 2 else x
    x = x[:: -(-len(x) // _SIDE)].nan_to_num(0, 0, 0).cpu()
    return (x * (128 / x.abs().amax(1, keepdim=True))).nan_to_num(0, 0, 0).to(fmt)


@cache
def _pool(device: torch.device) -> Tensor:
    """Uniform noise of variance 1. Drawing it afresh would take longer than most steps do."""
    draws = np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, 4 * _CHUNK)
    return torch.from_numpy(draws).to(device)


@lru_cache(8)
def _factors(device: torch.device, size: float) -> Tensor:
    return 1 + size * _pool(device)


def _terms(x: Tensor, args: Any) -> int:
    """At least as many as one sum takes: those along the named axes, or else all."""
    axes = next((a for a in args[1:3] if isinstance(a, list | int) and type(a) is not bool), None)
    axes = [axes] if isinstance(axes, int) else axes
    if not axes or not all(isinstance(axis, int) for axis in axes):
        return x.numel()
    if all(-x.ndim <= axis < x.ndim for axis in axes):
        return math.prod(x.shape[axis] for axis in axes)
    return min(math.prod(map(abs, axes)), x.numel())  # a norm's shape
