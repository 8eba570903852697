"""Which recipe each layer of a model gets, and the weights that those recipes have quantised."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gemmlab.devices.device import Device
from gemmlab.errors import InputError, prefixed
from gemmlab.formats.records import get_format
from gemmlab.formats.tensors import stored_view
from gemmlab.models.layers import LayerFinder, LayerName, Weight
from gemmlab.models.overflow import holds_numbers
from gemmlab.models.steps import History, Step
from gemmlab.ops.recipes import check_recipe, quantised_weight
from gemmlab.quant.recipes import NONE, Casts, Recipe, read_recipe
from gemmlab.quant.scale_rules import TE

RecipeLike = str | Recipe | Mapping[str, str | Recipe | None] | None
Patterns = dict[str, Recipe | None]

# Each parameter's latest History of delayed scales. It serves a refusal, and changes no result.
_LATEST = WeakIdKeyDictionary()


def read_patterns(recipe: RecipeLike) -> Patterns:
    """From a recipe for all layers, or a dict with one for each pattern of their names."""
    given = recipe if isinstance(recipe, Mapping) else {"*": recipe}
    if not given or not all(isinstance(key, str) and key.strip() for key in given):
        raise InputError(
            f"a dict of recipes needs patterns of layer names, as in {{'*': 'row', "
            f"'down_proj': None}}, not {recipe!r}"
        )
    return {key.strip(): read_recipe(value) for key, value in given.items()}


class LayerRecipes:
    """With `only`, the layer of that path gets its recipe, and no other gets any.

    `calls` counts the forward products of each (layer, recipe), those left alone too, and
    `given` holds the casts of each (layer, recipe, product) that ran.
    """

    def __init__(
        self, patterns: Patterns, device: Device, only: str | None = None, seed: int = 0
    ) -> None:
        self.in_use = [recipe for recipe in dict.fromkeys(patterns.values()) if recipe]
        for recipe in self.in_use:
            check_recipe(recipe, device)
        self.patterns, self.only, self.seed = patterns, only, seed
        self.calls: Counter[tuple[str, str]] = Counter()
        self.given: dict[tuple[str, str, str], Casts | None] = {}
        # A serving kernel pads odd sizes and gives any output type, where torch's would refuse.
        self.chip = replace(device, has_library=False)
        self._unmatched = set(patterns) - {"*"}
        self._chosen: dict[tuple[LayerName, bool], Recipe | None] = {}
        self._kept: WeakKeyDictionary[Any, dict[Any, tuple[int, Any]]] = WeakKeyDictionary()
        self._histories = WeakIdKeyDictionary()
        self._trained: str | None = None  # digests of the trainable weights, as the run found them

    def choose(self, layer: LayerName, convolves: bool = False) -> Recipe | None:
        """Of the patterns that match, that with the most literal characters, and then the first.

        A convolution takes only a cast.
        """
        if (layer, convolves) not in self._chosen:
            matching = [key for key in self.patterns if matches(layer, key)]
            best = max(matching, key=lambda key: len(key.replace("*", "")), default=None)
            recipe = self.patterns[best] if best and self.only in (None, layer.path) else None
            if convolves and recipe and any(x.quantises for x in recipe.products.values()):
                recipe, matching = None, []
            self._unmatched -= set(matching)
            self._chosen[layer, convolves] = recipe
        return self._chosen[layer, convolves]

    def unused(self) -> str:
        """What was asked for, and has met no layer so far."""
        convolutions = any(convolves for _, convolves in self._chosen)
        why = ". A convolution takes only bf16, fp16 or tf32" if convolutions else ""
        if unmatched := ", ".join(map(repr, sorted(self._unmatched))):
            names = ", ".join([*dict.fromkeys(name for name, _ in self.calls)][:8]) or "none"
            return f"no layer that ran matches {unmatched}{why}. The first: {names}"
        if self.in_use and all(recipe == NONE for _, recipe in self.calls):
            return (
                "the recipe is not used: no linear layer ran, apart from any head, embedding or "
                f"router, which a pattern must name{why}"
            )
        return ""

    def provenance(self) -> list[str]:
        """What a reader must know of the recipes' sources."""
        if not any(x.option("quantizer") == TE for recipe in self.in_use for x in recipe.casts):
            return []
        return ["Transformer Engine's casts were read from its source, and not run"]

    def step(
        self, layers: LayerFinder, weight: Weight, w: Tensor, x: Tensor, is_recomputed: bool
    ) -> Step:
        """For the matrix w in the weight. One that is computed anew goes by its layer.

        A frozen layer's own weight never changes, so its seeds hold the weights that are trained.
        It then draws new chances even if each step has a new run.
        """
        owner, offset = weight.parameter, layers.offset(w) - layers.offset(weight.parameter)
        label = f"{self.seed} {weight.layer} {offset}"
        if isinstance(owner, nn.Parameter) and not owner.requires_grad:
            if self._trained is None:
                trained = filter(holds_numbers, layers.trainable())
                self._trained = "".join(f" {_digest(x.contiguous())}" for x in trained)
            label += self._trained
        is_lasting = isinstance(owner, nn.Parameter) or (owner.is_leaf and owner.requires_grad)
        histories = self._histories.setdefault(owner if is_lasting else self, {})
        if (key := (label, owner.shape)) not in histories:
            histories[key] = History(label, _digest(owner.contiguous()))
        if torch.is_grad_enabled() and not histories[key].has_gradients:
            self._refuse_a_restart(weight, histories[key], histories.values())
        return histories[key].step(_digest(x), is_recomputed)

    def _refuse_a_restart(self, weight: Weight, history: History, own: Iterable[History]) -> None:
        """Training goes on if the weight had a gradient in an earlier block, and then moved."""
        recipe = self.choose(weight.layer)
        if not (recipe and any(cast.option("history") for cast in recipe.casts)):
            return
        latest = _LATEST.get(weight.parameter, history)
        if (
            latest not in own
            and latest.has_gradients
            and latest.first_weight != history.first_weight
        ):
            raise InputError(
                "it was trained in an earlier gl.emulate, and a new one would lose the history of "
                "its delayed scales. Make `run = gl.emulate(...)` once, and enter `with run:` at "
                "each step; or, to start a new history, train a copy.deepcopy of the model"
            )
        _LATEST[weight.parameter] = history

    def codes(self, weight: Weight, casts: Casts, w: Tensor, as_values: bool = False) -> Any:
        """w is the weight or a part of it, of the shape (out, in).

        Its codes, or the values that they stand for, are kept while every byte of w stays as it is.
        """
        digest, kept = _digest(w), self._kept.setdefault(weight.parameter.untyped_storage(), {})
        key = as_values, casts, w.storage_offset(), w.shape, w.stride(), w.dtype
        if (found := kept.get(key)) is None or found[0] != digest:
            codes = quantised_weight(casts, w, self.chip, get_format(w.dtype))
            found = kept[key] = (
                digest,
                codes.dequantize(w.dtype).to(w.device) if as_values else codes,
            )
        return found[1]

    def table(self, layers: LayerFinder, table: Tensor) -> Tensor:
        """An embedding's table. Under a recipe, it has the values that its codes stand for."""
        if not (weight := layers.weight(table)):
            return table
        recipe = self.choose(weight.layer)
        self.calls[weight.layer.path, str(recipe or NONE)] += 1
        if not (casts := recipe.forward if recipe else None):
            return table
        with prefixed(f"the layer {weight.layer.path!r}"):
            if (
                not casts.quantises
                or casts.weight.changes_by_step
                or casts.weight.option("hadamard")
            ):
                raise InputError(
                    "an embedding takes a recipe that quantises, with no history, transform or "
                    f"stochastic rounding; not {casts}"
                )
            return self.codes(weight, casts, table, as_values=True)


def _digest(x: Tensor) -> int:
    stored = stored_view(x)
    stored = np.ascontiguousarray(stored.T if stored.flags.f_contiguous else stored)
    return xxhash.xxh3_128_intdigest(stored.data if stored.size else b"")


def matches(layer: LayerName, pattern: str) -> bool:
    """A pattern is a glob for a layer's path, for its last parts, or for a module that holds it.

    A spared layer takes only a pattern that spells out its own name.
    """
    path, pattern = layer.path, pattern.removesuffix(".weight")
    forms = [pattern, f"*.{pattern}"]
    if layer.is_spared:
        own_part = pattern.rpartition(".")[2]
        is_named = own_part.strip("*") and fnmatchcase(path.rpartition(".")[2], own_part)
        return bool(is_named) and any(fnmatchcase(path, form) for form in forms)
    return any(fnmatchcase(path, form) or fnmatchcase(path, f"{form}.*") for form in forms)
