"""Run a kernel that multiplies no matrices, emulated or live."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

from gemmlab.activations import ACTIVATIONS
from gemmlab.backends import live
from gemmlab.backends.live_device import LiveDevice
from gemmlab.backends.problem import Operand, Outcome, stage
from gemmlab.backends.torch_flags import precision_flags
from gemmlab.devices.device import Device, scalar_unit
from gemmlab.evidence import ASSUMED, MEASURED
from gemmlab.formats.records import Format, storage_format
from gemmlab.formats.tensors import to_tensor
from gemmlab.kernels import steps
from gemmlab.kernels.epilogue import Arithmetic, Epilogue
from gemmlab.kernels.unit import Unit
from gemmlab.limits import require_room

_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in steps.BINARY},
    "batch_norm": functional.batch_norm,
    "max_pool2d": functional.max_pool2d,
    "avg_pool2d": functional.avg_pool2d,
    "global_max_pool": lambda x, keepdims: x.amax((-2, -1), keepdims),
    "global_avg_pool": lambda x, keepdims: x.mean((-2, -1), keepdims),
    "reshape": lambda x, shape: x.reshape(shape),
}


@dataclass(frozen=True)
class Step:
    """A kernel by name. Its output has the first operand's type. An activation with a second
    operand is its gradient."""

    name: str
    operands: dict[str, Operand]
    shape: tuple[int, ...]
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def output(self) -> Format:
        return storage_format(next(iter(self.operands.values())).format)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [operand.values for operand in self.operands.values()]

    def call_torch(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        if self.name in ACTIVATIONS:
            return live.activate(tensors[0], self.name, *self.arrays[1:])
        return _TORCH[self.name](*tensors, **self.attrs)

    def windows(self, x: np.ndarray, fill: float) -> np.ndarray:
        """A pooling's inputs as (*output shape, window), row by row, padded with `fill`."""
        if "keepdims" in self.attrs:
            return x.reshape(*self.shape, x.shape[-2] * x.shape[-1])
        (down, across), (height, width) = self.attrs["stride"], self.attrs["kernel_size"]
        margins = [(0, 0)] * (x.ndim - 2) + [(n, n) for n in self.attrs["padding"]]
        every = sliding_window_view(
            np.pad(x, margins, constant_values=fill), (height, width), (-2, -1)
        )
        return every[..., ::down, ::across, :, :].reshape(*self.shape, height * width)

    def memory(self) -> int:
        """About the bytes that it takes to run. A pooling pads its input and copies windows."""
        outputs, inputs = math.prod(self.shape), self.arrays[0].size
        if "kernel_size" in self.attrs:
            *leading, height, width = self.arrays[0].shape
            down, across = self.attrs["padding"]
            inputs = math.prod(leading) * (height + 2 * down) * (width + 2 * across)
            inputs += outputs * math.prod(self.attrs["kernel_size"])
        return 16 * outputs + 8 * inputs

    def counts(self) -> np.ndarray:
        """What an average divides by."""
        one = Step(self.name, {}, self.shape[-2:] if "stride" in self.attrs else (), self.attrs)
        ones = np.ones(self.arrays[0].shape[-2:])
        return one.windows(ones, float(self.attrs.get("count_include_pad", 0))).sum(-1)


def run(step: Step, device: Device | LiveDevice) -> Outcome:
    fmt = step.output
    require_room(f"this {step.name}", step.memory(), 0, "Pass a part of each operand")
    if isinstance(device, LiveDevice):
        with precision_flags(), device.refusals(step.name):
            values = step.call_torch([live.place(x, device) for x in step.operands.values()]).cpu()
        label, arithmetic = MEASURED, f"torch's {step.name} on {device.title}"
    else:
        unit = scalar_unit(device, fmt, fmt).unit
        if step.name == "reshape":
            result = step.arrays[0].reshape(step.shape)
        else:
            result = Epilogue(fmt).round_output(_emulate(step, unit), Arithmetic.of(unit))
        values = to_tensor(result, fmt)
        kind = "without subnormals or fusing" if unit.flushes else "as in IEEE 754"
        label, arithmetic = ASSUMED, f"scalar {unit.accumulator.name} operations, {kind}"
    described = {name: operand.describe() for name, operand in step.operands.items()}
    summed = "each window row by row" if "avg" in step.name and label == ASSUMED else "none"
    return Outcome(
        values,
        {
            "operands": stage(label, f"{fmt.name}, as stored", **described),
            "unit": stage(label, arithmetic),
            "schedule": stage(label, summed if label == ASSUMED else "the library's choice"),
            "epilogue": stage(label, f"to {fmt.name}", output=fmt.name),
        },
    )


def _emulate(step: Step, unit: Unit) -> np.ndarray:
    name, arrays = step.name, step.arrays
    if name in steps.BINARY:
        return steps.binary(unit, name, *arrays)
    if name in ACTIVATIONS:
        return steps.activation(unit, name, *arrays)
    if name == "batch_norm":
        x, mean, var, gamma, beta = arrays
        return steps.batch_norm(unit, x, mean, var, gamma, beta, step.attrs["eps"])
    if "max" in name:
        return steps.largest(unit, step.windows(arrays[0], -np.inf))
    return steps.average(unit, step.windows(arrays[0], 0.0), step.counts())
