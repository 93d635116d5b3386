"""The second phase of a write: join datasets, or staged parts, under shared columns and dictionaries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from shardio.format.blocks import Block, encode_column
from shardio.format.chunk import Array
from shardio.format.frames import NO_FRAME
from shardio.format.manifest import Column, Manifest
from shardio.format.schema import CODES
from shardio.format.vocab import Vocab
from shardio.read.store import Store
from shardio.storage.local import Folder
from shardio.write.builder import Builder
from shardio.write.options import Options
from shardio.write.pool import in_order
from shardio.write.survey import survey

_TASK_BLOCKS = 32


def combine(
    inputs: Sequence[Folder],
    folder: Folder,
    options: Options,
    *,
    base: Store | None = None,
    workers: int = 1,
    advance: Callable[[int], None] = lambda examples: None,
) -> Manifest:
    """Write the inputs' examples into `folder`, after those of `base`, the dataset already there."""
    everything = [base.folder, *inputs] if base else inputs
    columns, vocabs = survey(everything, options, keep_ids=("words", "labels") if base else ())
    builder = Builder(folder, columns, options.shard_size)
    if base and all(old.type == new.type for old, new in zip(base.manifest.columns, columns, strict=False)):
        builder.adopt(base)
    else:  # a column's type has widened, so the old blocks are written again
        inputs = everything
    with ThreadPoolExecutor(workers) as threads:  # the work is zstd and numpy, which release the GIL
        for blocks in in_order(threads, _recode, _tasks(inputs, columns, vocabs), workers):
            for block in blocks:
                builder.add(block)
            advance(sum(block.examples for block in blocks))
    return builder.finish(vocabs)


def _tasks(
    inputs: Sequence[Folder], columns: list[Column], vocabs: Mapping[str, Vocab]
) -> Iterator[tuple[Store, Array, list[Column], dict[str, Array]]]:
    for store in map(Store, inputs):
        codes = {
            column.name: vocabs[column.name].lookup(store.vocab(column.name).words).astype(np.int32)
            for column in columns
            if column.type == CODES and column.name in store.columns and store.columns[column.name].type == CODES
        }
        count = len(store.table.examples)
        for start in range(0, count, _TASK_BLOCKS):
            yield store, np.arange(start, min(start + _TASK_BLOCKS, count)), columns, codes


def _recode(store: Store, blocks: Array, columns: list[Column], codes: Mapping[str, Array]) -> list[Block]:
    pages = store.pages(blocks, store.columns)
    result = [Block(examples, [], []) for examples in store.table.examples[blocks].tolist()]
    for column in columns:
        name = column.name
        if name not in store.columns:
            frames = [NO_FRAME] * len(blocks)
        elif name in codes:
            chunks = store.chunks(blocks, name, pages)
            frames = [encode_column(replace(chunk, values=codes[name].take(chunk.values))) for chunk in chunks]
        elif store.columns[name].type == column.type:
            frames = store.copy_frames(blocks, name)
        else:
            words = store.words(name)
            frames = [encode_column(chunk.cast(column.type, words)) for chunk in store.chunks(blocks, name, pages)]
        for block, frame, page in zip(result, frames, pages, strict=True):
            block.frames.append(frame)
            block.lengths.append(page.get(name) if column.type.is_list else None)
    return result
