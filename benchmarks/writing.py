"""Size and time of a write, against pyarrow writing Parquet with zstd at level 3. Whole processes."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.common import arguments, in_turns, paired_ratio, workspace, write

PARQUET = """
import sys, pyarrow.json, pyarrow.parquet
table = pyarrow.json.read_json(sys.argv[1])
pyarrow.parquet.write_table(table.select(sys.argv[3].split(",")), sys.argv[2], compression="zstd", compression_level=3)
"""
# What any write costs that makes Python objects of the records.
PARSE = """
import sys, orjson
for line in open(sys.argv[1], "rb", 1 << 20):
    orjson.loads(line)
"""
ALL, WORDS = "token,token_idx,tag,tag_idx", "token,tag"


def parquet(corpus: Path, out: Path, columns: str) -> Path:
    subprocess.run([sys.executable, "-c", PARQUET, corpus, out, columns], check=True)
    return out


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of all the processes that it starts."""
    before = os.times()
    work()
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    args = arguments(__doc__).parse_args()
    with workspace(args) as (scratch, corpus):
        shards, table = scratch / "shards", scratch / "table.parquet"
        writes: dict[str, Callable[[], object]] = {
            "shardio write": partial(write, corpus, shards, "--overwrite"),
            "pyarrow": partial(parquet, corpus, table, ALL),
        }
        ours, theirs = in_turns(writes, args.repeats).values()
        print(f"speed against pyarrow: {paired_ratio(theirs, ours):.2f}x")
        writes["orjson.loads alone"] = partial(subprocess.run, [sys.executable, "-c", PARSE, corpus], check=True)
        for name, work in writes.items():
            print(f"{name}: {cpu_seconds(work):.1f} s of CPU")

        for columns in (ALL, WORDS):
            other = parquet(corpus, table, columns).stat().st_size
            for shard_size in ("64MB", "100KB"):
                write(corpus, shards, "--overwrite", "--fields", columns, "--shard-size", shard_size)
                size = sum(file.stat().st_size for file in shards.iterdir())
                print(f"{columns} in shards of {shard_size}: {size:,} bytes, {size / other:.3f}x Parquet's {other:,}")


if __name__ == "__main__":
    main()
