"""shardio merge"""

from typing import Any

import click

from shardio.cli.options import cluster_option, labels_option, out_argument, shard_size_option, storage_option
from shardio.cli.wording import count, printable


@click.command()
@click.argument("datasets", metavar="DATASET...", nargs=-1, required=True, type=click.Path(readable=False))
@out_argument
@click.option("--append", is_flag=True, help="Add to the dataset in OUT.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset in OUT.")
@shard_size_option
@labels_option
@cluster_option
@storage_option
def merge(
    datasets: tuple[str, ...],
    out: str,
    append: bool,
    overwrite: bool,
    shard_size: int,
    labels: dict[str, list[str] | None],
    cluster: str | None,
    storage_options: dict[str, Any],
) -> None:
    """Join datasets, in the order given, into one in the folder or URL OUT."""
    from rich.filesize import decimal

    from shardio.cli.progress import WriteProgress
    from shardio.parallel import cores
    from shardio.write import WriteOptions, dask_executor, merge_datasets, writable

    if append and overwrite:
        raise click.UsageError("choose either --append or --overwrite, not both")
    options = WriteOptions.of(shard_size, labels)
    label = printable(writable(out, storage_options).label)
    with WriteProgress(0) as progress, dask_executor(cluster, progress.note) as executor:
        new = merge_datasets(
            datasets,
            out,
            options,
            append=append,
            overwrite=overwrite,
            workers=1 if executor else cores(),
            observer=progress,
            executor=executor,
            storage_options=storage_options,
        )
    size = f"{count(len(new.shards), 'shard')}, {decimal(new.size)}"
    click.echo(f"Merged {count(len(datasets), 'dataset')} into {label} ({count(new.examples, 'example')}, {size})")
