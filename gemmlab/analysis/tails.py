"""Extrapolate the upper tail of a sample, to outputs that were not computed."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tail:
    """The sample's values past `threshold`, fitted in two ways.

    As a Weibull tail, log P(X > x) falls as x ** (1 / `power`): `power` is about 0.5 for a Gaussian
    and 1 for an exponential. As a Pareto tail, P(X > x) falls as x ** (-1 / `index`), by Hill's
    estimator. `is_pareto` says which to go by.
    """

    threshold: float
    depth: float  # -log P(X > threshold)
    power: float
    index: float
    largest: float
    is_pareto: bool

    @classmethod
    def fit(cls, sample: np.ndarray, is_pareto: bool = False) -> "Tail":
        positive = np.sort(sample[sample > 0])[::-1]
        count = min(max(math.isqrt(sample.size), 20), len(positive) - 1, sample.size // 4)
        if count < 2:
            largest = float(positive.max(initial=0))
            return cls(largest, math.log(sample.size + 2), 1.0, 0.0, largest, False)
        depth = math.log(sample.size / (count + 0.5))
        depths = _log(sample.size / (np.arange(count) + 0.5))
        index = float(_log(positive[:count] / positive[count]).mean())
        power = index / float(_log(depths / depth).mean())
        return cls(float(positive[count]), depth, power, index, float(positive[0]), is_pareto)

    def quantile(self, probability: float) -> float:
        """The value that is exceeded with this probability, and at least the sample's largest."""
        depth = -math.log(probability)
        growth = (
            math.exp(self.index * (depth - self.depth))
            if self.is_pareto
            else (depth / self.depth) ** self.power
        )
        return max(self.threshold * growth, self.largest)

    def probability(self, value: float) -> float:
        """Of exceeding the value."""
        if not self.threshold or not self.index:
            return float(value < self.largest)
        excess = math.log(value / self.threshold)
        if self.is_pareto:
            return math.exp(min(-self.depth - excess / self.index, 0))
        return math.exp(-self.depth * math.exp(min(excess / self.power, 50)))


def _log(values: np.ndarray) -> np.ndarray:
    """The last bit of NumPy's own depends on the CPU's vector instructions."""
    return np.array([math.log(value) for value in values])
