"""What a call means in exact arithmetic."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gemmlab.activations import activate
from gemmlab.backends.backend import Backend
from gemmlab.batches import product_shape
from gemmlab.exact.matmul import exact_gemm
from gemmlab.program.problem import Arrays, Problem


class Reference(Protocol):
    @property
    def is_exact(self) -> bool:
        """Whether the values are rounded only once, and so can take `minus`."""

    def values(self, minus: np.ndarray | None = None) -> np.ndarray:
        """The float64 result, less `minus` before its rounding."""

    def scale(self) -> np.ndarray:
        """The sum of the magnitudes of each output's terms, such as |A||B|."""

    def record_stages(self, backend: Backend) -> Arrays:
        """The output if all after a stage were exact; empty if the stages cannot be told apart."""
        return {}


@dataclass(frozen=True)
class ProductReference:
    stored: Problem

    @property
    def problem(self) -> Problem:
        return self.stored.in_floats()

    @property
    def is_exact(self) -> bool:
        return not self.stored.epilogue.activation

    def values(self, minus: np.ndarray | None = None) -> np.ndarray:
        def of_part(part: Problem, index: Any) -> Arrays:
            left, right, alpha, addends = part.terms()
            if minus is not None:
                addends.append((-1.0, minus[index].reshape(product_shape(left, right))))
            exact = exact_gemm(left, right, alpha, addends)
            return {"exact": activate(exact, part.epilogue.activation, part.epilogue.reserve)}

        return self.problem.assemble(of_part)["exact"]

    @np.errstate(all="ignore")
    def scale(self) -> np.ndarray:
        """Nothing cancels in it, so float64 is enough."""

        def of_part(part: Problem, _: Any) -> Arrays:
            left, right, alpha, addends = part.terms()
            scale = np.abs(left, dtype=np.float64) @ np.abs(right, dtype=np.float64)
            scale *= abs(alpha)
            for weight, addend in addends:
                scale += abs(weight) * np.abs(addend, dtype=np.float64)
            return {"scale": scale}

        return self.problem.assemble(of_part)["scale"]

    def record_stages(self, backend: Backend) -> Arrays:
        return backend.record_stages(self.problem)
