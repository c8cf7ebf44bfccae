"""A shuffle and a mixture, computed one place at a time, so that neither is ever held in memory."""

import math
from collections.abc import Sequence

import numpy as np

_FEISTEL_ROUNDS = 6


def hashed(*values: np.ndarray | int) -> np.ndarray:
    """64 random bits for each element of some whole numbers, which are broadcast together."""
    x: np.ndarray = np.zeros(1, np.uint64)
    for value in values:
        # The constants and the shifts are SplitMix64's.
        x = x + np.asarray(value).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
        x = x ^ (x >> 31)
    return x


def shuffled(places: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """What stands at these places of a random permutation of `range(count)`.

    A number is taken as a row and a column of the least square that holds `count`. Each round adds
    a hash of the one to the other, which can be undone, and so permutes the square (a Feistel
    network). A result past `count` goes through the rounds again.

    Args:
        places: [n], each below `count`.
        keys: [n] or [1], from `hashed`. Each key has a permutation of its own.
    """
    side = math.isqrt(count - 1) + 1
    numbers = places.astype(np.uint64)
    keys = np.broadcast_to(keys, numbers.shape)
    pending = np.arange(len(numbers))
    while pending.size:
        row, column = np.divmod(numbers[pending], side)
        for turn in range(_FEISTEL_ROUNDS):
            offset = hashed(keys[pending], column * _FEISTEL_ROUNDS + turn) % side
            row, column = column, (row + offset) % side
        numbers[pending] = row * side + column
        pending = pending[numbers[pending] >= count]
    return numbers.astype(np.int64)


def turns_taken(turns: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """How many of the first `turns` turns each source has had: from [n] to [sources, n].

    The first source takes its share of the turns, evenly spaced. The second takes its share of
    those that are left, and so on. With shares of 1/4 and 3/4, the turns go b b b a b b b a.
    """
    taken, left = [], turns
    for number, share in enumerate(shares):
        of_those_left = share and share / math.fsum(shares[number:])
        taken.append(np.floor(left * of_those_left).astype(np.int64))
        left = left - taken[-1]
    return np.stack(taken)
