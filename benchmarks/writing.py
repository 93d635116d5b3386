"""Size, time and peak memory of a write, against pyarrow writing Parquet with zstd at level 3. Whole processes."""

import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.common import arguments, in_turns, paired_ratio, workspace, write

PARQUET = """
import sys, pyarrow.json, pyarrow.parquet
table = pyarrow.json.read_json(sys.argv[1])
pyarrow.parquet.write_table(table.select(sys.argv[3].split(",")), sys.argv[2], compression="zstd", compression_level=3)
"""
# Through a small parent: a child's peak starts from the size of the process that forked it.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))
"""
ALL, WORDS = "token,token_idx,tag,tag_idx", "token,tag"


def parquet(corpus: Path, out: Path, columns: str) -> Path:
    subprocess.run([sys.executable, "-c", PARQUET, corpus, out, columns], check=True)
    return out


def peak_megabytes(corpus: Path, out: Path) -> float:
    """Of the largest process of a write."""
    command = [sys.executable, "-c", PEAK, sys.executable, "-m", "shardio", "write", str(corpus), str(out)]
    return float(subprocess.run([*command, "--overwrite"], check=True, capture_output=True).stdout)


def main() -> None:
    args = arguments(__doc__).parse_args()
    with workspace(args) as (scratch, corpus):
        shards, table = scratch / "shards", scratch / "table.parquet"
        writes = {
            "shardio write": partial(write, corpus, shards, "--overwrite"),
            "pyarrow": partial(parquet, corpus, table, ALL),
        }
        ours, theirs = in_turns(writes, args.repeats).values()
        print(f"speed against pyarrow: {paired_ratio(theirs, ours):.2f}x")

        for columns in (ALL, WORDS):
            other = parquet(corpus, table, columns).stat().st_size
            for shard_size in ("64MB", "100KB"):
                write(corpus, shards, "--overwrite", "--fields", columns, "--shard-size", shard_size)
                size = sum(file.stat().st_size for file in shards.iterdir())
                print(f"{columns} in shards of {shard_size}: {size:,} bytes, {size / other:.3f}x Parquet's {other:,}")

        with corpus.open("rb") as lines, (scratch / "tenth.jsonl").open("wb") as tenth:
            tenth.writelines(islice(lines, 0, None, 10))
        small, large = (peak_megabytes(source, shards) for source in (scratch / "tenth.jsonl", corpus))
        print(f"peak memory: {small:.0f} MB for a tenth of the corpus, {large:.0f} MB for all: {large / small:.2f}x")


if __name__ == "__main__":
    main()
