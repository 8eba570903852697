"""The zen5 profile against this processor's own instruction, where it has one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import torch
import gemmlab as gl

torch.manual_seed(0)
for m, k, n in [(64, 256, 64), (48, 130, 80), (128, 64, 32)]:
    # Terms that cancel in pairs leave only rounding errors, which bfloat16 is fine enough to show.
    x, y = torch.randn(m, k // 2) * 2.0 ** torch.randint(-8, 9, (m, k // 2)), torch.randn(k // 2, n)
    order = torch.randperm(k)
    a, b = torch.cat([x, -x], 1)[:, order].bfloat16(), torch.cat([y, y])[order].bfloat16()
    same = [(gl.matmul(a, b, device=d).values == a @ b).float().mean() for d in ("zen5", "ieee")]
    assert same[0] == 1 and same[1] < 0.9, (m, k, n, same)
"""


def test_zen5_gives_the_bits_of_torchs_bfloat16_matmul():
    info = Path("/proc/cpuinfo")
    if not info.exists() or "avx512_bf16" not in info.read_text():
        pytest.skip("needs a processor with AVX512-BF16")
    # oneDNN would prefer AMX, which is another unit.
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
