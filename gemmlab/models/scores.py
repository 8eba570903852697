"""How well one model's logits predict a text, and how far they are from another's.

The measures and their standard errors are those of llama.cpp's perplexity tool.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

_LOGITS_AT_ONCE = 1 << 21


class Scores(NamedTuple):
    """For each predicted token: -log p, KL(reference ‖ model), and whether their first agree."""

    surprise: np.ndarray
    kl: np.ndarray
    agrees: np.ndarray

    def measures(self, reference: "Scores") -> dict[str, float]:
        perplexity, perplexity_error = exp_of_mean(self.surprise)
        ratio, ratio_error = exp_of_mean(self.surprise - reference.surprise)
        return {
            "perplexity": perplexity,
            "perplexity_error": perplexity_error,
            "perplexity_ratio": ratio,
            "perplexity_ratio_error": ratio_error,
            "kl": float(self.kl.mean()),
            "kl_error": standard_error(self.kl),
            "top1_agreement": float(self.agrees.mean()),
            "top1_error": standard_error(self.agrees),
        }


def score(logits: torch.Tensor, reference: torch.Tensor, tokens: torch.Tensor) -> Scores:
    """Row i of the logits predicts token i + 1. All is computed in float64."""
    step, parts = max(_LOGITS_AT_ONCE // logits.shape[-1], 1), []
    pieces = (x.split(step) for x in (logits[:-1], reference[:-1], tokens[1:, None]))
    for own, wanted, following in zip(*pieces, strict=True):
        own, wanted = own.double().log_softmax(-1), wanted.double().log_softmax(-1)
        terms = torch.where(wanted == -math.inf, 0, wanted.exp() * (wanted - own))
        agrees = (own.argmax(-1) == wanted.argmax(-1)) & ~own[:, 0].isnan()
        surprise, kl = -own.gather(1, following)[:, 0], terms.sum(-1).clamp(min=0)
        parts.append(Scores(surprise.numpy(), kl.numpy(), agrees.numpy()))
    return joined(parts)


def joined(parts: list[Scores]) -> Scores:
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))


@np.errstate(invalid="ignore")
def standard_error(values: np.ndarray) -> float:
    """Of the mean, as if the tokens were independent."""
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan


@np.errstate(over="ignore", invalid="ignore")
def exp_of_mean(values: np.ndarray) -> tuple[float, float]:
    """And its standard error."""
    value = float(np.exp(values.mean()))
    return value, value * standard_error(values)
