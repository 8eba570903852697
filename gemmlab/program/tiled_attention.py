"""Attention as FlashAttention-2 computes it: block by block, with an online softmax.

Both of its products are programs of the one executor.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gemmlab.engines.cpu.elementwise import fused_multiply_add, round_to
from gemmlab.engines.engine import Engine
from gemmlab.formats.rounding import round_array
from gemmlab.powers import scalar_exp2
from gemmlab.program.arithmetic import round_output
from gemmlab.program.attention import Attention
from gemmlab.program.executor import EPILOGUE, OPERANDS, OUTPUT, SCHEDULE, UNIT, execute
from gemmlab.program.problem import Arrays
from gemmlab.program.program import Program

LOGSUMEXP = "logsumexp"


class Part(NamedTuple):
    """What some of the keys have given each query so far, relative to its largest score, `top`.

    Four threads share a query, and each has one of the `sums` of its weights. `errors` is empty
    unless stages are recorded. It then holds, in float64, how much of the accumulator is due to
    rounding the weights, and how much to the unit.
    """

    top: np.ndarray
    sums: np.ndarray
    accumulator: np.ndarray
    errors: np.ndarray


@dataclass(frozen=True)
class TiledAttention:
    """`chain` is the device's program for one chain from c, in the operands' format."""

    problem: Attention
    chain: Program
    engine: Engine
    records_stages: bool = False

    @np.errstate(all="ignore")
    def run(self) -> Arrays:
        """The OUTPUT and its LOGSUMEXP, and with `records_stages` what `execute` would record."""
        problem = self.problem
        parts = [self._split(blocks) for blocks in problem.key_blocks()]
        top, sums, accumulator, errors = parts[0] if len(parts) == 1 else self._merge(parts)
        total = (sums[..., 0:1] + sums[..., 2:3]) + (sums[..., 1:2] + sums[..., 3:4])
        total = np.where(total == 0, 1, total)  # a query that sees no key gives zeros
        output_scale = problem.value_scale / problem.weight_scale
        values = accumulator * (1 / total * self._number(output_scale))

        largest = _finite(top) * (problem.scale if self._fuses_scale else 1)
        found = {OUTPUT: round_output(values, problem.output)}
        found[LOGSUMEXP] = (largest + np.log(total))[..., 0]
        if not self.records_stages:
            return found
        exact_factor = output_scale / total.astype(np.float64)
        from_exact_scores, from_own_scores = self._in_float64()
        found[OPERANDS] = from_exact_scores + errors[0] * exact_factor
        found[UNIT] = from_own_scores + (errors[0] + errors[1]) * exact_factor
        return found | {SCHEDULE: accumulator * exact_factor, EPILOGUE: values}

    def _split(self, blocks: list[slice]) -> Part:
        """One split's blocks of keys, the last first."""
        *rows, columns = self.problem.shape
        wide = self.problem.accumulator.carrier
        part = Part(
            top=np.full((*rows, 1), -np.inf, wide),
            sums=np.zeros((*rows, 4), wide),
            accumulator=np.zeros((*rows, columns), wide),
            errors=np.zeros((2 * self.records_stages, *rows, columns)),
        )
        for keys in reversed(blocks):
            seeing = slice(keys.start if self.problem.is_causal else 0, rows[-1])
            if seeing.start < seeing.stop:
                self._add_block(Part(*(x[..., seeing, :] for x in part)), seeing, keys)
        return part

    def _add_block(self, part: Part, rows: slice, keys: slice) -> None:
        """Update, in place, the part of the queries `rows`."""
        problem = self.problem
        scores = self._scores(rows, keys)
        if not self._fuses_scale:
            added = problem.mask[..., rows, keys] if problem.adds_mask else 0  # type: ignore[index]
            scores = fused_multiply_add(scores, self._number(problem.scale), self._number(added))
        scores = problem.hide(scores, rows, keys)
        top = np.maximum(part.top, scores.max(-1, keepdims=True))
        shift, factor = _finite(top), self._exponent_factor
        if self._fuses_scale:
            weights = _exp2(fused_multiply_add(scores, factor, -shift * factor))
        else:
            weights = _exp2((scores - shift) * factor)

        shrink = self._shrink(part.top, top)
        part.top[...] = top
        part.sums[...] = _add_weights(part.sums * shrink, weights)
        weights *= problem.weight_scale
        fmt, values = problem.format, problem.values[..., keys, :]
        rounded = round_to(weights, fmt) if fmt.bits < 32 else round_array(weights, fmt)
        before = part.accumulator * shrink
        if problem.promotes:
            after = before + self._product(rounded, values)
        else:
            after = self._product(rounded, values, before)
        part.accumulator[...] = after

        if self.records_stages:
            rounded, values = rounded.astype(np.float64), values.astype(np.float64)
            part.errors[...] *= shrink
            part.errors[0] += (rounded - weights) @ values
            part.errors[1] += after - (before + rounded @ values)

    def _merge(self, parts: list[Part]) -> Part:
        """Bring the splits to their common largest score, and add them in order."""
        top = np.max([part.top for part in parts], axis=0)
        sums, accumulator, errors = map(np.zeros_like, parts[0][1:])
        for part in parts:
            shrink = self._shrink(part.top, top)
            sums = fused_multiply_add(part.sums, shrink, sums)
            accumulator = fused_multiply_add(part.accumulator, shrink, accumulator)
            errors += part.errors * shrink
        return Part(top, sums, accumulator, errors)

    def _in_float64(self) -> np.ndarray:
        """The output if all were done in float64, and if all but the scores were."""
        problem, found = self.problem, np.zeros((2, *self.problem.shape))
        keys, values = problem.keys.astype(np.float64).mT, problem.values.astype(np.float64)
        for rows in problem.row_slabs():
            both = problem.queries[..., rows, :] @ keys, self._scores(rows, slice(None))
            found[..., rows, :] = [problem.finish_in_float64(x, rows, values) for x in both]
        return found

    def _scores(self, rows: slice, keys: slice) -> np.ndarray:
        return self._product(self.problem.queries[..., rows, :], self.problem.keys[..., keys, :].mT)

    def _product(self, a: np.ndarray, b: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        product = self.chain.problem.with_matrices(a, b).with_epilogue(addend=c)
        product = replace(product, shape=(*a.shape[:-1], b.shape[-1]))
        return execute(replace(self.chain, problem=product), self.engine)[OUTPUT]

    def _shrink(self, old_top: np.ndarray, top: np.ndarray) -> np.ndarray:
        return _exp2((old_top - _finite(top)) * self._exponent_factor)

    @property
    def _fuses_scale(self) -> bool:
        """The scale can wait for the exponential if the largest score then stays the largest."""
        return self.problem.scale > 0 and not self.problem.adds_mask

    @property
    def _exponent_factor(self) -> np.ndarray:
        scale = float(self._number(self.problem.scale)) if self._fuses_scale else 1
        return self._number(scale * math.log2(math.e))

    def _number(self, x: float | np.ndarray) -> np.ndarray:
        return np.asarray(x, self.problem.accumulator.carrier)


def _finite(top: np.ndarray) -> np.ndarray:
    """A query that has seen no key counts from 0."""
    return np.where(top == -np.inf, 0, top)


def _exp2(x: np.ndarray) -> np.ndarray:
    return scalar_exp2()(x)


def _add_weights(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of every eight keys, thread t adds the weights 2t and 2t + 1 to its sum, in order."""
    for key in range(weights.shape[-1]):
        if key % 8 < 2:
            dealt = weights[..., key : key // 8 * 8 + 8 : 2]
            sums[..., : dealt.shape[-1]] += dealt
    return sums
