"""Finds the column of a dataset's tokens, for the commands that compare or write them."""

from collections.abc import Iterable

from shardio.format.manifest import Column
from shardio.format.schema import WORD_NAMES
from shardio.read.store import Store


def find_token_column(store: Store, among: Iterable[Column]) -> str | None:
    """Returns a list column with a usual name for tokens, else one that holds no labels, else the length column."""
    lists = [column for column in among if column.type.is_list and column.kind != "labels"]
    return store.length_column([column for column in lists if column.name in (*WORD_NAMES, "input_ids")] or lists)
