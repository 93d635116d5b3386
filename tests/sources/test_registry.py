"""A new input format needs only its own module and an entry in the registry."""

import gzip

from shardio import ShardReader
from shardio.sources.detect import FORMATS
from shardio.sources.registry import FORMAT_NAMES
from tests.sources.support import RECORDS, jsonl, save
from tests.support import python

WRITE_WITH_A_NEW_FORMAT = """
import sys
from dataclasses import dataclass

from shardio.sources.formats.base import Fit, InputFormat
from shardio.sources.parts import Layout, Parser, Place, group_into_runs
from shardio.sources.registry import FORMAT_ENTRIES


@dataclass(frozen=True)
class PairParser(Parser):
    def layout(self):
        return Layout("pairs")

    def parse(self, data, source):
        lines = data.decode().splitlines()
        records = [dict(zip(("source", "target"), line.split(" => "))) for line in lines]
        return group_into_runs(((record, 1, Place(source, n)) for n, record in enumerate(records, 1)), len(lines))


def fits(content):
    return Fit.of(all(" => " in line for line in content.sample_lines))


PAIRS = InputFormat("pairs", "pairs", (".pairs",), fits, lambda content, context: PairParser())
FORMAT_ENTRIES["pairs"] = "__main__:PAIRS"

from shardio import write_shards

write_shards(*sys.argv[1:], workers=1)
"""


def test_a_new_format_is_detected_decompressed_and_found_in_folders(tmp_path):
    save(tmp_path / "in" / "1.pairs", "dog => Hund\n")
    save(tmp_path / "in" / "2.gz", gzip.compress("cat => Katze\n".encode("utf-16")))
    save(tmp_path / "in" / "3.jsonl", jsonl(RECORDS))
    python("-c", WRITE_WITH_A_NEW_FORMAT, tmp_path / "in", tmp_path / "out")
    pairs = [{"source": "dog", "target": "Hund"}, {"source": "cat", "target": "Katze"}]
    assert list(ShardReader(tmp_path / "out")) == pairs + RECORDS


def test_the_names_families_and_suffixes_of_the_formats_agree():
    assert {name: entry.name for name, entry in FORMATS.items()} == {name: name for name in FORMAT_NAMES}
    assert {entry.family for entry in FORMATS.values()} <= set(FORMAT_NAMES)
    suffixes = [suffix for entry in FORMATS.values() for suffix in entry.suffixes]
    assert len(suffixes) == len(set(suffixes))


def test_the_help_lists_the_formats_without_loading_a_parser():
    result = python("-X", "importtime", "-m", "shardio", "write", "--help")
    assert "|".join(FORMAT_NAMES) in result.stdout
    assert "shardio.sources.registry" in result.stderr
    assert "numpy" not in result.stderr and "shardio.sources.formats" not in result.stderr
