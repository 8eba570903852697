"""A layer's error, stage by stage."""

from itertools import product

import numpy as np
import pandas as pd

from gemmlab.analysis.explain import TOTAL, explain
from gemmlab.analysis.rows import Devices, Rows, as_devices, format_names
from gemmlab.formats.off_thread import to_float64
from gemmlab.metrics.summary import distance
from gemmlab.ops import stages
from gemmlab.ops.gemm import exact_matmul
from gemmlab.studies.inputs import Layer
from gemmlab.studies.sweeps import Formats

_ARITHMETIC = (stages.UNIT, stages.SCHEDULE, stages.EPILOGUE, stages.UNSEEN)


def error_stages(devices: Devices, layer: Layer, *, formats: Formats = None) -> pd.DataFrame:
    """`explain`'s stages in three groups, normwise against the exact product of the given layer.

    `input_rounding` is the cast's, with the library's conversions; `arithmetic` is the device's up
    to its accumulator; `output_rounding` is the last step's. Signed, they add up to `total`; their
    norms do not. A live device shows only its output, so its `arithmetic` is all that follows the
    cast.
    """
    targets, rows = as_devices(devices), Rows()
    truth = exact_matmul(layer.a, layer.b).numpy()
    zero = np.zeros(truth.shape)
    for device, name in product(targets, format_names(formats, targets)):
        with rows.attempt(device, name):
            found = explain(layer.a, layer.b, device=device, dtype=name)
            errors = {stage: error.numpy() for stage, error in found.errors.items()}
            groups = {
                "input_rounding": errors[stages.OPERANDS],
                "arithmetic": sum(errors.get(stage, zero) for stage in _ARITHMETIC),
                "output_rounding": errors.get(stages.OUTPUT, np.nan if device.is_live else zero),
                "total": errors[TOTAL],
            }
            rows.add(
                device,
                found.result.plan,
                format=name,
                **{stage: distance(np.asarray(e), zero, truth) for stage, e in groups.items()},
                nonfinite=int(np.sum(~np.isfinite(to_float64(found.result.values)))),
            )
    return rows.table()
