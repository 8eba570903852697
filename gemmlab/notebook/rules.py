"""State the rules of a device's matrix units, fully enough for a reader to implement them."""

from gemmlab.devices import registry
from gemmlab.devices.device import Device
from gemmlab.kernels.unit import RULES, SUM_BITS, TOTAL_BITS
from gemmlab.notebook.outputs import figure, text
from gemmlab.notebook.wording import join
from gemmlab.plots.block import block_diagram

_TERMS = (
    "An output is a chain. $K$ is cut into blocks of $L$ positions, the last one padded with "
    "zeros, and each block in turn replaces the accumulator $c$, which starts at zero. A product "
    "$p_i = a_i b_i$ is exact, and a TF32 operand loses its low 13 bits on entering the unit."
)
_ALIGNING_TERMS = (
    r"Let $e(x) = \lfloor \log_2 \left|x\right| \rfloor$, but at least the least normal exponent "
    r"of $x$'s format, and let $e(p_i) = e(a_i) + e(b_i)$: products are not renormalised. "
    r"$\mathrm{chop}(x, n)$ rounds $x$ toward zero to a multiple of $2^n$, and "
    r"$\mathrm{down}(x, n)$ toward $-\infty$. $F$ is the unit's number of alignment bits."
)
_DEFINITIONS = {
    "align_chop": (
        "$E$ is the largest exponent of the products and $c$; a zero term counts as {floors}. "
        r"The sum $s$ of $\mathrm{{chop}}(t, E - F)$ over those terms $t$ is exact. A float32 "
        r"accumulator becomes $\mathrm{{chop}}(s, e(s) - P)$, with $P$ result bits; a float16 one "
        "becomes $s$ rounded to nearest even. A zero result is $+0$."
    ),
    "align_chop_then_add": (
        "Widen the operands to float16. Run rule A from zero over the positions $i$ with "
        r"$i \bmod 4 < 2$, and go on over the others. Then add $c$ with one IEEE 754 addition."
    ),
    "align_chop_groups": (
        "Sum each group of 16 products exactly, and multiply by the group's two scales. Its "
        "exponent is the sum of the scales' $e$. Run rule A with the groups as terms; a group "
        "whose products are all zero, or one of whose scales is, counts as {floors}."
    ),
    "align_floor": (
        "$D$ is the largest exponent of the products that are not zero, and $s$ is the exact sum "
        r"of $\mathrm{{chop}}(p_i, D - F)$; a product of $2^{{128}}$ or more is infinite. With "
        rf"$E = \max(D, e(c))$, let $t = \mathrm{{{{down}}}}(s, E - {SUM_BITS}) + "
        rf"\mathrm{{{{down}}}}(c, E - F)$. The accumulator becomes $\mathrm{{{{down}}}}(t, e(t) - "
        rf"{TOTAL_BITS})$, rounded to float32, to nearest even."
    ),
    "align_floor_halves": (
        "Find rule B's $D$ and $s$ for the even positions, and again for the odd ones. The block's "
        r"$D$ is the larger, and its $s$ is the sum of $\mathrm{{down}}(s, D - F)$ over the two. "
        "Go on as in rule B, but $c$ counts as zero if $e(c) < E - F - 1$."
    ),
    "pairwise_flush": (
        "Subnormal operands and a subnormal $c$ become $+0$. Round each product to float32, add "
        "neighbours in pairs until one sum is left, and add $c$: for $L = 4$, "
        "$c + ((p_0 + p_1) + (p_2 + p_3))$. Each step rounds to nearest even, and a subnormal "
        "result becomes a zero of its sign."
    ),
    "exact_sum": "The exact sum of the products and $c$ is rounded once, to nearest even.",
    "fma": "Each product is one IEEE 754 fused multiply-add into $c$.",
    "multiply_add_flush": (
        "Each product is rounded to the accumulator's type, and then its sum with $c$ is, to "
        "nearest even. An operand or a result below that type's normal range becomes $+0$."
    ),
}
_BUILDS_ON = {
    "align_chop_then_add": "align_chop",
    "align_chop_groups": "align_chop",
    "align_floor_halves": "align_floor",
}
# For the diagram: what is done to the products, then the steps from where c enters.
_ALIGN, _ADD = "align to the\nlargest exponent,\nkeep {F} bits", "add\nexactly"
_ROUND, _FLUSH = "round to\nnearest", "add, round,\nflush"
_STEPS = {
    "align_chop": ([], [_ALIGN, _ADD, "truncate to\n{P} fraction bits"]),
    "align_floor": ([_ALIGN, _ADD], ["align both,\nround down,\nadd", _ROUND]),
    "pairwise_flush": (["round,\nflush", "add in pairs,\nround, flush"], [_FLUSH]),
    "exact_sum": ([], [_ADD, _ROUND]),
    "fma": ([], [_ADD, _ROUND]),
    "multiply_add_flush": (["round,\nflush"], [_FLUSH]),
}


def describe_units(device: str | Device) -> None:
    """Show the definition of each rule that a device's units follow, and a diagram of one block.

    Parameters
    ----------
    device : str or device
        An emulated one. `studies.units` lists the parameters that the definitions name.
    """
    entries = registry.device(device).profile.units
    used = {entry.rule for entry in entries}
    used |= {_BUILDS_ON[rule] for rule in used if rule in _BUILDS_ON}
    aligns = any(entry.alignment_bits for entry in entries)
    paragraphs = [f"{_TERMS} {_ALIGNING_TERMS}" if aligns else _TERMS]
    for rule in sorted(used, key=RULES.__getitem__):
        floors = (
            f"${entry.unit.floor_exponent}$ with a {entry.accumulator} accumulator"
            for entry in entries
            if entry.rule == rule
        )
        definition = _DEFINITIONS[rule].format(floors=join(floors))
        letter = RULES[rule].replace("'", "′")
        paragraphs.append(f"**Rule {letter}.** {definition}")
    if any(entry.scale_format and entry.rule == "align_chop" for entry in entries):
        paragraphs.append("With block scales, rule A adds both scales' exponents to a product's.")
    text("\n\n".join([*paragraphs, "Infinity and NaN propagate as in IEEE 754."]))

    if entry := next((entry for entry in entries if entry.rule in _STEPS), None):
        sizes = {"F": entry.alignment_bits, "P": entry.result_bits}
        before, after = ([step.format(**sizes) for step in part] for part in _STEPS[entry.rule])
        if entry.rule == "align_chop" and entry.accumulator == "float16":
            after[-1] = _ROUND
        caption = (
            f"One block of rule {RULES[entry.rule]}, as {join(entry.formats)} operands meet it."
        )
        figure(block_diagram(entry.block, before, after), "block", caption)
