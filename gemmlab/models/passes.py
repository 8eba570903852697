"""Run a language model over a text: in float32, under emulation, or with one layer emulated."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from gemmlab.backends.live.torch_flags import precision_flags
from gemmlab.devices.device import Device
from gemmlab.errors import InputError
from gemmlab.formats.tensors import type_name
from gemmlab.limits import require_room
from gemmlab.models.emulation import Emulation
from gemmlab.models.patterns import Patterns
from gemmlab.models.recipes import LayerRecipe
from gemmlab.models.scores import Scores, joined, score


class Pass(Emulation):
    """A block that leaves its warnings to the caller, who enters it once for each sequence."""

    def __exit__(self, kind: object, *error: object) -> None:
        self._end()


class OneLayer(Pass):
    """Only this layer is emulated, and torch computes all else."""

    def __init__(self, device: Device, layer: str, recipe: LayerRecipe | None) -> None:
        super().__init__(device, patterns=_ExactName(layer, recipe))

    def _covers(self, tensors: list[torch.Tensor]) -> bool:
        assert self._quantised is not None
        weights = (self._quantised.weights.find(x, is_second=True) for x in tensors)
        return any(weight and self._quantised.recipe_of(weight) for weight in weights)


class _ExactName(Patterns):
    def __init__(self, layer: str, recipe: LayerRecipe | None) -> None:
        self.recipes, self.unmatched = {layer: recipe}, set()

    def choose(self, layer: str, is_spared: bool) -> LayerRecipe | None:
        return self.recipes.get(layer)


class Text:
    """Sequences of tokens, with the float32 model's logits and `scores` for them.

    `advance` is told of each sequence that the whole model has read.
    """

    def __init__(
        self, model: torch.nn.Module, ids: torch.Tensor, advance: Callable[[float], object]
    ) -> None:
        self._model, self._ids, self._advance = model, ids, advance
        tensors = [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]
        is_float32 = all(x.dtype == torch.float32 for x in tensors)
        self.narrow_types = sorted({type_name(x) for x in tensors if x.element_size() < 4})
        self._in_float32 = model if is_float32 else copy.deepcopy(model).float()
        self._logits: list[torch.Tensor] = []
        for sequence in ids:
            with precision_flags():
                self._logits.append(_logits(self._in_float32, sequence))
            needed = len(ids) * self._logits[0].nbytes
            require_room("keeping the float32 logits", needed, 0, "Pass fewer tokens")
            advance(1)
        self.scores = joined(list(map(score, self._logits, self._logits, ids)))

    def score(self, emulation: Pass) -> Scores:
        parts, is_one_layer = [], isinstance(emulation, OneLayer)
        for sequence, reference in zip(self._ids, self._logits, strict=True):
            with precision_flags() if is_one_layer else nullcontext(), emulation:
                logits = _logits(self._in_float32 if is_one_layer else self._model, sequence)
            parts.append(score(logits, reference, sequence))
            self._advance(0 if is_one_layer else 1)
        return joined(parts)


def _logits(model: torch.nn.Module, sequence: torch.Tensor) -> torch.Tensor:
    output = model(sequence[None].to(next(model.parameters(), sequence).device))
    logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != (1, len(sequence)):
        raise InputError(
            "the model must give logits of the shape (sequences, tokens, vocabulary), as a causal "
            "language model with its head does"
        )
    return logits[0].cpu()


def read_ids(input_ids: Any, model: Any) -> torch.Tensor:
    wanted = "input_ids must be token ids of the shape (tokens,) or (sequences, tokens)"
    try:
        ids = torch.atleast_2d(torch.as_tensor(input_ids)).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{wanted}, such as tokenizer(text, return_tensors='pt').input_ids; not "
            f"{type(input_ids).__name__}"
        ) from None
    if ids.is_floating_point() or ids.dim() > 2 or not len(ids) or ids.shape[1] < 2:
        raise InputError(f"{wanted}, with two tokens or more; not {ids.dtype} {tuple(ids.shape)}")
    config = getattr(model, "config", None)
    vocabulary = getattr(config, "vocab_size", None) or math.inf
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise InputError(
            f"input_ids run from {ids.min()} to {ids.max()}, outside the model's vocabulary: use "
            "its own tokenizer"
        )
    if ids.shape[1] > (most := getattr(config, "max_position_embeddings", None) or math.inf):
        raise InputError(
            f"a sequence has {ids.shape[1]} tokens, and the model takes {most}: cut the text into "
            "several sequences"
        )
    return ids.long()
