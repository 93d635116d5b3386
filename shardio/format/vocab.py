"""Vocabularies: the ids of words and labels."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, overload

import numpy as np
import orjson

from shardio.errors import InputError, ShardWarning, UsageError, listing, whole_number
from shardio.format import frames
from shardio.format.chunk import Array, objects
from shardio.format.frames import Frame
from shardio.format.schema import LABEL_PAD
from shardio.storage.folders import StorageOptions, read_file, write_file
from shardio.storage.local import PathLike
from shardio.storage.urls import redact

PAD, UNKNOWN = "<pad>", "<unk>"
UNKNOWN_ID = 1
_FILE_FORMAT = "shardio-vocab"


class Vocab:
    """An immutable list of strings, whose positions are their ids.

    With `kind="words"`, id 0 is padding and id 1 is unknown, and the given words follow. A literal `<unk>` is id 1;
    a literal `<pad>` is an ordinary word, unless the list begins with the two. With `kind="labels"` the given labels
    are 0 to K-1 and padding is -100. A dict of ids is taken only if its ids are these.
    With `fold_case`, a word that is not in the list is looked up again in lower case.
    """

    def __init__(
        self, words: Iterable[str], *, kind: str = "words", counts: Iterable[int] | None = None, fold_case: bool = False
    ) -> None:
        if kind not in ("words", "labels"):
            raise UsageError(f"kind must be 'words' or 'labels', not {kind!r}")
        if fold_case and kind == "labels":
            raise UsageError("labels are matched exactly, so they cannot fold case")
        if isinstance(words, str | set | frozenset):
            raise UsageError(f"a Vocab needs its words in order, as a list, not a {type(words).__name__}")
        given = sorted(words, key=words.__getitem__) if isinstance(words, Mapping) else list(words)
        numbers = [0] * len(given) if counts is None else _ints(counts)
        if not all(issubclass(found, str) for found in set(map(type, given))):
            raise UsageError(f"a Vocab holds strings, not {listing(w for w in given if not isinstance(w, str))}")
        if len(numbers) != len(given):
            raise UsageError(f"a Vocab got {len(given)} words and {len(numbers)} counts")
        if kind == "words" and given[:2] == [PAD, UNKNOWN] and not numbers[0]:  # a list that has the two already
            del given[0], numbers[0]
        elif kind == "words" and counts is None and not isinstance(words, Mapping):
            _warn_of_own_padding(given[:2])
        if has_ties(np.sort(hashes(given))) and (twice := [w for w, n in Counter(given).items() if n > 1]):
            raise UsageError(f"a Vocab got these more than once: {listing(twice)}")
        if kind == "words":
            unknown = 0
            if UNKNOWN in given:
                unknown = numbers.pop(given.index(UNKNOWN))
                given.remove(UNKNOWN)
            given[:0], numbers[:0] = [PAD, UNKNOWN], [0, unknown]
        if isinstance(words, Mapping) and any(words[word] != id for id, word in enumerate(given) if word in words):
            start = f"from 2, after {PAD} and {UNKNOWN}" if kind == "words" else "from 0"
            raise UsageError(f"a Vocab cannot keep the ids of this dict: its {kind} are numbered {start}, with no gaps")
        self.kind = kind
        self.words = tuple(given)
        self.counts = tuple(numbers)
        self.fold_case = bool(fold_case)

    @property
    def pad(self) -> int:
        return 0 if self.kind == "words" else LABEL_PAD

    @property
    def unknown(self) -> int:
        """What `lookup` gives for a string that is not here."""
        return UNKNOWN_ID if self.kind == "words" else LABEL_PAD

    @property
    def first(self) -> int:
        """The first id that a string can have."""
        return UNKNOWN_ID if self.kind == "words" else 0

    @property
    def identity(self) -> tuple[str, bool, tuple[str, ...]]:
        """All that decides which id a string gets."""
        return self.kind, self.fold_case, self.words

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(zip(self.words[self.first :], range(self.first, len(self)), strict=True))

    @cached_property
    def array(self) -> Array:
        """The words as a numpy array, for lookups in bulk."""
        return objects(self.words)

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Any:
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
        return f"<Vocab of {len(self):,} {self.kind}: {listing(self.words[:5])}{', ...' * (len(self) > 5)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": self.kind, "words": self.words, "counts": self.counts, "fold_case": self.fold_case}

    def lookup(self, words: Iterable[str]) -> Array:
        """Ids as an array. An unseen word is 1; an unseen label is -100."""
        otherwise: Iterable[int] = repeat(self.unknown)
        if self.fold_case:
            words = list(words)
            otherwise = map(self._ids.get, map(str.lower, words), otherwise)
        return np.fromiter(map(self._ids.get, words, otherwise), np.int64)

    @overload
    def encode(self, words: str) -> int: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, words: Iterable[str]) -> list[int]: ...
    def encode(self, words: str | Iterable[str]) -> int | list[int]:
        """The id of one string, or the ids of several. An unseen word is 1; an unseen label raises."""
        if isinstance(words, str):
            return self.encode([words])[0]
        words = list(words)
        if not all(issubclass(found, str) for found in set(map(type, words))):
            raise UsageError(f"encode takes strings, not {listing((w for w in words if not isinstance(w, str)), 3)}")
        ids: list[int] = self.lookup(words).tolist()
        if LABEL_PAD in ids:
            unseen = dict.fromkeys(word for word in words if word not in self)
            raise InputError(f"unknown labels: {listing(unseen)}; the known ones are {listing(self.words)}")
        return ids

    def decode(self, ids: Any) -> Any:
        """The strings for an id, or for a list, array or tensor of ids of any depth. Padding becomes `<pad>`."""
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
        """Keep the words seen at least `min_count` times, up to a `len()` of `max_size`. Labels are never trimmed."""
        min_count = whole_number("min_count", min_count, 0)
        room = len(self) if max_size is None else whole_number("max_size", max_size, 2) - 2
        if self.kind == "labels":
            return self
        if min_count and len(self) > 2 and not any(self.counts):
            raise UsageError("min_count needs counts, and this vocabulary was made without them")
        kept = [index for index in range(2, len(self)) if self.counts[index] >= min_count][:room]
        counts = [self.counts[index] for index in kept]
        words, counts = [UNKNOWN, *self.array[kept]], [sum(self.counts) - sum(counts), *counts]
        return Vocab(words, counts=counts, fold_case=self.fold_case)

    def fold(self) -> "Vocab":
        """The words in lower case, by their joint counts. It gives "The" the id of "the"."""
        totals: Counter[str] = Counter()
        for word, count in zip(self.words[self.first :], self.counts[self.first :], strict=True):
            totals[word.lower()] += count
        return by_count(totals, self.kind, fold_case=True)

    def spell(self, words: Iterable[str], width: int) -> Array:
        """For a vocabulary of characters: their ids in each word, as [words, width]. A long word keeps its two ends."""
        width = whole_number("width", width)
        cut = [
            word if len(word) <= width else word[: -(-width // 2)] + word[len(word) - width // 2 :] for word in words
        ]
        ids = np.zeros((len(cut), width), np.min_scalar_type(len(self)))
        ids[np.arange(width) < np.array(list(map(len, cut)), int)[:, None]] = self.lookup("".join(cut))
        return ids

    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write the vocabulary as JSON."""
        value = {"format": _FILE_FORMAT, "version": 1, **self.__getstate__()}
        write_file(path, orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE), storage_options)

    @classmethod
    def load(cls, path: PathLike, *, storage_options: StorageOptions = None) -> "Vocab":
        """Read a file that `save` wrote."""
        data = read_file(path, storage_options)
        try:
            value = orjson.loads(data)
            if (value["format"], value["version"]) != (_FILE_FORMAT, 1):
                raise ValueError("another format or version")
            return cls._restore(value["kind"], value["words"], value["counts"], value["fold_case"])
        except (ValueError, TypeError, LookupError) as error:
            name = redact(str(path))
            raise InputError(f"{name} is not a file that Vocab.save wrote; Vocab(words) takes a word list") from error

    @classmethod
    def _restore(cls, kind: str, words: list[str], counts: list[int] | Array, fold_case: bool = False) -> "Vocab":
        first = UNKNOWN_ID if kind == "words" else 0
        return cls(words[first:], kind=kind, counts=counts[first:], fold_case=fold_case)


def _warn_of_own_padding(first: list[str]) -> None:
    """A list that begins with a padding of its own is some model's ids, and all of them would move."""
    if pads := [word for word in first if word.lower() in (PAD, "[pad]")]:
        warnings.warn(
            f"this list begins with {listing(first)}, but its words are numbered from 2, after {PAD} and {UNKNOWN}, "
            f"and {pads[0]!r} is one of them. If their positions are ids that a model knows, begin with those two",
            ShardWarning,
            stacklevel=3,
        )


def _ints(numbers: Iterable[int]) -> list[int]:
    if isinstance(numbers, np.ndarray) and numbers.dtype == np.int64 and numbers.ndim == 1:
        return list(numbers.tolist())
    return list(map(int, numbers))


def hashes(words: Sequence[str]) -> Array:
    """They stand in for a set or a dict of millions of words, in a fraction of the memory."""
    return np.fromiter(map(hash, words), np.int64, len(words))


def has_ties(ordered: Array) -> bool:
    return bool((ordered[1:] == ordered[:-1]).any())


def by_count(totals: Counter[str], kind: str = "words", fold_case: bool = False) -> Vocab:
    """The commonest first, so that trimming keeps those."""
    ranked = dict(totals.most_common())
    return Vocab(list(ranked), kind=kind, counts=ranked.values(), fold_case=fold_case)


def encode_dictionary(vocab: Vocab, *, tight: bool = False) -> Frame:
    counts = frames.pack_array(np.array(vocab.counts, np.int64))
    return frames.pack({"words": vocab.words, "counts": counts}, tight=tight)


def decode_dictionary(frame: Frame, kind: str) -> Vocab:
    (value,) = frames.unpack([frame])
    return Vocab._restore(kind, value["words"], frames.unpack_counts(value["counts"]))
