"""`Lanes` as LLVM vectors, which LLVM splits to fit the processor."""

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

    def load(self, pointer: ir.Value, kind: Kind) -> Lanes:
        """`width` consecutive numbers from memory."""
        pointer = self.builder.bitcast(pointer, self._vector(kind).as_pointer())
        return Lanes(self, kind, self.builder.load(pointer, align=1))

    def store(self, lanes: Lanes, pointer: ir.Value) -> None:
        pointer = self.builder.bitcast(pointer, self._vector(lanes.kind).as_pointer())
        self.builder.store(lanes.value, pointer, align=lanes.kind.bits // 8)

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


def _conversion(source: Kind, target: Kind) -> str:
    widens = target.bits > source.bits
    if target.is_float:
        return ("fpext" if widens else "fptrunc") if source.is_float else "sitofp"
    return "fptosi" if source.is_float else "sext" if widens else "trunc"
