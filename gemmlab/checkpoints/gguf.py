"""The GGUF container, versions 2 and 3: a header of metadata and tensor entries, then the data."""

import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from gemmlab.checkpoints.names import find_layer
from gemmlab.errors import InputError, warn
from gemmlab.files.text import refuse_lfs_pointer
from gemmlab.quant.codecs.fixed_groups import GGUF_BLOCK_BYTES
from gemmlab.quant.packing import unpack
from gemmlab.quant.quantized import Quantized

_SCALARS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_BITS = {2: 4, 8: 8}  # the tensor types Q4_0 and Q8_0
_OTHER_TYPES = {
    0: "F32", 1: "F16", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K",
    13: "Q5_K", 14: "Q6_K", 30: "BF16",
}  # fmt: skip


class _Entry(NamedTuple):
    shape: tuple[int, ...]  # the fastest axis first
    kind: int
    offset: int


class _Reader:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream, self.size = stream, size

    def read(self, count: int) -> bytes:
        if (end := self.stream.tell() + count) > self.size:
            raise InputError(
                f"it is truncated or damaged: it has {self.size} bytes, and needs {end}"
            )
        return self.stream.read(count)

    def number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.read(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.read(self.number("Q")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> object:
        """A scalar or a text. An array is passed over."""
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth > 8:
            raise InputError(f"it is damaged: its metadata has a value of type {kind}")
        kind, count = self.number("I"), self.number("Q")
        if kind in _SCALARS:
            self.read(count * struct.calcsize(_SCALARS[kind]))
        else:
            for _ in range(count):
                self.value(kind, depth + 1)
        return None


def load_gguf_layer(path: Path, layer: str) -> Quantized:
    refuse_lfs_pointer(path)
    with path.open("rb") as stream:
        reader = _Reader(stream, path.stat().st_size)
        entries, start = _read_header(reader)
        quantised = [name for name, entry in entries.items() if entry.kind in _BITS]
        name = layer.removesuffix(".weight")
        if name in entries and name not in quantised:
            kind = _OTHER_TYPES.get(entries[name].kind, f"type {entries[name].kind}")
            raise InputError(f"{name} is {kind}, and only Q4_0 and Q8_0 are supported")
        if not quantised:
            raise InputError("it holds no Q4_0 or Q8_0 tensor, and only those are supported")
        name = find_layer(layer, quantised)
        shape, kind_number, offset = entries[name]
        if len(shape) != 2 or shape[0] % 32:
            raise InputError(
                f"{layer} has the shape {shape[::-1]}, and must be a matrix in blocks of 32"
            )
        bits = _BITS[kind_number]
        row_bytes = shape[0] // 32 * GGUF_BLOCK_BYTES[bits]
        stream.seek(min(start + offset, reader.size))
        data = np.frombuffer(reader.read(shape[1] * row_bytes), np.uint8)
    if f"{name}.bias" in entries:
        warn(f"only the weight of {name} is loaded, and not its bias")
    return unpack({"data": data.reshape(shape[1], row_bytes)}, f"gguf_q{bits}_0")


def _read_header(reader: _Reader) -> tuple[dict[str, _Entry], int]:
    """The tensors by their layers' names, and where their data starts."""
    if reader.read(4) != b"GGUF":
        raise InputError("it is not a GGUF file")
    if (version := reader.number("I")) not in (2, 3):
        raise InputError(
            f"its GGUF version reads as {version}; little-endian 2 and 3 are supported"
        )
    tensor_count, key_count = reader.number("Q"), reader.number("Q")
    metadata = {reader.text(): reader.value(reader.number("I")) for _ in range(key_count)}
    entries = {}
    for _ in range(tensor_count):
        name = reader.text().removesuffix(".weight")
        shape = tuple(reader.number("Q") for _ in range(reader.number("I")))
        entries[name] = _Entry(shape, reader.number("I"), reader.number("Q"))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise InputError(f"it is damaged: its alignment is {alignment!r}")
    return entries, -(-reader.stream.tell() // alignment) * alignment
