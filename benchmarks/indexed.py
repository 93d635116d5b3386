"""A shuffling DataLoader over `ShardDataset.indexed()`, beside one over JSON files in the page cache."""

from functools import partial

from torch.utils.data import DataLoader

from benchmarks.common import arguments, in_turns, paired_ratio, verdict, workspace, write
from benchmarks.loading import COLUMNS, JsonFiles, epoch, pad_lists, write_files
from shardio import ShardDataset, ShardReader


def main() -> None:
    args = arguments(__doc__, examples=12_000).parse_args()
    with workspace(args) as (scratch, corpus):
        shards = write(corpus, scratch / "shards")
        examples = len(ShardReader(shards))
        write_files(corpus, scratch / "files")
        files = JsonFiles(scratch / "files", examples)
        loaders = {
            "JSON files": lambda: DataLoader(files, 24, shuffle=True, collate_fn=pad_lists),
            "indexed()": lambda: DataLoader(ShardDataset(shards, columns=COLUMNS).indexed(), 24, shuffle=True),
        }
        epoch(loaders["JSON files"], examples)  # This brings the files into the page cache.
        took = in_turns({name: partial(epoch, start, examples) for name, start in loaders.items()}, 4 * args.repeats)
    ratio = paired_ratio(took["JSON files"], took["indexed()"])
    raise SystemExit(not verdict("indexed() against JSON files, shuffled, batch 24", ratio, least=2))


if __name__ == "__main__":
    main()
