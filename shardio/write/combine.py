"""The second phase of a write: join datasets, or staged parts, under shared columns and dictionaries.

The driver sees dictionaries, counts and the index. Only tasks touch the examples.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from shardio.format.manifest import Column, Manifest, ShardFile
from shardio.read.store import Store
from shardio.storage.local import Folder
from shardio.write.builder import Builder, Entries
from shardio.write.observer import Observer
from shardio.write.options import WriteOptions
from shardio.write.output import Output
from shardio.write.recode import Recoding, recodings
from shardio.write.sections import Section, loaded, sections
from shardio.write.segments import Segment, join_segments, write_segment
from shardio.write.shuffle import shuffle
from shardio.write.survey import survey
from shardio.write.tasks import Runner


def combine(
    stores: Sequence[Store],
    output: Output,
    options: WriteOptions,
    runner: Runner,
    shuffle_seed: int | None,
    observer: Observer,
) -> Manifest:
    """Write the stores' examples into the output, after those of the dataset that is appended to."""
    base, work, size = output.base, output.work, options.shard_size
    columns, vocabs = survey(stores, base, options, observer.demoted, runner)
    builder = Builder(output.folder, columns, output.first_number)

    def in_order(shares: Iterable[Recoding]) -> Iterator[Segment]:
        return runner.map(_recode, ((share, size, work) for share in shares))

    def indexed(segments: Iterable[Segment], observer: Observer) -> Iterator[Segment]:
        for segment in segments:
            builder.extend(segment.entries)
            observer.combined(sum(segment.entries.examples))
            yield segment

    shards: list[ShardFile] = []
    old: Iterable[Segment] = ()
    if base and all(before.type == now.type for before, now in zip(base.manifest.columns, columns, strict=False)):
        shards += base.manifest.shards
        (opened,) = loaded([base], tables=True, dictionaries=False)
        for entries in runner.map(_index_again, ((section, columns) for section in sections(opened))):
            builder.extend(entries)
    elif base:  # a column's type has widened, so the old blocks are written again
        old = indexed(in_order(recodings([base], columns, vocabs, work)), Observer())
    shares = recodings(stores, columns, vocabs, work)
    if shuffle_seed is None:
        new = in_order(shares)
    else:
        stored = sum(shard.bytes for store in stores for shard in store.manifest.shards)
        new = shuffle(shares, stored, columns, shuffle_seed, size, work, runner)
    first = output.first_number + len(shards)
    shards += join_segments(chain(old, indexed(new, observer)), size, work, output.folder, first, runner)
    return builder.finish(shards, vocabs)


def _recode(share: Recoding, shard_size: int, work: Folder) -> Segment:
    recoder = share.open()
    batches = (recoder.encoded(blocks, shard_size) for blocks in recoder.batches())
    return write_segment(chain.from_iterable(batches), share.columns, work)


def _index_again(section: Section, columns: Sequence[Column]) -> Entries:
    """The entries of blocks that stay in their shards. Their columns are the first of `columns`."""
    old, entries = section.open(), Entries.of(columns)
    table, added = old.table, [(0, 0, 0)] * (len(columns) - len(old.columns))
    for blocks in old.batches_of_blocks():
        for block, page in zip(blocks, old.pages(blocks, old.columns), strict=True):
            stored = zip(*(array[block, 1:].tolist() for array in (table.size, table.raw, table.crc)), strict=True)
            entries.add(int(table.examples[block]), [page.get(column.name) for column in columns], [*stored, *added])
    return entries.counted()
