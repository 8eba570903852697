"""Which recipe each layer gets, by its name."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from gemmlab.errors import InputError
from gemmlab.models.recipes import NONE, LayerRecipe, read_recipe

RecipeLike = str | Mapping[str, str | None] | None


class Patterns:
    """A recipe for all layers, or one for each pattern.

    A pattern is a glob for a layer's name, for its last parts, or for a module that holds it. Of
    those that match, the one with the most literal characters counts, and then the first.
    """

    def __init__(self, recipe: RecipeLike) -> None:
        given = recipe if isinstance(recipe, Mapping) else {"*": recipe}
        if not given or not all(isinstance(key, str) and key.strip() for key in given):
            raise InputError(
                f"a dict of recipes needs patterns of layer names, as in {{'*': 'row', "
                f"'down_proj': None}}, not {recipe!r}"
            )
        self.recipes = {key.strip(): read_recipe(value) for key, value in given.items()}
        self.unmatched = set(self.recipes) - {"*"}

    def __str__(self) -> str:
        if list(self.recipes) == ["*"]:
            return str(self.recipes["*"] or NONE)
        return ", ".join(f"{key}: {recipe or NONE}" for key, recipe in self.recipes.items())

    @property
    def in_use(self) -> list[LayerRecipe]:
        return [recipe for recipe in dict.fromkeys(self.recipes.values()) if recipe]

    def choose(self, layer: str, is_spared: bool) -> LayerRecipe | None:
        """A spared layer takes only a pattern that spells out its own name."""
        matching = [key for key in self.recipes if _matches(layer, key, is_spared)]
        self.unmatched -= set(matching)
        best = max(matching, key=lambda key: len(key.replace("*", "")), default=None)
        return None if best is None else self.recipes[best]


def _matches(layer: str, pattern: str, is_spared: bool) -> bool:
    pattern = pattern.removesuffix(".weight")
    forms = [pattern, f"*.{pattern}"]
    if is_spared:
        own_part = pattern.rpartition(".")[2]
        is_named = own_part.strip("*") and fnmatchcase(layer.rpartition(".")[2], own_part)
        return bool(is_named) and any(fnmatchcase(layer, form) for form in forms)
    return any(fnmatchcase(layer, form) or fnmatchcase(layer, f"{form}.*") for form in forms)
