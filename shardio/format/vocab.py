"""Vocabularies, which give words and labels their ids, and their two stored forms: dictionaries and JSON files."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, Literal, overload

import numpy as np
import orjson

from shardio.errors import InputError, ShardWarning, UsageError, listing, whole_number
from shardio.format import frames
from shardio.format.chunk import Array, objects
from shardio.format.frames import Frame
from shardio.format.schema import LABEL_PAD
from shardio.storage.folder import read_file, write_file
from shardio.storage.interface import PathLike, StorageOptions
from shardio.storage.urls import redact

PAD, UNKNOWN = "<pad>", "<unk>"
UNKNOWN_ID = 1
_FILE_FORMAT, _FILE_VERSION = "shardio-vocab", 1

VocabKind = Literal["words", "labels"]


class NotAWordError(UsageError, TypeError):
    """Something other than strings was looked up. It is a TypeError too, as users of `x[key]` expect."""


class Vocab:
    """An immutable list of strings, whose positions are their ids.

    It supports `len()`, iteration, `word in vocab`, and `vocab[word]` for the id of one string. Two vocabularies are
    equal if they give every string the same id.

    Args:
        words: The strings in the order of their ids. A dict from strings to ids is accepted only if its ids are the
            ones that would result.
        kind: With "words", id 0 is padding, id 1 is for unknown words, and the given words follow. A literal `<unk>`
            is id 1. A literal `<pad>` is an ordinary word, unless the list begins with the two. With "labels", the
            given strings are numbered from 0, and padding is -100.
        counts: How often each string occurs, for `trim` and `fold`. The default is zeros.
        fold_case: Whether a word that is not in the list is looked up again in lower case.

    Attributes:
        words: All strings by id. For words, these include `<pad>` and `<unk>`.
        counts: How often each of them occurs.
        kind: As given.
        fold_case: As given.

    Example:
        >>> from shardio import Vocab
        >>> Vocab(["the", "dog"]).encode(["the", "cat"])
        [2, 1]
        >>> Vocab(["NOUN", "VERB"], kind="labels")["VERB"]
        1
    """

    _count: Callable[[], Iterable[int]]  # Only `with_lazy_counts` sets this.

    def __init__(
        self,
        words: Iterable[str],
        *,
        kind: VocabKind = "words",
        counts: Iterable[int] | None = None,
        fold_case: bool = False,
    ) -> None:
        if kind not in ("words", "labels"):
            raise UsageError(f"kind must be 'words' or 'labels', not {kind!r}")
        if fold_case and kind == "labels":
            raise UsageError("labels are matched exactly, so they cannot fold case")
        if isinstance(words, str | set | frozenset):
            raise UsageError(f"a Vocab needs its words in order, as a list, not a {type(words).__name__}")
        entries = sorted(words, key=words.__getitem__) if isinstance(words, Mapping) else list(words)
        totals = [0] * len(entries) if counts is None else _as_ints(counts)
        if not _are_strings(entries):
            raise UsageError(f"a Vocab holds strings, not {listing(_other_than_strings(entries))}")
        if len(totals) != len(entries):
            raise UsageError(f"a Vocab got {len(entries)} words and {len(totals)} counts")

        if kind == "words" and entries[:2] == [PAD, UNKNOWN] and not totals[0]:
            del entries[0], totals[0]  # This <pad> is the special entry, which is put back below.
        elif kind == "words" and counts is None and not isinstance(words, Mapping):
            _warn_of_own_padding(entries[:2])
        _require_distinct(entries)
        if kind == "words":
            _put_special_words_first(entries, totals)
        if isinstance(words, Mapping) and any(words[word] != id for id, word in enumerate(entries) if word in words):
            start = f"from 2, after {PAD} and {UNKNOWN}" if kind == "words" else "from 0"
            raise UsageError(f"a Vocab cannot keep the ids of this dict: its {kind} are numbered {start}, with no gaps")

        self.kind: VocabKind = kind
        self.words = tuple(entries)
        self.counts = tuple(totals)
        self.fold_case = bool(fold_case)

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """How often each string occurs."""
        return tuple(_as_ints(self._count()))

    @property
    def pad(self) -> int:
        """The id with which batches are padded: 0 for words, and -100 for labels."""
        return 0 if self.kind == "words" else LABEL_PAD

    @property
    def unknown(self) -> int:
        """What `lookup` gives for a string that is not here: 1 for words, and -100 for labels."""
        return UNKNOWN_ID if self.kind == "words" else LABEL_PAD

    @property
    def first(self) -> int:
        """The lowest id that a string can have: 1 for words, and 0 for labels."""
        return UNKNOWN_ID if self.kind == "words" else 0

    @property
    def identity(self) -> tuple[str, bool, tuple[str, ...]]:
        """All that decides which id a string gets. Checkpoints hold a hash of it, so its layout must not change."""
        return self.kind, self.fold_case, self.words

    @cached_property
    def array(self) -> Array:
        """The words as a numpy array of objects, which an array of ids can index."""
        return objects(self.words)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(zip(self.words[self.first :], range(self.first, len(self)), strict=True))

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: object) -> bool:
        return word in self._ids or (self.fold_case and isinstance(word, str) and word.lower() in self._ids)

    def __getitem__(self, word: str) -> int:
        return self.encode(word)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocab) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        more = ", ..." if len(self) > 5 else ""
        return f"<Vocab of {len(self):,} {self.kind}: {listing(self.words[:5])}{more}>"

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached lookup tables out of a pickle."""
        return {"kind": self.kind, "words": self.words, "counts": self.counts, "fold_case": self.fold_case}

    def lookup(self, words: Iterable[str]) -> Array:
        """Look up many strings at once. Unlike `encode`, this accepts unseen labels.

        Args:
            words: The strings.

        Returns:
            An int64 array of their ids, with 1 for an unseen word and -100 for an unseen label.

        Example:
            >>> from shardio import Vocab
            >>> Vocab(["NOUN", "VERB"], kind="labels").lookup(["VERB", "ADJ"]).tolist()
            [1, -100]
        """
        defaults: Iterable[int] = repeat(self.unknown)
        if self.fold_case:
            words = list(words)
            defaults = map(self._ids.get, map(str.lower, words), defaults)
        return np.fromiter(map(self._ids.get, words, defaults), np.int64)

    @overload
    def encode(self, words: str) -> int: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, words: Iterable[str]) -> list[int]: ...
    def encode(self, words: str | Iterable[str]) -> int | list[int]:
        """Turn strings into ids. An unseen word gets id 1, and an unseen label raises an `InputError`.

        Args:
            words: One string, or several.

        Returns:
            One id, or a list of ids.

        Example:
            >>> from shardio import Vocab
            >>> Vocab(["the", "dog"]).encode(["dog", "cat"])
            [3, 1]
        """
        if isinstance(words, str):
            return self.encode([words])[0]
        try:
            words = iter(words)
        except TypeError:  # This is probably an id, which may be a number or a tensor.
            words = [words]  # type: ignore[list-item]
        words = list(words)
        if not _are_strings(words):
            others = listing(_other_than_strings(words), 3)
            raise NotAWordError(
                f"encode takes strings, not {others}, and so does vocab[...]; decode(ids) gives strings"
            )
        ids: list[int] = self.lookup(words).tolist()
        if LABEL_PAD in ids:
            unseen = dict.fromkeys(word for word in words if word not in self)
            raise InputError(f"unknown labels: {listing(unseen)}; the known ones are {listing(self.words)}")
        return ids

    def decode(self, ids: Any) -> Any:
        """Turn ids into strings. Padding becomes `<pad>`.

        Args:
            ids: One id, or a list, array or tensor of ids of any depth.

        Returns:
            One string, or nested lists of strings in the shape of `ids`.

        Example:
            >>> from shardio import Vocab
            >>> Vocab(["the", "dog"]).decode([[2, 3], [3, 0]])
            [['the', 'dog'], ['dog', '<pad>']]
        """
        if hasattr(ids, "tolist"):
            ids = ids.tolist()
        if isinstance(ids, Iterable) and not isinstance(ids, str):
            return [self.decode(item) for item in ids]
        if ids == self.pad:
            return PAD
        if not isinstance(ids, int) or not 0 <= ids < len(self):
            raise UsageError(f"{ids!r} is not an id of this vocabulary, which has {len(self):,} {self.kind}")
        return self.words[ids]

    def trim(self, *, min_count: int = 0, max_size: int | None = None) -> "Vocab":
        """Drop rare words, which then count as unknown. Labels are never trimmed.

        Args:
            min_count: Keep only the words that occur at least this often.
            max_size: The largest `len()` of the result, which includes `<pad>` and `<unk>`. The first words are kept.

        Returns:
            A vocabulary of the remaining words, in the same order.

        Example:
            >>> from shardio import Vocab
            >>> Vocab(["the", "dog"], counts=[9, 1]).trim(min_count=2).words
            ('<pad>', '<unk>', 'the')
        """
        min_count = whole_number("min_count", min_count, 0)
        room = len(self) if max_size is None else whole_number("max_size", max_size, 2) - 2
        if self.kind == "labels":
            return self
        if min_count and len(self) > 2 and not any(self.counts):
            raise UsageError("min_count needs counts, and this vocabulary was made without them")
        kept = [id for id in range(2, len(self)) if self.counts[id] >= min_count][:room]
        counts = [self.counts[id] for id in kept]
        unknown_count = sum(self.counts) - sum(counts)
        return Vocab([UNKNOWN, *self.array[kept]], counts=[unknown_count, *counts], fold_case=self.fold_case)

    def fold(self) -> "Vocab":
        """Merge the words that differ only in case.

        Returns:
            A vocabulary with `fold_case` of the words in lower case, ordered by their joint counts.

        Example:
            >>> from shardio import Vocab
            >>> Vocab(["The", "the"]).fold().encode(["THE", "the"])
            [2, 2]
        """
        totals: Counter[str] = Counter()
        for word, count in zip(self.words[self.first :], self.counts[self.first :], strict=True):
            totals[word.lower()] += count
        return by_count(totals, self.kind, fold_case=True)

    def spell(self, words: Iterable[str], width: int) -> Array:
        """Give the ids of each word's characters. This is for a vocabulary whose entries are single characters.

        Args:
            words: The words to spell.
            width: The number of ids for each word. A shorter word is padded with 0, and a longer one loses its middle.

        Returns:
            An integer array of shape [words, width].

        Example:
            >>> from shardio import Vocab
            >>> Vocab(["a", "b"]).spell(["ab", "b"], 3).tolist()
            [[2, 3, 0], [3, 0, 0]]
        """
        width = whole_number("width", width)
        tail = width // 2
        head = width - tail
        clipped = [word if len(word) <= width else word[:head] + word[len(word) - tail :] for word in words]
        lengths = np.array(list(map(len, clipped)), int)
        ids = np.zeros((len(clipped), width), np.min_scalar_type(len(self)))
        ids[np.arange(width) < lengths[:, None]] = self.lookup("".join(clipped))
        return ids

    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write the vocabulary as JSON, for `Vocab.load`.

        Args:
            path: The path or URL of the file.
            storage_options: Options for fsspec, such as credentials, if `path` is a URL.

        Example:
            >>> from shardio import ShardReader
            >>> ShardReader("out/").vocab["token"].save("words.json")
        """
        value = {
            "format": _FILE_FORMAT,
            "version": _FILE_VERSION,
            "kind": self.kind,
            "words": self.words,
            "counts": self.counts,
            "fold_case": self.fold_case,
        }
        write_file(path, orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE), storage_options)

    @classmethod
    def load(cls, path: PathLike, *, storage_options: StorageOptions = None) -> "Vocab":
        """Read a file that `save` wrote.

        Args:
            path: The path or URL of the file.
            storage_options: Options for fsspec, such as credentials, if `path` is a URL.

        Returns:
            The vocabulary, with its counts.

        Example:
            >>> from shardio import Vocab
            >>> Vocab(["the", "dog"]).save("words.json")
            >>> Vocab.load("words.json")["dog"]
            3
        """
        data = read_file(path, storage_options)
        try:
            value = orjson.loads(data)
            if (value["format"], value["version"]) != (_FILE_FORMAT, _FILE_VERSION):
                raise ValueError("another format or version")
            return cls._from_stored(value["kind"], value["words"], value["counts"], value["fold_case"])
        except (ValueError, TypeError, LookupError) as error:
            name = redact(str(path))
            raise InputError(f"{name} is not a file that Vocab.save wrote; Vocab(words) takes a word list") from error

    @classmethod
    def _from_stored(cls, kind: Any, words: list[str], counts: list[int] | Array, fold_case: bool = False) -> "Vocab":
        """Build a vocabulary from stored lists, which for words begin with the padding entry."""
        first = UNKNOWN_ID if kind == "words" else 0
        return cls(words[first:], kind=kind, counts=counts[first:], fold_case=fold_case)


def by_count(totals: Counter[str], kind: VocabKind = "words", fold_case: bool = False) -> Vocab:
    """A vocabulary with the commonest strings first, so that trimming keeps those."""
    ranked = dict(totals.most_common())
    return Vocab(list(ranked), kind=kind, counts=ranked.values(), fold_case=fold_case)


def with_lazy_counts(labels: Vocab, count: Callable[[], Iterable[int]]) -> Vocab:
    """The same labels, whose counts come from a call to `count` when they are first needed."""
    vocab = Vocab(labels.words, kind="labels")
    del vocab.counts
    vocab._count = count
    return vocab


def encode_dictionary(vocab: Vocab, *, high_compression: bool = False) -> Frame:
    """A vocabulary as the frame of a .dict file. `high_compression` is as for `frames.pack`."""
    counts = frames.pack_array(np.array(vocab.counts, np.int64))
    return frames.pack({"words": vocab.words, "counts": counts}, high_compression=high_compression)


def decode_dictionary(frame: Frame, kind: str) -> Vocab:
    """The vocabulary in the frame of a .dict file, for a column of this kind."""
    (value,) = frames.unpack([frame])
    return Vocab._from_stored(kind, value["words"], frames.unpack_counts(value["counts"]))


def hashes(words: Sequence[str]) -> Array:
    """The words' hashes. Sorted, they replace a set or a dict of millions of words in a fraction of the memory."""
    return np.fromiter(map(hash, words), np.int64, len(words))


def has_ties(ordered: Array) -> bool:
    """Whether a sorted array holds some value twice."""
    return bool((ordered[1:] == ordered[:-1]).any())


def _are_strings(items: list[Any]) -> bool:
    return all(issubclass(found, str) for found in set(map(type, items)))


def _other_than_strings(items: list[Any]) -> list[Any]:
    return [item for item in items if not isinstance(item, str)]


def _as_ints(numbers: Iterable[int]) -> list[int]:
    if isinstance(numbers, np.ndarray) and numbers.dtype == np.int64 and numbers.ndim == 1:
        return list(numbers.tolist())
    return list(map(int, numbers))


def _require_distinct(words: list[str]) -> None:
    if has_ties(np.sort(hashes(words))):
        repeated = [word for word, count in Counter(words).items() if count > 1]
        if repeated:
            raise UsageError(f"a Vocab got these more than once: {listing(repeated)}")


def _put_special_words_first(words: list[str], counts: list[int]) -> None:
    """Insert `<pad>` and `<unk>` in place. A literal `<unk>` moves there with its count."""
    unknown_count = 0
    if UNKNOWN in words:
        unknown_count = counts.pop(words.index(UNKNOWN))
        words.remove(UNKNOWN)
    words[:0] = [PAD, UNKNOWN]
    counts[:0] = [0, unknown_count]


def _warn_of_own_padding(first: list[str]) -> None:
    """Warn of a list that begins with its own padding. It probably holds a model's ids, which would all shift."""
    pads = [word for word in first if word.lower() in (PAD, "[pad]")]
    if pads:
        warnings.warn(
            f"this list begins with {listing(first)}, but its words are numbered from 2, after {PAD} and {UNKNOWN}, "
            f"and {pads[0]!r} is one of them. If their positions are ids that a model knows, begin with those two",
            ShardWarning,
            stacklevel=3,
        )
