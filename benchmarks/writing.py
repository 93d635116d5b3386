"""Size and time of a write, against DuckDB and pyarrow writing Parquet with zstd, and the cost of sparse fields.

Every write is timed as a whole process.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgpack
import numpy as np
import orjson
import zstandard

from benchmarks.common import arguments, in_turns, paired_ratio, verdict, workspace, write
from benchmarks.scaling import peak
from shardio import kernels
from shardio.read.store import Store
from shardio.sources.parts import PART_BYTES, RUN_RECORDS
from shardio.storage.folder import open_folder

PARQUET = """
import sys, pyarrow.json, pyarrow.parquet
table = pyarrow.json.read_json(sys.argv[1])
pyarrow.parquet.write_table(table.select(sys.argv[3].split(",")), sys.argv[2], compression="zstd", compression_level=3)
"""
DUCKDB = """
import sys, duckdb
source, out, columns = sys.argv[1:]
query = f"COPY (SELECT {columns} FROM read_json($source)) TO $out (FORMAT parquet, COMPRESSION zstd)"
duckdb.execute(query, {"source": source, "out": out})
"""
# What any write costs that makes Python objects of the records.
PARSE = """
import sys, orjson
for line in open(sys.argv[1], "rb", 1 << 20):
    orjson.loads(line)
"""
ALL, WORDS = "token,token_idx,tag,tag_idx", "token,tag"
SPARSE_RECORDS = 250_000
SPARSE_VALUES = {"ints": 7, "strings": "seven", "lists of strings": ["seven", "eight"]}


def parquet(corpus: Path, out: Path, columns: str) -> Path:
    subprocess.run([sys.executable, "-c", PARQUET, corpus, out, columns], check=True)
    return out


def duckdb_parquet(corpus: Path, out: Path, columns: str = "*") -> None:
    subprocess.run([sys.executable, "-c", DUCKDB, corpus, out, columns], check=True, stdout=subprocess.DEVNULL)


def with_uneven_keys(corpus: Path, out: Path) -> Path:
    """A copy whose keys are in random order. A fifth of its records lack `tag_idx`, and half have a `note`."""
    rng = random.Random(0)
    with corpus.open("rb") as lines, out.open("wb") as file:
        for number, line in enumerate(lines):
            record = orjson.loads(line)
            if rng.random() < 0.2:
                del record["tag_idx"]
            if rng.random() < 0.5:
                record["note"] = rng.choice([None, f"sentence {number}"])
            members = list(record.items())
            rng.shuffle(members)
            file.write(orjson.dumps(dict(members), option=orjson.OPT_APPEND_NEWLINE))
    return out


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of all the processes that it starts."""
    before = os.times()
    work()
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def floor_seconds(dataset: Path) -> float:
    """The CPU time of only packing, compressing and checksumming a dataset's frames, which any writer must do."""
    store, compressor, seconds = Store(open_folder(dataset)), zstandard.ZstdCompressor(), 0.0
    for blocks in store.batches_of_blocks():
        frames = [frame for block in store.block_frames(blocks) for frame in block.values()]
        values = [msgpack.unpackb(zstandard.decompress(frame.data)) for frame in frames]
        began = time.process_time()
        for value in values:
            zlib.crc32(compressor.compress(msgpack.packb(value)))
        seconds += time.process_time() - began
    return seconds


def scanning_seconds(corpus: Path) -> float:
    """The CPU time of only cutting the lines into columns in the kernel, with the scanner new for each part."""
    seconds = 0.0
    with corpus.open("rb") as file:
        while lines := file.readlines(PART_BYTES):
            runs = [b"".join(lines[start : start + RUN_RECORDS]) for start in range(0, len(lines), RUN_RECORDS)]
            scanner, began = kernels.JsonLinesScanner(), time.process_time()
            for run in runs:
                scanner.scan(run)
            seconds += time.process_time() - began
    return seconds


def sparse_write(scratch: Path, fields: int, kind: str, in_runs: bool = False, shuffle: bool = False) -> float:
    """Write records that each have `token` and one of so many other fields. Print the cost, and return CPU seconds."""
    rng, source, out = random.Random(0), scratch / "sparse.jsonl", scratch / "sparse"
    with source.open("w") as file:
        for number in range(SPARSE_RECORDS):
            field = number * fields // SPARSE_RECORDS if in_runs else rng.randrange(fields)
            print(json.dumps({"token": ["a"], f"f{field}": SPARSE_VALUES[kind]}), file=file)
    command = ["-m", "shardio", "write", source, out, "--overwrite", *(["--shuffle"] if shuffle else [])]
    peaks = []
    seconds = cpu_seconds(lambda: peaks.append(peak(*command)))
    frames = np.count_nonzero(Store(open_folder(out)).table.size[:, 1:])
    layout = "in runs" if in_runs else "at random"
    name = f"{kind} in {fields:,} fields, {layout}" + (", shuffled" if shuffle else "")
    print(f"{name:<52} {seconds:5.1f} s of CPU {peaks[0]:5.0f} MB {frames:8,} frames, floor {floor_seconds(out):.1f} s")
    return seconds


def sparse_writes(scratch: Path) -> None:
    one_field = sparse_write(scratch, 1, "ints")
    times = [sparse_write(scratch, fields, "ints") for fields in (500, 1900)]
    print(f"1,900 fields over 500: {times[1] / times[0]:.2f}x, and over one: {times[1] / one_field:.1f}x")
    sparse_write(scratch, 1900, "ints", in_runs=True)
    sparse_write(scratch, 1900, "ints", shuffle=True)
    sparse_write(scratch, 1900, "strings")
    sparse_write(scratch, 1900, "lists of strings")


def compare_speeds(scratch: Path, corpus: Path, repeats: int) -> bool:
    """Print the speed of a write against the others. Returns whether it meets its target."""
    shards, table = scratch / "shards", scratch / "table.parquet"
    writes: dict[str, Callable[[], object]] = {
        "shardio write": partial(write, corpus, shards, "--overwrite"),
        "DuckDB": partial(duckdb_parquet, corpus, table),
        "pyarrow": partial(parquet, corpus, table, ALL),
    }
    ours, duckdb, pyarrow = in_turns(writes, repeats).values()
    is_met = verdict("speed against DuckDB", paired_ratio(duckdb, ours), least=1.5)
    print(f"speed against pyarrow: {paired_ratio(pyarrow, ours):.2f}x")
    writes["orjson.loads alone"] = partial(subprocess.run, [sys.executable, "-c", PARSE, corpus], check=True)
    for name, work in writes.items():
        print(f"{name}: {cpu_seconds(work):.1f} s of CPU")
    if kernels.IS_COMPILED:
        print(f"scanning alone: {scanning_seconds(corpus):.1f} s of CPU")
    print(f"packing and compressing alone: {floor_seconds(shards):.1f} s of CPU")

    uneven = with_uneven_keys(corpus, scratch / "uneven.jsonl")
    cases = {f"--fields {WORDS}": (corpus, ["--fields", WORDS], WORDS), "uneven keys": (uneven, [], "*")}
    for case, (source, options, columns) in cases.items():
        writes = {
            f"shardio write, {case}": partial(write, source, shards, "--overwrite", *options),
            f"DuckDB, {case}": partial(duckdb_parquet, source, table, columns),
        }
        ours, duckdb = in_turns(writes, repeats).values()
        print(f"speed against DuckDB, {case}: {paired_ratio(duckdb, ours):.2f}x")
    return is_met


def compare_sizes(scratch: Path, corpus: Path) -> None:
    for columns in (ALL, WORDS):
        other = parquet(corpus, scratch / "table.parquet", columns).stat().st_size
        for shard_size in ("64MB", "100KB"):
            shards = write(corpus, scratch / "shards", "--overwrite", "--fields", columns, "--shard-size", shard_size)
            size = sum(file.stat().st_size for file in shards.iterdir())
            print(f"{columns} in shards of {shard_size}: {size:,} bytes, {size / other:.3f}x Parquet's {other:,}")


def main() -> None:
    parser = arguments(__doc__)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--only-sparse", action="store_true", help="skip the comparisons with DuckDB and pyarrow")
    only.add_argument("--skip-sparse", action="store_true", help="run only those comparisons")
    args = parser.parse_args()
    if not args.skip_sparse:
        with tempfile.TemporaryDirectory(prefix="shardio-benchmark-") as folder:
            sparse_writes(Path(folder))
    if not args.only_sparse:
        with workspace(args) as (scratch, corpus):
            is_met = compare_speeds(scratch, corpus, args.repeats)
            compare_sizes(scratch, corpus)
        raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
