"""Which positions along K each chain takes under a schedule.

Positions count along K after the schedule's permutation. One past the end stands for a zero.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gemmlab.program.schedule import Positions, Schedule

_LONG_RUN = 32  # positions, from which copying slices is faster than gathering


class OutputTile(NamedTuple):
    """One of the `total` tiles of the whole output, which are numbered row by row."""

    number: int = 0
    total: int = 1


ONLY_TILE = OutputTile()


def output_tile(schedule: Schedule, shape: tuple[int, int], row: int, column: int) -> OutputTile:
    """The tile that holds an output."""
    height, width = schedule.output_tile
    down, across = -(-shape[0] // height), -(-shape[1] // width)
    return OutputTile(row // height * across + column // width, down * across)


def permuted(schedule: Schedule, length: int) -> np.ndarray:
    """The k that each position holds. Zeros fill the last run."""
    order = np.array(schedule.permutation or [0])
    return np.add.outer(np.arange(0, length, len(order)), order).ravel()


def split_positions(
    schedule: Schedule, length: int, tile: OutputTile = ONLY_TILE
) -> list[Positions]:
    """Each chain's share of K, in the order of K."""
    if not schedule.is_split:
        return [slice(0, length)]
    k_tiles = -(-length // schedule.tile)
    splits, cuts = min(schedule.splits, k_tiles), schedule.cuts or ()
    if schedule.stream_k and length:
        starts = _stream_k_starts(schedule.stream_k, k_tiles * tile.total) - tile.number * k_tiles
        cuts = tuple(int(k) * schedule.tile for k in starts[(starts > 0) & (starts < k_tiles)])
    elif splits > 1 and schedule.order == "contiguous":
        run = -(-k_tiles // splits) * schedule.tile
        cuts = tuple(range(run, length, run))
    elif splits > 1:
        by_tile = np.arange(k_tiles * schedule.tile).reshape(k_tiles, schedule.tile)
        chains = (by_tile[split::splits].ravel() for split in range(splits))
        return [positions[positions < length] for positions in chains]
    ends = [0, *(k for k in cuts if k < length), length]
    return [slice(start, stop) for start, stop in pairwise(ends)]


def most_chains(schedule: Schedule, length: int, tiles: int) -> int:
    """The count of chains, in the output tile that has the most."""
    if not (schedule.stream_k and length and tiles):
        return len(split_positions(schedule, length))
    k_tiles = -(-length // schedule.tile)
    starts = _stream_k_starts(schedule.stream_k, k_tiles * tiles)
    inside = starts[starts % k_tiles > 0] // k_tiles
    return 1 + int(np.unique(inside, return_counts=True)[1].max(initial=0))


def _stream_k_starts(workers: int, work: int) -> np.ndarray:
    """Where each worker starts, when all the output tiles' tiles along K are laid end to end."""
    workers = min(workers, work)
    return np.arange(workers) * work // workers


def chain_positions(
    schedule: Schedule, length: int, block: int, tile: OutputTile = ONLY_TILE
) -> list[Positions]:
    """Each chain's positions in the order that its unit takes them, in the order of the join."""
    chains = split_positions(schedule, length, tile)
    if schedule.stagger or schedule.remainder == "first":
        chains = [_walk(schedule, np.arange(length)[ks], length, block, tile) for ks in chains]
    if schedule.join == "random":
        rng = np.random.default_rng([schedule.seed or 0, tile.number])
        return [chains[i] for i in rng.permutation(len(chains))]
    return chains[::-1] if schedule.join == "reverse" else chains


def _walk(
    schedule: Schedule, ks: np.ndarray, length: int, block: int, tile: OutputTile
) -> np.ndarray:
    """The remainder keeps its place at one end. The whole tiles start at the stagger, and wrap."""
    count, remainder = divmod(len(ks), schedule.tile)
    offset = tile.number % (schedule.stagger or 1) % max(count, 1) * schedule.tile
    if schedule.remainder == "first":
        zeros = np.full(-remainder % block, length)
        return np.concatenate([ks[:remainder], zeros, np.roll(ks[remainder:], -offset)])
    whole = count * schedule.tile
    return np.concatenate([np.roll(ks[:whole], -offset), ks[whole:]])


def take(lines: np.ndarray, ks: Positions) -> np.ndarray:
    """These positions of the last axis."""
    if isinstance(ks, slice):
        return lines[..., ks]
    is_padding = ks >= lines.shape[-1]
    ks = np.where(is_padding, 0, ks)
    starts = [0, *np.flatnonzero(np.diff(ks) != 1) + 1]
    if len(starts) * _LONG_RUN > len(ks):
        taken = lines[..., ks]
    else:
        runs = pairwise([*starts, len(ks)])
        taken = np.concatenate([lines[..., ks[i] : ks[i] + j - i] for i, j in runs], -1)
    taken[..., is_padding] = 0
    return taken
