"""assert_accurate and diagnose on correct and faulty kernels, beside torch's assert_close."""

import argparse
import re
import time
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch

import gemmlab as gl

from user_kernels import Case, correct_kernel, faulty_kernel


def fails(check: Callable[[], None]) -> bool:
    try:
        check()
    except AssertionError:
        return True
    return False


def judge(case: Case, out: torch.Tensor, words: str, devices: str | None) -> dict[str, bool]:
    """For a correct kernel, `words` is empty, and diagnose's column says that it was accused."""
    accurate = partial(gl.testing.assert_accurate, out, case.a, case.b, device=case.device)
    close = partial(torch.testing.assert_close, out, case.exact())
    found = gl.diagnose(case.a, case.b, out, devices=devices, sample_work=5e7, **case.options)
    first = found.table.mistake[0] if found.verdict in ("explained", "tie") else ""
    accusation = f"{found.cause} {first}".strip()
    return {
        "assert_accurate": fails(partial(accurate, **case.options)),
        "assert_close": fails(close),
        "at (1e-2, 1e-2)": fails(partial(close, atol=1e-2, rtol=1e-2)),
        "diagnose": bool(re.search(words, accusation) if words else accusation or found.wrong),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="correct kernels, and faulty ones")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    rows = []
    for seed in range(options.first, options.first + options.count):
        for case, out, name, words in [(*correct_kernel(seed), "correct", ""), faulty_kernel(seed)]:
            # Searching every profile is slow, so most cases name their own.
            rows.append(
                {"kernel": name} | judge(case, out, words, case.device if seed % 11 else None)
            )
    table = pd.DataFrame(rows)
    faulty = table[table.kernel != "correct"].assign(kernel="all the bugs")
    groups = pd.concat([table, faulty]).groupby("kernel", sort=False)
    print("The kernels that each check fails, and those whose fault diagnose names (or accuses)")
    print(groups.sum().assign(of=groups.size()).to_string())

    a, b = torch.randn(2, 4096, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    start = time.perf_counter()
    out = (a.float() @ b.float()).bfloat16()
    middle = time.perf_counter()
    gl.testing.assert_accurate(out, a, b, device="h100")
    seconds = time.perf_counter() - middle
    print(f"4096³ in bfloat16: {seconds:.1f} s, {seconds / (middle - start):.1f} times the product")


if __name__ == "__main__":
    main()
