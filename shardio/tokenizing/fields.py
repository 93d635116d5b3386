"""Tells from the first records of a write what to tokenize, and which of the other fields to keep."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardio.errors import InputError, listing
from shardio.format.schema import WORD_NAMES, is_label_name
from shardio.sources.spans import TEXT_FIELDS
from shardio.tokenizing.chats import TOOLS
from shardio.tokenizing.encoder import Fields
from shardio.tokenizing.messages import COMPLETION, PROMPT

Content = Literal["text", "messages", "words"]

_SMALL_CHARACTERS = 256  # A field is small if its values print in no more than this, on average.
_MODEL_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
_TOKEN_LISTS = (*WORD_NAMES, *_MODEL_INPUTS)


@dataclass(frozen=True)
class FieldChoice:
    """What becomes of each field of the input.

    Attributes:
        content: What kind of thing is tokenized.
        column: The field that holds it.
        tags: The fields with a tag for each word, and whether each holds strings. Otherwise it holds ints.
        kept: The fields that are stored as they are.
        redundant: The fields that are dropped since they repeat the text, or belong to other tokens.
        large: The fields that are dropped for their size.
        words: The field with a list of words, if there is one, even if a text is tokenized in its place.
        undecided: The fields that could be tags by their names or the user's choice, but have no value in the sample.
    """

    content: Content
    column: str
    tags: dict[str, bool]
    kept: tuple[str, ...]
    redundant: tuple[str, ...]
    large: tuple[str, ...]
    words: str | None
    undecided: tuple[str, ...]

    @classmethod
    def of(cls, sample: Sequence[Fields], labels: Collection[str], wanted: Collection[str]) -> "FieldChoice":
        """Chooses by a sample of records. The user has named some fields as `labels`, and others as `wanted`."""
        values: dict[str, list[Any]] = {}
        for record in sample:
            for name, value in record.items():
                values.setdefault(name, []).extend(() if value is None else [value])

        lists = [name for name, found in values.items() if list in map(type, found)]
        words = next((name for name in WORD_NAMES if name in lists and _item_type(values[name]) is str), None)
        per_word = [name for name in lists if words and name != words and _is_aligned_with(sample, name, words)]
        possible_tags = [name for name in per_word if _item_type(values[name]) in (str, int)]
        named_tags = [name for name in possible_tags if name in labels or name in wanted]
        tags = named_tags or list(filter(is_label_name, possible_tags))
        content, column = _choose_content(values, words, bool(tags)) if sample else ("text", "text")

        token_lists = [name for name in lists if name in _TOKEN_LISTS]
        kept, redundant, large = [], [], []
        for name, found in values.items():
            is_part_of_chat = (name, content) == (TOOLS, "messages") or (name, column) == (PROMPT, COMPLETION)
            if name == column or name in tags or is_part_of_chat:
                continue
            if any(_is_aligned_with(sample, name, tokens) for tokens in token_lists):
                redundant.append(name)
            elif name in wanted or name in labels:
                kept.append(name)
            elif _repeats_content(sample, name, content, column):
                redundant.append(name)
            elif is_small(found):
                kept.append(name)
            else:
                large.append(name)
        kept += [name for name in wanted if name not in values]
        tag_types = {name: _item_type(values[name]) is str for name in tags}
        named = dict.fromkeys([*wanted, *labels])
        if lost := [name for name in redundant if name in named]:
            raise InputError(
                f"the lists in {listing(lost)} have an item for each word or token of the input, so they would not "
                "line up with the tokenizer's pieces. Only tags, which are strings or ints, are aligned: leave these "
                "lists out of --fields and --labels, or write without a tokenizer"
            )
        undecided = [name for name in (*named, *filter(is_label_name, kept)) if not any(values.get(name, ()))]
        return cls(content, column, tag_types, tuple(kept), tuple(redundant), tuple(large), words, tuple(undecided))

    def find_late_tags(self, record: Fields) -> str | None:
        """Returns an undecided field that has an item for each word in this record, if there is one."""
        for name in self.undecided:
            if self.words and record.get(name) and _is_as_long(record, name, self.words):
                return name
        return None


def is_small(values: Sequence[Any]) -> bool:
    """Whether the values of a field are small enough to keep beside the tokens unasked."""
    return sum(map(len, map(str, values))) <= _SMALL_CHARACTERS * len(values)


def _choose_content(values: dict[str, list[Any]], words: str | None, has_tags: bool) -> tuple[Content, str]:
    """Words with tags are preferred to a text beside them, and a text to words without tags."""
    found: list[tuple[Content, str]] = []
    if str in map(type, values.get("text", ())) and not has_tags:
        found.append(("text", "text"))
    elif words:
        found.append(("words", words))
    if list in map(type, values.get("messages", ())):
        found.append(("messages", "messages"))
    if len(found) > 1:
        names = " and ".join(repr(name) for _, name in found)
        raise InputError(f"the input has both {names}, so it is not clear what to tokenize: choose with --fields")
    if found:
        return found[0]
    if list in map(type, values.get("conversations", ())):
        return "messages", "conversations"
    if PROMPT in values and COMPLETION in values:
        return "messages", COMPLETION
    raise InputError(
        "a tokenizer needs a string in 'text', a chat in 'messages' or 'conversations', a 'prompt' with a "
        f"'completion', or a list of words in 'token', but the input has {listing(values, 40)}: give the fields such "
        "names, as with --rename content=text"
    )


def _item_type(lists: list[Any]) -> type | None:
    """Returns the type of the first item in any of these lists."""
    return next((type(items[0]) for items in lists if isinstance(items, list) and items), None)


def _holds_for_most(sample: Sequence[Fields], name: str, holds: Callable[[Fields], bool]) -> bool:
    """Whether something holds for at least half of the records that have a value in this field, if any has."""
    records = [record for record in sample if record.get(name)]
    return bool(records) and 2 * sum(map(holds, records)) >= len(records)


def _is_aligned_with(sample: Sequence[Fields], name: str, tokens: str) -> bool:
    """Whether a field is a list with an item for each of these tokens."""
    return _holds_for_most(sample, name, lambda record: _is_as_long(record, name, tokens))


def _is_as_long(record: Fields, name: str, tokens: str) -> bool:
    return type(record[name]) is type(record.get(tokens)) is list and len(record[name]) == len(record[tokens])


def _repeats_content(sample: Sequence[Fields], name: str, content: Content, column: str) -> bool:
    """Whether a field is the text of the words, or a copy of the text or of one message, as `prompt` often is."""

    def is_copy(record: Fields) -> bool:
        value, original = record[name], record.get(column)
        if content == "words":
            return name in TEXT_FIELDS and isinstance(value, str)
        messages = original if isinstance(original, list) else []
        return value in [original, *(message.get("content") for message in messages if isinstance(message, dict))]

    return _holds_for_most(sample, name, is_copy)
