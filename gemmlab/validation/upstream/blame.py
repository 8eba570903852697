"""Name the stage that is to blame for some of a result's errors."""

import numpy as np

from gemmlab.ops.result import Result
from gemmlab.program.executor import OUTPUT


def blame(result: Result, where: np.ndarray) -> str:
    """The stage with the largest error at the elements that `where` marks.

    A test rounds its expected value too, so the output's rounding is blamed only if it is alone.
    """

    def size(error: np.ndarray) -> float:
        return float(np.nan_to_num(np.abs(error[where]), nan=np.inf, posinf=np.inf).sum())

    sizes = {stage: size(error.numpy()) for stage, error in result.stages().items()}
    return max(sizes, key=lambda stage: (sizes[stage] > 0, stage != OUTPUT, sizes[stage]))
