"""Recognises a set of parallel files that was given with no option. One after another, they would be misread."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, zip_longest
from statistics import StatisticsError, correlation
from typing import NamedTuple

from shardio.errors import InputError
from shardio.format.tags import are_span_tags, fraction
from shardio.sources.detect import open_input
from shardio.sources.options import SourceOptions
from shardio.sources.parallel_files import (
    CLASS_NAME,
    SOURCE_SIDES,
    TARGET_SIDES,
    are_lines_of_tags,
    is_language,
    share_of_equal_lengths,
)
from shardio.storage.listing import SourceFile, map_files

_TAG_FILE_NAME = re.compile(r"(?i)(?<![a-z])(?:tags?|labels?|slots?|pos|ner|out)(?![a-z])")
_MOST_FILES_IN_A_SET = 20  # A folder of more texts is a corpus of documents.


class _TextStart(NamedTuple):
    """The words on the first lines of a file."""

    file: SourceFile
    lines: list[list[str]]
    is_whole: bool

    @property
    def name(self) -> str:
        return os.path.basename(self.file.path)

    @property
    def name_pieces(self) -> list[str]:
        return re.findall(r"[^\W_]+", self.name.lower())

    @property
    def first_words(self) -> list[str]:
        return [word for line in self.lines[:200] for word in line]


def refuse_parallel_set(files: Sequence[SourceFile], options: SourceOptions, are_named: bool) -> None:
    """Ask for --parallel if some of these files are evidently such a set.

    If the user named each file, two languages may be meant as one text, so only tags and classes count.
    """
    if options.format or options.group_by or options.spans or options.separator:
        return
    folders = defaultdict(list)
    for file in files:
        if file.size:
            folders[os.path.dirname(file.path)].append(file)
    for siblings in folders.values():
        if 1 < len(siblings) <= _MOST_FILES_IN_A_SET and (
            found := options.run(_find_set, siblings, options, are_named)
        ):
            raise InputError(
                f"these are parallel files, whose lines belong together: give {shlex.join(found.values())} "
                f"as the sources, with --parallel {','.join(found)}"
            )


def _find_set(files: list[SourceFile], options: SourceOptions, are_named: bool) -> dict[str, str]:
    """The path for each column of the first set among these files, or nothing."""

    def read_start(file: SourceFile) -> _TextStart | None:
        try:
            with open_input(file, SourceOptions("text", options.encoding), verify_unchanged=False) as (_, content):
                lines = "\n".join(content.sample_lines).rstrip().split("\n")
                return _TextStart(file, [line.split() for line in lines], content.is_short)
        except InputError:  # It is not text, which is reported when the file is read.
            return None

    texts = list(filter(None, map_files(read_start, files)))
    for words in texts:
        if (found := _tagged_set(words, texts)) and _is_plain_text(words.file, options):
            return found
    for first, second in () if are_named else combinations(texts, 2):
        if (found := _translation_set(first, second)) and _is_plain_text(first.file, options):
            return found
    return {}


def _is_plain_text(file: SourceFile, options: SourceOptions) -> bool:
    """The splits of a CoNLL corpus or a table have lines of equal lengths too."""
    try:
        with open_input(file, SourceOptions(encoding=options.encoding), verify_unchanged=False) as (detected, _):
            return detected.name == "text"
    except InputError:
        return False


def _may_have_same_lines(first: _TextStart, second: _TextStart) -> bool:
    shorter, longer = sorted((first, second), key=lambda text: len(text.lines))
    return len(shorter.lines) == len(longer.lines) or not shorter.is_whole


def _tagged_set(words: _TextStart, texts: list[_TextStart]) -> dict[str, str]:
    """The file of sentences, with those of its tags and its classes. Nothing if there are neither."""
    if fraction(lambda line: len(line) > 1, words.lines) < 0.5 or are_lines_of_tags(words.lines):
        return {}
    found = {"token": words.file.path}
    others = [other for other in texts if other is not words]
    for other in sorted(others, key=lambda other: -len(set(words.name_pieces) & set(other.name_pieces))):
        if _is_tag_file(other, words):
            found.setdefault("tag", other.file.path)
        elif _is_class_file(other) and _may_have_same_lines(words, other):
            found.setdefault("label", other.file.path)
    return found if len(found) > 1 else {}


def _is_tag_file(text: _TextStart, words: _TextStart) -> bool:
    is_named_so = bool(_TAG_FILE_NAME.search(text.name))
    if is_named_so and max(map(len, text.lines)) > 1 and are_span_tags(text.first_words):
        return True  # If lines are missing or do not match, --parallel names the first.
    if not _may_have_same_lines(words, text) or share_of_equal_lengths(words.lines, text.lines) < 0.6:
        return False
    return are_lines_of_tags(text.lines) or (is_named_so and len(set(text.first_words)) < len(set(words.first_words)))


def _is_class_file(text: _TextStart) -> bool:
    is_list_of_classes = len(text.lines) >= 10 and len(set(text.first_words)) == len(text.first_words)
    return bool(CLASS_NAME.search(text.name)) and all(len(line) == 1 for line in text.lines) and not is_list_of_classes


def _translation_set(first: _TextStart, second: _TextStart) -> dict[str, str]:
    """The source and the target, if the names differ only in a side or a language, and the lines go together."""
    pairs = zip_longest(first.name_pieces, second.name_pieces, fillvalue="")
    differences = [(one, other) for one, other in pairs if one != other]
    if len(differences) != 1 or not _may_have_same_lines(first, second):
        return {}
    ((one, other),) = differences
    if one in TARGET_SIDES and other in SOURCE_SIDES:
        return {"src": second.file.path, "tgt": first.file.path}
    are_sides = one in SOURCE_SIDES and other in TARGET_SIDES
    if are_sides or (is_language(one) and is_language(other) and _lengths_go_together(first, second)):
        return {"src": first.file.path, "tgt": second.file.path}
    return {}


def _lengths_go_together(first: _TextStart, second: _TextStart) -> bool:
    """Texts in two languages may be unrelated. In a translation, long lines stand beside long ones."""
    if first.is_whole and second.is_whole:
        return len(first.lines) > 1
    count = min(len(first.lines), len(second.lines))
    first_sizes, second_sizes = ([len("".join(line)) for line in text.lines[:count]] for text in (first, second))
    try:
        return correlation(first_sizes, second_sizes) > 0.5
    except StatisticsError:
        return False
