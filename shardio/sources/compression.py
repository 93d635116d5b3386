"""Undo gzip, zstd, bzip2 and xz, a bounded amount at a time.

The libraries' file objects will not do: zstandard's ends quietly at a cut, and those of bz2 and lzma quietly drop
whatever follows a stream unless it starts another at once.
"""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import zstandard

from shardio.errors import InputError

HEAD = 64 << 10
SUFFIXES = (".gz", ".gzip", ".bgz", ".zst", ".zstd", ".bz2", ".xz")
_STEP, _MOST_LAYERS = 1 << 20, 3
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90|.{0,5}\Z))|(?P<xz>\xfd7zXZ)"
)


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first HEAD bytes, and the chunks as they were."""
    taken = bytearray()
    while len(taken) < HEAD and (chunk := next(chunks, None)) is not None:
        taken += chunk
    return bytes(taken[:HEAD]), chain([bytes(taken)], chunks)


def decompressed(chunks: Iterator[bytes], name: str) -> tuple[bytes, Iterator[bytes], bool]:
    """The head and the chunks of the content, and whether they are the bytes as given."""
    for layer in range(_MOST_LAYERS + 1):  # a download may be compressed once more by its server
        head, chunks = peek(chunks)
        if not (match := _MAGIC.match(head)):
            return head, chunks, layer == 0
        chunks = _streams(chunks, str(match.lastgroup), name)
    raise InputError(f"{name} is compressed more than {_MOST_LAYERS} times over")


def _streams(chunks: Iterator[bytes], codec: str, name: str) -> Iterator[bytes]:
    make, expand, feed = _CODECS[codec]
    state = None
    for data in (chunk[start : start + feed] for chunk in chunks for start in range(0, len(chunk), feed)):
        while data := data if state else data.lstrip(b"\0"):  # zeros may pad a stream
            state = state or make()
            try:
                yield from filter(None, expand(state, data))
            except (zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError) as error:
                raise InputError(f"{name}: the {codec} data is damaged: {error}") from error
            data, state = (state.unused_data, None) if state.eof else (b"", state)
    if state:
        raise InputError(f"{name}: the {codec} data is cut short: the file is truncated")


def _gzip(state: Any, data: bytes) -> Iterator[bytes]:
    yield state.decompress(data, _STEP)
    while not state.eof and (more := state.decompress(state.unconsumed_tail, _STEP)):
        yield more


def _buffered(state: Any, data: bytes) -> Iterator[bytes]:
    yield state.decompress(data, _STEP)
    while not (state.eof or state.needs_input):
        yield state.decompress(b"", _STEP)


def _zstd(state: Any, data: bytes) -> Iterator[bytes]:
    yield state.decompress(data)


# How to start a stream, how to expand it, and how many bytes to feed it at once.
_CODECS: dict[str, tuple[Callable[[], Any], Callable[[Any, bytes], Iterator[bytes]], int]] = {
    "gzip": (lambda: zlib.decompressobj(wbits=31), _gzip, HEAD),
    "bzip2": (bz2.BZ2Decompressor, _buffered, HEAD),
    "xz": (lzma.LZMADecompressor, _buffered, HEAD),
    # Its output cannot be capped, but 512 bytes give at most 16 MiB. The window is that of `zstd --long=31`.
    "zstd": (lambda: zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj(), _zstd, 512),
}
