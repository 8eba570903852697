"""What fusing an epilogue gains, and how wrong a linear layer's gradients are."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gemmlab.analysis.rows import AnyDevice, Devices, evidence_columns, format_names, whole_numbers
from gemmlab.devices.device import Device
from gemmlab.formats.cast import cast
from gemmlab.formats.off_thread import to_float64
from gemmlab.metrics.summary import normwise
from gemmlab.ops.gemm import exact_matmul, linear
from gemmlab.ops.gradients import linear_grad
from gemmlab.ops.result import Result
from gemmlab.studies.grid import Row
from gemmlab.studies.inputs import draw
from gemmlab.studies.sweeps import Formats
from gemmlab.studies.tabulate import tabulate

_HALVES = ("float16", "bfloat16")
_EPILOGUES: dict[str, dict[str, Any]] = {
    "scale": {"alpha": 0.3, "bias": None},
    "bias": {},
    "bias, relu": {"activation": "relu"},
    "bias, gelu": {"activation": "gelu"},
    "bias, silu": {"activation": "silu"},
    "scale, bias, gelu": {"alpha": 0.3, "activation": "gelu"},
}


def fusion_sweep(
    devices: Devices,
    *,
    formats: Formats = _HALVES,
    length: int = 1024,
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """`Result.errors()` of a linear layer for each epilogue, fused and not.

    The product and the bias are Gaussian with unit variance.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    formats : str or list of str
        The operands' formats. None means all those of the first device.
    length : int
        K, the number of terms in each sum.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each device, format, seed and `epilogue`, `fused` and not. `kernels` counts those
        that ran: a live device cannot fuse every epilogue.
    """

    def trial(seed: int, format: str, device: AnyDevice, epilogue: str, fused: bool) -> Row:
        x, b = draw("Gaussian", size, length, seed)
        w, bias = b.T / np.sqrt(len(b)), np.random.default_rng(seed).normal(size=len(x))
        options: dict[str, Any] = {"bias": bias} | _EPILOGUES[epilogue]
        result = linear(x, w, **options, fused=fused, dtype=format, device=device)
        kernels = sum(node["op"] == "kernel" for node in result.plan["lowering"]["nodes"])
        return {"k": len(b), "kernels": kernels, **result.errors()}

    return tabulate(
        trial, ["format", "k", "seed", "epilogue", "fused"], seed=seeds,
        format=format_names(formats, devices), device=devices, epilogue=list(_EPILOGUES),
        fused=(True, False),
    )  # fmt: skip


def gradient_sweep(
    devices: Devices,
    *,
    formats: Formats = ("float32", *_HALVES),
    inputs: Sequence[str] | str = ("Gaussian", "positive"),
    batches: Sequence[int] = (16, 1024),
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """`Result.errors()` of dx, dw and dbias of a size×size layer, in the operands' own type.

    The incoming gradient is divided by 4, which keeps the sums of 65,536 rows within float16.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    formats : str or list of str
        The operands' formats. None means all those of the first device.
    inputs : str or list of str
        Families of `gl.draw`, such as "Gaussian" or "positive".
    batches : list of int
        The numbers of rows in the batch, over which dw sums.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        The layer's inputs, and its outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each device, format, input, batch, seed and `gradient`.
    """

    def trial(input: str, batch: int, seed: int, device: AnyDevice, format: str) -> Iterator[Row]:
        (grad, x), (w, _) = draw(input, size, batch, seed), draw(input, size, size, seed + 1)
        gradients = linear_grad(grad.T / 4, x, w, dtype=format, device=device)
        for name, result in vars(gradients).items():
            yield {"gradient": name, **result.errors(), **evidence_columns(result.plan)}

    return tabulate(
        trial, ["format", "input", "batch", "seed"], input=inputs, batch=batches, seed=seeds,
        device=devices, format=format_names(formats, devices),
    )  # fmt: skip


def small_gradients(
    devices: Devices,
    *,
    powers: Sequence[int] = tuple(range(-24, -5, 2)),
    loss_scale: float = 1024,
    length: int = 1024,
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """The error of float16 dw when the incoming gradient is small.

    The error is against the product of the gradient before its cast, so that the remedies compare.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    powers : list of int
        The gradient is Gaussian times 2**power, from -60 up.
    loss_scale : float
        Loss scaling multiplies the gradient by this before its cast, and divides dw by it.
    length : int
        The number of rows in the batch, over which dw sums.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each device, seed, `gradient_size` and `remedy`: "none", "loss scaling", or a mode
        of the device that converts to bfloat16.
    """

    def trial(format: str, seed: int, gradient_size: float, device: AnyDevice) -> Iterator[Row]:
        a, b = draw("Gaussian", size, length, seed)
        grad, x = a.T * gradient_size, cast(b, format)
        ideal = exact_matmul(grad.T, x).numpy()
        modes = device.profile.library.modes if isinstance(device, Device) else ()
        remedies: dict[str, Any] = {"none": (1, None), "loss scaling": (loss_scale, None)}
        remedies |= {mode.name: (1, mode.name) for mode in modes if mode.to == "bfloat16"}
        for remedy, (scale, mode) in remedies.items():
            stored = cast(grad * scale, format)
            dw = _dw(stored, x, dtype=format, mode=mode, device=device)
            values = to_float64(dw.values) / scale
            yield {
                "remedy": remedy,
                "subnormal_share": float((np.abs(to_float64(stored)) < 2.0**-14).mean()),
                "zero_share": float((values == 0).mean()),
                "normwise": normwise(values - ideal, ideal),
                "slope": float((values * ideal).sum() / (ideal * ideal).sum()),
            } | evidence_columns(dw.plan)

    return tabulate(
        trial, ["format", "seed", "gradient_size"], format="float16", seed=seeds,
        gradient_size=[2.0**power for power in whole_numbers(powers, "powers", -60, 1023)],
        device=devices,
    )  # fmt: skip


def accumulator_bias(
    devices: Devices,
    *,
    formats: Formats = "float16",
    batches: Sequence[int] = (16, 1024),
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """The errors of a float32 dw on Gaussian data, and whether negating grad negates it.

    Half the sum of the two results is the part of the error that does not follow the sign.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    formats : str or list of str
        The operands' formats. None means all those of the first device.
    batches : list of int
        The numbers of rows in the batch, over which dw sums.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each device, format, batch and seed. `asymmetric_share` of the outputs have such a
        part, of which `low_share` are negative. `offset` is its mean, over the root mean square of
        the whole error.
    """

    def trial(batch: int, seed: int, device: AnyDevice, format: str) -> Row:
        grad, x = draw("Gaussian", size, batch, seed)
        options = {"dtype": format, "out_dtype": "float32", "device": device}
        dw, negated = _dw(grad.T, x, **options), _dw(-grad.T, x, **options)
        errors, part = dw.errors(), (to_float64(dw.values) + to_float64(negated.values)) / 2
        return {
            **errors,
            "asymmetric_share": float((part != 0).mean()),
            "low_share": float((part[part != 0] < 0).mean()) if part.any() else np.nan,
            "offset": float(part.mean()) / (errors.abs_rms or 1),
        }

    return tabulate(
        trial, ["format", "batch", "seed"], lambda row: f"{row['format']} into float32",
        batch=batches, seed=seeds, device=devices, format=format_names(formats, devices),
    )  # fmt: skip


def _dw(grad: Any, x: Any, **options: Any) -> Result:
    dw = linear_grad(grad, x, np.zeros((grad.shape[1], x.shape[1])), outputs="dw", **options).dw
    assert dw is not None
    return dw
