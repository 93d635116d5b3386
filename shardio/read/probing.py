"""Works out two properties of a column that no manifest states, from some blocks that are spread over the data."""

from collections.abc import Collection, Sequence

import numpy as np

from shardio.format.chunk import Array, marks_ignored_items
from shardio.format.manifest import Column
from shardio.format.schema import INTS, LABEL_PAD
from shardio.read.store import Store

_MOST_PAGES = 256
_MOST_FRAMES = 8  # A frame takes far longer to read than a page does.
_NEVER_LABELS = ("token_idx", "tag_idx", "input_ids", "attention_mask", "token_type_ids")


def probe_blocks(blocks: Array, most: int = _MOST_PAGES) -> Array:
    """Return all of these blocks, or if they are many, some that are evenly spread over them."""
    return blocks[:: max(-(-len(blocks) // most), 1)]


def find_aligned_columns(stores: Sequence[Store], names: Collection[str], token_columns: Sequence[str]) -> set[str]:
    """Return those of some list columns that have an item for each token of one of the token columns, or none at all.

    That is decided for a column as a whole. An embedding or a translation may be as long as the tokens of some example
    by chance.
    """
    follows = {(name, tokens): True for name in names for tokens in token_columns}
    if not follows:
        return set()
    for store in stores:
        blocks = probe_blocks(np.arange(len(store.table.examples)))
        pages = store.joined_pages(blocks, store.columns.keys() & {*names, *token_columns}) if blocks.size else {}
        for name, tokens in follows:
            if name in pages:
                follows[name, tokens] &= bool(((pages[name] == pages[tokens]) | (pages[name] == 0)).all())
    return {name for (name, _), does_follow in follows.items() if does_follow}


def may_be_labels(column: Column) -> bool:
    """Return whether a column holds plain ints that are padded with 0, and has no name that speaks against labels."""
    return column.type == INTS and column.pad == 0 and column.name not in _NEVER_LABELS


def has_ignored_items(store: Store, column: Column) -> bool:
    """Return whether a column of plain ints marks the items that a loss ignores with -100.

    A write stores that as the pad value, but shardio 0.1.0 did so only for labels that it knew by name.
    """
    if not may_be_labels(column):
        return column.kind == "numbers" and column.pad == LABEL_PAD
    blocks = probe_blocks(np.flatnonzero(store.items(column.name)), _MOST_FRAMES)
    return bool(blocks.size) and marks_ignored_items(store.read(blocks, [column.name])[column.name].values)
