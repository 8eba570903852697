"""Scaled dot-product attention."""

import math
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from gemmlab.backends.backend import Backend
from gemmlab.backends.choice import backend_of
from gemmlab.errors import InputError, NotModelledError, RefusedError
from gemmlab.formats.records import BFLOAT16, Format, get_format
from gemmlab.formats.tensors import read_values, type_name, without_repeats
from gemmlab.limits import require_room
from gemmlab.ops.dispatch import DeviceLike, resolve
from gemmlab.ops.lowering import Graph
from gemmlab.ops.operands import output_format, read_flag, read_operand, read_scalar
from gemmlab.ops.result import Result
from gemmlab.program.attention import USUAL_BLOCK, Attention
from gemmlab.program.operand import Operand
from gemmlab.program.problem import Arrays
from gemmlab.progress import work_bar
from gemmlab.quant.quantized import Quantized


def attention(
    q: object,
    k: object,
    v: object,
    *,
    device: DeviceLike,
    attn_mask: object = None,
    is_causal: bool = False,
    scale: float | None = None,
    block: int | None = None,
    kv_splits: int = 1,
    promote: bool = False,
    dtype: object = None,
    out_dtype: object = None,
) -> Result:
    """softmax(scale·q·kᵀ + mask)·v, as a tiled kernel such as FlashAttention-2 computes it.

    Parameters
    ----------
    q, k, v : tensor, array, list or Quantized
        Of the shapes (..., heads, L, E), (..., heads, S, E) and (..., heads, S, Ev), as in torch.
        k and v may have fewer heads, each shared by a group of q's. A `Quantized` holds FP8 codes
        with one scale.
    device : str, path or device
        A name in `gl.devices()` or a profile's file, which are emulated, or a `gl.live_device`.
    attn_mask : tensor or array, optional
        It broadcasts to (..., heads, L, S). True marks the keys that a query sees, and numbers are
        added to the scaled scores. A query that sees no key gives zeros.
    is_causal : bool
        Query i sees the keys up to i, as in torch; so leave it out for a decoding step.
    scale : float, optional
        By default 1/√E.
    block : int, optional
        The keys in a block. By default 64.
    kv_splits : int
        Deal the blocks to this many splits and merge their results, as decoding kernels do.
    promote : bool
        Start each block's product with v from zero, and add it in float32. Otherwise it continues
        the unit's accumulator, which on Hopper is short for FP8.
    dtype : format, optional
        Cast q, k and v first, as for `matmul`.
    out_dtype : format, optional
        By default the operands' type, or bfloat16 for FP8.

    Returns
    -------
    Result
        Its reference is computed in float64, and its |A||B| is the exact weights times |v|. It is
        labelled assumed on any emulated device.
    """
    target = resolve(device)
    fmt = None if dtype is None else get_format(dtype)
    (first, q_scale), (second, k_scale), (third, v_scale) = (
        _read_codes(x, name, fmt) for x, name in ((q, "q"), (k, "k"), (v, "v"))
    )
    _check_formats(first.format, second.format, third.format)
    queries, keys, values = _same_batch(first.values, second.values, third.values)
    usual_scale = 1 / math.sqrt(max(queries.shape[-1], 1))
    is_fp8 = first.format.bits == 8
    problem = Attention(
        q=first, k=second, v=third, queries=queries, keys=keys, values=values,
        mask=_read_mask(attn_mask, (*queries.shape[:-1], keys.shape[-2])),
        is_causal=read_flag(is_causal, "is_causal"),
        scale=(usual_scale if scale is None else read_scalar(scale, "scale")) * q_scale * k_scale,
        value_scale=v_scale,
        block=None if block is None else read_count(block, "block"),
        kv_splits=read_count(kv_splits, "kv_splits"),
        promotes=read_flag(promote, "promote"),
        output=output_format(first.format, BFLOAT16 if is_fp8 and not out_dtype else out_dtype),
    )  # fmt: skip

    multiply_adds = sum(map(math.prod, problem.gemms()))
    work = 0 if target.is_live else multiply_adds
    widest = max(min(block or USUAL_BLOCK, keys.shape[-2]), values.shape[-1])
    require_room("this attention", 32 * math.prod(queries.shape[:-1]) * widest, work)
    with work_bar(f"attention as {target.name}", work):
        outcome = backend_of(target).run_attention(problem)
    graph = Graph()
    inputs = [graph.operand(name, x) for name, x in (("q", first), ("k", second), ("v", third))]
    graph.kernel("attention", inputs, problem.shape, problem.output.name, is_causal=bool(is_causal))
    evidence = outcome.plan["epilogue"]["evidence"]
    outcome.plan["lowering"] = graph.stage(evidence, 2 * multiply_adds, problem.gemms())
    return Result("attention", AttentionReference(problem), target, outcome)


@dataclass(frozen=True)
class AttentionReference:
    problem: Attention
    is_exact = False

    def values(self, minus: np.ndarray | None = None) -> np.ndarray:
        return self._weighted(self.problem.values)

    def scale(self) -> np.ndarray:
        return np.abs(self._weighted(np.abs(self.problem.values)))

    def record_stages(self, backend: Backend) -> Arrays:
        return backend.record_attention_stages(self.problem)

    @np.errstate(all="ignore")
    def _weighted(self, values: np.ndarray) -> np.ndarray:
        problem, found = self.problem, np.zeros(self.problem.shape)
        keys, values = problem.keys.astype(np.float64).mT, values.astype(np.float64)
        for rows in problem.row_slabs():
            scores = problem.queries[..., rows, :] @ keys
            found[..., rows, :] = problem.finish_in_float64(scores, rows, values)
        return found


def read_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number from 1 up, not {value!r}")
    return int(value)


def _read_codes(x: object, name: str, fmt: Format | None) -> tuple[Operand, float]:
    if not isinstance(x, Quantized):
        return read_operand(x, name, fmt), 1.0
    if x.block is not None or not x.format.startswith("float8"):
        raise NotModelledError(
            f"attention takes FP8 codes with one scale, and {name} is {x!r}: quantise it with "
            "gl.quantize(x, 'e4m3')"
        )
    if fmt not in (None, get_format(x.format)):
        raise InputError(f"{name} has its own format, {x.format}: leave dtype out")
    return read_operand(x.codes, name, None), read_scalar(x.scale, f"the scale of {name}")


def _check_formats(*formats: Format) -> None:
    if len(set(formats)) > 1:
        names = ", ".join(fmt.name for fmt in formats)
        raise RefusedError(f"q, k and v are {names}, and must have one type: pass dtype=")
    if formats[0].bits < 8 or formats[0].is_integer:
        raise NotModelledError(
            f"attention in {formats[0].name} is not modelled: choose FP8 or a wider float format"
        )


def _same_batch(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
    """With each head of k and v repeated for its group of queries."""
    failure = f"cannot attend with q {q.shape}, k {k.shape} and v {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise InputError(f"{failure}: each needs at least two dimensions")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise InputError(f"{failure}: they must end in (L, E), (S, E) and (S, Ev)")
    heads, arrays = q.shape[-3] if q.ndim > 2 else 1, [q]
    for x in (k, v):
        is_grouped = x.ndim > 2 and 1 < x.shape[-3] < heads and heads % x.shape[-3] == 0
        arrays.append(np.repeat(x, heads // x.shape[-3], axis=-3) if is_grouped else x)
    try:
        batch = np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
    except ValueError:
        raise InputError(
            f"{failure}: the batch sizes must broadcast, and the heads of k and v divide q's"
        ) from None
    return [np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in arrays]


def _read_mask(mask: object, shape: tuple[int, ...]) -> np.ndarray | None:
    """Numbers that only hide keys become the boolean mask that they stand for."""
    if mask is None:
        return None
    given, fmt = read_values(mask, "attn_mask")
    values, kind = without_repeats(given), type_name(mask) or np.asarray(mask).dtype.name
    if kind == "bool":
        values = values != 0
    elif fmt is None and not kind.startswith("float"):
        raise InputError(f"attn_mask is {kind}: make it bool to hide keys, or a float to be added")
    elif ((values == 0) | (values == -np.inf)).all():
        values = values == 0
    try:
        return np.broadcast_to(np.broadcast_to(values, given.shape), shape)
    except ValueError:
        raise InputError(
            f"attn_mask has the shape {given.shape}, which does not broadcast to the "
            f"scores', {shape}"
        ) from None
