"""The content of an input file: its bytes, decompressed, and for text brought to UTF-8 with LF line ends."""

import bz2
import codecs
import json
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial, wraps
from itertools import chain
from typing import IO, Any, NamedTuple, TypeVar

import zstandard

from shardio.errors import InputError
from shardio.sources.parts import BadRecord
from shardio.storage.listing import SourceFile

T = TypeVar("T")

SAMPLE_BYTES = 64 << 10
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bgz", ".zst", ".zstd", ".bz2", ".xz")
_CHUNK_BYTES = 256 << 10
_MAX_COMPRESSION_LAYERS = 3  # A server may compress a compressed file once more.
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Joined files have a byte-order mark at the start of a later line. One that fills a whole cell is a token.
_MARK_AT_LINE_START = re.compile(rb"\A\xef\xbb\xbf|(?<=\n)\xef\xbb\xbf(?![\t ])")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # A zero, or a byte that "surrogateescape" could not decode.


class Content:
    """An open file, decompressed. Formats judge it by its `sample`, and then read it once, through `chunks`."""

    named_as: str | None  # The format that the file's suffix stands for.
    separator: str | None  # The user's --separator. Formats that have one try no other.
    sample: bytes  # The first SAMPLE_BYTES.
    is_plain: bool  # Whether the content is the file's own bytes, and a worker can read any range of them.
    _peeked: bytes
    _rest: Iterator[bytes]

    def __init__(
        self, file: SourceFile, stream: IO[bytes], named_as: str | None = None, separator: str | None = None
    ) -> None:
        self.file, self.stream, self.name, self.named_as = file, stream, file.path, named_as
        self.separator = separator
        self._restart(read_chunks(stream))
        self.is_plain = file.size is not None
        for _ in range(_MAX_COMPRESSION_LAYERS + 1):
            codec = next((codec for codec in _CODECS if re.match(codec.signature, self.sample)), None)
            if codec is None:
                return
            self._restart(_decompress(self.chunks(), codec, self.name))
        raise InputError(f"{self.name} is compressed more than {_MAX_COMPRESSION_LAYERS} times over")

    def decode(self, encoding: str | None) -> None:
        """Bring the content to UTF-8 with LF or CRLF line ends, which is all that the parsers know."""
        encoding = _text_encoding(self.sample, encoding)
        if encoding not in ("utf-8", "utf-8-sig"):
            self._restart(_transcode(self.chunks(), encoding, self.name))
        # Classic Mac OS ends lines with CR alone. Its spreadsheets still put LF inside a quoted cell.
        whole = self.sample.rstrip()
        unquoted = b"".join(whole.split(b'"')[::2])
        if any(b"\n" not in text and b"\r" in text for text in (whole, unquoted)):
            self._restart(chunk.replace(b"\r", b"\n") for chunk in self.chunks())

    def peek(self, size: int) -> bytes:
        """The first `size` bytes. They are kept, and `chunks` still begins with them."""
        taken = bytearray(self._peeked)
        while len(taken) < size and (chunk := next(self._rest, None)) is not None:
            taken += chunk
        self._peeked = bytes(taken)
        return self._peeked[:size]

    def chunks(self) -> Iterator[bytes]:
        return chain([self._peeked], self._rest)

    def close(self) -> None:
        """Let go of all but the sample. A decompressor holds megabytes."""
        self._peeked, self._rest = b"", iter(())

    @property
    def is_short(self) -> bool:
        """Whether the sample is all of the content."""
        return len(self.sample) < SAMPLE_BYTES

    @cached_property
    def is_binary(self) -> bool:
        """Whether the sample has more control codes, after `decode`, than a text would."""
        return len(_CONTROL_BYTE.findall(self.sample)) > len(self.sample) // 50

    @property
    def stripped_sample(self) -> bytes:
        """The sample of a text from its first visible character."""
        return self.sample.removeprefix(codecs.BOM_UTF8).lstrip()

    @cached_property
    def sample_lines(self) -> list[str]:
        """The whole lines in the sample of a text."""
        lines, _ = decode_lines(self.sample)
        return lines if self.is_short or len(lines) == 1 else lines[:-1]

    def _restart(self, chunks: Iterator[bytes]) -> None:
        self._peeked, self._rest, self.is_plain = b"", chunks, False
        self.sample = self.peek(SAMPLE_BYTES)


def cache_last_file(learn: Callable[[Content], T]) -> Callable[[Content], T]:
    """Keep the last result of a function that depends only on a file's name, its sample and --separator.

    Detection and then the parser ask what a sample shows, and for a small file that costs more than parsing it.
    """
    last: tuple[object, T] | None = None

    @wraps(learn)
    def cached(content: Content) -> T:
        nonlocal last
        key = content.name, content.sample, content.separator
        entry = last  # Another thread may replace it.
        if entry is None or entry[0] != key:
            entry = last = key, learn(content)
        return entry[1]

    return cached


def read_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """The rest of a stream. The first chunk is small, because often only a sample is wanted."""
    size = SAMPLE_BYTES
    while chunk := stream.read(size):
        yield chunk
        size = _CHUNK_BYTES


def is_named_as_compressed(path: str) -> bool:
    return path.lower().endswith(_COMPRESSED_SUFFIXES)


def suffix(path: str) -> str:
    """The suffix in lower case, past that of a compression: ".jsonl" for "a.JSONL.gz"."""
    # This runs several times for each of millions of files, and `os.path.splitext` was a large part of that cost.
    name = path.rpartition("/")[2].lstrip(".").lower()
    if name.endswith(_COMPRESSED_SUFFIXES):
        name = name.rpartition(".")[0]
    return name[name.rindex(".") :] if "." in name else ""


class _Codec(NamedTuple):
    """A kind of compression."""

    name: str
    signature: bytes  # A regular expression.
    new_decompressor: Callable[[], Any]
    feed: int  # How many bytes to give it at once. For gzip and zstd, this is what bounds the output, to 16 MiB.


def _zstd_decompressor() -> Any:
    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()  # As for `zstd --long=31`.


_CODECS = (
    _Codec("gzip", rb"\x1f\x8b", partial(zlib.decompressobj, wbits=31), 16 << 10),
    _Codec("zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd_decompressor, 512),
    _Codec("bzip2", rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90|.{0,5}\Z)", bz2.BZ2Decompressor, 64 << 10),
    _Codec("xz", rb"\xfd7zXZ", lzma.LZMADecompressor, 64 << 10),
)


def _decompress(chunks: Iterator[bytes], codec: _Codec, name: str) -> Iterator[bytes]:
    """Decompress one stream, or several joined ones.

    The libraries' file objects would lose data in silence. Those of bz2 and lzma, which xopen uses too, drop all that
    follows padding or a damaged start of a later stream, and that of zstandard ends quietly where a file is cut.
    """
    decompressor = None
    slices = (chunk[start : start + codec.feed] for chunk in chunks for start in range(0, len(chunk), codec.feed))
    for data in slices:
        while data:
            if decompressor is None:
                data = data.lstrip(b"\0")  # Zeros may pad a stream.
                if not data:
                    break
                decompressor = codec.new_decompressor()
            try:
                yield from filter(None, _feed(decompressor, data))
            except (zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError) as error:
                raise InputError(f"{name}: the {codec.name} data is damaged: {error}") from error
            if not decompressor.eof:
                break
            data, decompressor = decompressor.unused_data, None
    if decompressor is not None:
        raise InputError(f"{name}: the {codec.name} data is cut short: the file is truncated")


def _feed(decompressor: Any, data: bytes) -> Iterator[bytes]:
    """Decompress all of `data`. A few bytes of bzip2 or xz can hold a great deal, so their output is capped."""
    if isinstance(decompressor, bz2.BZ2Decompressor | lzma.LZMADecompressor):
        yield decompressor.decompress(data, _CHUNK_BYTES)
        while not (decompressor.eof or decompressor.needs_input):
            yield decompressor.decompress(b"", _CHUNK_BYTES)
    else:
        yield decompressor.decompress(data)


def _text_encoding(sample: bytes, given: str | None) -> str:
    """The encoding that a byte-order mark names, or else the given one, or else UTF-8 or UTF-16."""
    if sample.startswith(_BYTE_ORDER_MARKS):
        return json.detect_encoding(sample)
    if given:
        name = codecs.lookup(given).name
        byte_order = "-be" if sample.startswith(b"\0") else "-le"
        return name + byte_order if name in ("utf-16", "utf-32") else name
    # With no mark, `json.detect_encoding` sees only four bytes, and misses UTF-16 that begins with a Cyrillic word.
    # Spaces, line ends and ASCII letters have a zero byte in UTF-16, always on the same side.
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) // 16, 8 * min(even, odd)):
        encoding = "utf-16-be" if even > odd else "utf-16-le"
        if _is_readable_text(sample.decode(encoding, "ignore")):
            return encoding
    return "utf-8"


def _is_readable_text(text: str) -> bool:
    """Whether next to no characters are control codes or unassigned. Many are if 16-bit token ids are read as text."""
    strays = sum(unicodedata.category(char) in ("Cc", "Cn", "Co") and char not in "\t\n\r" for char in text)
    return strays <= len(text) // 100


def _transcode(chunks: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    """Convert text to UTF-8, and count its lines for the message of an error."""
    line = 1
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
            line += text.count("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise InputError(
            f"{name}, line {line}: not valid {encoding}: the file is cut, or needs another --encoding"
        ) from error


def decode_lines(data: bytes) -> tuple[list[str], dict[int, BadRecord]]:
    """Split UTF-8 into lines without their ends. Also returns the fault of each line that is not text, by index."""
    if codecs.BOM_UTF8 in data:
        data = _MARK_AT_LINE_START.sub(b"", data)
    try:
        text, is_sound = data.decode(), b"\0" not in data
    except UnicodeDecodeError:
        text, is_sound = data.decode(errors="surrogateescape"), False
    text = text.removesuffix("\x1a")  # DOS ends a file with Ctrl-Z.
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    faults = {}
    if not is_sound:
        is_damaged = is_mostly_utf8(data)
        for index, line in enumerate(lines):
            if match := _NOT_TEXT.search(line):
                faults[index] = BadRecord(explain_bad_byte(ord(match[0]) & 0xFF, match.start() + 1, is_damaged))
    return lines, faults


def is_mostly_utf8(data: bytes) -> bool:
    """Whether more of the bytes beyond ASCII are valid UTF-8 than another encoding would give by chance."""
    text = data.decode(errors="ignore")
    valid_bytes, ascii_bytes = len(text.encode()), len(text.encode("ascii", "ignore"))
    return valid_bytes - ascii_bytes > 3 * (len(data) - valid_bytes)


def explain_bad_byte(byte: int, column: int, is_damaged: bool) -> str:
    """The message for a byte that is not UTF-8 text. `is_damaged` says that the text around it is UTF-8."""
    if is_damaged or byte == 0:
        advice = "the file may be damaged, and --skip-bad leaves such records out"
    else:
        advice = "name the file's encoding, as in --encoding cp1252, or give --skip-bad if it is damaged UTF-8"
    return f"not UTF-8 text: byte {byte:#04x} at column {column}; {advice}"
