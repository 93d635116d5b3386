"""A dataset as training sees it: chosen columns, ids for strings, and a pad value for each."""

import warnings
from collections.abc import Iterable, Mapping
from itertools import compress

import numpy as np

from shardio.errors import ShardWarning, UsageError, listing, name_list, whole_number
from shardio.format.chunk import Array, Chunk, concat, ranges
from shardio.format.schema import CODES
from shardio.format.vocab import Vocab
from shardio.plan.epoch import Epoch, Job, Selection
from shardio.plan.layout import Corpus
from shardio.read import ids
from shardio.read.fetch import BlockRequest
from shardio.read.fields import Conversion, joint_field, joint_vocab
from shardio.read.rows import Origins, Rows
from shardio.read.supply import Stored, Supply
from shardio.read.vocabs import Vocabs

CHARS = "chars"
_OBJECT_COST = 8  # about how much larger Python objects are than their msgpack


class View:
    def __init__(
        self,
        supply: Supply,
        columns: str | Iterable[str] | None = None,
        *,
        length_column: str | None = None,
        raw: str | Iterable[str] = (),
        vocab: Mapping[str, Vocab] | None = None,
        unseen_labels: str = "error",
        chars: int | None = None,
    ) -> None:
        if unseen_labels not in ("error", "ignore"):
            raise UsageError(f"unseen_labels must be 'error' or 'ignore', not {unseen_labels!r}")
        self.supply, stores, raw = supply, supply.stores, name_list(raw)
        names = self._choose(columns, raw)
        self.length_column = stores[0].length_column(stores[0].select(names), length_column)
        for store in stores[1:] if self.length_column else ():
            store.length_column(named=self.length_column)

        vocab = ids.check_vocabs(vocab)
        for_chars = {CHARS: vocab[CHARS]} if CHARS in vocab and CHARS not in stores[0].columns else {}
        vocab = {name: vocab[name] for name in vocab if name != CHARS} if for_chars else vocab
        self.given = {n: v for s in stores for n, v in ids.given_vocabs(s, s.select(names), vocab, raw).items()}
        self.vocab: Mapping[str, Vocab] = Vocabs(stores[0], self.given)
        used = self.given
        if self._is_mixed:
            joint = {name: joint_vocab(name, stores) for name in names if name not in (*self.given, *raw)}
            self.vocab = used = {name: found for name, found in joint.items() if found is not None} | self.given
        self._conversions = {
            name: [
                Conversion.of(s, s.columns[name], used.get(name), name in raw, unseen_labels == "ignore")
                for s in stores
            ]
            for name in names
        }
        if chars is not None:
            self.given = self.given | for_chars
            self._add_chars(whole_number("chars", chars))
        self.fields = {name: joint_field(name, stores, each) for name, each in self._conversions.items()}
        needed = [each[0].column.name for each in self._conversions.values()]
        self._stored_names = list(dict.fromkeys(needed))

    def warn_of_other_ids(self) -> None:
        coded = [name for name, field in self.fields.items() if name in self.vocab and field.type.item == "int"]
        ids.warn_of_other_ids(self.supply.stores[0], self.vocab, coded, self.given, self.supply.label * self._is_mixed)
        if self._is_mixed:
            ids.warn_of_other_numbers(self.supply.stores, self.fields)

    def changed_vocabs(self) -> dict[str, Vocab]:
        """Those that the user gave, unless they are what the data has anyway."""
        return self.given if self._is_mixed else ids.changed(self.supply.stores[0], self.given)

    def corpus(self) -> Corpus:
        sizes = [np.zeros_like(store.table.examples) for store in self.supply.stores]
        for conversions in self._conversions.values():
            for store, size, each in zip(self.supply.stores, sizes, conversions, strict=True):
                raw = store.table.raw[:, store.frame_number(each.column.name)].astype(np.int64)
                spelt = each.field.type.width if each.column.type == CODES else 0
                size += raw * (_OBJECT_COST if each.field.type.is_object or each.column.type.is_object else spelt or 1)
        return self.supply.corpus(self.length_column, sizes)

    def wants(self, epoch: Epoch, job: Job) -> list[BlockRequest]:
        stored = self.supply.stored(epoch.draw, epoch.blocks(job))
        return [
            BlockRequest(self.supply.stores[member], stored.block[run], self._stored_names)
            for member, run in stored.runs()
        ]

    def decode(self, epoch: Epoch, job: Job) -> tuple[Rows, Selection]:
        """Find a job's examples, and decode the blocks that they are in."""
        supply, main, planned = self.supply, self.length_column, epoch.blocks(job)
        stored, paged = supply.stored(epoch.draw, planned), [*self._stored_names, *([] if main is None else [main])]
        pages = [
            page for member, run in stored.runs() for page in supply.stores[member].pages(stored.block[run], paged)
        ]
        starts, sizes = supply.extents(stored)
        lengths = np.zeros(sizes.sum(), np.int64) if main is None else np.concatenate([page[main] for page in pages])
        if supply.is_plain:
            selection = epoch.select(job, lengths)
            rows = selection.rows
            sources = copies = np.zeros(len(rows), np.uint8)
        else:
            rows, copies = supply.rows(epoch.draw, planned)
            selection = epoch.select(job, lengths.take(rows))
            rows, copies = rows.take(selection.rows), copies.take(selection.rows)
            sources = stored.member.repeat(sizes).take(rows)
        origins, needed = Origins(ranges(starts, sizes).take(rows), sources, copies), rows
        if len(rows) < sizes.sum() // 16:  # so few that they may leave whole blocks alone
            block_of = sizes.cumsum().searchsorted(rows, "right")
            touched = np.bincount(block_of, minlength=len(sizes)) > 0
            stored, pages = Stored(stored.member[touched], stored.block[touched]), list(compress(pages, touched))
            needed = rows - np.where(touched, 0, sizes).cumsum()[block_of]
        found = Rows.of(self._chunks(stored, pages), needed, origins, job.filler)
        if (limit := epoch.layout.options.truncate_at) is not None:
            found.truncate(lengths[rows], limit)
        return found, selection

    @property
    def _is_mixed(self) -> bool:
        return len({store.manifest.digest for store in self.supply.stores}) > 1

    def _choose(self, columns: str | Iterable[str] | None, raw: list[str]) -> list[str]:
        stores = self.supply.stores
        shared = [name for name in stores[0].columns if all(name in store.columns for store in stores)]
        names = shared if columns is None else name_list(columns)
        if not names and columns is not None:
            raise UsageError("columns is empty: name at least one, or leave it out for all")
        if not names and any(store.columns for store in stores):
            raise UsageError(f"{self.supply.label} has no column in all members: rename them with write --rename")
        labels = {c.name for store in stores for c in store.columns.values() if c.kind == "labels"}
        if columns is None and (lost := sorted(labels.difference(names))):
            warnings.warn(
                f"{self.supply.label} comes without the labels {listing(lost)}, which some of its members lack. "
                "If that is meant, name the columns to read",
                ShardWarning,
                stacklevel=4,
            )
        for store in stores:
            store.select(names)
            if strangers := [column.name for column in store.select(raw) if column.name not in names]:
                raise UsageError(f"raw names {listing(strangers)}, which columns leaves out")
        return names

    def _add_chars(self, width: int) -> None:
        stores, words = self.supply.stores, self.length_column
        if CHARS in self._conversions:
            raise UsageError(f"chars adds a column named {CHARS!r}, so leave the stored one out of columns")
        if words is None or any(store.columns[words].type != CODES for store in stores):
            raise UsageError(
                f"chars spells the column that lengths follow, and {words!r} of {self.supply.label} has no "
                "dictionary of words: name one with length_column"
            )
        characters = self.given.get(CHARS) or ids.characters(ids.joint([store.vocab(words) for store in stores]))
        self.vocab = {**self.vocab, CHARS: characters}
        self._conversions[CHARS] = [Conversion.spelling(s, s.columns[words], characters, width) for s in stores]

    def _chunks(self, stored: Stored, pages: list[dict[str, Array]]) -> dict[str, Chunk]:
        parts: dict[str, list[Chunk]] = {name: [] for name in self.fields}
        for member, run in stored.runs():
            store = self.supply.stores[member]
            read = {name: concat(store.chunks(stored.block[run], name, pages[run])) for name in self._stored_names}
            for name, conversions in self._conversions.items():
                converted = conversions[member].apply(store, read[conversions[member].column.name])
                parts[name].append(converted.cast(self.fields[name].type))
        return {name: concat(chunks) for name, chunks in parts.items()}
