"""Run one epoch over a dataset, and show a batch and the loader's figures."""

import argparse

from shardio import Loader, ShardDataset, ShardError


def run_epoch(path: str, batch_size: int) -> None:
    loader = Loader(ShardDataset(path, batch_size=batch_size))
    for batch in loader:
        if loader.step == 1:
            print(f"First batch: {batch}")
    print(
        "One epoch: {examples:,} examples in {batches:,} batches, {padding:.1%} padding, "
        "{seconds:.3f} s ({examples_per_second:,.0f} examples a second)".format(**loader.stats())
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--batch-size", type=int, default=24)
    args = parser.parse_args()
    try:
        run_epoch(args.dataset, args.batch_size)
    except ShardError as error:
        raise SystemExit(f"Error: {error}") from None
