"""Chooses a file's format by its first bytes. The file's suffix settles only what those leave open."""

import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager

from shardio.errors import InputError
from shardio.sources.content import Content, decode_lines, suffix
from shardio.sources.formats.base import (
    EXPORT_ADVICE,
    AmbiguousFormatError,
    Fit,
    InputFormat,
    NearMiss,
    UnsupportedFormatError,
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
    ".md": "Markdown",
    **dict.fromkeys((".xml", ".html", ".htm"), "XML or HTML"),
    **dict.fromkeys((".yaml", ".yml", ".toml", ".ini", ".cfg"), "a settings file"),
    **dict.fromkeys((".py", ".sh"), "a script"),
}
_MARKUP = re.compile(  # This is a declaration, or an element inside another. In text, <s> and <unk> are words.
    rb"(?is)<(?:\?xml|!doctype|html)"
    rb"|(?!<(?:s|unk)>\s+<s>\s)<[\w:]+[^<>]*>\s*<([\w:]+)(?:\s+[\w:]+=|\s*/>|>.*</\1>)"
)
_BINARY_ADVICE = (
    "if it holds token ids, load them with numpy and give them to `write_shards`; if it is text, save it as UTF-8"
)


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
        content = Content(file, stream, named_as.name if named_as else None, options.separator)
        requested = FORMATS[options.format] if options.format else None
        chosen = _choose_binary_format(content, requested)
        if chosen is None:
            content.decode(options.encoding)
            if options.group_by and not content.stripped_sample.startswith((b"{", b"[")):
                requested = FORMATS["csv"]
            chosen = _requested_variant(content, requested) if requested else _choose_text_format(content)
        yield chosen, content


def _choose_binary_format(content: Content, requested: InputFormat | None) -> InputFormat | None:
    """The binary format that fits, or None if the content may be text."""
    for candidate in _BINARY_FORMATS:
        if candidate.fits(content) is Fit.CERTAIN:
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


def _requested_variant(content: Content, requested: InputFormat) -> InputFormat:
    """The format that --format names, or the variant of it that the file is in."""
    # With --skip-bad, the few lines of binary data that pass for text would be stored. A damaged text has many more.
    if content.is_binary and requested.family != "json":
        lines, faults = decode_lines(content.sample)
        if 4 * len(faults) > sum(map(bool, lines)):
            _refuse_binary_data(content)
    return requested.variant(content) if requested.variant else requested


def _choose_text_format(content: Content) -> InputFormat:
    """Ask each format whether the sample fits it. Unless just one reading stands out, the user has to choose."""
    fits: dict[InputFormat, Fit | NearMiss] = {}
    for candidate in _TEXT_FORMATS:
        if candidate.family != "json":  # JSON is told by its syntax, even if a stretch of it is damaged.
            _refuse_binary_data(content)
        fits[candidate] = candidate.fits(content)
        if fits[candidate] is Fit.CERTAIN:
            return candidate

    clear = [candidate for candidate, fit in fits.items() if fit is Fit.YES]
    if len(clear) == 1:
        return clear[0]
    named_as = FORMATS[content.named_as] if content.named_as else None
    if named_as and (named_as in clear or not clear):
        if named_as.is_binary:
            raise InputError(f"{content.name} is named as {named_as.name}, but does not begin like it")
        if isinstance(fit := fits[named_as], NearMiss):
            raise _refusal(content, fit)
        return named_as
    if content.separator and not clear:
        choices = _explain_choices(_formats_with_option("separator"))
        raise AmbiguousFormatError(f"{content.name} is in no clear format with this --separator: {choices}")

    # Anything can be read as plain text, so that is a candidate only if nothing speaks against it.
    plain_text = FORMATS["text"]
    near_misses = [fit for fit in (*reversed(fits.values()), _other_kind_of_text(content)) if isinstance(fit, NearMiss)]
    candidates = clear or [candidate for candidate, fit in fits.items() if fit is Fit.MAYBE]
    if near_misses:
        candidates = [candidate for candidate in candidates if candidate is not plain_text]
        if not candidates:
            raise _refusal(content, near_misses[0])
    if candidates != [plain_text]:
        names = " or ".join(candidate.name for candidate in candidates)
        raise AmbiguousFormatError(f"{content.name} could be {names}: {_explain_choices(candidates)}")
    if not content.stripped_sample and not content.is_short:
        raise AmbiguousFormatError(f"{content.name} begins with too much blank space to tell its format: give --format")
    return plain_text


def refuse_unused_options(input_format: InputFormat, content: Content, options: SourceOptions) -> None:
    """Refuse an option that this format would ignore."""
    for option in ("eos", "group_by", "separator"):
        if getattr(options, option) is not None and option not in input_format.options:
            formats = " or ".join(entry.name for entry in _formats_with_option(option))
            flag = "--" + option.replace("_", "-")
            raise InputError(f"{content.name} is read as {input_format.name}, and {flag} is only for {formats}")


def _formats_with_option(option: str) -> list[InputFormat]:
    return [entry for entry in FORMATS.values() if option in entry.options]


def _explain_choices(candidates: list[InputFormat]) -> str:
    return "give " + ", or ".join(f"--format {entry.name} if an example is {entry.example}" for entry in candidates)


def _refuse_binary_data(content: Content) -> None:
    if content.is_binary:
        raise UnsupportedFormatError(f"{content.name} holds binary data that shardio does not read: {_BINARY_ADVICE}")


def _other_kind_of_text(content: Content) -> NearMiss | None:
    """Markup and the like. Read as plain text, it would give a dataset that looks valid."""
    is_markup = _MARKUP.match(content.stripped_sample[:4096])
    what = "XML or HTML" if is_markup else _UNSUPPORTED_SUFFIXES.get(suffix(content.name))
    return NearMiss(f"looks like {what}, which shardio does not read: {EXPORT_ADVICE}") if what else None


def _refusal(content: Content, near_miss: NearMiss) -> InputError:
    """In a folder, a file in an unsupported format is left out. A .txt file may be data, so it stops the write."""
    error = AmbiguousFormatError if suffix(content.name) == ".txt" else UnsupportedFormatError
    return error(f"{content.name} {near_miss.message}")
