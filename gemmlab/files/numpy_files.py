"""The entries of .npy and .npz files."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from gemmlab.errors import InputError
from gemmlab.files.entries import Entry

Opener = Callable[[], IO[bytes]]


@contextmanager
def open_numpy(file: Path) -> Iterator[dict[str, Entry]]:
    with file.open("rb") as stream:
        start = stream.read(len(npy.MAGIC_PREFIX))
    if start == npy.MAGIC_PREFIX:
        yield {file.stem: _entry(lambda: file.open("rb"))}
    elif start.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            yield {
                member.removesuffix(".npy"): _entry(partial(archive.open, member))
                for member in archive.namelist()
            }
    else:
        raise InputError("it is not a NumPy file")


def _entry(open_array: Opener) -> Entry:
    with open_array() as stream:
        if stream.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            return Entry(None, fault="not an array")
        stream.seek(0)
        is_short = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    if dtype.kind in "biuf":
        return Entry(shape, partial(_read, open_array))
    if dtype.hasobject:
        return Entry(None, fault="pickled objects, which could run code")
    if dtype.kind in "SU":
        return Entry(None, fault="text")
    fault = f"of the type {dtype}, not real numbers"
    if dtype.kind == "V":
        fault += "; NumPy files do not record bfloat16 or FP8 types: save those as .safetensors"
    return Entry(shape, fault=fault)


def _read(open_array: Opener) -> torch.Tensor:
    with open_array() as stream:
        array: np.ndarray = npy.read_array(stream, allow_pickle=False)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
