"""Print a hash of every operator's output on every profile, in every format and schedule.

Run it on two checkouts and compare the listings, to show that a change moved no bit:

    PYTHONPATH=../old python tools/fingerprint.py > old.txt
    PYTHONPATH=. python tools/fingerprint.py | diff old.txt -
"""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import torch

import gemmlab as gl

Call = Callable[[], gl.Result]

SCHEDULES = [
    None,
    "promoted",
    "sliced",
    *(
        {"splits": 3, "tile": 128, "order": order, "reduction": reduction}
        for order in ("contiguous", "interleaved")
        for reduction in ("accumulator", "pairwise", "output", "in_place")
    ),
    {"splits": 2, "tile": 128, "promote_every": 64},
]
EPILOGUES = [
    {"alpha": 0},
    {"alpha": -0.3, "beta": 2.7, "activation": "gelu"},
    {"alpha": -0.3, "beta": 2.7, "activation": "relu", "fused": False},
    {"fused": False},
]


def drawn(*shape: int, spread: int = 3) -> np.ndarray:
    rng = np.random.default_rng(shape)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-spread, 2, shape)).astype("float32")


def plain_calls(device: str, dtype: str) -> Iterator[Call]:
    a, b, c = drawn(5, 650, spread=16), drawn(650, 7), drawn(5, 7)
    a[0, :3], a[1] = [np.inf, np.nan, 1], 0
    given = {"device": device, "dtype": dtype}
    for out, instruction in product(["float32", "float16", "float64"], [None, "mma.sync"]):
        yield partial(gl.mma, a, b, c, out_dtype=out, instruction=instruction, **given)
    for schedule, epilogue in product(SCHEDULES, EPILOGUES[1:3]):
        yield partial(gl.addmm, c, a, b, schedule=schedule, **epilogue, **given)
    for schedule, accumulate in product(SCHEDULES, [None, "float16"]):
        yield partial(gl.matmul, a, b, schedule=schedule, accumulate=accumulate, **given)
    for epilogue, mode in product(EPILOGUES, [None, "native", *gl.device(device).modes]):
        yield partial(gl.addmm, c, a[:, 3:], b[3:], mode=mode, **epilogue, **given)
    yield partial(gl.matmul, a[2], b[:, 0], out_dtype="float32", **given)
    yield partial(gl.matmul, a[:, :0], b[:0], **given)
    yield partial(gl.baddbmm, c, drawn(2, 5, 70), drawn(2, 70, 7), **given)
    yield partial(gl.linear, drawn(2, 3, 650), b.T, c[0], activation="silu", **given)
    yield partial(gl.dense, a[1:], b.T, c[0], **given)
    x, w = drawn(2, 8, 7, 6), drawn(8, 4, 3, 3)
    norm = {"mean": drawn(8), "var": np.abs(drawn(8))}
    for schedule in (None, "sliced"):
        options = {"groups": 2, "stride": 2, "padding": 1, "schedule": schedule} | given
        yield partial(gl.conv2d, x, w, drawn(8), activation="relu", **options)
        yield partial(gl.conv_transpose2d, x, w, drawn(8), fused=False, **options)
    for fold in (True, False):
        yield partial(gl.conv2d, x, w, groups=2, batch_norm=norm, fold=fold, **given)
    yield partial(gl.mobile.avg_pool2d, x, 3, **given)
    for name, place in product(["dx", "dw", "dbias"], ["output", "input"]):
        reserve = c if place == "output" else drawn(5, 90)
        options = {"activation": "gelu", "reserve": reserve, "activation_on": place} | given
        yield partial(gradient, name, c, drawn(5, 90), drawn(7, 90), **options)


def gradient(name: str, *operands: np.ndarray, **options: object) -> gl.Result:
    return getattr(gl.linear_grad(*operands, outputs=name, **options), name)


def scaled_calls(device: str) -> Iterator[Call]:
    a, b, fmt = drawn(16, 640), drawn(640, 32), gl.device(device).fp8_formats[0]
    pairs = [
        (gl.quantize(a, fmt, granularity=first), gl.quantize(b, fmt, granularity=second, axis=0))
        for first, second in [
            ("tensor", "tensor"), ("row", "row"), ("1x128", "1x128"), ("1x128", "128x128"),
            ("mx", "mx"),
        ]
    ]  # fmt: skip
    pairs += [(gl.quantize(a, f, axis=1), gl.quantize(b, f, axis=0)) for f in ("mxfp4", "nvfp4")]
    bias = gl.cast(drawn(32), "bfloat16")
    for pair in pairs:
        call = partial(gl.scaled_mm, *pair, device=device)
        for schedule, fast in product(SCHEDULES, [False, True]):
            yield partial(call, out_dtype="bfloat16", schedule=schedule, use_fast_accum=fast)
        yield partial(call, out_dtype="float32")
        yield partial(call, out_dtype="bfloat16", bias=bias)
        yield partial(call, out_dtype=fmt, bias=bias, scale_result=0.3)
    empty = gl.cast(a[:, :0], fmt), gl.cast(b[:0], fmt)
    yield partial(gl.scaled_mm, *empty, device=device, out_dtype="bfloat16", bias=bias)


def dequantising_calls(device: str) -> Iterator[Call]:
    x, w = drawn(2, 2, 384), drawn(6, 384)
    grouped = gl.quantize(w, "int4", group_size=32, symmetric=False)
    shuffled = torch.from_numpy(np.random.default_rng(0).permutation(384) // 32)
    weights = [
        grouped,
        gl.quantize(w, "int8", granularity="channel"),
        gl.Quantized(grouped.codes, grouped.scale, "int4", (1, 32), group_index=shuffled),
    ]
    for weight, dtype in product(weights, ["float16", "bfloat16", "float32"]):
        call = partial(gl.dequant_matmul, x, weight, device=device, dtype=dtype, bias=drawn(6))
        for order, accumulate in product(["before", "after"], [None, "float16"]):
            yield partial(call, order=order, accumulate=accumulate, activation="silu")
        for schedule in SCHEDULES[1:] if weight is grouped else ():
            yield partial(call, schedule=schedule)


def all_calls() -> Iterator[tuple[str, Call]]:
    for device in gl.devices().profile:
        kinds = {dtype: plain_calls(device, dtype) for dtype in gl.device(device).formats}
        kinds |= {"scaled": scaled_calls(device), "dequantising": dequantising_calls(device)}
        for kind, calls in kinds.items():
            yield from ((f"{device} {kind} {number}", call) for number, call in enumerate(calls))


def digest(*tensors: torch.Tensor) -> str:
    """Any NaN counts as any other."""
    values = np.concatenate([tensor.double().numpy().ravel() for tensor in tensors])
    return hashlib.sha256(np.where(np.isnan(values), np.nan, values).tobytes()).hexdigest()[:12]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, call in all_calls():
        try:
            result = call()
        except gl.GemmlabError as error:
            print(name, type(error).__name__)
        else:
            print(name, digest(result.values, *[result.amax] * (result.amax is not None)))
