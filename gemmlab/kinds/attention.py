"""Attention, as FlashAttention-2 computes it: block by block, with an online softmax.

Both of its products are programs of the one executor.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gemmlab.batches import blocks_of
from gemmlab.compiling import run_ranges, thread_count
from gemmlab.devices.device import Device
from gemmlab.engines.cpu.chain import run_chain
from gemmlab.engines.cpu.elementwise import fused_multiply_add
from gemmlab.engines.engine import Engine
from gemmlab.errors import InputError, NotModelledError
from gemmlab.evidence import ASSUMED, Plan, stage
from gemmlab.formats.records import FLOAT32, FLOAT64, TF32, Format
from gemmlab.formats.rounding import round_array
from gemmlab.kinds.gemm import Instruction
from gemmlab.kinds.lowering import Graph
from gemmlab.kinds.problem import Operand, Problem, Terms
from gemmlab.limits import require_room
from gemmlab.portable_math import exp, exp2, log
from gemmlab.program.arithmetic import round_output
from gemmlab.program.epilogue import Epilogue
from gemmlab.program.executor import (
    EPILOGUE,
    OPERANDS,
    OUTPUT,
    SCHEDULE,
    UNIT,
    Arrays,
    ProductProgram,
)
from gemmlab.program.schedule import Positions

LOGSUMEXP = "logsumexp"  # its program always records this, for a backward pass
_SCORES_AT_ONCE = 1 << 21
_QUERIES_A_TASK = 128
_ALL = slice(None)


@dataclass(frozen=True, kw_only=True)
class Attention(Problem):
    """softmax(scale·q·kᵀ + mask)·v·value_scale.

    `q`, `k` and `v` have the caller's shapes. `mask` (..., L, S) is either added or says which keys
    are visible. With a `causal_offset`, query i sees the keys up to i plus that. `kept` says which
    weights a dropout leaves. The scales of FP8 codes are part of `scale` and `value_scale`. `block`
    is the caller's own, if any.
    """

    q: Operand
    k: Operand
    v: Operand
    mask: np.ndarray | None
    causal_offset: int | None
    scale: float
    value_scale: float
    block: int | None
    kv_splits: int
    promotes: bool
    output_format: Format
    kept: np.ndarray | None = None

    when_too_large = "Queries and heads are independent, so pass some of them, with all the keys"

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.q.format, self.k.format

    @property
    def output(self) -> Format:
        return self.output_format

    @property
    def accumulator(self) -> Format:
        return FLOAT64 if self.q.format == FLOAT64 else FLOAT32

    @property
    def adds_mask(self) -> bool:
        return self.mask is not None and self.mask.dtype != bool

    def describe_operands(self) -> dict[str, Any]:
        return {"q": self.q.describe(), "k": self.k.describe(), "v": self.v.describe()}

    def in_formats(self, own: Callable[[Format], Format]) -> Self:
        if (fmt := own(self.q.format)) == self.q.format:
            return self
        factors = [x.lossless_factor(fmt) for x in (self.q, self.k, self.v)]
        q, k, v = map(Operand.converted, (self.q, self.k, self.v), [fmt] * 3, factors)
        return replace(
            self, q=q, k=k, v=v, scale=self.scale / float(factors[0] * factors[1]),
            value_scale=self.value_scale / float(factors[2]), output_format=own(self.output),
        )  # fmt: skip

    def with_dropout(self, kept: np.ndarray, probability: float) -> Self:
        """`kept` has the scores' shape. A weight is dropped after it has counted in the sum."""
        return replace(self, kept=kept, value_scale=self.value_scale / (1 - probability or 1))

    # Its operands in one batch shape, in which a group of heads shares k and v without a copy.

    @cached_property
    def queries(self) -> np.ndarray:
        return self._batched(self.q.values)

    @cached_property
    def keys(self) -> np.ndarray:
        return self._batched(self.k.values)

    @cached_property
    def values(self) -> np.ndarray:
        return self._batched(self.v.values)

    def _batched(self, x: np.ndarray) -> np.ndarray:
        """As (..., groups, heads in a group, rows, columns)."""
        *outer, heads = self.shape[:-2] or (1,)
        counts = [(1, *y.values.shape)[-3] for y in (self.k, self.v)]
        groups = math.lcm(*counts) if heads else 1
        x = x if x.ndim > 2 else x[None]
        if 1 < x.shape[-3] < groups:  # k and v differ in their counts of heads
            x = np.repeat(x, groups // x.shape[-3], -3)
        own = groups if x.shape[-3] > 1 else 1
        x = x.reshape(*x.shape[:-3], own, x.shape[-3] // own, *x.shape[-2:])
        return np.broadcast_to(x, (*outer, groups, heads // groups, *x.shape[-2:]))

    def at(self, by_score: np.ndarray, rows: slice, keys: slice) -> np.ndarray:
        """The mask, or `kept`, for these queries and keys."""
        return self._batched(by_score[..., rows, keys])

    def hide(self, scores: np.ndarray, rows: slice, keys: slice) -> np.ndarray:
        """These scores, with -inf for the keys that a query does not see."""
        if self.mask is not None and not self.adds_mask:
            scores = np.where(self.at(self.mask, rows, keys), scores, -np.inf)
        if self.causal_offset is not None and keys.stop - 1 > rows.start + self.causal_offset:
            scores = np.where(self.is_in_the_past(rows, keys), scores, -np.inf)
        return scores

    def is_in_the_past(self, rows: Positions, keys: Positions) -> np.ndarray:
        last_keys = np.arange(self.shape[-2])[rows] + (self.causal_offset or 0)
        return np.arange(self.length)[keys] <= last_keys[:, None]

    # What it means.

    def reference(self, minus: np.ndarray | None = None) -> np.ndarray:
        return self.in_float64()

    def magnitude(self) -> np.ndarray:
        return np.abs(replace(self, v=Operand(np.abs(self.v.values), self.v.format)).in_float64())

    @np.errstate(all="ignore")
    def in_float64(self, own_scores: Callable[[slice], np.ndarray] | None = None) -> np.ndarray:
        """`own_scores` gives some queries' unscaled scores, in place of the exact ones."""
        (batch, count, _, length), stored = self.gemms()[0], self.k.values.size + self.v.values.size
        memory = 8 * stored + 40 * batch * length
        require_room("this attention's reference", memory, 0, self.when_too_large)
        keys, values = (self._batched(x.values.astype(np.float64)) for x in (self.k, self.v))
        found = np.zeros((*self.queries.shape[:-1], self.shape[-1]))
        for rows in blocks_of(count, max(_SCORES_AT_ONCE // max(batch * length, 1), 1)):
            scores = own_scores(rows) if own_scores else self.queries[..., rows, :] @ keys.mT
            weights, total = self._softmax(scores, rows)
            found[..., rows, :] = weights @ values / total * self.value_scale
        return found.reshape(self.shape)

    def _softmax(self, scores: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The weights in float64, and what divides them. A query that sees no key gives zeros."""
        scores, keys = scores.astype(np.float64) * self.scale, slice(0, self.length)
        if self.mask is not None and self.adds_mask:
            scores += self.at(self.mask, rows, keys)
        scores = self.hide(scores, rows, keys)
        weights = np.exp(scores - _finite(scores.max(-1, keepdims=True, initial=-np.inf)))
        total = weights.sum(-1, keepdims=True)
        if self.kept is not None:
            weights *= self.at(self.kept, rows, keys)
        return weights, np.where(total == 0, 1, total)

    # What it costs.

    def gemms(self) -> list[tuple[int, int, int, int]]:
        """The scores, and the weights times the values."""
        *batch, rows, columns = self.shape
        count, width = math.prod(batch), self.q.values.shape[-1]
        return [(count, rows, width, self.length), (count, rows, self.length, columns)]

    def memory(self) -> int:
        splits = min(self.kv_splits, -(-self.length // self.keys_in_a_block))
        widest = max(min(self.keys_in_a_block, self.length), self.shape[-1])
        return math.prod(self.shape[:-1]) * (32 * widest + 8 * splits * (self.shape[-1] + 1))

    # How it runs.

    @property
    def keys_in_a_block(self) -> int:
        """By default as in FlashAttention-2, which takes more keys at once for small heads."""
        return self.block or (128 if self.q.values.shape[-1] <= 64 else 64)

    @property
    def weight_scale(self) -> float:
        """FP8 weights are scaled up before they are rounded, or most would underflow."""
        top_binade = math.frexp(self.q.format.max_value)[1] - 1
        return 2.0 ** min(top_binade, 8) if self.q.format.is_fp8 else 1.0

    def key_blocks(self) -> list[list[slice]]:
        """The blocks of keys of each split. A split that gets no block is dropped."""
        blocks = blocks_of(self.length, self.keys_in_a_block)
        share = max(-(-len(blocks) // self.kv_splits), 1)
        return [blocks[run] for run in blocks_of(len(blocks), share)] or [[]]

    def plan(self, device: Device) -> "AttentionProgram":
        wide, block = self.accumulator, self.keys_in_a_block
        if self.schedule:
            raise InputError("attention takes no schedule: block and kv_splits set its order")
        if any(entry.unit.flushes for entry in device.profile.units):
            raise NotModelledError(
                f"a softmax needs IEEE 754 float32 arithmetic, which {device.name} has not"
            )
        chain = Instruction(
            operator="mma", a=self.q, b=self.k, left=self.queries, right=self.keys.mT, shape=(),
            accumulator=wide, epilogue=Epilogue(wide, beta=1.0), instruction=None,
        ).plan(device)  # fmt: skip
        if block % chain.unit.block and block < self.length:
            raise InputError(
                f"attention's block is {block}, and must be a multiple of {chain.unit.block}, the "
                f"block length of this unit on {device.name}"
            )
        return AttentionProgram(self, chain, self._describe(chain.description["unit"]))

    def _describe(self, unit: dict[str, Any]) -> Plan:
        name, block, splits = self.q.format.name, self.keys_in_a_block, self.key_blocks()
        lift = "" if self.weight_scale == 1 else f"times {self.weight_scale:g} and "
        count = sum(map(len, splits))
        order = f"{count} block{'s' * (count != 1)} of up to {block} keys, the last first"
        if self.kv_splits > 1:
            order += f", in {len(splits)} of the {self.kv_splits} splits asked for"
        order += (
            f"; an online softmax in {self.accumulator.name}, whose exp2 is correctly rounded, as "
            "a GPU's is not; each block's product with v "
            f"{'is added to' if self.promotes else 'continues'} the accumulator"
        )
        operands = f"{name}; the weights are {lift}rounded to {name}"
        last = f"acc times the reciprocal of the weights' sum, then to {self.output.name}"
        return {
            "operands": stage(ASSUMED, operands, **self.describe_operands()),
            "unit": unit,
            "schedule": stage(
                ASSUMED, order, block=block, kv_splits=len(splits), promote=self.promotes
            ),
            "epilogue": stage(ASSUMED, f"{last}, nearest even", output=self.output.name),
        }

    def add_inputs(self, graph: Graph) -> None:
        for name, operand in zip("qkv", (self.q, self.k, self.v), strict=True):
            operand.add_to(graph, name)

    @property
    def attributes(self) -> dict[str, Any]:
        return {"is_causal": self.causal_offset is not None}

    # Its windows: some queries of one head, and some columns of v. K runs over the keys.

    @property
    def matrices(self) -> tuple[int, int, int]:
        return math.prod(self.shape[:-2]), self.shape[-2], self.shape[-1]

    @property
    def length(self) -> int:
        return self.k.values.shape[-2]

    def window(self, matrix: int, rows: Positions, columns: Positions) -> Self:
        head = np.unravel_index(matrix, self.queries.shape[:-2])
        mask, kept = (
            x if x is None else self._batched(x)[head][rows] for x in (self.mask, self.kept)
        )
        if self.causal_offset is not None:
            is_seen = self.is_in_the_past(rows, _ALL)
            hidden = -np.inf if self.adds_mask else False
            mask = is_seen if mask is None else np.where(is_seen, mask, hidden)
        arrays = self.queries[head][rows], self.keys[head], self.values[head][:, columns]
        q, k, v = (Operand(x, self.q.format) for x in arrays)
        shape = len(q.values), v.values.shape[1]
        return replace(self, q=q, k=k, v=v, mask=mask, kept=kept, causal_offset=None, shape=shape)

    def reordered(self, ks: np.ndarray) -> Self:
        k, v = (Operand(x.values[ks], x.format) for x in (self.k, self.v))
        mask, kept = (x if x is None else x[:, ks] for x in (self.mask, self.kept))
        return replace(self, k=k, v=v, mask=mask, kept=kept)

    @np.errstate(all="ignore")
    def terms(self) -> Terms:
        """The exact weights, times v."""
        count = self.shape[0]
        require_room("these weights", 40 * count * self.length, 0, self.when_too_large)
        scores = self.queries @ self.keys.astype(np.float64).mT
        weights, total = self._softmax(scores, slice(0, count))
        return Terms((weights / total)[0, 0], self.v.values, self.value_scale, [])


class Running(NamedTuple):
    """What some of the keys have given each query so far, relative to its largest score, `top`.

    Four threads share a query, and each has one of the `sums` of its weights. `errors` is empty
    unless stages are recorded. It then holds, in float64, how much of the accumulator is due to
    rounding the weights, and how much to the unit.
    """

    top: np.ndarray
    sums: np.ndarray
    accumulator: np.ndarray
    errors: np.ndarray


class Split(NamedTuple):
    """The output of some of the keys. `if_exact` is the same with an exact division by the sum."""

    values: np.ndarray
    logsumexp: np.ndarray
    errors: np.ndarray
    if_exact: np.ndarray | None


@dataclass(frozen=True)
class AttentionProgram:
    """`chain` is the device's program for one chain from c, in the operands' format."""

    problem: Attention
    chain: ProductProgram
    description: Plan
    warning = ""

    @np.errstate(all="ignore")
    def execute(self, engine: Engine, record: Collection[str] = ()) -> Arrays:
        problem, has_stages = self.problem, not {OPERANDS, UNIT, SCHEDULE}.isdisjoint(record)
        splits = [self._split(blocks, engine, has_stages) for blocks in problem.key_blocks()]
        values, logsumexp, errors, if_exact = splits[0] if len(splits) == 1 else _merged(splits)
        values, errors = values.reshape(problem.shape), errors.reshape(len(errors), *problem.shape)
        logsumexp = np.where(logsumexp == -np.inf, 0, logsumexp).reshape(problem.shape[:-1])
        found = {OUTPUT: round_output(values, problem.output), LOGSUMEXP: logsumexp}
        if has_stages:
            from_own_scores = problem.in_float64(lambda rows: self._scores(rows, _ALL, engine))
            found[OPERANDS] = problem.in_float64() + errors[0]
            found[UNIT] = from_own_scores + (errors[0] + errors[1])
            found[SCHEDULE] = values if if_exact is None else if_exact.reshape(problem.shape)
        return found | ({EPILOGUE: values} if EPILOGUE in record else {})

    def _split(self, blocks: list[slice], engine: Engine, has_stages: bool) -> Split:
        """One split's blocks of keys, the last first."""
        problem, wide = self.problem, self.problem.accumulator.carrier
        rows, columns = problem.queries.shape[:-1], problem.shape[-1]
        running = Running(
            top=np.full((*rows, 1), -np.inf, wide),
            sums=np.zeros((*rows, 4), wide),
            accumulator=np.zeros((*rows, columns), wide),
            errors=np.zeros((2 * has_stages, *rows, columns)),
        )
        offset = problem.causal_offset

        def task(first: int, last: int) -> None:
            # The last queries see the most keys, so they go first.
            start, stop = (min((tasks - n) * _QUERIES_A_TASK, rows[-1]) for n in (last, first))
            for keys in reversed(blocks):
                seeing = slice(start if offset is None else max(keys.start - offset, start), stop)
                if seeing.start < seeing.stop:
                    own = Running(*(x[..., seeing, :] for x in running))
                    self._add_block(own, seeing, keys, engine)

        # Queries are independent. With few of them, the engine shares out the heads instead.
        tasks = -(-rows[-1] // _QUERIES_A_TASK)
        is_shared = engine is run_chain and tasks >= thread_count(problem.multiply_adds)
        run_ranges(task, tasks, problem.multiply_adds if is_shared and not has_stages else 0)

        top, sums, accumulator, errors = running
        total = (sums[..., 0:1] + sums[..., 2:3]) + (sums[..., 1:2] + sums[..., 3:4])
        scale = self._number(problem.scale if self._delays_scale else 1)
        logsumexp = fused_multiply_add(top, scale, log(total))
        total = np.where(total == 0, 1, total)  # a query that sees no key gives zeros
        output_scale = problem.value_scale / problem.weight_scale
        exact_factor = output_scale / total.astype(np.float64)
        values = accumulator * (1 / total * self._number(output_scale))
        if_exact = accumulator * exact_factor if has_stages else None
        return Split(values, logsumexp, errors * exact_factor, if_exact)

    def _add_block(self, running: Running, rows: slice, keys: slice, engine: Engine) -> None:
        """Update, in place, what the queries `rows` have so far."""
        problem, factor = self.problem, self._exponent_factor
        scores = self._scores(rows, keys, engine)
        if not self._delays_scale:
            added = problem.at(problem.mask, rows, keys) if problem.adds_mask else 0  # type: ignore[arg-type]
            scores = fused_multiply_add(scores, self._number(problem.scale), self._number(added))
        scores = problem.hide(scores, rows, keys)
        top = np.maximum(running.top, scores.max(-1, keepdims=True))
        if self._delays_scale:  # torch builds its kernel so that these products are not fused
            weights = exp2(scores * factor - _finite(top) * factor)
        else:
            weights = exp2((scores - _finite(top)) * factor)

        shrink = exp2((running.top - _finite(top)) * factor)
        running.top[...] = top
        running.sums[...] = _add_weights(running.sums * shrink, weights)
        weights *= problem.weight_scale
        if problem.kept is not None:
            weights *= problem.at(problem.kept, rows, keys)
        fmt, values = problem.q.format, problem.values[..., keys, :]
        rounded = round_array(weights, fmt) if fmt == TF32 else round_output(weights, fmt)
        before = running.accumulator * shrink
        if problem.promotes:
            after = before + self._product(rounded, values, None, engine)
        else:
            after = self._product(rounded, values, before, engine)
        running.accumulator[...] = after

        if len(running.errors):
            rounded, values = rounded.astype(np.float64), values.astype(np.float64)
            running.errors[...] *= shrink
            running.errors[0] += (rounded - weights) @ values
            running.errors[1] += after - (before + rounded @ values)

    def _scores(self, rows: slice, keys: slice, engine: Engine) -> np.ndarray:
        queries, some_keys = self.problem.queries[..., rows, :], self.problem.keys[..., keys, :]
        return self._product(queries, some_keys.mT, None, engine)

    def _product(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray | None, engine: Engine
    ) -> np.ndarray:
        product = self.chain.problem.with_matrices(a, b).with_epilogue(addend=c)
        product = replace(product, shape=(*a.shape[:-1], b.shape[-1]))
        return replace(self.chain, problem=product).execute(engine)[OUTPUT]

    @property
    def _delays_scale(self) -> bool:
        """The scale can wait for the exponential if the largest score then stays the largest."""
        return self.problem.scale > 0 and not self.problem.adds_mask

    @property
    def _exponent_factor(self) -> np.ndarray:
        scale = float(self._number(self.problem.scale)) if self._delays_scale else 1
        return self._number(scale * math.log2(math.e))

    def _number(self, x: float | np.ndarray) -> np.ndarray:
        return np.asarray(x, self.problem.accumulator.carrier)


def _merged(splits: list[Split]) -> Split:
    """Add the splits' outputs in order, each times its share of the whole sum of weights."""
    top = _finite(np.max([split.logsumexp for split in splits], axis=0))
    total = sum(exp(split.logsumexp - top) for split in splits)
    logsumexp = log(np.asarray(total)) + top
    values, errors = np.zeros_like(splits[0].values), np.zeros_like(splits[0].errors)
    for split in splits:
        share = exp(split.logsumexp - _finite(logsumexp))
        values = fused_multiply_add(share, split.values, values)
        errors += share * split.errors
    return Split(values, logsumexp, errors, None)


def _finite(top: np.ndarray) -> np.ndarray:
    """A query that has seen no key counts from 0."""
    return np.where(top == -np.inf, 0, top)


def _add_weights(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of every eight keys, thread t adds the weights 2t and 2t + 1 to its sum, in order."""
    for key in range(weights.shape[-1]):
        if key % 8 < 2:
            dealt = weights[..., key : key // 8 * 8 + 8 : 2]
            sums[..., : dealt.shape[-1]] += dealt
    return sums
