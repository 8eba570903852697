"""`Lanes` as LLVM vectors, which LLVM splits to fit the processor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from llvmlite import ir
from numba.core import cgutils

from gemmlab.units.lanes import F32, F64, Kind, Lanes

WIDTH = 32


def llvm_type(kind: Kind) -> ir.Type:
    return {F32: ir.FloatType(), F64: ir.DoubleType()}.get(kind) or ir.IntType(kind.bits)


class Vectors:
    """The CPU's `Emitter`."""

    def __init__(self, builder: ir.IRBuilder, width: int = WIDTH) -> None:
        self.builder, self.width = builder, width

    def _vector(self, kind: Kind) -> ir.VectorType:
        return ir.VectorType(llvm_type(kind), self.width)

    def pointer(self, address: ir.Value, *offsets: ir.Value | int) -> ir.Value:
        """To the byte at a whole-number address plus some offsets."""
        pointer = self.builder.inttoptr(address, ir.IntType(8).as_pointer())
        for offset in offsets:
            offset = ir.IntType(64)(offset) if isinstance(offset, int) else offset
            pointer = self.builder.gep(pointer, [offset])
        return pointer

    def room(self) -> ir.Value:
        """A place on the stack for one vector of 32-bit numbers."""
        return cgutils.alloca_once(self.builder, self._vector(F32))

    @contextmanager
    def loop(self, stop: ir.Value, step: int = 1, start: ir.Value | int = 0) -> Iterator[ir.Value]:
        start = stop.type(start) if isinstance(start, int) else start
        with cgutils.for_range_slice(self.builder, start, stop, stop.type(step)) as (index, _):
            yield index

    def spread(self, pointer: ir.Value, kind: Kind) -> Lanes:
        """One number from memory, in every lane."""
        pointer = self.builder.bitcast(pointer, llvm_type(kind).as_pointer())
        return self.broadcast(self.builder.load(pointer, align=1), kind)

    def load(self, pointer: ir.Value, kind: Kind) -> Lanes:
        """`width` consecutive numbers from memory."""
        pointer = self.builder.bitcast(pointer, self._vector(kind).as_pointer())
        return Lanes(self, kind, self.builder.load(pointer, align=1))

    def store(self, lanes: Lanes, pointer: ir.Value) -> None:
        pointer = self.builder.bitcast(pointer, lanes.value.type.as_pointer())
        self.builder.store(lanes.value, pointer, align=lanes.kind.bits // 8)

    def stream(self, lanes: Lanes, pointer: ir.Value) -> None:
        """Store past the caches, at a multiple of the vector's size. A fence must follow."""
        pointer = self.builder.bitcast(pointer, lanes.value.type.as_pointer())
        store = self.builder.store(lanes.value, pointer, align=self.width * lanes.kind.bits // 8)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([ir.IntType(32)(1)]))

    def broadcast(self, scalar: ir.Value, kind: Kind) -> Lanes:
        """One number in every lane."""
        blank, index = ir.Constant(self._vector(kind), ir.Undefined), ir.IntType(32)
        first = self.builder.insert_element(blank, scalar, index(0))
        zeros = ir.Constant(ir.VectorType(index, self.width), None)
        return Lanes(self, kind, self.builder.shuffle_vector(first, blank, zeros))

    def constant(self, number: float, kind: Kind) -> Lanes:
        return self.broadcast(llvm_type(kind)(float(number) if kind.is_float else number), kind)

    def apply(self, operation: str, kind: Kind, *operands: Lanes) -> Lanes:
        builder, source, values = self.builder, operands[0].kind, [x.value for x in operands]
        if operation in ("<", ">", "=="):
            compare = builder.fcmp_ordered if source.is_float else builder.icmp_signed
            value = compare(operation, *values)
        elif operation in ("convert", "view"):
            name = _conversion(source, kind) if operation == "convert" else "bitcast"
            value = getattr(builder, name)(*values, self._vector(kind))
        elif operation in ("add", "sub", "mul"):
            value = getattr(builder, f"f{operation}" if kind.is_float else operation)(*values)
        elif operation in ("and_", "or_", "xor", "shl", "lshr", "ashr", "select"):
            value = getattr(builder, operation)(*values)
        else:
            name = f"llvm.{operation}.v{self.width}{'f' if kind.is_float else 'i'}{kind.bits}"
            signature = ir.FunctionType(self._vector(kind), [self._vector(kind)] * len(values))
            function = cgutils.get_or_insert_function(builder.module, signature, name)
            value = builder.call(function, values)
        return Lanes(self, kind, value)


def shuffled(x: Lanes, y: Lanes, order: Sequence[int]) -> Lanes:
    """The lanes that `order` picks from x and then y."""
    builder = cast(Vectors, x.emitter).builder
    picks = ir.VectorType(ir.IntType(32), len(order))(list(order))
    picked = builder.shuffle_vector(x.value, y.value, picks)
    return Lanes(Vectors(builder, len(order)), x.kind, picked)


def transposed_in_fours(rows: list[Lanes]) -> list[Lanes]:
    """Of four vectors, each square of four lanes transposed, by two perfect shuffles."""
    width = cast(Vectors, rows[0].emitter).width
    orders = [[i & -4 | half | i // 2 % 2 | i % 2 * width for i in range(width)] for half in (0, 2)]
    for _ in range(2):
        rows = [shuffled(rows[i], rows[i + 2], order) for i in (0, 1) for order in orders]
    return rows


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Ask for a cache line that will be read. It need not exist."""
    index = ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, index, index, index])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [pointer, index(0), index(3), index(1)])


def _conversion(source: Kind, target: Kind) -> str:
    widens = target.bits > source.bits
    if target.is_float:
        return ("fpext" if widens else "fptrunc") if source.is_float else "sitofp"
    return "fptosi" if source.is_float else "sext" if widens else "trunc"
