"""Print a unit's kernel: one tile of outputs, advanced block by block along the whole of K."""

import hashlib
import linecache
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

from gemmlab.engines.gpu.printer import Printer
from gemmlab.units.lanes import F32, I32, Kind, Lanes
from gemmlab.units.unit import Unit

WARPS = 4
POINTERS = {
    "a_values": "*fp32", "a_exponents": "*i32", "a_scales": "*fp32",
    "b_values": "*fp32", "b_exponents": "*i32", "b_scales": "*fp32",
    "sums": "*fp32", "overflows": "*i32",
}  # fmt: skip
# Triton is told nothing of their values, so that a new shape compiles nothing.
COUNTS = ("blocks", "pieces", "blocks_in_piece", "promotes")


class Tile(NamedTuple):
    """The outputs of one instance of a kernel. Each size is a power of two."""

    matrices: int
    rows: int
    columns: int


# The operands lie in panels, as `packing.panels` makes them, and `sums` holds whole tiles, so no
# load needs a mask. The loops use `while`, since the interpreter's `range` takes only constants.
_SOURCE = """\
def chain({arguments}):
    {constants}
    tile_column = tl.program_id(0)
    tile_row = tl.program_id(1)
    across = tl.num_programs(0)
    down = tl.num_programs(1)
    group = tl.program_id(2).to(tl.int64)
    a_panel = group * down + tile_row
    b_panel = group * across + tile_column
    matrix = tl.arange(0, {matrices})[:, None, None]
    row = tl.arange(0, {rows})[None, :, None]
    column = tl.arange(0, {columns})[None, None, :]
    a_lane = matrix * {rows} + row
    b_lane = matrix * {columns} + column
    output_row = ((group * {matrices} + matrix) * down + tile_row) * {rows} + row
    output = (output_row * across + tile_column) * {columns} + column
    a_start = a_panel * blocks * {a_stride}
    b_start = b_panel * blocks * {b_stride}

    zero = tl.full([{matrices}, {rows}, {columns}], 0, tl.float32)
    overflow = tl.full([{matrices}, {rows}, {columns}], 0, tl.int32)
    total = tl.load(sums + output)
    c = tl.where(promotes != 0, zero, total)
    piece = 0
    block = 0
    while piece < pieces:
        stop = tl.minimum(block + blocks_in_piece, blocks)
        while block < stop:
            a = a_values + a_start + a_lane
            b = b_values + b_start + b_lane
            a_exponent = a_exponents + a_start + a_lane
            b_exponent = b_exponents + b_start + b_lane
            {block}
            a_start += {a_stride}
            b_start += {b_stride}
            block += 1
        a_scale = tl.load(a_scales + (a_panel * pieces + piece) * {a_lanes} + a_lane)
        b_scale = tl.load(b_scales + (b_panel * pieces + piece) * {b_lanes} + b_lane)
        {promotion}
        total = tl.where(promotes != 0, {promoted}, c)
        c = zero
        piece += 1
    tl.store(sums + output, total)
    tl.store(overflows + output, overflow)
"""


class _Block:
    """The `Block` that a rule reads. All its values stay in registers, so it has one pass."""

    def __init__(self, printer: Printer, tile: Tile) -> None:
        self.printer = printer
        self.lanes = tile.matrices * tile.rows, tile.matrices * tile.columns
        self.overflow = printer.variable("overflow", I32)

    def accumulator(self) -> Lanes:
        return self.printer.variable("c", F32)

    def factors(self, k: int) -> tuple[Lanes, Lanes]:
        return self._pair("a", "b", k, F32)

    def largest_exponent(self, ks: Sequence[int], least: int) -> Lanes:
        pairs = (self._pair("a_exponent", "b_exponent", k, I32) for k in ks)
        return reduce(Lanes.at_least, (a + b for a, b in pairs)).at_least(least)

    def next_pass(self, *values: Lanes) -> list[Lanes]:
        return list(values)

    def flag_overflow(self, value: Lanes) -> None:
        self.overflow |= value

    def _pair(self, a: str, b: str, k: int, kind: Kind) -> tuple[Lanes, Lanes]:
        return (
            self.printer.assign(f"tl.load({a} + {k * self.lanes[0]})", kind),
            self.printer.assign(f"tl.load({b} + {k * self.lanes[1]})", kind),
        )


def kernel_source(unit: Unit, tile: Tile, interpreted: bool) -> str:
    """The rule's narrow form, inside the loops over blocks and pieces.

    `sums` holds the first accumulators, and gets the last. Where `overflows` is then negative, a
    narrow sum overflowed, and that output is wrong.
    """
    printer = Printer(has_fma=not interpreted)
    block = _Block(printer, tile)
    result = unit.forms.emit(unit, block, True)
    body = [*printer.take_lines(), f"c = {result.value}", f"overflow = {block.overflow.value}"]
    c, a_scale, b_scale, total = (
        printer.variable(name, F32) for name in ("c", "a_scale", "b_scale", "total")
    )
    promoted = c.fma(a_scale * b_scale, total)
    return _SOURCE.format(
        arguments=", ".join([*POINTERS, *COUNTS]),
        constants=_indented([f"{name} = {text}" for text, name in printer.constants.items()], 1),
        block=_indented(body, 3),
        promotion=_indented(printer.take_lines(), 2),
        promoted=promoted.value,
        a_lanes=block.lanes[0],
        b_lanes=block.lanes[1],
        a_stride=block.lanes[0] * unit.stride,
        b_stride=block.lanes[1] * unit.stride,
        **tile._asdict(),
    )


@cache
def kernel(unit: Unit, tile: Tile, interpreted: bool) -> Any:
    """The function to launch. Triton compiles it then, and keeps the code in its own disk cache."""
    import triton
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    source = kernel_source(unit, tile, interpreted)
    name = f"<gemmlab kernel {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    # Triton reads a function's source through this cache.
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, name, "exec"), namespace)
    if interpreted:
        return InterpretedFunction(namespace["chain"])
    return triton.JITFunction(namespace["chain"], do_not_specialize=COUNTS)


def compiler_options(is_amd: bool) -> dict[str, Any]:
    """By default Triton fuses products into sums, and NVIDIA's floor and abs flush subnormals."""
    keeps_subnormals = "allow_flush_denorm" if is_amd else "enable_reflect_ftz"
    return {"num_warps": WARPS, "enable_fp_fusion": False, keeps_subnormals: False}


def _indented(lines: list[str], depth: int) -> str:
    return ("\n" + "    " * depth).join(lines)
