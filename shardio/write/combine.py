"""The second phase of a write: join datasets, or staged parts, under shared columns and dictionaries."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

from shardio.format.blocks import Block
from shardio.format.manifest import STAGING, Manifest
from shardio.pool import in_order
from shardio.read.store import Store
from shardio.storage.local import Folder
from shardio.write.builder import Builder
from shardio.write.cut import cut_blocks
from shardio.write.observer import Observer
from shardio.write.options import Options
from shardio.write.recode import Recoder
from shardio.write.shuffle import Run, shuffle
from shardio.write.survey import survey


def combine(
    inputs: Sequence[Folder],
    folder: Folder,
    options: Options,
    *,
    base: Store | None = None,
    workers: int = 1,
    shuffle_seed: int | None = None,
    observer: Observer | None = None,
) -> Manifest:
    """Write the inputs' examples into `folder`, after those of `base`, the dataset already there."""
    observer = observer or Observer()
    stores = list(map(Store, inputs))  # opened once, so that both passes see one version of each
    columns, vocabs = survey(stores, base, options, observer.demoted)
    builder = Builder(folder, columns, options.shard_size)
    recoders = (Recoder(store.unloaded(), columns, vocabs) for store in stores)
    with ThreadPoolExecutor(workers) as threads:  # the work is zstd and numpy, which release the GIL
        if base and all(old.type == new.type for old, new in zip(base.manifest.columns, columns, strict=False)):
            builder.adopt(base)
        elif base:  # a column's type has widened, so the old blocks are written again
            for blocks in _in_order([Recoder(base, columns, vocabs)], options, threads, workers):
                builder.extend(blocks)
        if shuffle_seed is None:
            batches = _in_order(recoders, options, threads, workers)
        else:
            decoded = (recoder.decoded(blocks) for recoder in recoders for blocks in recoder.store.batches_of_blocks())
            runs = shuffle(decoded, [column.type for column in columns], shuffle_seed, folder.scratch(STAGING))
            batches = in_order(threads, _blocks, ((run, options) for run in runs), 1)
        for blocks in batches:
            builder.extend(blocks)
            observer.combined(sum(block.examples for block in blocks))
    return builder.finish(vocabs)


def _in_order(recoders: Iterable[Recoder], options: Options, threads: Executor, ahead: int) -> Iterator[list[Block]]:
    tasks = ((each, blocks, options.shard_size) for each in recoders for blocks in each.store.batches_of_blocks())
    return in_order(threads, Recoder.encoded, tasks, ahead)


def _blocks(run: Run, options: Options) -> list[Block]:
    return list(cut_blocks(run.chunks, run.sizes, options.shard_size))
