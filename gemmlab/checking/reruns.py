"""Run a torch function in float64: as it is, with noise, with its ties moved, or edited."""

import inspect
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gemmlab.checking import steps
from gemmlab.checking.fused_steps import IN_PLAIN_STEPS
from gemmlab.checking.noise import Noise, Precision
from gemmlab.checking.shadows import Shadow, Shadows
from gemmlab.checking.steps import Traits, is_code, is_float, is_real, mapped, tensors_among
from gemmlab.checking.sums import Allowed
from gemmlab.devices.device import Device
from gemmlab.errors import NotModelledError, first_line
from gemmlab.limits import require_room

SAMPLE = "Pass a part of the operands and of the output, such as one batch entry, or a few heads"

_USUAL_RUNS = 12  # that the limit on work counts with
_BYTES_A_VALUE = 40  # of a step's result, with its factors' copies
_LIBRARIES = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)) + os.sep


class Step(NamedTuple):
    """One operator that the true run called. Its tensors stand in `args` as meta tensors."""

    name: str
    place: str
    args: list[Any]
    cast_to: torch.dtype | None

    def __str__(self) -> str:
        return f"{self.name.strip('_')} {self.place}"

    @property
    def is_matmul(self) -> bool:
        return self.name in steps.PRODUCTS and "convolution" not in self.name

    @property
    def is_wide(self) -> bool:
        return any(x.ndim and x.itemsize > 2 and is_real(x.dtype) for x in tensors_among(self.args))

    @property
    def scales_by_a_constant(self) -> bool:
        """By one number, unless that is a power of two."""
        return self.name in ("mul", "div") and any(
            x.numel() == 1 if isinstance(x, Tensor) else math.frexp(abs(x))[0] != 0.5
            for x in self.args
        )


@dataclass
class _Decision:
    """What a step that jumps was given in the true run, and how far the noisy runs were from it."""

    given: Tensor
    squares: Tensor
    runs: int = 0


class Reruns(TorchDispatchMode):
    """The first run gives the true result. The noisy runs take each decision as that one did."""

    def __init__(
        self, call: Callable[[], Mapping[str, Tensor]], device: Device, allowed: Allowed
    ) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.types: dict[str, torch.dtype] = {}  # of the function's outputs
        self.values_made, self.multiply_adds, self.can_jump = 0, 0.0, False
        self.numbers_taken = 0  # floats that a run handed to Python
        self._call, self._shadows = call, Shadows()
        self._noise = Noise(device, allowed, self._shadows)
        self._decisions: dict[Any, _Decision] = {}
        self._draws: dict[Any, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing it takes seconds

    def forget_noise(self) -> None:
        for decision in self._decisions.values():
            decision.squares, decision.runs = decision.squares.zero_(), 0

    def run(
        self,
        precision: Precision | None = None,
        deviations: float = 0.0,
        changes: Mapping[int, Callable[..., Tensor]] | None = None,
        seed: int = 0,
        as_written: bool = False,
    ) -> dict[str, Tensor]:
        """With the noise of a `precision`; or with each decision's argument moved up or down by
        so many of its `deviations`; or with `changes` that call the steps of those indices; or
        `as_written`, in the function's own types.
        """
        self._is_first = is_first = not self.types
        self._deviations, self._changes, self._as_written = deviations, changes or {}, as_written
        self._noise.begin(precision, seed)
        self._by_rank = seed % 4 == 0  # with other seeds, a choice's ties move at random
        self._counts: Counter[Any] = Counter()
        self._shadows.made.clear()
        with ExitStack() as self._undo:
            try:
                with _in_plain_operators(), _Exports() as exports, self:
                    outputs = self._call()
            except NotImplementedError as error:  # as for sparse tensors, and flex_attention
                cause = first_line(error).partition(" and mode <")[0]
                raise NotModelledError(
                    f"only plain operators on dense tensors are followed ({cause})"
                ) from error
            except Exception as error:
                if is_first or isinstance(error, NotModelledError):
                    raise
                raise NotModelledError(
                    f"it fails once its values are disturbed ({first_line(error)})"
                ) from error
            if is_first:
                self.types = {name: x.dtype for name, x in outputs.items()}
                self.numbers_taken = exports.count
            return {
                name: self._shadows.wide(x).to(
                    "cpu", copy=x.untyped_storage() not in self._shadows.made
                )
                for name, x in outputs.items()
            }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, steps.traits_of(func)
        # In inference mode, linear and the like arrive whole too.
        if in_parts := IN_PLAIN_STEPS.get(traits.name, traits.has_parts and func.decompose):
            with self:
                if (result := in_parts(*args, **kwargs)) is not NotImplemented:
                    return result
        if traits.is_view:
            return func(*args, **kwargs)
        written = tensors_among(
            [args[i] if i < len(args) else kwargs.get(n) for i, n in traits.written]
        )
        for x in written:
            if x.untyped_storage() not in self._shadows.made:
                self._undo.callback(self._shadows.restore, x, x.clone())
        inputs = tensors_among([*args, *(x for key, x in kwargs.items() if key != "out")])
        floats = [x for x in (*inputs, *written) if is_float(x.dtype)]
        dtype = kwargs.get("dtype") or _result_type(traits, args, written, floats)
        shadows = [self._shadows.of(x) for x in floats]
        is_exact = not any(shadow.noise for shadow in shadows)
        # torch rounds the number that a tensor is compared with to the tensor's type.
        is_as_given = traits.is_random or (traits.name in steps.COMPARISONS and is_exact)
        is_as_given |= is_exact and traits.name == "cumsum" and not is_float(dtype or torch.bool)
        if not (is_as_given or self._as_written) and (floats or (dtype and is_float(dtype))):
            return self._step(func, args, kwargs, written, shadows, dtype)
        result = func(*args, **kwargs)
        for x in written:
            self._shadows.forget(x)
        for x in tensors_among([result]) if not written else ():
            self._shadows.made.add(x.untyped_storage())
            if is_float(x.dtype) and not (traits.moves_values or traits.is_random):
                self._shadows.of(x).noise = steps.rounding_error(x.dtype)  # such as 1 / arange(n)
        if traits.is_random:
            drawn = tensors_among([result])[0]
            if not torch.equal(drawn, self._draws.setdefault(self._key(func), drawn.clone())):
                raise NotModelledError(
                    f"it draws random numbers ({traits.name}), and the kernel's are not known. "
                    "Pass them, or the dropout's mask, as an operand"
                )
        return result

    def _step(
        self,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        written: list[Tensor],
        shadows: list[Shadow],
        dtype: torch.dtype,
    ) -> Any:
        """One operator on the shadows. `dtype` is the type that its result has in the function."""
        traits, index = steps.traits_of(func), self._key(None)[1]
        if self._is_first:
            self._record(traits, args, dtype)
        wide_args, wide_kwargs = mapped(self._shadows.wide, (list(args), kwargs))
        if is_real(kwargs.get("dtype") or torch.bool):
            wide_kwargs["dtype"] = torch.complex128 if dtype.is_complex else torch.float64
        if traits.name in ("_softmax", "_log_softmax"):
            wide_args[2] = False  # half_to_float
        elif traits.name.endswith("softmax_backward_data"):
            wide_args[3] = torch.float64

        codes = {x.code for x in shadows if x.code}
        is_kept = traits.is_pointwise or traits.moves_values
        is_narrow = any(x.is_narrow for x in shadows) or dtype.itemsize < 4
        made = Shadow(
            Tensor(),
            max((x.noise for x in shadows), default=0.0),
            is_narrow or traits.name in steps.PRODUCTS,
            dtype if is_code(dtype) else codes.pop() if codes and is_kept else None,
        )
        position = steps.deciding_position(func, dtype, kwargs)
        try:
            if index in self._changes:
                result = self._changes[index](func, *wide_args, **wide_kwargs)
            elif position is not None and is_float(getattr(args[position], "dtype", torch.bool)):
                result = self._decide(func, wide_args, wide_kwargs, position, made, dtype)
            else:
                result = self._noise.compute(func, args, wide_args, wide_kwargs, made, dtype)
        except (RuntimeError, TypeError, ValueError) as error:
            raise NotModelledError(
                f"its step {traits.name} fails in float64 ({first_line(error)})"
            ) from error

        originals = {}
        pairs = zip([*args, *kwargs.values()], [*wide_args, *wide_kwargs.values()], strict=True)
        for own, wide in pairs if written else ():
            for x, values in zip(tensors_among([own]), tensors_among([wide]), strict=True):
                if any(x is y for y in written):
                    self._shadows.write(x, values, made)
                    originals[id(values)] = x

        def returned(x: Tensor) -> Tensor:
            return originals[id(x)] if id(x) in originals else self._shadows.stored(x, dtype, made)

        return mapped(returned, result)

    def _decide(
        self,
        func: Any,
        args: list[Any],
        kwargs: dict[str, Any],
        position: int,
        made: Shadow,
        dtype: torch.dtype,
    ) -> Any:
        """A step that jumps, such as a comparison, a top-k or a cast to FP8."""
        traits, own = steps.traits_of(func), list(args)
        is_choice = bool(steps.CHOICES.fullmatch(traits.name))
        is_in_place = position in dict(traits.written)
        if traits.name in steps.COMPARISONS and isinstance(args[1], Tensor) and not is_in_place:
            gap = (args[0] - args[1]).masked_fill(args[0] == args[1], 0)
            args = [gap, gap.new_zeros(())]  # so x == x.max() stays true somewhere
        x, args = args[position], list(args)
        self.can_jump |= bool(made.noise) or is_choice
        key = self._key((traits.name, x.shape))
        if self._is_first and made.noise:
            self._decisions[key] = _Decision(x.clone(), torch.zeros_like(x))
        decision, moved = self._decisions.get(key), x
        if decision and self._noise.precision:
            decision.squares += (x - decision.given).square_().nan_to_num_(0, 0, 0)
            decision.runs, moved = decision.runs + 1, decision.given
        elif self._deviations:
            axis = steps.axis_of_choice(func, args, kwargs) if is_choice and self._by_rank else None
            signs = self._noise.signs(x) if axis is None else _signs_by_rank(x, axis)
            signs *= self._deviations
            if decision and decision.runs:
                moved = x.addcmul(signs, steps.rooted(decision.squares / decision.runs))
            if is_choice:
                moved = moved + signs * (1e-13 * x.abs().nan_to_num(0, 0, 0) + 1e-300)
        args[position] = x.copy_(moved) if is_in_place else moved
        if is_code(dtype) and traits.name in steps.CASTS:
            codes = steps.widened(moved.to(dtype))
            result = args[0].copy_(codes) if traits.written else codes
        else:
            result = func(*args, **kwargs)
        if is_choice and isinstance(result, tuple) and moved is not x and not traits.written:
            return func(*own, **kwargs)[0], *result[1:]  # the chosen values do not jump
        if not (is_choice or traits.name.endswith("backward")):
            made.noise = 0.0
        return result

    def _key(self, kind: Any) -> tuple[Any, int]:
        """Finds the same step in another run."""
        self._counts[kind] += 1
        return kind, self._counts[kind] - 1

    def _record(self, traits: Traits, args: Any, dtype: torch.dtype) -> None:
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = None if frame.f_code is Reruns.run.__code__ else frame.f_back
        place = (
            f"at line {frame.f_lineno} of {frame.f_code.co_name}" if frame else "in the reference"
        )
        shapes = mapped(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), args)
        cast_to = dtype if traits.name == "_to_copy" else None
        self.steps.append(step := Step(traits.name, place, shapes, cast_to))

        tensors = tensors_among(args)
        size = max((x.numel() for x in tensors), default=0)
        if step.is_matmul:
            a, b = (args[i] for i in steps.PRODUCTS[traits.name])
            size = math.prod(a.shape[:-1]) * (b.shape[-1] if b.ndim > 1 else 1)
            self.multiply_adds += size * a.shape[-1]
        elif traits.name == "convolution":
            self.multiply_adds += (
                args[0].numel() / args[0].shape[1] * args[1].numel() / math.prod(args[3])
            )
        elif traits.is_pointwise:
            size = math.prod(np.broadcast_shapes(*(x.shape for x in tensors)))
        self.values_made += size
        work = _USUAL_RUNS * (self.multiply_adds + self.values_made)
        held = self._shadows.nbytes if size > 1 << 16 else 0
        require_room("checking this function", 1.5 * held + _BYTES_A_VALUE * size, work, SAMPLE)


class _Exports(TorchFunctionMode):
    """Counts the floats that leave torch for Python, and refuses those that leave for NumPy.

    Any such mode also keeps nn.Transformer's layers from running as one fused operator.
    """

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__) and is_float(args[0].dtype):
            raise NotModelledError("it hands values to NumPy, and only torch's steps are followed")
        if func in (Tensor.item, Tensor.tolist, Tensor.__float__) and is_float(args[0].dtype):
            self.count += args[0].numel()
        return func(*args, **kwargs or {})


@contextmanager
def _in_plain_operators() -> Iterator[None]:
    """Fused attention and recurrent layers would hide their steps."""
    was_on = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = was_on


def _signs_by_rank(x: Tensor, axis: int) -> Tensor:
    """They alternate, so two runs with opposite moves swap every pair of near neighbours."""
    return x.argsort(dim=axis, stable=True).argsort(axis).remainder(2).double() * 2 - 1


def _result_type(traits: Traits, args: Any, written: list[Tensor], floats: list[Tensor]) -> Any:
    if written:
        return written[0].dtype
    if traits.name.endswith("softmax_backward_data"):
        return args[3]
    if traits.name in ("_softmax", "_log_softmax") and args[2]:
        return torch.float32
    if traits.name.startswith("native_") or traits.name.endswith("_like"):
        floats = floats[:1]  # a norm's weight may be wider than its result
    dtypes = {x.dtype for x in [x for x in floats if x.ndim] or floats}
    if set(steps.HALVES) <= dtypes:
        dtypes.add(torch.float32)
    return min(dtypes, key=steps.rounding_error, default=None)
