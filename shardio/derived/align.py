"""Cut words into a tokenizer's pieces, and put each tag on its word's first piece."""

import multiprocessing
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from shardio.errors import InputError, StorageError, UsageError, listing
from shardio.format.schema import LABEL_PAD
from shardio.read.reader import Record
from shardio.sources.parts import Place

NO_WORD = -1  # the word of a special piece


@dataclass(frozen=True)
class Pieces:
    """All of a tokenizer that shapes the result, copied out of the user's."""

    json: str
    splits_specials: bool
    prefix: str  # for each word
    specials: int  # pieces added to each row
    max_length: int
    pads: Mapping[str, int]  # by input of the model

    @classmethod
    def of(cls, tokenizer: Any) -> "Pieces":
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = _load(os.fspath(tokenizer))
        if not getattr(tokenizer, "is_fast", False):
            raise UsageError(f"tokenizer must be a fast one from transformers, or its name, not {tokenizer!r:.60}")
        if tokenizer.pad_token_id is None:
            raise UsageError(
                "the tokenizer has no pad token: set one, as with tokenizer.pad_token = tokenizer.eos_token"
            )
        if tokenizer.padding_side != "right":
            raise UsageError('batches are padded on the right: set tokenizer.padding_side = "right"')
        # Each call of a tokenizer leaves its truncation and padding behind in it.
        content = {**orjson.loads(tokenizer.backend_tokenizer.to_str()), "truncation": None, "padding": None}
        # A byte-level tokenizer knows the start of a word by its space, which split words have lost.
        splitter = content["pre_tokenizer"] or {}
        if splitter.get("type") == "ByteLevel":
            splitter["add_prefix_space"] = True
        # Late in a sequence, that setting would put a space inside words too.
        late = any(
            each["type"] == "ByteLevel" and not each["add_prefix_space"] for each in splitter.get("pretokenizers", ())
        )
        pads = {"input_ids": tokenizer.pad_token_id}
        if "token_type_ids" in tokenizer.model_input_names:
            pads["token_type_ids"] = tokenizer.pad_token_type_id
        return cls(
            orjson.dumps(content, option=orjson.OPT_SORT_KEYS).decode(),
            bool(tokenizer.split_special_tokens),
            " " * late,
            tokenizer.num_special_tokens_to_add(),
            int(tokenizer.model_max_length),
            pads,
        )


def _load(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise UsageError('tokenize needs transformers: pip install ".[subwords]"') from error
    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot load the tokenizer {name!r}: {error}") from error


@dataclass
class Aligner:
    pieces: Pieces
    words: str
    tags: str | None
    tag_ids: Mapping[Any, int] | None
    overlong: str

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        if multiprocessing.parent_process():  # its threads do not survive a fork, and the workers fill the cores
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        tokenizer = Tokenizer.from_str(self.pieces.json)
        tokenizer.encode_special_tokens = self.pieces.splits_specials
        return tokenizer

    def __call__(self, records: list[Record], places: list[Place]) -> Iterator[tuple[Record, Place]]:
        texts = [record.get(self.words) or [] for record in records]
        if self.pieces.prefix:
            texts = [[self.pieces.prefix + word for word in words] for words in texts]
        encodings = self._tokenizer.encode_batch(texts, is_pretokenized=True)
        for record, words, encoding, place in zip(records, texts, encodings, places, strict=True):
            word_ids = [NO_WORD if word is None else word for word in encoding.word_ids]
            columns = {"input_ids": encoding.ids}
            if "token_type_ids" in self.pieces.pads:
                columns["token_type_ids"] = encoding.type_ids
            columns["attention_mask"] = encoding.attention_mask
            if self.tags is not None:
                tags = self._tags(record.get(self.tags), len(words), place)
                pairs = zip([NO_WORD, *word_ids], word_ids, strict=False)
                columns["labels"] = [LABEL_PAD if word in (last, NO_WORD) else tags[word] for last, word in pairs]
            columns["word_ids"] = word_ids
            lost = sorted(set(range(len(words))).difference(word_ids))
            for row in [columns] if len(word_ids) <= self.pieces.max_length else self._cut(columns, place):
                yield {**row, "example": place.number, "words": len(words), "no_piece": lost}, place
                lost = []

    def _tags(self, tags: list[Any] | None, words: int, place: Place) -> list[int]:
        if tags is None:
            return [LABEL_PAD] * words
        if len(tags) != words:
            raise InputError(f"{place}: {self.tags!r} has length {len(tags)}, but {self.words!r} has length {words}")
        if self.tag_ids is None:
            return [tag if tag >= 0 else LABEL_PAD for tag in tags]
        # A negative int stands for no label.
        if unseen := [tag for tag in dict.fromkeys(tags) if tag not in self.tag_ids and (type(tag) is str or tag >= 0)]:
            raise InputError(f"{place}: {self.tags!r} has labels that vocab does not: {listing(unseen)}")
        return [self.tag_ids.get(tag, LABEL_PAD) for tag in tags]

    def _cut(self, columns: Mapping[str, list[int]], place: Place) -> Iterator[dict[str, list[int]]]:
        """Rows that fit, each with the special pieces around it. Only a word longer than a row is split inside."""
        word_ids, most = columns["word_ids"], self.pieces.max_length
        if self.overlong == "error":
            raise InputError(
                f"{place} has {len(word_ids):,} pieces, over max_length={most}: "
                "choose overlong='split', which keeps every word, or overlong='truncate'"
            )
        room, start = most - self.pieces.specials, next(at for at, word in enumerate(word_ids) if word != NO_WORD)
        first, end = start, start + len(word_ids) - self.pieces.specials
        while start < end:
            stop = min(start + room, end)
            if self.overlong == "split" and stop < end and word_ids[stop] != word_ids[start]:
                stop = word_ids.index(word_ids[stop], start)
            yield {name: values[:first] + values[start:stop] + values[end:] for name, values in columns.items()}
            start = stop if self.overlong == "split" else end
