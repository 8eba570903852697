import argparse
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gemmlab as gl

X = torch.arange(6.0).reshape(2, 3)
SUFFIXES = [".safetensors", ".npy", ".npz", ".pt"]


def save(path):
    if path.suffix == ".safetensors":
        save_file({"x": X}, path)
    elif path.suffix == ".pt":
        torch.save({"x": X}, path)
    else:
        np.savez(path, x=X.numpy()) if path.suffix == ".npz" else np.save(path, X.numpy())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_file_type_loads_and_a_truncated_one_is_refused(tmp_path, suffix):
    path = tmp_path / "données 1" / f"x{suffix}"
    path.parent.mkdir()
    save(path)
    assert torch.equal(gl.load_tensors(path)["x"], X)
    data = path.read_bytes()
    for size in (0, 20, len(data) - 9):
        damaged = tmp_path / f"cut{size}{suffix}"
        damaged.write_bytes(data[:size])
        with pytest.raises(gl.InputError, match=f"cannot read .*cut{size}") as caught:
            gl.load_tensors(damaged)
        assert "\n" not in str(caught.value)


def test_big_endian_fortran_order(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(X.numpy().astype(">f8")))
    assert torch.equal(gl.load_tensors(tmp_path / "x.npy")["x"], X.double())


def test_nested_checkpoints_give_dotted_names(tmp_path):
    torch.save({"step": 3, "model": {"w": torch.nn.Parameter(X)}, "xs": [X]}, tmp_path / "c.pt")
    with pytest.warns(RuntimeWarning, match=r"left out step \(int, not a tensor\)"):
        assert list(gl.load_tensors(tmp_path / "c.pt")) == ["model.w", "xs.0"]
    torch.save({"a.b": X, "a": {"b": -X}}, tmp_path / "twice.pt")
    with pytest.raises(gl.InputError, match=r"two of its items have the dotted name 'a\.b'"):
        gl.load_tensors(tmp_path / "twice.pt")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_tensor_stays_when_its_file_is_overwritten(tmp_path, suffix):
    save(path := tmp_path / f"x{suffix}")
    loaded = gl.load_tensors(path)["x"]
    with path.open("r+b") as stream:  # in place, as cp does it
        stream.write(bytes(path.stat().st_size))
    assert torch.equal(loaded, X)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_model_bin_with_numpy_scalars(tmp_path, is_zip):
    views = {"columns": X[:, 1:], "transposed": X.T, "repeated": X[1].expand(4, 3), "none": X[:0]}
    others = {"loss": np.float64(0.5), "epoch": np.int32(3), "name": np.str_("run")}
    path, allowed = tmp_path / "pytorch_model.bin", torch.serialization.get_safe_globals()
    torch.save(views | others, path, _use_new_zipfile_serialization=is_zip)
    with pytest.warns(RuntimeWarning, match=r"left out loss \(float64, not a tensor\), epoch"):
        loaded = gl.load_tensors(path)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
    for name, view in views.items():
        assert torch.equal(loaded[name], view)
    assert [loaded[name].stride() for name in list(views)[:3]] == [(3, 1), (1, 3), (0, 1)]


def test_text_and_objects_beside_the_arrays_are_named_and_left(tmp_path):
    np.savez_compressed(tmp_path / "l.npz", x=X, model="gpt2", config={"layers": 2})
    with pytest.warns(RuntimeWarning, match=r"model \(text\), config \(pickled objects"):
        assert list(gl.load_tensors(tmp_path / "l.npz")) == ["x"]


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".bin", ".gguf"])
def test_a_git_lfs_pointer_is_called_one(tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    (tmp_path / "quant_config.json").write_text('{"w_bit": 4}')
    if suffix != ".gguf":
        with pytest.raises(gl.InputError, match=r"Git LFS pointer.*git lfs pull"):
            gl.load_tensors(path)
    if suffix in (".gguf", ".safetensors"):
        with pytest.raises(gl.InputError, match=r"Git LFS pointer.*git lfs pull"):
            gl.load_quantized(path if suffix == ".gguf" else tmp_path, "fc")


def test_what_a_torch_file_holds_in_place_of_tensors_is_named(tmp_path):
    torch.save({"x": X, "args": argparse.Namespace()}, tmp_path / "args.pt")
    torch.save({"x": X, "w": X.to("meta")}, tmp_path / "meta.pt")
    (tmp_path / "raw.bin").write_bytes(X.numpy().tobytes())
    causes = {"args.pt": "argparse.Namespace", "meta.pt": "w is a meta", "raw.bin": "torch.save"}
    for name, cause in causes.items():
        with pytest.raises(gl.InputError, match=cause):
            gl.studies.load_layer(tmp_path / name)


PEAK_GROWTH = """
import re, sys
from pathlib import Path
from gemmlab.files.layer import read_operands

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

before = kilobytes("VmHWM")
for path in sys.argv[1:]:
    assert read_operands(path, {"x": "x", "w": "w"}).left.sum() == 15
print(kilobytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_only_the_wanted_layer_of_a_large_file_is_loaded(tmp_path):
    tensors = {"x": X, "w": -X, "other": torch.zeros(25 * 10**6)}
    paths = [tmp_path / name for name in ("l.pt", "l.npz", "l.safetensors")]
    torch.save(tensors, paths[0])
    np.savez(paths[1], **tensors)
    save_file(tensors, paths[2])
    grown = subprocess.check_output([sys.executable, "-c", PEAK_GROWTH, *paths])
    for path in paths:
        path.unlink()
    assert int(grown) < 50_000  # half of the other tensor


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("suffix", [".pt", ".npy", ".npz"])
def test_pickled_code_is_not_run(tmp_path, suffix):
    path, payload = tmp_path / f"x{suffix}", MakesAFolder(tmp_path / "ran")
    if suffix == ".pt":
        torch.save(payload, path)
    else:
        (np.save if suffix == ".npy" else np.savez)(path, np.array([payload], object))
    with pytest.raises(gl.InputError, match="pickled"):
        gl.load_tensors(path)
    assert not (tmp_path / "ran").exists()


def test_other_unreadable_files(tmp_path):
    np.save(tmp_path / "b.npy", X.numpy().astype(ml_dtypes.bfloat16))
    (tmp_path / "x.csv").write_text("1,2")
    for name, message in [("b.npy", "as .safetensors"), ("x.csv", "ends in"), ("no.pt", "no such")]:
        with pytest.raises(gl.InputError, match=message):
            gl.load_tensors(tmp_path / name)
