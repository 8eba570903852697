"""The GGUF container, versions 2 and 3: a header of metadata and tensor entries, then the data.

The header is read here, as `gguf.GGUFReader` takes seconds over a model's vocabulary and does not
notice a truncated file.
"""

import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import gguf
import numpy as np

from gemmlab.checkpoints.gguf_blocks import TYPES, decode_blocks
from gemmlab.checkpoints.names import find_layer, nearest
from gemmlab.errors import InputError, warn
from gemmlab.files.text import refuse_lfs_pointer
from gemmlab.formats.tensors import require_room_to_copy
from gemmlab.quant.quantized import Quantized

_SCALARS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


class _Entry(NamedTuple):
    shape: tuple[int, ...]  # the fastest axis first
    kind: str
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
        quantised = [name for name, entry in entries.items() if entry.kind in TYPES]
        choice = find_layer(layer, quantised, [name for name in entries if name not in quantised])
        name, (shape, kind, offset) = choice.stored, entries[choice.stored]
        if kind not in TYPES:
            raise InputError(
                f"{name} is {kind}, and only {', '.join(TYPES)} are supported. "
                + nearest(name, quantised)
            )
        per_block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        if len(shape) not in (2, 3) or 0 in shape or shape[0] % per_block:
            raise InputError(
                f"{name} has the shape {shape[::-1]}, and must be a matrix, or a stack of them, "
                f"in blocks of {per_block}"
            )
        length, rows, *experts = shape
        choice.check_expert(experts[0] if experts else None)
        size = rows * (length // per_block) * block_bytes
        stream.seek(min(start + offset + size * (choice.expert or 0), reader.size))
        blocks = np.frombuffer(reader.read(size), np.uint8).reshape(rows, -1, block_bytes)
    require_room_to_copy(name, rows * length, 16)
    if others := [x.removeprefix(f"{name}.") for x in entries if x.startswith(f"{name}.")]:
        warn(f"only the weight of {name} is loaded, and not its {', '.join(others)}")
    return decode_blocks(blocks, kind)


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
        kind = reader.number("I")
        entries[name] = _Entry(shape, _TYPE_NAMES.get(kind, f"type {kind}"), reader.number("Q"))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise InputError(f"it is damaged: its alignment is {alignment!r}")
    return entries, -(-reader.stream.tell() // alignment) * alignment
