"""Ten times the input may cost at most twelve times the time, for every source.

Writes run in this process on one worker, so that neither start-up nor a second core flatters the larger input.
"""

import csv
import gc
import gzip
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import orjson
import pyarrow
import pyarrow.parquet

from benchmarks.common import arguments, in_turns, paired_ratio, verdict, workspace
from shardio import write_shards

Records = list[dict[str, Any]]
Source = Path | list[Path] | Records
MOST_FILES = 40_000
OPTIONS: dict[str, dict[str, Any]] = {"parallel files": {"parallel": "token,tag"}, "spans": {"spans": "spans"}}


def lines(path: Path, found: Iterable[str]) -> Path:
    path.write_text("".join(line + "\n" for line in found), "utf-8")
    return path


def rows(records: Records, template: str) -> Iterator[str]:
    for record in records:
        for number, (token, tag) in enumerate(zip(record["token"], record["tag"], strict=True), 1):
            yield template.format(number, token.replace(" ", "_"), tag)
        yield ""


def jsonl(path: Path, records: Records) -> Path:
    return lines(path, map(json.dumps, records))


def gzipped(path: Path, records: Records) -> Path:
    path.write_bytes(gzip.compress(jsonl(path, records).read_bytes(), 1))
    return path


def folder(path: Path, records: Records) -> Path:
    path.mkdir()
    for number, record in enumerate(records):
        (path / f"{number}.json").write_bytes(orjson.dumps(record))
    return path


def parquet(path: Path, records: Records) -> Path:
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    return path


def arrow(path: Path, records: Records) -> Path:
    table = pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, 1000)
    return path


def table(path: Path, header: list[str], found: Iterable[Iterable[object]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *found])
    return path


def token_rows(records: Records) -> Iterator[tuple[int, str, str]]:
    for number, record in enumerate(records):
        yield from ((number, token, tag) for token, tag in zip(record["token"], record["tag"], strict=True))


def tagged_line(record: dict[str, Any]) -> str:
    return " ".join(
        f"{token.replace(' ', '_')}/{tag}" for token, tag in zip(record["token"], record["tag"], strict=True)
    )


def parallel(path: Path, records: Records) -> list[Path]:
    return [
        lines(
            path.with_suffix(f".{name}"),
            (" ".join(item.replace(" ", "_") for item in record[name]) for record in records),
        )
        for name in ("token", "tag")
    ]


def with_spans(record: dict[str, Any]) -> dict[str, Any]:
    """The sentence as one text, in which every fifth token is a span."""
    starts = accumulate((len(token) + 1 for token in record["token"]), initial=0)
    spans = [
        [start, start + len(token), tag]
        for start, token, tag in zip(starts, record["token"], record["tag"], strict=False)
    ]
    return {"text": " ".join(record["token"]), "spans": spans[::5]}


SOURCES: dict[str, Callable[[Path, Records], Source]] = {
    "JSONL": jsonl,
    "JSONL, gzip": gzipped,
    "JSON array": lambda path, records: lines(path, [json.dumps(records)]),
    "pretty-printed JSON": lambda path, records: lines(
        path, (orjson.dumps(record, option=orjson.OPT_INDENT_2).decode() for record in records)
    ),
    "folder of JSON files": folder,
    "CoNLL": lambda path, records: lines(path, rows(records, "{1} {2}")),
    "CoNLL-U": lambda path, records: lines(path, rows(records, "{0}\t{1}\t_\t{2}\t_\t_\t0\tdep\t_\t_")),
    "text": lambda path, records: lines(path, (" ".join(record["token"]) for record in records)),
    "CSV, a token to a row": lambda path, records: table(path, ["sentence_id", "word", "tag"], token_rows(records)),
    "CSV, lists in cells": lambda path, records: table(path, list(records[0]), (record.values() for record in records)),
    "tagged text": lambda path, records: lines(path, map(tagged_line, records)),
    "parallel files": parallel,
    "spans": lambda path, records: jsonl(path, list(map(with_spans, records))),
    "Parquet": parquet,
    "Arrow": arrow,
    "Python dicts": lambda path, records: records,
}


def convert(source: Source, out: Path, examples: int, **options: Any) -> None:
    if (written := write_shards(source, out, overwrite=True, workers=1, **options)) != examples:
        raise SystemExit(f"{out.name}: wrote {written:,} examples of {examples:,}")


def main() -> bool:
    args = arguments(__doc__, examples=50_000).parse_args()
    results = {}
    with workspace(args) as (scratch, corpus), corpus.open("rb") as file:
        records = list(map(orjson.loads, islice(file, args.examples)))
        gc.freeze()  # or the collector would walk the corpus during every write
        for number, (name, make) in enumerate(SOURCES.items()):
            tenth = min(len(records), MOST_FILES if make is folder else len(records)) // 10
            writes = {
                f"{name}, {count:,} examples": partial(
                    convert,
                    make(scratch / f"{number}-{count}", records[:count]),
                    scratch / "out",
                    count,
                    **OPTIONS.get(name, {}),
                )
                for count in (tenth, 10 * tenth)
            }
            small, large = in_turns(writes, args.repeats).values()
            results[name] = paired_ratio(large, small)
    met = [verdict(f"{name}: time for ten times the input", ratio, most=12) for name, ratio in results.items()]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
