"""Compile the GPU's kernels, which needs no GPU, and read their machine code."""

import math
import re
import subprocess

import pytest

import gemmlab as gl
from gemmlab.engines.gpu import kernel, launch

from support import covered_units

TARGETS = {"sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# The multiply-adds of floats. ptxas may also fuse any sum or product that names no rounding.
FUSED = {
    "sm_90": r"\b(?:fma|mad)\.[\w.]*f(?:16|32|64)|\b(?:add|sub|mul)(?:\.ftz)?\.f(?:32|64)",
    "gfx942": r"\bv_(?:pk_)?(?:fma|mad|mac)\w*_f(?:16|32|64)",
}


@pytest.fixture
def listing(triton, monkeypatch, tmp_path):
    """Gives a kernel's PTX or AMD assembly. NVIDIA's machine code goes to a file."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def compiled(unit, tile, target, **changes):
        signature = kernel.POINTERS | dict.fromkeys(kernel.COUNTS, "i32")
        aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(kernel.POINTERS))}
        source = ASTSource(kernel.kernel(unit, tile, False), signature, attrs=aligned)
        options = kernel.compiler_options(target == "gfx942") | changes
        code = triton.compile(source, target=GPUTarget(*TARGETS[target]), options=options)
        if target == "gfx942":
            return code.asm["amdgcn"]
        (tmp_path / "kernel.cubin").write_bytes(code.asm["cubin"])
        return code.asm["ptx"]

    return compiled


@pytest.fixture
def plain_layouts(triton, monkeypatch):
    """Skip the pass that lays out loads among threads. It is slow, and touches no arithmetic."""
    monkeypatch.setattr(triton._C.libtriton.passes.ttgpuir, "add_coalesce", lambda manager: None)


def faults(code, unit, tile, target):
    found = set()
    threads = kernel.WARPS * TARGETS[target][2]
    intended = kernel.kernel_source(unit, tile, False).count("tl.fma(")
    # One of AMD's packed instructions does two.
    fused = sum(2 if "_pk_" in name else 1 for name in re.findall(FUSED[target], code))
    if fused != intended * max(math.prod(tile) // threads, 1):
        found.add("fuses")
    modes = re.findall(r"\.amdhsa_float_denorm_mode_\w+ (\d)", code)
    if ".ftz" in code or (target == "gfx942" and modes != ["3", "3"]) or "s_setreg" in code:
        found.add("flushes")
    return found


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("unit", "fmt"), covered_units())
def test_no_kernel_fuses_or_flushes_unasked(unit, fmt, target, listing, plain_layouts):
    tile = launch.SMALL_TILES[0]
    assert not faults(listing(unit, tile, target), unit, tile, target)


@pytest.mark.parametrize(
    ("target", "flushing"), [("sm_90", "enable_reflect_ftz"), ("gfx942", "allow_flush_denorm")]
)
def test_the_check_sees_what_careless_options_do(target, flushing, listing, plain_layouts):
    units = [entry.unit for entry in gl.device("mi300").profile.units]
    unit, tile = next(u for u in units if u.block == 4), launch.SMALL_TILES[0]
    assert faults(listing(unit, tile, target, **{flushing: True}), unit, tile, target) == {
        "flushes"
    }
    unit = next(e.unit for e in gl.device("v100").profile.units if e.accumulator == "float16")
    assert faults(listing(unit, tile, target, enable_fp_fusion=True), unit, tile, target) == {
        "fuses"
    }


def test_the_large_tiles_machine_code_is_clean_and_stays_in_registers(listing, triton, tmp_path):
    unit = next(e.unit for e in gl.device("h100").profile.units if "float16" in e.formats)
    codes = {target: listing(unit, launch.LARGE_TILE, target) for target in TARGETS}
    assert not any(faults(code, unit, launch.LARGE_TILE, target) for target, code in codes.items())
    assert "ScratchSize: 0" in codes["gfx942"] and "s_barrier" not in codes["gfx942"]
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", tmp_path / "kernel.cubin"]
    sass = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "STACK:0 SHARED:0" in sass and "BAR." not in sass and ".FTZ" not in sass
    assert sass.count("FFMA") == math.prod(launch.LARGE_TILE) // (32 * kernel.WARPS)  # promotion
