"""Measure a model on emulated devices, under recipes, against its float32 self."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from itertools import count, cycle, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from gemmlab.analysis.arguments import Devices, as_list, by_label, evidence_columns, whole_number
from gemmlab.backends.live.torch_flags import precision_flags
from gemmlab.devices.device import Device
from gemmlab.errors import GemmlabError, InputError, NotModelledError, RefusedError, warn
from gemmlab.evidence import weakest
from gemmlab.formats.records import E4M3, FLOAT32, TF32, get_format
from gemmlab.formats.tensors import torch_dtype, type_name
from gemmlab.limits import require_room
from gemmlab.models.emulation import emulated_device
from gemmlab.models.evaluation import Evaluation, Scores
from gemmlab.models.interception import intercepting
from gemmlab.models.layer_recipes import LayerRecipes, Patterns, RecipeLike, read_patterns
from gemmlab.models.layers import LayerFinder
from gemmlab.models.products import EmulationState
from gemmlab.models.samples import Sample, read_samples
from gemmlab.ops.operands import read_count, read_flag
from gemmlab.ops.result import watching
from gemmlab.program.schedule import Schedule
from gemmlab.progress import bar
from gemmlab.quant.recipes import NONE, Recipe

_TARGETS = (440, 416, 392, 368, 344, 320, 296, 272)  # of the noise runs, in place of e4m3's 448


def evaluate(
    model: nn.Module,
    input_ids: object,
    *,
    devices: Devices,
    recipes: RecipeLike | Sequence[RecipeLike] = None,
    per_layer: bool = False,
    attention_block: int | None = None,
    noise_runs: int = 2,
) -> Evaluation:
    """KL divergence, top-1 agreement and perplexity of a model, for each device and recipe.

    The model runs in its own type under `emulate`, one sample at a time. The reference is a float32
    copy of it, on torch's own kernels. Only a causal language model gets a perplexity.

    Parameters
    ----------
    model : torch.nn.Module
        It gives logits, or an object or a dict that has `logits`.
    input_ids : tensor, array, list or dict
        Token ids of the shape (tokens,) or (sequences, tokens); other inputs, such as images, with
        a sample in each row; or a dict of inputs by name, as from a tokenizer. Positions that
        `attention_mask` hides, or whose `labels` are -100, are not scored.
    devices : device or list of devices
        Emulated ones.
    recipes : recipe or list of recipes
        Each as for `emulate`, but that "bf16" and "fp16" run a copy of the whole model in that
        type. None or "none" quantises nothing. Where a device lacks a recipe, its row has a note
        and no numbers.
    per_layer : bool
        Also rank the layers by the KL that each causes alone, with all else in float32. That takes
        a pass for each layer and recipe, on the first device that has the recipe.
    attention_block : int, optional
        As for `emulate`.
    noise_runs : int
        The extra passes for each recipe that give its `noise_floor`: the range of KL under changes
        that should not matter, to the order of summation and to FP8's target. 0 leaves it out.

    Returns
    -------
    Evaluation
        It has a `summary`, a `table` with a row for each device and recipe, the ranked `layers`,
        and a `plot()`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    targets = {
        label.replace(" (emulated)", ""): emulated_device(device)
        for label, device in by_label(devices).items()
    }
    choices = {_describe(x): x for x in map(read_patterns, as_list(recipes))}
    if not choices:
        raise InputError("the list of recipes is empty: name at least one, such as 'row' or 'none'")
    block = None if attention_block is None else read_count(attention_block, "attention_block")
    noise_runs = whole_number(noise_runs, "noise_runs", 0)
    per_layer = read_flag(per_layer, "per_layer")
    pairs, refusals = list(product(choices.values(), targets.values())), []
    for patterns, device in pairs:
        try:
            LayerRecipes(patterns, device)  # a wrong option raises at once
        except RefusedError as refusal:
            refusals.append(refusal)
    if pairs and len(refusals) == len(pairs):
        raise refusals[0]

    samples, rows, layers = read_samples(input_ids, model), [], []
    scores: dict[tuple[str, str], Scores] = {}
    failures: dict[str, InputError] = {}
    passes = len(samples) * (1 + len(pairs) - len(refusals) + len(choices) * noise_runs)
    with ExitStack() as undo, torch.no_grad(), bar("evaluate", passes) as advance:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for kind in ("cpu", "cuda"):  # a recipe names the types
            undo.enter_context(torch.autocast(kind, enabled=False))
        model.eval()
        scorer = _Scorer(model, samples, advance)
        for recipe, patterns in choices.items():
            own_model, floor = _in_the_recipes_type(model, patterns), None
            for name, device in targets.items():
                row = {"device": name, "recipe": recipe, "tokens": len(scorer.reference.kl)}
                variant = _Variant(own_model, device, patterns, block)
                try:
                    scores[recipe, name], measures, quantised = scorer.measure(variant)
                except GemmlabError as error:
                    if isinstance(error, InputError):  # such as a group size that does not fit
                        failures[f"{recipe} on {name}"] = error
                    note = str(error).partition(". Choose from")[0]
                    rows.append(row | evidence_columns(None) | {"note": note})
                    continue
                if floor is None:
                    floor = scorer.noise_floor(variant, measures["kl"], noise_runs)
                    ranked = scorer.rank_layers(variant, quantised) if per_layer else []
                    layers += [measures | row | layer for layer in ranked]
                rows.append(row | measures | {"noise_floor": floor})
    for subject, failure in failures.items():
        if not scores:
            raise failure
        warn(f"{subject} has no numbers: {failure}")
    return Evaluation(rows, layers, scorer.reference, scores, _remarks(model, choices, scorer))


class _Variant(NamedTuple):
    """One way to run a model. With `only`, torch computes all but the layer of that name."""

    model: nn.Module
    device: Device
    patterns: Patterns
    attention_block: int | None
    schedule: Schedule | None = None
    only: str | None = None


class _Scorer:
    """Keeps the float32 model's logits, and scores others against them.

    `advance` is told of each sample that a whole model has read.
    """

    def __init__(
        self, model: nn.Module, samples: list[Sample], advance: Callable[[float], object]
    ) -> None:
        self.samples, self._advance = samples, advance
        is_float32 = all(x.dtype == torch.float32 for x in _floats_of(model))
        self._in_float32 = model if is_float32 else copy.deepcopy(model).float()
        self.attention_blocks: set[int] = set()
        self._wanted: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        for sample in samples:
            with precision_flags():
                logits = sample.reference_logits(self._in_float32)
                if not self._wanted:
                    self._is_causal, first = sample.is_causal(self._in_float32, logits), logits
            needed = len(samples) * logits.nbytes
            require_room("keeping the float32 logits", needed, 0, "Pass fewer samples")
            self._wanted.append(sample.predictions(logits, self._is_causal))
            advance(1)
        with precision_flags():
            samples[0].require_repeatable(self._in_float32, first)
        if not any(len(logits) for logits, _ in self._wanted):
            raise InputError("attention_mask and labels leave no position to score")
        self.reference = Scores.of((logits, logits, tokens) for logits, tokens in self._wanted)
        if np.isnan(self.reference.kl).any():
            raise InputError("the model's logits are not finite in float32, which is the reference")

    def measure(self, variant: _Variant) -> tuple[Scores, dict[str, Any], list[str]]:
        """The scores, the row that they make, and the layers that got a recipe."""
        with watching() as products:
            found, state = self._score(variant)
        notes = [f"{name} was not emulated: {reason}" for name, reason in state.missed]
        if not products:
            reasons = (reason for _, reason in state.missed)
            reason = next(reasons, "the model multiplies no matrices")
            raise NotModelledError(f"nothing was emulated: {reason}")
        assert state.recipes is not None
        is_only_converted = len(variant.patterns) == 1 and _whole_type(variant.patterns)
        if (unused := state.recipes.unused()) and not is_only_converted:
            warn(unused)
        notes += state.recipes.provenance()
        is_asked = any(
            x.name == TF32.name for r in state.recipes.in_use for x in r.products.values()
        )
        if not is_asked and any(TF32.name in x.formats for x in products):
            notes.append("torch's flags made some products TF32")
        if not np.isfinite(found.kl).all():
            notes.append("some logits are not finite")
        if state.first_overflow:
            notes.append(f"the first overflow of float16 is in {state.first_overflow}")
        self.attention_blocks |= state.attention_blocks
        each = pd.DataFrame(evidence_columns(product.plan) for product in products)
        labels = {column: weakest(each[column]) for column in evidence_columns(None)}
        row = found.measures(self.reference) | labels | {"note": "; ".join(notes)}
        return found, row, [layer for layer, recipe in state.recipes.calls if recipe != NONE]

    def noise_floor(self, variant: _Variant, kl: float, runs: int) -> float:
        """The range of KL when the order of summation changes, and FP8's target falls a little."""
        if not (runs and math.isfinite(kl)):
            return math.nan
        # A longer block would change nothing for a text that fits in one.
        kls, blocks = [kl], (x for x in count(32, 32) if x not in self.attention_blocks)
        for splits, target, block in zip(range(2, 2 + runs), cycle(_TARGETS), blocks):
            varied = variant._replace(
                patterns={key: _lowered(x, 448 / target) for key, x in variant.patterns.items()},
                attention_block=block,
                schedule=Schedule(splits=splits, tile=128, order="interleaved"),
            )
            try:
                kls.append(float(self._score(varied)[0].kl.mean()))
            except (NotModelledError, InputError):  # this device cannot take that order
                return math.nan
        return float(np.ptp(kls))

    def rank_layers(self, variant: _Variant, layers: list[str]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        with bar("layers", len(layers)) as advance:
            for layer in layers:
                found, _ = self._score(variant._replace(model=self._in_float32, only=layer))
                rows.append({"layer": layer} | found.measures(self.reference))
                advance(1)
        return sorted(rows, key=lambda row: -np.nan_to_num(row["kl"], nan=math.inf))

    def _score(self, variant: _Variant) -> tuple[Scores, EmulationState]:
        model, device, patterns, block, schedule, only = variant
        recipes = LayerRecipes(patterns, device, only)
        state = EmulationState(device, recipes, schedule, block, layers=LayerFinder(model))

        def predictions(sample: Sample) -> torch.Tensor:
            with nullcontext() if only is None else precision_flags(), intercepting(state):
                logits = sample.logits(model)
            self._advance(only is None)
            return sample.predictions(logits, self._is_causal)[0]

        pairs = zip(self.samples, self._wanted, strict=True)
        return Scores.of((predictions(sample), *wanted) for sample, wanted in pairs), state


def _describe(patterns: Patterns) -> str:
    named = (f"{key}: {recipe or NONE}" for key, recipe in patterns.items())
    return str(patterns["*"] or NONE) if list(patterns) == ["*"] else ", ".join(named)


def _whole_type(patterns: Patterns) -> torch.dtype | None:
    """The 16-bit type that a recipe for "*" gives the whole model, unless a layer is kept wider."""
    forward = {key: recipe.forward if recipe else None for key, recipe in patterns.items()}
    if (base := forward.get("*")) is None or base.quantises:
        return None
    fmt = get_format(base.weight.format)
    is_nothing_wider = all(x and (x == base or x.quantises) for x in forward.values())
    return torch_dtype(fmt) if fmt.is_half and is_nothing_wider else None


def _in_the_recipes_type(model: nn.Module, patterns: Patterns) -> nn.Module:
    dtype = _whole_type(patterns)
    if dtype is None or all(x.dtype == dtype for x in model.parameters()):
        return model
    return copy.deepcopy(model).to(dtype)


def _lowered(recipe: Recipe | None, factor: float) -> Recipe | None:
    """With FP8's float32 scales that much larger. Other scales are the same on every device."""
    casts = recipe.forward if recipe else None
    if not (casts and casts.weight.format == E4M3.name and casts.scale_format == FLOAT32):
        return recipe
    margin = casts.options.get("margin", 0) + math.log2(factor)
    return Recipe(forward=casts.with_options(margin=margin))


def _remarks(model: nn.Module, choices: dict[str, Patterns], scorer: _Scorer) -> list[str]:
    """What the numbers rest on."""
    remarks = []
    if scorer.samples[0].is_echoed:
        remarks.append("The decoder was given no tokens of its own, so it reads the encoder's.")
    if narrow := sorted({type_name(x) for x in _floats_of(model) if x.element_size() < 4}):
        remarks.append(
            f"The float32 model has the model's own {' and '.join(narrow)} weights, so their "
            "rounding is not measured."
        )
    for recipe, patterns in choices.items():
        if dtype := _whole_type(patterns):
            name = get_format(dtype).name
            remarks.append(f"Under {recipe}, the whole model is converted to {name}.")
        elif any(x and x.forward and not x.forward.quantises for x in patterns.values()):
            remarks.append(
                f"Under {recipe}, only those layers are cast, and not what lies between."
            )
    blocks = " or ".join(map(str, sorted(scorer.attention_blocks)))
    return [
        *remarks,
        "These numbers are emulated, and assume one chain for each product"
        f"{blocks and f', attention in blocks of {blocks} keys'}, and torch's own kernels for all "
        "else. Weights are rounded to nearest, with no calibration. Each ± is a standard error "
        "over the predictions.",
    ]


def _floats_of(model: nn.Module) -> list[torch.Tensor]:
    return [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]
