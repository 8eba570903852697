"""What int4 and int8 weights cost, stage by stage."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from gemmlab.analysis.rows import Devices, as_devices, as_list, whole_number, whole_numbers
from gemmlab.errors import InputError
from gemmlab.formats.cast import cast
from gemmlab.metrics.summary import normwise
from gemmlab.ops.dequant import dequant_matmul
from gemmlab.ops.gemm import exact_matmul
from gemmlab.program.conversions import ORDERS
from gemmlab.program.executor import OPERANDS
from gemmlab.quant.quantize import quantize
from gemmlab.quant.quantized import Quantized
from gemmlab.studies.fp8 import Inputs, layers
from gemmlab.studies.inputs import Layer
from gemmlab.studies.stages import device_stages
from gemmlab.studies.tabulate import Rows


def weight_stages(
    devices: Devices,
    *,
    inputs: Inputs = "Gaussian",
    stored: Quantized | None = None,
    group_sizes: Sequence[int] = (32, 128, 512),
    length: int = 4096,
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """Normwise errors by stage, for each bit width, group size and symmetry, with device defaults.

    Activations and scales are float16, and the true result is that of the unquantised weight.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    inputs : str, list of str or layer
        Families of `gl.draw`, or a layer from `load_layer`, which has its own shape and no seed.
    stored : Quantized, optional
        An integer, FP4 or FP8 weight to take as it is. `inputs` is then its `stored_layer`.
    group_sizes : list of int
        Those that do not divide K are left out. K itself, a scale for each channel, is added.
    length : int
        K, the number of terms in each sum.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        The errors `quantisation`, `dequantisation`, `accumulation`, `output_rounding` and `total`.
        A live device's `accumulation` includes its output rounding.
    """
    targets, rows = as_devices(devices), Rows()
    if stored and not all(isinstance(layer, Layer) for layer in as_list(inputs)):
        raise InputError("stored needs its own layer as inputs: pass inputs=stored_layer(stored)")
    for columns, layer in layers(inputs, whole_number(length, "length"), seeds, size):
        x = cast(layer.a, "float16")
        ideal = exact_matmul(x, layer.b).numpy()
        for weight in _weights(layer, stored, whole_numbers(group_sizes, "group_sizes")):
            # This stage is the same in any IEEE 754 arithmetic, and a live device does not show it.
            control = dequant_matmul(x, weight, device="ieee", order="before")
            exact, dequantisation = control.reference.numpy(), control.stages()[OPERANDS].numpy()
            shared = columns | {
                "format": "float16",
                "weights": weight.format,
                "group_size": control.plan["operands"]["b"]["group_size"],
                "symmetric": weight.zero_point is None and weight.minimum is None,
                "quantisation": np.nan if stored else normwise(exact - ideal, ideal),
                "dequantisation": normwise(dequantisation, ideal),
            }
            for device in targets:
                with rows.attempt(device, "float16"):
                    result = dequant_matmul(x, weight, device=device, order="before")
                    sizes = device_stages(result, ideal, counted=dequantisation)
                    rows.add(device, result.plan, **shared, **sizes)
    return rows.table()


def dequant_sweep(
    devices: Devices,
    *,
    inputs: Inputs = ("Gaussian", "positive"),
    lengths: Sequence[int] = (4096,),
    group_size: int = 32,
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """`Result.errors()` of float16 times symmetric int4, for each order and accumulator.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    inputs : str, list of str or layer
        Families of `gl.draw`, or a layer from `load_layer`, which has its own shape and no seed.
    lengths : list of int
        The values of K, the number of terms in each sum.
    group_size : int
        The weights along K that share a float16 scale. It divides each K.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each device, input, K, seed, `accumulate` and `order`.
    """
    targets, rows = as_devices(devices), Rows()
    for columns, layer in layers(inputs, lengths, seeds, size):
        weight = quantize(layer.b.T, "int4", group_size=group_size, scale_dtype="float16")
        for device, accumulator, order in product(targets, ("float32", "float16"), ORDERS):
            what = (
                "float16 accumulation" if accumulator == "float16" else f"scaling {order} the sum"
            )
            with rows.attempt(device, what):
                options: dict[str, Any] = {"accumulate": accumulator, "order": order}
                result = dequant_matmul(layer.a, weight, device=device, dtype="float16", **options)
                rows.add(
                    device, result.plan, **columns, format="float16", **options, **result.errors()
                )
    return rows.table()


def _weights(layer: Layer, stored: Quantized | None, group_sizes: list[int]) -> Iterator[Quantized]:
    if stored:
        yield _rows(stored, layer.sample.columns)
        return
    length = len(layer.b)
    sizes = [size for size in group_sizes if length % size == 0 and size < length] + [length]
    for name, size, symmetric in product(("int4", "int8"), sizes, (True, False)):
        yield quantize(layer.b.T, name, group_size=size, symmetric=symmetric, scale_dtype="float16")


def _rows(weight: Quantized, chosen: slice | np.ndarray) -> Quantized:
    """Some outputs of a weight, each with its own copy of the scales that it shared."""
    rows = torch.from_numpy(np.arange(weight.shape[0])[chosen])
    if weight.block is None:
        return replace(weight, codes=weight.codes[rows])
    height, width = weight.block
    shared: dict[str, Any] = {
        name: tensor[rows // height]
        for name in ("scale", "zero_point", "minimum")
        if (tensor := getattr(weight, name)) is not None
    }
    return replace(weight, codes=weight.codes[rows], block=(1, width), **shared)
