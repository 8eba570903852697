"""Share a result's error out among the stages that made it."""

import numpy as np

from gemmlab.backends.problem import Problem
from gemmlab.backends.trace import trace
from gemmlab.devices.device import Device
from gemmlab.metrics.closeness import same_values
from gemmlab.ops.convolution import ConvolutionTruth
from gemmlab.ops.result import Result
from gemmlab.ops.truth import GemmTruth

OPERANDS, UNIT, SCHEDULE, EPILOGUE = "operands", "unit", "schedule", "epilogue"
OUTPUT = "output rounding"
STAGES = (OPERANDS, UNIT, SCHEDULE, EPILOGUE, OUTPUT)
UNSEEN = "device"  # every stage after the cast, where they cannot be told apart


def stage_errors(result: Result) -> dict[str, np.ndarray]:
    """Each stage's signed error, element by element. They add up to values - reference.

    The unit's is that of all the chains, added exactly; the schedule's is that of joining them.
    A live device shows only its output, and float64 has no wider type to hold its stages.
    """
    truth, device = result._truth, result.device
    if not isinstance(device, Device) or truth.output.bits == 64:
        return {UNSEEN: result._error()}
    reference, values = result.reference.numpy(), result._float64()
    if isinstance(truth, GemmTruth):
        path = _path(truth.problem, device, reference)
    elif isinstance(truth, ConvolutionTruth) and not truth.statistics:
        path = np.empty((4, *truth.convolution.problem.shape))
        whole = reference.reshape(path.shape[1:])
        for place, tile in truth.convolution.tiles():
            path[:, *place] = _path(tile, device, whole[place])
        path = path.reshape(4, *reference.shape)
    else:
        return {UNSEEN: result._error()}
    steps = [reference, *path, values]
    return {name: change(steps[i + 1], steps[i]) for i, name in enumerate(STAGES)}


def change(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """after - before. Only the step that makes a value infinite or NaN is charged with it."""
    with np.errstate(invalid="ignore"):
        return np.where(same_values(after, before), 0.0, after - before)


def _path(problem: Problem, device: Device, reference: np.ndarray) -> np.ndarray:
    converted, *later = trace(problem, device)
    return np.stack([reference if converted is None else converted, *later])
