"""The input formats that shardio reads."""

from typing import Literal, get_args

FormatName = Literal["jsonl", "json", "conll", "conllu", "text", "parquet", "arrow"]
FORMAT_NAMES: tuple[FormatName, ...] = get_args(FormatName)
