"""Run the main loop of a schedule under which each tile of the output sums in its own order."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from gemmlab.batches import product_shape
from gemmlab.program.main_loop import MainLoop
from gemmlab.program.positions import output_tile
from gemmlab.program.schedule import Positions
from gemmlab.threads import run_ranges
from gemmlab.units.unit import BlockScales


def run_by_tile(loop: MainLoop) -> np.ndarray:
    """As `loop.run()`. A window's outputs are summed as their tiles of the whole output are."""
    problem, schedule, factors = loop.program.problem, loop.program.schedule, loop.factors
    shape, place, (height, width) = product_shape(*factors[:2]), problem.place, schedule.output_tile
    # Batches that share one b are one tall matrix. In other batches, every matrix is tiled alike.
    layout = problem.matrices[1:] if factors.right.ndim == 2 else shape
    left = factors.left
    if factors.right.ndim == 2:
        left = left.reshape(layout[0], left.shape[-1])
    addend = loop.epilogue.addend
    addend = None if addend is None else np.broadcast_to(addend, shape).reshape(layout)
    out = np.empty(layout, loop.arithmetic.format.carrier)
    tiles = list(product(_groups(place.rows // height), _groups(place.columns // width)))

    @np.errstate(all="ignore")
    def task(first: int, last: int) -> None:
        for rows, columns in tiles[first:last]:
            scales = factors.scales
            scales = scales and BlockScales(scales.a[rows], scales.b[:, columns], scales.block)
            down, across = _as_slice(rows), _as_slice(columns)
            lines = left[..., down, :], factors.right[..., across]
            index = (..., down if isinstance(across, slice) else rows[:, None], across)
            own = replace(
                loop,
                factors=factors._replace(left=lines[0], right=lines[1], scales=scales),
                epilogue=replace(loop.epilogue, addend=None if addend is None else addend[index]),
                tile=output_tile(
                    schedule, place.shape, place.rows[rows[0]], place.columns[columns[0]]
                ),
                exact_sum=None if loop.exact_sum is None else np.zeros(product_shape(*lines)),
            )
            out[index] = own.run()
            if loop.exact_sum is not None:
                loop.exact_sum.reshape(layout)[index] = own.exact_sum

    run_ranges(task, len(tiles), out.size * left.shape[-1])
    return out.reshape(shape)


def _groups(numbers: np.ndarray) -> Iterator[np.ndarray]:
    return (np.flatnonzero(numbers == number) for number in np.unique(numbers))


def _as_slice(indices: np.ndarray) -> Positions:
    """A slice, where that spares a copy."""
    first, last = indices[0], indices[-1]
    return slice(first, last + 1) if last - first + 1 == len(indices) else indices
