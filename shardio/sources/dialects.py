"""The dialect that a set of CoNLL files has in common. A short file may not show its own."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from shardio.errors import InputError
from shardio.sources import detect, files
from shardio.sources.conll import FEW_LINES, Conll
from shardio.sources.files import File
from shardio.sources.options import SourceOptions
from shardio.sources.pieces import Content, line_parser

_Dialects = tuple[Conll | None, list[tuple[str, object]]]


def dialects(found: list[File], options: SourceOptions, known: Sequence[Conll | None] = ()) -> _Dialects:
    """The usual CoNLL dialect, unless it is known, and the name and parser of each CoNLL file."""
    found = [file for file in found if not file.is_pipe and detect.hint(file.path) in (None, "conll", "conllu")]
    return options.run(_read_dialects, found, options, known) if found else (None, [])


def _read_dialects(found: list[File], options: SourceOptions, known: Sequence[Conll | None]) -> _Dialects:
    heads = {
        file: head
        for file, head in zip(found, files.each(partial(_conll_head, options=options), found), strict=True)
        if head
    }
    usual = known[0] if known else _usual_dialect(heads.values())
    return usual, [(file.name, line_parser(head, options, usual)) for file, head in heads.items()]


def _conll_head(file: File, options: SourceOptions) -> Content | None:
    with suppress(InputError), file.open(checked=False) as stream:  # a fault is reported when the file's turn comes
        if (content := Content.of(file, stream, options)).format in ("conll", "conllu"):
            return replace(content, chunks=iter(()))
    return None


def _usual_dialect(heads: Iterable[Content]) -> Conll | None:
    """That of some CoNLL files taken as one."""
    starts = [detect.head_lines(content.head)[:FEW_LINES] for content in heads if content.format == "conll"]
    starts = [lines for lines in starts if not Conll.learn(lines, ()).header]
    return Conll.learn([line for lines in starts for line in (*lines, "")], ()) if len(starts) > 1 else None
