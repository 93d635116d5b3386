"""Random numbers that are a pure function of a key and a position.

numpy's Generator may change its streams between versions, but a saved position must always mean the same examples.
For the same reason, the strings in every key, such as "rows" or "split", are part of the stored format. They must
never be renamed, even if the code around them is.
"""

import hashlib

import numpy as np

from shardio.format.chunk import Array

Key = tuple[int | str, ...]


def hash_key(key: Key) -> int:
    """Return 128 bits that depend on every part of the key."""
    return int.from_bytes(_digest(key), "little")


def make_generator(key: Key) -> np.random.Generator:
    """Return a generator for the user's code. It is `default_rng(hash_key(key))`, made in a quicker way."""
    return np.random.Generator(np.random.PCG64(np.frombuffer(_digest(key), "<u4")))


def _digest(key: Key) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


def splitmix64(positions: Array, key: Key) -> Array:
    """Return a random uint64 for each position. The function is one to one, so different positions never tie."""
    state: Array = positions.astype(np.uint64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(hash_key(key) % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state


def permutation(count: int, key: Key) -> Array:
    """Return the numbers below `count` in random order."""
    return np.argsort(splitmix64(np.arange(count), key))
