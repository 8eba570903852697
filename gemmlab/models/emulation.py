"""`emulate`, and what it says of the products that ran."""

from collections import Counter, defaultdict
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, Self

import pandas as pd
import torch

from gemmlab.analysis.arguments import whole_number
from gemmlab.backends.choice import DeviceLike, resolve
from gemmlab.devices.device import Device
from gemmlab.errors import InputError, warn
from gemmlab.models.interception import intercepting
from gemmlab.models.layer_recipes import LayerRecipes, RecipeLike, read_patterns
from gemmlab.models.products import LOG_COLUMNS, EmulationState, ScheduleChoice
from gemmlab.ops.operands import read_count, read_flag
from gemmlab.ops.options import ScheduleLike, read_schedule
from gemmlab.program.schedule import Schedule, in_effect
from gemmlab.quant.recipes import NONE, PRODUCTS


class Emulation:
    """What `gl.emulate` returns. Its tables grow while its `with` block runs."""

    def __init__(self, state: EmulationState) -> None:
        self.device, self._state = state.device, state
        # Each thread's open blocks, with the count of products when each began.
        self._open: dict[int, list[tuple[AbstractContextManager[None], int]]] = defaultdict(list)

    @property
    def products(self) -> int:
        """The count of the products that were emulated."""
        return self._state.products

    @property
    def first_overflow(self) -> str | None:
        """The first layer whose forward pass overflowed float16; outside a module, the operator."""
        return self._state.first_overflow

    @property
    def log(self) -> pd.DataFrame:
        """Each product's layer, pass, size, recipe and errors, given its own operands."""
        if not self._state.keeps_log:
            raise InputError("no log was kept: pass log=True to gl.emulate")
        return pd.DataFrame(self._state.log, columns=LOG_COLUMNS)

    @property
    def not_emulated(self) -> pd.DataFrame:
        """The operators that multiplied matrices with torch's own kernels, why, and how often."""
        rows = [(*key, count) for key, count in self._state.missed.items()]
        return pd.DataFrame(rows, columns=["operator", "reason", "calls"])

    @property
    def layers(self) -> pd.DataFrame:
        """Under a recipe: each layer that ran, the recipe that it got, and its count of calls.

        The last three columns hold what each of its products cast; one that never ran is empty.
        """
        rows = []
        if recipes := self._state.recipes:
            given = {key: str(casts or NONE) for key, casts in recipes.given.items()}
            for key, count in recipes.calls.items():
                rows.append((*key, count, *(given.get((*key, x), "") for x in PRODUCTS)))
        return pd.DataFrame(rows, columns=["layer", "recipe", "calls", *PRODUCTS])

    @property
    def summary(self) -> str:
        """What was emulated, and what was assumed."""
        state = self._state
        parts = [f"{state.products} products emulated, {state.missed.total()} not"]
        if state.first_overflow:
            parts.append(f"The first overflow of float16 is in {state.first_overflow}")
        if state.recipes:
            counts = Counter(recipe for _, recipe in state.recipes.calls)
            listed = ", ".join(f"{count} under {recipe}" for recipe, count in counts.items())
            parts.append(f"Layers: {listed.replace(f'under {NONE}', 'left alone') or 'none'}")
            if state.backward_products:
                parts.append(
                    f"A recipe reached {state.cast_gradients} of the backward pass's "
                    f"{state.backward_products} products"
                )
            parts += state.recipes.provenance()
        order = "each product sums in the order that the schedule's function gave for its shape"
        if not callable(state.schedule):
            order = (
                f"every product sums in one order ({state.schedule or Schedule()}), where a real "
                "library changes its order with the shape; so equal bits between batch sizes, or "
                "between prefill and decode, are no finding"
            )
        parts.append(f"Assumed: {order}")
        if blocks := " or ".join(map(str, sorted(state.attention_blocks))):
            parts.append(f"Attention takes blocks of {blocks} keys, with no splits")
        if state.has_plain_attention:
            parts.append("Some attention took torch's plain path, with float32 products")
        return ". ".join([*parts, "All other operators ran on torch's own kernels"])

    def __enter__(self) -> Self:
        self._begin()
        return self

    def __exit__(self, *error: Any) -> None:
        state, products_before = self._state, self._end(*error)
        if error[0] is not None or self._open[get_ident()]:
            return
        name = self.device.name
        if state.first_overflow:
            warn(f"float16 overflowed as {name}, first in {state.first_overflow}")
        if state.missed:
            operators = ", ".join(dict.fromkeys(operator for operator, _ in state.missed))
            warn(f"not emulated as {name}: {operators}. See not_emulated for the reasons")
        elif state.products == products_before:
            warn(
                f"nothing was emulated as {name}: no matrix product was computed in this block. "
                "Those of other threads, of inner blocks and of code that bypasses torch's "
                "dispatcher are not seen"
            )
        if state.products == products_before:
            return
        if state.attention_block and not state.attention_blocks:
            warn(
                "attention_block is not used: no scaled_dot_product_attention ran as a fused "
                "kernel. Load a Hugging Face model with attn_implementation='sdpa'"
            )
        if state.recipes and (unused := state.recipes.unused()):
            warn(unused)

    # The compiler's stance cannot be set while it is at work. Unlike torch.compiler.disable, this
    # decorator does not import it.
    @torch._disable_dynamo
    def _begin(self) -> None:
        block = intercepting(self._state)
        block.__enter__()
        self._open[get_ident()].append((block, self.products))

    @torch._disable_dynamo
    def _end(self, *error: Any) -> int:
        block, products_before = self._open[get_ident()].pop()
        block.__exit__(*error)
        return products_before

    def __repr__(self) -> str:
        return f"<emulation of {self.device.title}: {self.summary}>"


def emulate(
    device: DeviceLike,
    *,
    recipe: RecipeLike = None,
    attention_block: int | None = None,
    schedule: ScheduleLike | ScheduleChoice = None,
    log: bool = False,
    seed: int = 0,
) -> Emulation:
    """A context in which torch's matrix products give what this device would, in this thread.

    That covers mm, addmm, bmm, baddbmm and all that is made of them, the scaled and the grouped
    products, one- and two-dimensional convolutions and attention. Their backward pass is emulated
    too, even if it is called after the block. Autocast and torch's flags for TF32 and float16
    accumulation count. Any other product runs on torch's own kernel, and is listed in
    `not_emulated`, with a warning. A call that the device's library refuses raises RefusedError.

    While any block is open, torch.compile runs eagerly, and oneDNN and the transformer's fast path
    are off, in all threads.

    Parameters
    ----------
    device : str, path or device
        An emulated one: a name in `gl.devices()`, or a profile's file.
    recipe : str, Recipe or dict, optional
        Quantise the linear layers' products, in the device's own formats: such as "row", "nvfp4",
        "int4:group_size=64", "bf16" or "te_mxfp8". docs/models.md lists them all, as does the error
        for an unknown one. One that casts activations casts both gradient products too, unless it
        has "backward=false". A dict maps patterns of layer names to recipes or None, as in
        {"*": "row", "down_proj": None}. The head, the embeddings and the routers of experts are
        left alone unless a pattern names them. The model itself is not changed.
    attention_block : int, optional
        The keys in a block of attention, which runs as `gl.attention` does and has its default.
    schedule : Schedule, dict, str or function, optional
        As for `matmul`: one for every product, or a function of (m, k, n) that returns each one's.
    log : bool
        Keep every product's errors, at several times the cost.
    seed : int
        Of stochastic rounding, which also depends on the layer, its step, the element's index, and
        the weights that the run began with. Steps and delayed scales go on if the returned object
        is entered again.

    Returns
    -------
    Emulation
        The context manager. It has the count `products`, a `summary` of what it assumed, the
        `first_overflow`, and the tables `layers`, `not_emulated` and `log`.
    """
    if not (schedule is None or callable(schedule)):
        schedule = in_effect(read_schedule(schedule))
    target = emulated_device(device)
    seed = whole_number(seed, "seed", 0)
    recipes = None if recipe is None else LayerRecipes(read_patterns(recipe), target, seed=seed)
    block = None if attention_block is None else read_count(attention_block, "attention_block")
    return Emulation(EmulationState(target, recipes, schedule, block, read_flag(log, "log")))


def emulated_device(device: DeviceLike) -> Device:
    if not isinstance(target := resolve(device), Device):
        raise InputError("emulate takes an emulated device: on a live one, just run the program")
    return target
