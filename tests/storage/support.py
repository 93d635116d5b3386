"""What the storage tests share."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from shardio import ShardError, ShardReader
from shardio.sources.parts import Place, Records
from shardio.write.options import Observer, WriteOptions
from shardio.write.pipeline import claim_output, write_dataset
from tests.support import cli

FIXTURE = Path(__file__).parent / "format1" / "dataset"


@dataclass(frozen=True)
class Given:
    """A part of a few records, so that a small input can have many parts."""

    records: list
    size = 1
    continues = False

    def key(self):
        return ascii(self.records)

    def read(self):
        sizes = [len(json.dumps(record)) for record in self.records]
        yield Records(list(self.records), sizes, lambda index: Place("given", index + 1), len(sizes))


def write_parts(path, parts, *, shard_size="64MB", labels=(), observer=None, append=False, overwrite=False, **rest):
    """Write lists of records, each as one part."""
    options = WriteOptions.of(shard_size, labels)
    with claim_output(path, None, append=append, overwrite=overwrite) as output:
        write_dataset(output, options, parts=map(Given, parts), observer=observer or Observer(), **rest)
    return path


def in_parts(records, size):
    return [records[start : start + size] for start in range(0, len(records), size)]


def read(path):
    return list(ShardReader(path))


def exact(records):
    """Text that tells 1 from 1.0 and from true, and in which NaN equals NaN."""
    return [json.dumps(record, sort_keys=True) for record in records]


def run(*args):
    result = cli(*args)
    assert result.exit_code == 0, result.stderr
    return result


def refusal(*args):
    """The message of a command that must exit with 1."""
    result = cli(*args)
    assert result.exit_code == 1, result.output
    return result.stderr


def trials(usual):
    """SHARDIO_TRIALS=10000 makes a long run of the seeded damage tests."""
    return int(os.environ.get("SHARDIO_TRIALS", usual))


def read_or_error(path):
    """The records, or the ShardError that reading them raised."""
    try:
        return exact(read(path))
    except ShardError as error:
        return error


def pads(path):
    """Each column's padding, as the manifest stores it."""
    return {column["name"]: column["pad"] for column in json.loads((path / "manifest.json").read_bytes())["columns"]}
