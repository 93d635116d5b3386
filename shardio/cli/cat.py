"""shardio cat"""

import json
import sys
from typing import Any

import click
import orjson

from shardio.cli.options import dataset_argument, split, storage_option


@click.command()
@dataset_argument
@click.option("--columns", metavar="A,B,...", help="Print only these columns.")
@storage_option
def cat(dataset: str, columns: str | None, storage_options: dict[str, Any]) -> None:
    """Print a dataset's records as JSONL, in stored order."""
    from shardio.read.reader import ShardReader

    records = ShardReader(dataset, columns=None if columns is None else split(columns), storage_options=storage_options)
    sys.stdout.buffer.writelines(map(_line, records))


def _line(record: dict[str, Any]) -> bytes:
    line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    if b"null" in line and orjson.loads(line) != record:  # orjson prints NaN and Infinity as null
        return json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"
    return line
