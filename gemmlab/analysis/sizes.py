"""The size of an error that is not a Result's own, such as one stage's."""

import numpy as np

from gemmlab.errors import InputError
from gemmlab.formats.tensors import read_values
from gemmlab.metrics import summary


def normwise(error: object, reference: object) -> float:
    """The Frobenius norm of an error, over that of the reference.

    Parameters
    ----------
    error, reference : tensors or arrays of one shape
        A lone number counts as that error at every output.

    Returns
    -------
    float
        It is infinite or NaN if any error is.
    """
    top, bottom = (
        read_values(x, name)[0].astype(np.float64)
        for x, name in ((error, "error"), (reference, "reference"))
    )
    if not bottom.size or top.shape not in ((), bottom.shape):
        raise InputError(
            f"error and reference must have one shape, with outputs in it, not {top.shape} and "
            f"{bottom.shape}"
        )
    return summary.normwise(top, bottom)
