"""What fusing an epilogue gains, and how wrong a linear layer's gradients are."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from gemmlab.analysis.rows import (
    Devices,
    Rows,
    as_devices,
    as_list,
    format_names,
    whole_number,
    whole_numbers,
)
from gemmlab.devices.device import Device
from gemmlab.formats.cast import cast
from gemmlab.formats.off_thread import to_float64
from gemmlab.metrics.summary import distance
from gemmlab.ops.gemm import exact_matmul, linear
from gemmlab.ops.gradients import linear_grad
from gemmlab.studies.inputs import draw, input_name
from gemmlab.studies.sweeps import Formats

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

    The product and the bias are Gaussian with unit variance. `kernels` counts those that ran: a
    live device cannot fuse every epilogue.
    """
    targets, rows = as_devices(devices), Rows()
    length, size = whole_number(length, "length"), whole_number(size, "size")
    for seed, fmt in product(whole_numbers(seeds, "seeds", 0), format_names(formats, targets)):
        x, b = draw("Gaussian", size, length, seed)
        layer = {
            "x": x,
            "w": b.T / np.sqrt(length),
            "bias": np.random.default_rng(seed).normal(size=size),
        }
        for device, (name, options), fused in product(targets, _EPILOGUES.items(), (True, False)):
            with rows.attempt(device, fmt):
                result = linear(**layer | options, fused=fused, dtype=fmt, device=device)
                kernels = sum(node["op"] == "kernel" for node in result.plan["lowering"]["nodes"])
                rows.add(
                    device, result.plan, format=fmt, k=length, seed=seed, epilogue=name,
                    fused=fused, kernels=kernels, **result.errors(),
                )  # fmt: skip
    return rows.table()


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
    """
    targets, rows = as_devices(devices), Rows()
    size = whole_number(size, "size")
    for family, batch, seed in product(
        as_list(inputs),
        whole_numbers(batches, "batches"),
        whole_numbers(seeds, "seeds", 0),
    ):
        (grad, x), (w, _) = draw(family, size, batch, seed), draw(family, size, size, seed + 1)
        columns = {"input": input_name(family), "batch": batch, "seed": seed}
        for device, fmt in product(targets, format_names(formats, targets)):
            with rows.attempt(device, fmt):
                gradients = linear_grad(grad.T / 4, x, w, dtype=fmt, device=device)
                for name, result in vars(gradients).items():
                    rows.add(
                        device, result.plan, format=fmt, **columns, gradient=name, **result.errors()
                    )
    return rows.table()


def small_gradients(
    devices: Devices,
    *,
    powers: Sequence[int] = tuple(range(-24, -5, 2)),
    loss_scale: float = 1024,
    length: int = 1024,
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """The error of float16 dw when the incoming gradient is Gaussian times 2**power.

    Each `remedy` is "none", "loss scaling", or one of the device's modes. The error is against the
    product of the gradient before its cast, so that the remedies compare.
    """
    targets, rows = as_devices(devices), Rows()
    length, size = whole_number(length, "length"), whole_number(size, "size")
    for seed, power in product(
        whole_numbers(seeds, "seeds", 0), whole_numbers(powers, "powers", -60, 1023)
    ):
        a, b = draw("Gaussian", size, length, seed)
        grad, x, w = a.T * 2.0**power, cast(b, "float16"), np.zeros((size, size))
        truth = exact_matmul(grad.T, x).numpy()
        for device in targets:
            remedies: dict[str, Any] = {"none": (1, None), "loss scaling": (loss_scale, None)}
            for mode in device.profile.library.modes if isinstance(device, Device) else ():
                if mode.to == "bfloat16":
                    remedies[mode.name] = (1, mode.name)
            for remedy, (scale, name) in remedies.items():
                with rows.attempt(device, "float16"):
                    stored = cast(grad * scale, "float16")
                    dw = linear_grad(
                        stored, x, w, outputs="dw", dtype="float16", mode=name, device=device
                    ).dw
                    assert dw is not None
                    values = to_float64(dw.values) / scale
                    rows.add(
                        device, dw.plan, format="float16", seed=seed, gradient_size=2.0**power,
                        remedy=remedy,
                        subnormal_share=float((np.abs(to_float64(stored)) < 2.0**-14).mean()),
                        zero_share=float((values == 0).mean()),
                        normwise=distance(values, truth, truth),
                        slope=float((values * truth).sum() / (truth * truth).sum()),
                    )  # fmt: skip
    return rows.table()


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
    `asymmetric_share` of the outputs have one, of which `low_share` are negative. `offset` is its
    mean, over the root mean square of the whole error.
    """
    targets, rows = as_devices(devices), Rows()
    size = whole_number(size, "size")
    for batch, seed in product(whole_numbers(batches, "batches"), whole_numbers(seeds, "seeds", 0)):
        grad, x = draw("Gaussian", size, batch, seed)
        for device, fmt in product(targets, format_names(formats, targets)):
            with rows.attempt(device, f"{fmt} into float32"):
                dw, negated = (
                    linear_grad(
                        sign * grad.T, x, np.zeros((size, size)), outputs="dw", dtype=fmt,
                        out_dtype="float32", device=device,
                    ).dw
                    for sign in (1, -1)
                )  # fmt: skip
                assert dw is not None and negated is not None
                errors, part = dw.errors(), (to_float64(dw.values) + to_float64(negated.values)) / 2
                rows.add(
                    device, dw.plan, format=fmt, batch=batch, seed=seed, **errors,
                    asymmetric_share=float((part != 0).mean()),
                    low_share=float((part[part != 0] < 0).mean()) if part.any() else np.nan,
                    offset=float(part.mean()) / (errors.abs_rms or 1),
                )  # fmt: skip
    return rows.table()
