"""Frames and arrays, the two encodings from which all data files are built.

A frame is one msgpack value in one zstd frame. Its sizes and CRC-32 are stored in the block table or the manifest.
An array is the msgpack list [type, bytes], with little-endian items.
"""

import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgpack
import numpy as np
import zstandard

from shardio import kernels
from shardio.errors import CorruptError, InputError
from shardio.format.chunk import Array

MAX_FRAME = 1 << 30  # The limit on a frame's decompressed bytes.
_LEVEL = 3
_HIGH_COMPRESSION_LEVEL = 15
_MAX_HIGH_COMPRESSION_BYTES = 1 << 20
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error, zstandard.ZstdError)
_INTS = [
    (name, int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in ("u1", "i1", "u2", "i2", "u4", "i4", "i8")
]
_DTYPES = {name: np.dtype("<" + name) for name in ("b1", "u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8")}


class _Codecs(threading.local):
    """Each thread's zstd contexts, which are costly to make and not safe to share."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=_LEVEL)
        # Short matches in arrays of ids occur by chance. Ignoring them costs no size and speeds decoding by a quarter.
        longer = zstandard.ZstdCompressionParameters(compression_level=_LEVEL, min_match=6)
        self.array_compressor = zstandard.ZstdCompressor(compression_params=longer)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


class Frame(NamedTuple):
    """Compressed bytes, with their expected decompressed size and CRC-32."""

    data: bytes
    raw: int
    crc: int


NO_FRAME = Frame(b"", 0, 0)  # This stands for a column that no example of a block has.


def pack(value: Any, *, arrays: bool = False, high_compression: bool = False) -> Frame:
    """Encode and compress a value.

    `arrays` says that it mostly holds arrays of numbers. `high_compression` makes a dictionary a tenth smaller in
    30 times the time, and so applies only to small frames.
    """
    raw = msgpack.packb(value)
    if len(raw) > MAX_FRAME:
        raise InputError(f"one column of one block takes {len(raw):,} bytes; the limit is {MAX_FRAME:,}")
    if high_compression and len(raw) <= _MAX_HIGH_COMPRESSION_BYTES:
        data = zstandard.compress(raw, _HIGH_COMPRESSION_LEVEL)
    else:
        data = (_codecs.array_compressor if arrays else _codecs.compressor).compress(raw)
    return Frame(data, len(raw), zlib.crc32(data))


def check(frames: Sequence[Frame]) -> None:
    """Compare frames with their checksums. Call it under `decoding`."""
    if kernels.checksums([frame.data for frame in frames]) != [frame.crc for frame in frames]:
        raise ValueError("the checksum does not match")


def unpack(frames: Sequence[Frame]) -> list[Any]:
    """Check and decode frames. NO_FRAME gives None. Call it under `decoding`."""
    return list(map(parse, decompress(frames)))


def parse(raw: Any) -> Any:
    """The value in one result of `decompress`."""
    return msgpack.unpackb(raw) if len(raw) else None


def decompress(frames: Sequence[Frame]) -> list[Any]:
    """Check frames, and return a buffer of msgpack bytes for each. Call it under `decoding`."""
    filled = [frame for frame in frames if frame != NO_FRAME]
    check(filled)
    for frame in filled:
        # zstd allocates whatever a frame declares, so the size is checked first.
        if not 0 < frame.raw <= MAX_FRAME or zstandard.frame_content_size(frame.data) != frame.raw:
            raise ValueError(f"a frame declares a size that is not the index's, or is over {MAX_FRAME:,} bytes")
    data: list[Any] = [frame.data for frame in filled]
    if len(data) > 1 and "multi_decompress_to_buffer" in zstandard.backend_features:
        # One call releases the GIL once. Taking it back after every frame would cost a thread switch each time.
        raw: Any = _codecs.decompressor.multi_decompress_to_buffer(data)
    else:
        raw = list(map(_codecs.decompressor.decompress, data))
    values = (raw[index] for index in range(len(data)))
    return [b"" if frame == NO_FRAME else next(values) for frame in frames]


@contextmanager
def decoding(place: str) -> Iterator[None]:
    """Report bytes that do not decode as damage to the file at `place`."""
    try:
        yield
    except _MALFORMED as error:
        why = f"{error} is not there" if isinstance(error, KeyError) else str(error) or "it does not decode"
        raise CorruptError(f"{place} is damaged: {why}") from error


def pack_array(array: Array) -> list[Any]:
    """Encode an array in the narrowest type that loses nothing."""
    if array.dtype.kind == "b":
        name = "b1"
    elif array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            name = "f4" if np.array_equal(array.astype("f4"), array, equal_nan=True) else "f8"
    else:
        name = _narrowest_int(array)
    return [name, array.astype(_DTYPES[name], copy=False).tobytes()]


def _narrowest_int(array: Array) -> str:
    # On short arrays, argmin and argmax take a third of the time of min and max.
    low, high = (array.item(array.argmin()), array.item(array.argmax())) if array.size else (0, 0)
    for name, least, most in _INTS:
        if least <= low and high <= most:
            return name
    raise OverflowError(f"{high} is beyond int64")


def unpack_array(value: Any) -> Array:
    """Decode an array, without copying or widening it."""
    name, data = value
    return np.frombuffer(data, _DTYPES[name])


def unpack_arrays(values: Sequence[Any], sizes: Sequence[int]) -> Array:
    """Decode arrays that must have these numbers of items, and join them in the narrowest type that holds all."""
    for (name, data), size in zip(values, sizes, strict=True):
        if len(data) != size * _DTYPES[name].itemsize:
            raise ValueError(f"an array does not have the {size:,} items that the index gives it")
    runs = [unpack_array((name, b"".join(map(itemgetter(1), run)))) for name, run in groupby(values, itemgetter(0))]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def unpack_counts(value: Any) -> Array:
    """Decode an array of sizes or counts as int64, so that sums cannot overflow."""
    array = unpack_array(value)
    if array.dtype.kind not in "ui" or (array.dtype.kind == "i" and array.min(initial=0) < 0):
        raise ValueError("a count is negative or not whole")
    return array.astype(np.int64)
