"""assert_accurate with a torch reference, on correct and faulty kernels, beside assert_close."""

import argparse
import re
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from assertions import failure
from torch.utils._pytree import tree_leaves, tree_map

import gemmlab as gl
from gemmlab.checking.functions import check_function
from gemmlab.checking.sums import Allowed

from fused_kernels import (
    KINDS,
    TYPES,
    Draw,
    InDouble,
    Kind,
    causal_attention,
    gradients,
    mlp,
    rms_norm,
)

COUNTED = 1.25  # times the error of the least accurate correct kernel, for a fault to count
CHEAP = ("layer norm backward", "torch")  # on a CPU, it adds the rows up in the operands' type


def judge(kind: Kind, name: str, dtype: torch.dtype, seed: int, causes: bool) -> dict[str, Any]:
    operands = kind.operands(dtype, seed)
    out, is_faulty = (kind.correct | kind.faulty)[name](*operands), name in kind.faulty
    if is_faulty and kind.error_ratio(out, operands) < COUNTED:
        return {}
    chip = gl.device("h100", library=False)
    is_cheap = (kind.name, name) == CHEAP and dtype != torch.float32
    check = partial(check_function, out, kind.reference, operands, device=chip)
    found = check(find_cause=causes or is_cheap)
    kernels = "faulty" if is_faulty else "16-bit sums" if is_cheap else "correct"
    cause = "".join(re.findall("Likely cause: .*", found.text))
    if cause or found.verdict != ("fault" if is_faulty else "rounding"):
        ratio = kind.error_ratio(out, operands)
        print(f"seed {seed}, {dtype}, {kind.name}, {name} ({ratio:.3g}): {cause or found.verdict}")
    # Users compare with the same reference in float32.
    wide = kind.reference(*(x.float() if x.dtype in TYPES else x for x in operands))
    pairs = zip(*map(tree_leaves, (out, wide)), strict=True)
    close = partial(
        torch.testing.assert_close, *zip(*((x, y.to(x.dtype)) for x, y in pairs), strict=True)
    )
    return {
        "kernels": kernels,
        "type": str(dtype),
        "count": 1,
        "assert_accurate": found.verdict != "rounding",
        "cannot judge": found.verdict == "undecided",
        "a cause": bool(cause),
        "if allowed": is_cheap and check(allowed=Allowed(allow_16_bit_partials=True)).text != "",
        "assert_close": bool(failure(close)),
        "at 1e-2": bool(failure(partial(close, atol=1e-2, rtol=1e-2))),
    }


def cpu_seconds(call: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def message(out: Any, function: Callable[..., Any], operands: list[torch.Tensor]) -> str:
    return failure(partial(gl.testing.assert_accurate, out, *operands, op=function, device="h100"))


def memory() -> None:
    """One output is a little too far off, so that all the runs are made."""
    x, peaks = Draw(torch.bfloat16, 0)(1024, 4096), []

    def reference(x: torch.Tensor) -> torch.Tensor:
        assert len(x) == 1024  # so no run can be made on a sample of the rows
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)  # on Linux
        return F.silu(x)

    out = F.silu(x)
    out.view(-1)[x.argmax()] *= 1.05
    message(out, reference, [x])
    after = ", ".join(f"{peaks[n]:.0f} MB after {n} runs" for n in (0, 4, 8, 16, 32))
    print(f"The process's peak memory, for SiLU on 1024×4096: {after}")


def log_probabilities(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1)[:, :2]


def loss_and_gradient(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.detach().requires_grad_()
    loss = F.cross_entropy(logits.float(), torch.arange(len(logits)))
    return loss, torch.autograd.grad(loss, logits)[0]


def routed(x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    shares, chosen = (x @ experts[:, 0].T).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for number, weight in enumerate(experts):
        tokens, ranks = torch.where(chosen == number)
        out.index_add_(0, tokens, F.silu(x[tokens] @ weight) @ weight * shares[tokens, ranks, None])
    return out


def quantised(x: torch.Tensor) -> torch.Tensor:
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def enlarged(out: torch.Tensor) -> torch.Tensor:
    return 1.03 * out


def mirrored(out: torch.Tensor) -> torch.Tensor:
    return out.fliplr() if out.ndim else out


def with_a_row_lost(out: torch.Tensor) -> torch.Tensor:
    return out.index_fill(-2, torch.tensor(5), 0) if out.ndim else out


def timings() -> None:
    draw = Draw(torch.bfloat16, 0)
    heads = [draw(4, 512, 64) for _ in range(4)]
    cases = [
        ("attention, 4×512×64", causal_attention, heads[:3]),
        ("its gradients", gradients(causal_attention, 3), heads),
        ("gated MLP, 256×512×512", mlp, [draw(256, 512), *(draw.weight(512, 512) for _ in "gud")]),
    ]
    cases += [
        ("log-probabilities, 256×32000", log_probabilities, [draw(256, 32000)]),
        ("cross-entropy and its gradient, 128×32000", loss_and_gradient, [draw(128, 32000)]),
        ("routed experts, 512×384", routed, [draw(512, 384), draw.weight(8, 384, 384)]),
        ("an FP8 quantiser alone, 1024×2048", quantised, [draw(1024, 2048)]),
    ]
    for rows, width in [(8, 64), (256, 1024), (1024, 2048), (2048, 4096)]:
        x, weight = draw(rows, width), draw(width)
        cases.append((f"RMS norm, {rows}×{width}", rms_norm, [x, weight]))
        cases.append((f"SiLU alone, {rows}×{width}", F.silu, [x]))
    print("CPU time over the float64 reference's: to pass; to fail by 3%; all over; in one row")
    for name, function, operands in cases:
        with InDouble():
            reference = cpu_seconds(partial(function, *(x.double() for x in operands)), 3)
        out, repeats = function(*operands), 2 if reference > 0.02 else 3
        outputs = (
            tree_map(change, out) for change in (torch.clone, enlarged, mirrored, with_a_row_lost)
        )
        times = [cpu_seconds(partial(message, x, function, operands), repeats) for x in outputs]
        ratios = "; ".join(f"{seconds / reference:.0f}" for seconds in times)
        print(f"{name}, {1e3 * reference:.2f} ms: {ratios} (a pass takes {1e3 * times[0]:.0f} ms)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--correct", type=int, default=4, help="seeds for the correct kernels")
    parser.add_argument("--faulty", type=int, default=1, help="seeds for the faulty kernels")
    parser.add_argument("--causes", action="store_true", help="look for causes too, and print them")
    options = parser.parse_args()
    torch.set_num_threads(1)
    memory()
    rows = [
        judge(kind, name, dtype, options.first + seed, options.causes)
        for kind in KINDS.values()
        for names, seeds in ((kind.correct, options.correct), (kind.faulty, options.faulty))
        for name in names
        for dtype in TYPES
        for seed in range(seeds)
    ]
    if rows := [row for row in rows if row]:
        print(f"How many fail, of {len(KINDS)} kinds:")
        print(pd.DataFrame(rows).groupby(["kernels", "type"]).sum().to_string())
    timings()


if __name__ == "__main__":
    main()
