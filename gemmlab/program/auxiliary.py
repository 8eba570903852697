"""Operations that multiply no matrices: element-wise ones, batch norm and pooling."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gemmlab.activations import ACTIVATIONS, activate
from gemmlab.engines.engine import Engine
from gemmlab.evidence import Plan, stage
from gemmlab.formats.records import Format, storage_format
from gemmlab.formats.rounding import round_array
from gemmlab.program.arithmetic import Arithmetic
from gemmlab.program.operand import Operand
from gemmlab.units.unit import Unit

BINARY = {
    name: getattr(np, name)
    for name in ("add", "subtract", "multiply", "divide", "minimum", "maximum")
}


@dataclass(frozen=True)
class Auxiliary:
    """An operation by name. Its output has the first operand's type.

    An activation with a second operand is its gradient at those inputs.
    """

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
        one = Auxiliary(
            self.name, {}, self.shape[-2:] if "stride" in self.attrs else (), self.attrs
        )
        ones = np.ones(self.arrays[0].shape[-2:])
        return one.windows(ones, float(self.attrs.get("count_include_pad", 0))).sum(-1)

    def describe(self, evidence: str, arithmetic: str, order: str) -> Plan:
        described = {name: operand.describe() for name, operand in self.operands.items()}
        return {
            "operands": stage(evidence, f"{self.output.name}, as stored", **described),
            "unit": stage(evidence, arithmetic),
            "schedule": stage(evidence, order),
            "epilogue": stage(evidence, f"to {self.output.name}", output=self.output.name),
        }


@np.errstate(all="ignore")
def execute(operation: Auxiliary, unit: Unit, engine: Engine) -> np.ndarray:
    """The output, with every operation rounded as in the scalar arithmetic of `unit`."""
    name, (x, *others) = operation.name, operation.arrays
    arithmetic, fmt = Arithmetic.of(unit), unit.accumulator

    def load(x: np.ndarray) -> np.ndarray:
        if unit.flushes:
            x = np.where(np.abs(x) < 2.0**fmt.min_exponent, 0, x)
        return round_array(np.asarray(x), fmt)

    def binary(name: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return arithmetic.finish(BINARY[name](load(a), load(b)))

    if name == "reshape":
        return x.reshape(operation.shape)
    if name in BINARY:
        values = binary(name, x, *others)
    elif name in ACTIVATIONS:
        values = load(activate(load(x), name, *map(load, others)))
    elif name == "batch_norm":
        mean, var, gamma, beta = (v.reshape(-1, *[1] * (x.ndim - 2)) for v in others)
        deviation = np.sqrt(binary("add", var, np.array(operation.attrs["eps"])))
        normal = binary("divide", binary("subtract", x, mean), deviation)
        values = arithmetic.multiply_add(load(gamma), normal, load(beta))
    elif "max" in name:
        values = load(operation.windows(x, -np.inf).max(-1))
    else:  # each window's sum, in order, over its count
        windows = operation.windows(x, 0.0)
        ones = np.ones((windows.shape[-1], 1), fmt.carrier)
        total = engine(unit, windows.reshape(-1, len(ones)), ones, (fmt, fmt))
        values = load(total.reshape(operation.shape).astype(np.float64) / operation.counts())
    return arithmetic.store(values, operation.output)
