"""A dataset's vocabularies, as the mapping that users see."""

from collections.abc import Iterator, Mapping

from shardio.errors import UsageError, listing
from shardio.format.vocab import Vocab
from shardio.read.store import Store


class NoVocabError(UsageError, KeyError):
    """A KeyError too, as a mapping's users expect."""

    __str__ = UsageError.__str__


class Vocabs(Mapping[str, Vocab]):
    """A dataset's vocabularies by column, each loaded on first use. `given` ones stand in for the stored ones."""

    def __init__(self, store: Store, given: Mapping[str, Vocab] | None = None) -> None:
        self._store = store
        self._given = dict(given or {})
        self._names = [name for name, column in store.columns.items() if column.dictionary or name in self._given]

    def __getitem__(self, name: str) -> Vocab:
        if name not in self._names:
            raise NoVocabError(f"{self._store.folder.label} has no vocabulary for {name!r}, only for {listing(self)}")
        return self._given[name] if name in self._given else self._store.vocab(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<vocabularies for {listing(self)}>"
