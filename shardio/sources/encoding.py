"""Bring text to UTF-8 with LF line ends, which is all that the parsers know."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from shardio.errors import InputError
from shardio.sources.compression import peek
from shardio.sources.parts import BadRecord

_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # begins like UTF-16's
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Joined files have marks inside. One that is a whole cell is a token.
_LINE_MARK = re.compile(rb"\A\xef\xbb\xbf|(?<=\n)\xef\xbb\xbf(?![\t ])")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def recoded(head: bytes, chunks: Iterator[bytes], name: str, given: str | None) -> tuple[bytes, Iterator[bytes], bool]:
    """The head and the chunks in UTF-8, and whether they are the bytes as given."""
    encoding = next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)
    encoding = codecs.lookup(encoding or given or _unmarked(head)).name
    if encoding in ("utf-16", "utf-32") and not head.startswith(tuple(mark for mark, _ in _MARKS)):
        encoding += "-be" if head.startswith(b"\0") else "-le"
    same = encoding in ("utf-8", "utf-8-sig")
    if not same:
        head, chunks = peek(_transcoded(chunks, encoding, name))
    if b"\n" not in head.rstrip() and b"\r" in head.rstrip():  # as classic Mac OS saves
        return head.replace(b"\r", b"\n"), (chunk.replace(b"\r", b"\n") for chunk in chunks), False
    return head, chunks, same


def _unmarked(head: bytes) -> str:
    """Spaces, line ends and ASCII letters give UTF-16 away: their zero bytes all fall on one side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _transcoded(chunks: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for chunk in chain(filter(None, chunks), [b""]):
        state = decoder.getstate()
        try:
            data = decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                decoder.setstate(state)
                decoder.errors = "replace"
                line += decoder.decode(chunk[: max(0, len(chunk) - len(error.object) + error.start)]).count("\n")
            raise InputError(
                f"{name}, line {line}: not valid {encoding}: the file is cut, or needs another --encoding"
            ) from error
        line += data.count(b"\n")
        yield data


def text_lines(data: bytes) -> tuple[list[str], dict[int, BadRecord]]:
    """The lines without their ends, and the faults of those that are not text, by index."""
    if codecs.BOM_UTF8 in data:
        data = _LINE_MARK.sub(b"", data)
    try:
        text, sound = data.decode(), b"\0" not in data
    except UnicodeDecodeError:
        text, sound = data.decode(errors="surrogateescape"), False
    lines = text.removesuffix("\x1a").replace("\r\n", "\n").removesuffix("\n").split("\n")  # DOS ends files with ^Z
    if sound:
        return lines, {}
    damaged, found = is_mostly_utf8(data), enumerate(map(_NOT_TEXT.search, lines))
    return lines, {index: not_utf8(ord(match[0]) & 0xFF, match.start() + 1, damaged) for index, match in found if match}


def is_mostly_utf8(data: bytes) -> bool:
    """Whether more of the bytes beyond ASCII are sound than another encoding would give by chance."""
    text = data.decode(errors="ignore")
    sound = len(text.encode())
    return sound - len(text.encode("ascii", "ignore")) > 3 * (len(data) - sound)


def not_utf8(byte: int, column: int, damaged: bool, below: int = 0) -> BadRecord:
    if damaged or not byte:
        advice = "the file may be damaged, and --skip-bad leaves such records out"
    else:
        advice = "name the file's encoding, as in --encoding cp1252, or give --skip-bad if it is damaged UTF-8"
    return BadRecord(f"not UTF-8 text: byte {byte:#04x} at column {column}; {advice}", below)
