"""Chooses a file's format by its first bytes. The file's suffix settles only what those leave open."""

import csv
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager

from shardio.errors import InputError
from shardio.sources.content import Content, suffix
from shardio.sources.formats.base import (
    EXPORT_ADVICE,
    AmbiguousFormatError,
    Fit,
    InputFormat,
    UnsupportedFormatError,
    refusal_of_text,
)
from shardio.sources.options import SourceOptions
from shardio.sources.registry import FORMAT_ENTRIES
from shardio.storage.listing import SourceFile

FORMATS: dict[str, InputFormat] = {name: pkgutil.resolve_name(path) for name, path in FORMAT_ENTRIES.items()}
_BINARY_FORMATS = [entry for entry in FORMATS.values() if entry.is_binary]
_TEXT_FORMATS = [entry for entry in FORMATS.values() if not entry.is_binary]
_FORMAT_BY_SUFFIX = {ending: entry for entry in FORMATS.values() for ending in entry.suffixes}

# Files that begin so are refused even with --format text, because some of their lines could pass for text.
_UNSUPPORTED_SIGNATURES = (
    (rb"PK\x03\x04.*(?:xl/work|word/doc|opendocument)|\xd0\xcf\x11\xe0", "a spreadsheet or document", EXPORT_ADVICE),
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive", "unpack it first"),
    (rb".{257}ustar(?:\0|  \0)|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18", "a tar, 7z, RAR or LZ4 file", "unpack it first"),
    (rb"%PDF-\d|\{\\rtf", "a PDF or RTF document", "save it as plain text"),
    (rb"\x80[\x02-\x05][\x95\]}(c]", "a Python pickle", EXPORT_ADVICE),
    (rb"SQLite format 3\0|\x93NUMPY|\x89HDF|Obj\x01", "an SQLite, NumPy, HDF5 or Avro file", EXPORT_ADVICE),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", "leave it out"),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the data with `git lfs pull`"),
)
_UNSUPPORTED_SUFFIXES = {
    ".csv": "a CSV table",
    ".md": "Markdown",
    **dict.fromkeys((".xml", ".html", ".htm"), "XML or HTML"),
    **dict.fromkeys((".yaml", ".yml", ".toml", ".ini", ".cfg"), "a settings file"),
    **dict.fromkeys((".py", ".sh"), "a script"),
}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_MARKUP = re.compile(  # This is a declaration, or an element inside another. In text, <s> and <unk> are words.
    rb"(?is)<(?:\?xml|!doctype|html)"
    rb"|(?!<(?:s|unk)>\s+<s>\s)<[\w:]+[^<>]*>\s*<([\w:]+)(?:\s+[\w:]+=|\s*/>|>.*</\1>)"
)
_COMMA_OF_PROSE = re.compile(r",(?:$|[\u2019\u201d])|[ $]\d{1,3}(?:,\d{3})+\b")  # As in "Dear Ed," and "about 1,200".
_COMMA_IN_THAI_OR_CJK = re.compile("[\u0e00-\u0eff\u3000-\u9fff][,;][\u0e00-\u0eff\u3000-\u9fff]")


def format_by_suffix(path: str) -> InputFormat | None:
    """The format that a file is named as, if any."""
    return _FORMAT_BY_SUFFIX.get(suffix(path))


@contextmanager
def open_input(
    file: SourceFile, options: SourceOptions, verify_unchanged: bool = True
) -> Iterator[tuple[InputFormat, Content]]:
    """Open a file as `SourceFile.open` does, and yield its format and its content."""
    named_as = format_by_suffix(file.path)
    with file.open(verify_unchanged) as stream:
        content = Content(file, stream, named_as.name if named_as else None)
        requested = FORMATS[options.format] if options.format else None
        chosen = _choose_binary_format(content, requested)
        if chosen is None:
            content.decode(options.encoding)
            chosen = requested or _choose_text_format(content)
            if requested and requested.variant:
                chosen = requested.variant(content)
        yield chosen, content


def _choose_binary_format(content: Content, requested: InputFormat | None) -> InputFormat | None:
    """The binary format that fits, or None if the content may be text."""
    for candidate in _BINARY_FORMATS:
        if candidate.fits(content) is Fit.YES:
            if requested and requested.family != candidate.family:
                mismatch = f"{content.name} is {candidate.name}, not {requested.name}"
                raise UnsupportedFormatError(f"{mismatch}: leave out --format")
            return candidate
    for signature, what, advice in _UNSUPPORTED_SIGNATURES:
        if re.match(signature, content.sample, re.DOTALL):
            raise UnsupportedFormatError(f"{content.name} is {what}, which shardio does not read: {advice}")
    if requested and requested.is_binary:
        raise UnsupportedFormatError(f"{content.name} is not {requested.name}: leave out --format")
    return None


def _choose_text_format(content: Content) -> InputFormat:
    """The first format that clearly fits, or else the one that the suffix names, or else the only possible one."""
    name = content.name
    is_binary = len(_CONTROL_BYTE.findall(content.sample)) > len(content.sample) // 50
    possible = []
    for candidate in _TEXT_FORMATS:
        # JSON is told by its syntax, even if a stretch of it is damaged. The other formats could take binary data.
        if is_binary and candidate.family != "json":
            raise UnsupportedFormatError(
                f"{name} holds binary data that shardio does not read; if it is text, give its --encoding"
            )
        fit = candidate.fits(content)
        if fit is Fit.YES:
            return candidate
        if fit is Fit.MAYBE:
            possible.append(candidate)
    if content.named_as:
        if FORMATS[content.named_as].is_binary:
            raise InputError(f"{name} is named as {content.named_as}, but does not begin like it")
        return FORMATS[content.named_as]
    if len(possible) > 1:
        names = " or ".join(candidate.name for candidate in possible)
        choices = " or ".join(f"--format {candidate.name}" for candidate in possible)
        raise AmbiguousFormatError(f"{name} could be {names}: give {choices}")
    what = _UNSUPPORTED_SUFFIXES.get(suffix(name)) or _sniff_structured_text(content)
    if what:
        raise refusal_of_text(content, f"looks like {what}", f"{EXPORT_ADVICE}, or say what it is with --format")
    if not content.stripped_sample and not content.is_short:
        raise AmbiguousFormatError(f"{name} begins with too much blank space to tell its format: give --format")
    return possible[0]


def _sniff_structured_text(content: Content) -> str | None:
    """What a text is, if it is markup or a table. Read as plain text, it would give a dataset that looks valid."""
    if _MARKUP.match(content.stripped_sample[:4096]):
        return "XML or HTML"
    lines = [line.strip() for line in content.sample_lines if line.strip()][:200]
    if 2 * sum("\t" in line for line in lines) > len(lines):
        return "a table with tabs (TSV)"
    return "a CSV table" if len(lines) > 1 and (_is_csv(lines, ",") or _is_csv(lines, ";")) else None


def _is_csv(lines: list[str], separator: str) -> bool:
    """Prose has a space after its commas, and not the same number of them on every line."""
    try:
        header, *rows = csv.reader(lines, delimiter=separator)
    except csv.Error:
        return False
    if not rows or len(header) < 2 or any(cell.startswith(" ") for cell in header):
        return False
    is_even = 1 + sum(len(row) == len(header) for row in rows) >= 0.9 * (1 + len(rows))
    if not is_even or separator not in _COMMA_OF_PROSE.sub("", lines[0]):
        return False
    if 2 * sum(bool(_COMMA_IN_THAI_OR_CJK.search(line)) for line in lines) <= len(lines):
        return True
    # These scripts put no space after a comma. A table in them has many columns, or an outer one that repeats.
    distinct = [line.split(separator) for line in set(lines)]
    repeats = any(2 * len({row[column] for row in distinct}) <= len(distinct) for column in (0, -1))
    return lines[0].count(separator) >= 3 or (repeats and len(distinct) > 3)
