"""What scaling into FP8 and FP4 costs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from gemmlab.analysis.rows import AnyDevice, Devices, as_devices, as_list, whole_number
from gemmlab.errors import RefusedError
from gemmlab.evidence import EXACT
from gemmlab.formats.cast import cast
from gemmlab.formats.off_thread import to_float32, to_float64
from gemmlab.formats.records import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, get_format
from gemmlab.formats.tensors import to_tensor
from gemmlab.metrics.summary import normwise
from gemmlab.ops.gemm import exact_matmul
from gemmlab.ops.result import Result
from gemmlab.ops.scaled import scaled_mm
from gemmlab.quant.quantize import quantize
from gemmlab.quant.quantized import Quantized
from gemmlab.studies.fp8 import (
    Inputs,
    fp8_formats,
    layers,
    noting_ignored_fast_accumulation,
    padded_operands,
)
from gemmlab.studies.inputs import Layer
from gemmlab.studies.stages import device_stages
from gemmlab.studies.tabulate import Rows

# Each recipe's granularity for a and for b, and its other arguments to quantize.
RECIPES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "tensor": ("tensor", "tensor", {}),
    "tensor, power of two": ("tensor", "tensor", {"power_of_two": True}),
    "row": ("row", "row", {}),
    "1x128": ("1x128", "1x128", {}),
    "128x128": ("1x128", "128x128", {}),
    "mxfp8": ("mx", "mx", {"dtype": "mxfp8"}),
    "mxfp8, scale rounded up": ("mx", "mx", {"dtype": "mxfp8", "target": 448}),
    "mxfp4": ("mx", "mx", {"dtype": "mxfp4"}),
    "nvfp4": ("nvfp4", "nvfp4", {"dtype": "nvfp4"}),
}
_NO_DEVICE = {"unit_evidence": EXACT, "library_evidence": EXACT}
TARGETS = ((E4M3, 448), (E4M3FNUZ, 224), (E4M3FNUZ, 240), (E5M2, 57344), (E5M2FNUZ, 57344))


def scale_sweep(
    *,
    formats: Sequence[str] = (E4M3.name, E5M2.name),
    inputs: Inputs = "Gaussian",
    margins: Sequence[float] = tuple(range(-8, 37, 2)),
    length: int = 1024,
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """The quantisation error when both tensors' scales are 2**margin times the one that fits.

    The products are exact, so no device takes part.

    Parameters
    ----------
    formats : str or list of str
        The FP8, FP6 or FP4 formats to quantise to.
    inputs : str, list of str or layer
        Families of `gl.draw`, or a layer from `load_layer`, which has its own shape and no seed.
    margins : list of float
        In binades, from -256 to 256. Below 0, the largest values saturate.
    length : int
        K, the number of terms in each sum.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each input, seed, format and margin: the `normwise` error, and the shares of the
        operands' values that `saturated` and `underflowed`.
    """
    rows = []
    for columns, layer in layers(inputs, whole_number(length, "length"), seeds, size):
        ideal = exact_matmul(layer.a, layer.b).numpy()
        amaxes = [[np.abs(x).max()] for x in layer.whole]
        for name, margin in product(as_list(formats), as_list(margins)):
            a, b = (
                quantize(x, name, margin=margin, amax_history=amax)
                for x, amax in zip((layer.a, layer.b), amaxes, strict=True)
            )
            error = normwise(_exact(a, b) - ideal, ideal)
            scale = {"format": a.format, "margin": margin, "scale_factor": 2.0**margin}
            rows.append(columns | scale | {"normwise": error} | _losses(a, b))
    return pd.DataFrame(rows).assign(**_NO_DEVICE)


def format_comparison(
    *, inputs: Inputs = "Gaussian", length: int = 1024, seeds: Sequence[int] = (0,), size: int = 32
) -> pd.DataFrame:
    """The quantisation error of tensor-wise scaling by FP8 format and target, with exact products.

    Parameters
    ----------
    inputs : str, list of str or layer
        Families of `gl.draw`, or a layer from `load_layer`, which has its own shape and no seed.
    length : int
        K, the number of terms in each sum.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each input, seed, format and `target`, with the `normwise` error. `differing` is
        the share of outputs, rounded to bfloat16, that differ from e4m3fn's at 448.
    """
    rows = []
    for columns, layer in layers(inputs, whole_number(length, "length"), seeds, size):
        ideal, first = exact_matmul(layer.a, layer.b).numpy(), None
        for fmt, target in TARGETS:
            a, b = _quantized(layer, "tensor", fmt.name, target=target)
            exact = _exact(a, b)[:, : ideal.shape[1]]
            rounded = to_float64(cast(exact, "bfloat16"))
            first = rounded if first is None else first
            measures = {
                "normwise": normwise(exact - ideal, ideal),
                "differing": float((rounded != first).mean()),
            }
            rows.append(columns | {"format": fmt.name, "target": target} | measures)
    return pd.DataFrame(rows).assign(**_NO_DEVICE)


def recipe_comparison(
    devices: Devices,
    *,
    inputs: Inputs = "Gaussian",
    length: int = 4096,
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """Each recipe's normwise error against the unquantised product, stage by stage.

    Accumulation is torch's default, and the output is bfloat16, or float32 where that is refused.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    inputs : str, list of str or layer
        Families of `gl.draw`, or a layer from `load_layer`, which has its own shape and no seed.
    length : int
        K, the number of terms in each sum.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each device, input, seed and `recipe`. `quantisation` needs no device;
        `accumulation`, `output_rounding` and `total` are NaN where the device refuses the recipe. A
        live device's `accumulation` includes its output rounding.
    """
    targets, rows = as_devices(devices), Rows()
    e4m3, _ = fp8_formats(targets)
    for (columns, layer), recipe in product(
        layers(inputs, whole_number(length, "length"), seeds, size), RECIPES
    ):
        ideal = exact_matmul(*padded_operands(layer)).numpy()
        a, b = _quantized(layer, recipe, e4m3)
        shared = columns | {"recipe": recipe, "format": a.format}
        shared["quantisation"] = normwise(_exact(a, b) - ideal, ideal)
        for device in targets:
            plan, stages = None, dict.fromkeys(("accumulation", "output_rounding", "total"), np.nan)
            with rows.attempt(device, recipe.partition(",")[0]):
                result = _into_bfloat16(a, b, device)
                plan, stages = result.plan, device_stages(result, ideal)
            rows.add(
                device, plan, **shared, **stages, output=plan["epilogue"]["output"] if plan else ""
            )
    return rows.table()


def accumulation_sweep(
    devices: Devices,
    *,
    inputs: Inputs = ("Gaussian", "positive"),
    lengths: Sequence[int] = (4096,),
    seeds: Sequence[int] = (0,),
    size: int = 32,
) -> pd.DataFrame:
    """The errors of tensor-wise e4m3 into float32, with fast accumulation and without.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    inputs : str, list of str or layer
        Families of `gl.draw`, or a layer from `load_layer`, which has its own shape and no seed.
    lengths : list of int
        The values of K, the number of terms in each sum.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.
    size : int
        M and N: each product has size × size outputs.

    Returns
    -------
    pandas.DataFrame
        A row for each device, input, K, seed and `accumulation` ("fast" or "default"). `normwise`
        and `bias` are those of `Result.errors()`, and `quantisation` is the normwise error that the
        quantised operands bring.
    """
    targets, rows = as_devices(devices), Rows()
    e4m3, _ = fp8_formats(targets)
    for columns, layer in layers(inputs, lengths, seeds, size):
        ideal = exact_matmul(*padded_operands(layer)).numpy()
        a, b = _quantized(layer, "tensor", e4m3)
        for device, (mode, fast) in product(targets, [("fast", True), ("default", False)]):
            with rows.attempt(device, e4m3), noting_ignored_fast_accumulation(rows, device):
                result = scaled_mm(a, b, device=device, out_dtype="float32", use_fast_accum=fast)
                errors = result.errors()
                # The padding's columns are exact zeros, which would dilute a mean.
                kept = layer.b.shape[1] / ideal.shape[1]
                rows.add(
                    device, result.plan, **columns, format=e4m3, accumulation=mode,
                    normwise=errors.normwise, bias=errors.bias / kept,
                    quantisation=normwise(result.reference.numpy() - ideal, ideal),
                )  # fmt: skip
    return rows.table()


def _quantized(
    layer: Layer, recipe: str, dtype: str, **options: Any
) -> tuple[Quantized, Quantized]:
    """The sampled operands, padded, with the scales that the whole layer gives them."""
    *granularities, own = RECIPES[recipe]
    arguments: dict[str, Any] = {"dtype": dtype, **own, **options}
    a, b = layer.whole
    lines = (np.pad(x, [(0, 0), (0, -len(b) % 32)]) for x in (a, b.T))
    first, second = (
        quantize(x, granularity=granularity, **arguments)
        for x, granularity in zip(lines, granularities, strict=True)
    )
    columns = layer.sample.columns
    return _sampled_rows(first, layer.sample.rows, 0), _sampled_rows(
        second, columns, -len(columns) % 32
    ).T


def _sampled_rows(q: Quantized, chosen: np.ndarray, zeros: int) -> Quantized:
    """Some rows of q, then rows of zeros. 128×128 scales become the 1×128 ones that equal them."""
    index = np.pad(chosen, (0, zeros))
    values = to_float32(q.codes)[index]
    values[len(chosen) :] = 0
    codes = to_tensor(values, get_format(q.format))
    if q.block is None:
        return replace(q, codes=codes)
    scale = to_tensor(to_float32(q.scale)[index // q.block[0]], get_format(q.scale.dtype))
    return replace(q, codes=codes, scale=scale, block=(1, q.block[1]))


def _exact(a: Quantized, b: Quantized) -> np.ndarray:
    return exact_matmul(a.dequantize("float64"), b.dequantize("float64")).numpy()


def _losses(a: Quantized, b: Quantized) -> dict[str, float]:
    count = a.codes.numel() + b.codes.numel()
    return {
        "saturated": (a.saturated + b.saturated) / count,
        "underflowed": (a.underflowed + b.underflowed) / count,
    }


def _into_bfloat16(a: Quantized, b: Quantized, device: AnyDevice) -> Result:
    try:
        return scaled_mm(a, b, device=device, out_dtype="bfloat16")
    except RefusedError:
        return scaled_mm(a, b, device=device, out_dtype="float32")
