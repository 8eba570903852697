"""The inputs of `evaluate`: one sample at a time, and the predictions of each that count."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gemmlab.errors import GemmlabError, InputError, first_line

_IDS, _MASK, _LABELS = "input_ids", "attention_mask", "labels"
_DECODER_IDS, _DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"
_UNLABELLED = -100  # torch's ignore_index


@dataclass(frozen=True)
class Sample:
    """A model's arguments by name. Without `by_name`, the first is passed by position."""

    inputs: dict[str, Any]
    by_name: bool
    has_decoder: bool
    is_echoed: bool  # the decoder was given no tokens, and reads the encoder's

    def logits(self, model: nn.Module) -> Tensor:
        """On the CPU, as (samples, classes) or (samples, positions, classes)."""
        like = next((x for x in model.parameters() if x.is_floating_point()), torch.empty(0))
        inputs = {
            key: _copy_for(x, like)
            for key, x in self.inputs.items()
            if key != _LABELS or (self.has_decoder and _DECODER_IDS not in self.inputs)
        }
        first = [] if self.by_name else [inputs.pop(next(iter(inputs)))]
        return _logits_in(model(*first, **inputs)).to("cpu", copy=True)  # it may reuse a buffer

    def reference_logits(self, model: nn.Module) -> Tensor:
        """Without emulation, a failure is that of the inputs."""
        try:
            return self.logits(model)
        except GemmlabError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise InputError(f"the model fails on these inputs: {first_line(error)}") from error

    def predictions(self, logits: Tensor, is_causal: bool) -> tuple[Tensor, Tensor | None]:
        """The logits that count, as rows; and of a causal model, the token that each predicts."""
        is_real = self._differs(_DECODER_MASK if self.has_decoder else _MASK, 0, logits)
        counts = is_real & self._differs(_LABELS, _UNLABELLED, logits)
        if not is_causal:
            return logits[counts], None
        counts = is_real[:, :-1] & counts[:, 1:]
        return logits[:, :-1][counts], self.inputs[_IDS][:, 1:][counts]

    def is_causal(self, model: nn.Module, logits: Tensor) -> bool:
        """Whether the model scores each token of its vocabulary, and never looks ahead.

        That is tried: some last tokens are changed, and the logits before them must stay.
        """
        ids = self.inputs.get(_IDS)
        if self.has_decoder or ids is None or ids.is_floating_point():
            return False
        vocabulary = max(_setting(model, "vocab_size") or 0, int(ids.max()) + 1)
        if logits.shape[:-1] != ids.shape or logits.shape[-1] < vocabulary:
            return False
        if _setting(model, "num_labels") == logits.shape[-1] != vocabulary:  # it tags each token
            return False
        real = self._differs(_MASK, 0, logits)[0].nonzero()[:, 0]
        # A picture's placeholders must stay, and they do not come last.
        has_pictures = any(torch.is_tensor(x) and x.dim() > 2 for x in self.inputs.values())
        start = len(real) - 1 if has_pictures else len(real) // 2
        changed, earlier = ids.clone(), real[:start]
        changed[0, real[start:]] = (ids[0, real[start:]] - 1).abs()
        after = replace(self, inputs=self.inputs | {_IDS: changed}).reference_logits(model)
        return _are_alike(logits[0, earlier], after[0, earlier])

    def require_repeatable(self, model: nn.Module, logits: Tensor) -> None:
        """Or the drift from one pass to the next would be put down to a device."""
        if not _are_alike(logits, self.reference_logits(model)):
            raise InputError(
                "the model gives other logits when it reads a sample again, in eval mode: turn off "
                "whatever is random or keeps state between calls, such as a memory or an observer"
            )

    def _differs(self, key: str, value: int, logits: Tensor) -> Tensor:
        """For each row of the logits; true where that input has no entry for each."""
        x = self.inputs.get(key)
        if isinstance(x, Tensor) and x.shape == logits.shape[:-1]:
            return x != value
        return torch.ones(logits.shape[:-1], dtype=torch.bool)


def read_samples(given: Any, model: nn.Module) -> list[Sample]:
    """From a tensor or a dict of inputs. Those of unlike first sizes stay together."""
    if by_name := isinstance(given, Mapping):
        inputs = {
            key: _tensor(x, key) if isinstance(x, Tensor | np.ndarray | list) else x
            for key, x in given.items()
        }
    else:
        inputs = {_IDS: _tensor(given, _IDS)}
    ids = inputs.get(_IDS)
    if isinstance(ids, Tensor) and ids.dim() == 1:  # a single sequence
        inputs = {k: x[None] if getattr(x, "ndim", 0) == 1 else x for k, x in inputs.items()}
    sizes = {len(x) for x in inputs.values() if torch.is_tensor(x) and x.dim()}
    if not sizes or 0 in sizes:
        raise InputError("the inputs hold no sample: pass a tensor, or a dict of tensors by name")
    for key in (_IDS, _DECODER_IDS):
        if torch.is_tensor(x := inputs.get(key)) and x.dim() == 2 and not x.is_floating_point():
            inputs[key] = _checked_ids(x, key, model)
    has_decoder = _DECODER_IDS in inputs or bool(_setting(model, "is_encoder_decoder"))
    if is_echoed := has_decoder and not {_DECODER_IDS, _LABELS} & set(inputs):
        inputs |= _decoder_inputs(inputs, model)
    parts = [slice(i, i + 1) for i in range(min(sizes))] if len(sizes) == 1 else [slice(None)]
    each = ({k: x[i] if getattr(x, "ndim", 0) else x for k, x in inputs.items()} for i in parts)
    return [Sample(own, by_name, has_decoder, is_echoed) for own in each]


def _are_alike(logits: Tensor, others: Tensor) -> bool:
    before, after = (x.nan_to_num(0, 0, 0).double() for x in (logits, others))
    return bool((after - before).norm() <= 1e-4 * before.norm())  # experts' sums may move


def _copy_for(x: Any, weight: Tensor) -> Any:
    """A copy, as the model may change its input in place, or fill a cache."""
    if not torch.is_tensor(x):
        return copy.deepcopy(x)
    return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype, copy=True)


def _logits_in(output: Any) -> Tensor:
    logits = output[0] if isinstance(output, tuple) else output
    if isinstance(output, Mapping) and "start_logits" in output:  # of an answer in a text
        logits = torch.stack([output["start_logits"], output["end_logits"]], 1)
    elif isinstance(output, Mapping):
        logits = output.get("logits")
    logits = getattr(output, "logits", logits)
    found = type(output).__name__
    if isinstance(logits, Tensor):
        if logits.is_floating_point() and logits.dim() in (2, 3) and logits.shape[-1] > 1:
            return logits
        found = f"{logits.dtype} {tuple(logits.shape)}"
    raise InputError(
        "the model must give logits for two classes or more, as (samples, classes) or (samples, "
        f"positions, classes), not {found}: load it with its head, or wrap it in a module that "
        "returns them"
    )


def _tensor(x: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(x).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{name} must be a tensor with a sample in each row, or a dict of such, as from "
            f"tokenizer(texts, return_tensors='pt', padding=True); not this {type(x).__name__}"
        ) from None


def _checked_ids(ids: Tensor, name: str, model: nn.Module) -> Tensor:
    if name == _IDS and ids.shape[1] < 2:
        raise InputError(
            f"{name} must be token ids of the shape (tokens,) or (sequences, tokens), with two "
            f"tokens or more; not {tuple(ids.shape)}"
        )
    if ids.min() < 0 or ids.max() >= (_setting(model, "vocab_size") or math.inf):
        raise InputError(
            f"{name} run from {ids.min()} to {ids.max()}, outside the model's vocabulary: use its "
            "own tokenizer"
        )
    if ids.shape[1] > (most := _setting(model, "max_position_embeddings") or math.inf):
        raise InputError(
            f"a sequence has {ids.shape[1]} tokens, and the model takes {most}: cut the text into "
            "several sequences"
        )
    return ids.long()


def _decoder_inputs(inputs: dict[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """Given nothing of its own, a decoder reads the encoder's tokens after its start token."""
    ids = inputs.get(_IDS)
    if ids is None or ids.is_floating_point():
        raise InputError(f"the model has a decoder: pass a dict with {_DECODER_IDS} or {_LABELS}")
    start = _setting(model, "decoder_start_token_id") or 0
    own = {_DECODER_IDS: nn.functional.pad(ids[:, :-1], (1, 0), value=start)}
    return own | ({_DECODER_MASK: inputs[_MASK]} if _MASK in inputs else {})


def _setting(model: nn.Module, name: str) -> Any:
    """From a Hugging Face model's config."""
    return getattr(getattr(model, "config", None), name, None)
