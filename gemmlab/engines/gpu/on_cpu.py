"""Hand chains to the CPU engine: to check a kernel, and for the outputs that it leaves."""

import torch
from torch import Tensor

from gemmlab.engines.cpu.chain import run_chain
from gemmlab.engines.gpu.launch import Chains
from gemmlab.units.unit import BlockScales


def on_cpu(chains: Chains) -> Tensor:
    """The accumulators, on the device of the operands."""
    unit, formats, every = chains.unit, chains.formats, chains.promote_every
    a, b = chains.a.cpu().float().numpy(), chains.b.cpu().float().numpy().mT
    c = None if chains.c is None else chains.c.cpu().numpy()
    if not chains.scales:
        return torch.from_numpy(run_chain(unit, a, b, formats, c, every)).to(chains.a.device)
    results = []
    for i, (rows, columns) in enumerate(zip(*(x.cpu() for x in chains.scales), strict=True)):
        scales = BlockScales(rows.numpy(), columns.numpy().T, chains.scale_length)
        start = None if c is None else c[i]
        results.append(torch.from_numpy(run_chain(unit, a[i], b[i], formats, start, every, scales)))
    return torch.stack(results).to(chains.a.device)


def redo(chains: Chains, sums: Tensor, unfit: Tensor) -> int:
    """Replace the unfit sums by the CPU's, with some of their neighbours. Returns how many in all.

    Rows that are mostly unfit go first and whole. Otherwise one such row and one such column would
    together span the whole matrix.
    """
    count = 0
    for matrix in unfit.flatten(1).any(1).nonzero()[:, 0].tolist():
        mask = unfit[matrix]
        is_most = 2 * mask.sum(1, keepdim=True) > mask.shape[1]
        for part in (mask & is_most, mask & ~is_most):
            rows, columns = part.any(1).nonzero()[:, 0], part.any(0).nonzero()[:, 0]
            if len(rows):
                some = chains.at(slice(matrix, matrix + 1), rows, columns)
                sums[matrix, rows[:, None], columns] = on_cpu(some)[0]
                count += len(rows) * len(columns)
    return count
