"""Name the stage that is to blame for some of a result's errors."""

import numpy as np

from gemmlab.ops.result import Result
from gemmlab.ops.stages import OUTPUT, stage_errors


def blame(result: Result, where: np.ndarray) -> str:
    """The stage with the largest error at the elements that `where` marks.

    A test rounds its expected value too, so the output's rounding is blamed only if it is alone.
    """

    def size(error: np.ndarray) -> float:
        return float(np.nan_to_num(np.abs(error[where]), nan=np.inf, posinf=np.inf).sum())

    errors = stage_errors(result)
    sizes = {stage: size(error) for stage, error in errors.items()}
    return max(sizes, key=lambda stage: (sizes[stage] > 0, stage != OUTPUT, sizes[stage]))
