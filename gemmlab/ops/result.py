"""What an operator returns."""

import html
from functools import cached_property

import numpy as np
import torch

from gemmlab.backends.live_device import LiveDevice
from gemmlab.backends.problem import Outcome, Plan
from gemmlab.devices.device import Device
from gemmlab.evidence import weakest
from gemmlab.formats.off_thread import to_float64
from gemmlab.formats.rounding import require_subnormals
from gemmlab.limits import require_room
from gemmlab.metrics.summary import Errors, html_table, summarise, ulp_errors
from gemmlab.ops.truth import Truth


class Result:
    """A device's output, with the exact answer and the plan of how it was computed.

    `values` is a CPU tensor in the output type. `plan` is a JSON-ready dict of the stages
    "operands", "unit", "schedule", "epilogue" and "lowering", each with its "evidence" and
    "description". `amax` is a scaled product's largest magnitude, obtained as the epilogue says.
    """

    def __init__(self, truth: Truth, device: Device | LiveDevice, outcome: Outcome) -> None:
        self.values: torch.Tensor = outcome.values
        self.plan: Plan = outcome.plan
        self.amax: torch.Tensor | None = outcome.amax
        self.device = device
        self._unrounded = outcome.unrounded
        self._truth = truth

    @property
    def evidence(self) -> str:
        """The weakest of the stages' labels."""
        return weakest(stage["evidence"] for stage in self.plan.values())

    @cached_property
    def reference(self) -> torch.Tensor:
        """The exact result of the stored operands, correctly rounded to float64.

        Activations, their gradients and batch norm are computed in float64.
        """
        require_subnormals()
        return torch.from_numpy(np.asarray(self._truth.reference()))

    def errors(self) -> Errors:
        """Normwise, componentwise and ULP errors, signed bias, and counts of non-finite values."""
        require_room("measuring these errors", 90 * self.values.numel(), 0)
        return summarise(
            self._float64(),
            self.reference.numpy(),
            self._error(),
            self._scale,
            self._truth.output,
        )

    def ulps(self) -> torch.Tensor:
        """Each element's signed error, in units in the last place of the output type."""
        ulps = ulp_errors(self._error(), self.reference.numpy(), self._truth.output)
        return torch.as_tensor(ulps)

    def __repr__(self) -> str:
        stages = (f"  {name:<9}{text} [{label}]" for name, text, label in self._stages())
        return "\n".join([self._headline(), *stages, str(self.values)])

    def _repr_html_(self) -> str:
        return (
            f"<p><b>{html.escape(self._headline())}</b></p>{html_table(self._stages())}"
            f"<pre>{html.escape(str(self.values))}</pre>"
        )

    def _headline(self) -> str:
        truth, how = self._truth, "measured on" if self.device.is_live else "emulated as"
        shape = tuple(self.values.shape)
        return f"{truth.operator} {how} {self.device.title}: {shape} {truth.output.name}"

    def _stages(self) -> list[tuple[str, ...]]:
        return [
            (name, stage["description"], stage["evidence"]) for name, stage in self.plan.items()
        ]

    def _float64(self) -> np.ndarray:
        return to_float64(self.values)

    def _error(self) -> np.ndarray:
        require_subnormals()
        if self._truth.output.bits == 64 and self._truth.is_exact:
            # The rounded reference is too coarse to subtract.
            return np.asarray(-self._truth.reference(minus=self._float64()))
        with np.errstate(invalid="ignore"):
            return np.asarray(self._float64() - self.reference.numpy())

    @cached_property
    def _scale(self) -> np.ndarray:
        return np.minimum(self._truth.scale(), np.finfo(np.float64).max)
