"""Random numbers that are a pure function of a key and a position.

numpy's Generator may change its streams between versions, but a saved position must always mean the same examples.
For the same reason, the strings in every key, such as "rows" or "split", are part of the stored format. They must
never be renamed, even if the code around them is.
"""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from shardio import kernels
from shardio.format.chunk import Array
from shardio.kernels import reference

Key = tuple[int | str, ...]


def hash_key(key: Key) -> int:
    """Return 128 bits that depend on every part of the key."""
    return int.from_bytes(_digest(key), "little")


def make_generator(key: Key) -> np.random.Generator:
    """Return a generator for the user's code. It has the stream of `default_rng(hash_key(key))`."""
    return np.random.Generator(np.random.PCG64(_LazySeedSequence(_digest(key))))


class _LazySeedSequence(ISpawnableSeedSequence):
    """Stands for a SeedSequence, which takes longer to make than all the rest of a generator.

    The kernel gives the state that PCG64 asks for. Any other use, such as `rng.spawn`, makes the real sequence.
    """

    def __init__(self, entropy: bytes) -> None:
        self._entropy = entropy

    @cached_property
    def _sequence(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(int.from_bytes(self._entropy, "little"))

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        if n_words == 4 and dtype is np.uint64:
            return np.frombuffer(kernels.seed_state(self._entropy), np.uint64)
        return self._sequence.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence.spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sequence, name)

    def __reduce__(self) -> Any:
        return self._sequence.__reduce__()


def _digest(key: Key) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


def splitmix64(positions: Array, key: Key) -> Array:
    """Return a random uint64 for each position. The function is one to one, so different positions never tie."""
    return reference.splitmix64(positions, hash_key(key) % 2**64)


def permutation(count: int, key: Key) -> Array:
    """Return the numbers below `count` in random order."""
    return np.argsort(splitmix64(np.arange(count), key))
