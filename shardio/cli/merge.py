"""shardio merge"""

import click

from shardio.cli.options import labels_option, out_argument, shard_size_option


@click.command()
@click.argument("datasets", metavar="DATASET...", nargs=-1, required=True, type=click.Path(readable=False))
@out_argument
@click.option("--append", is_flag=True, help="Add to the dataset in OUT.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset in OUT.")
@shard_size_option
@labels_option
def merge(
    datasets: tuple[str, ...],
    out: str,
    append: bool,
    overwrite: bool,
    shard_size: int,
    labels: dict[str, list[str] | None],
) -> None:
    """Join datasets, in the order given, into one in the folder OUT."""
    from rich.filesize import decimal

    from shardio.cli.progress import WriteProgress
    from shardio.cli.report import count, printable
    from shardio.pool import cores
    from shardio.write.merge import merge
    from shardio.write.options import Options

    if append and overwrite:
        raise click.UsageError("choose either --append or --overwrite, not both")
    options = Options.of(shard_size, labels)
    with WriteProgress(0) as progress:
        new = merge(datasets, out, options, append=append, overwrite=overwrite, workers=cores(), observer=progress)
    size = f"{count(len(new.shards), 'shard')}, {decimal(sum(file.bytes for file in new.files()))}"
    click.echo(
        f"Merged {count(len(datasets), 'dataset')} into {printable(out)} ({count(new.examples, 'example')}, {size})"
    )
