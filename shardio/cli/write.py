"""shardio write"""

import click

from shardio.cli.options import shard_size_option


def _labels(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, list[str] | None]:
    return {name: order.split(",") if order else None for name, _, order in (value.partition("=") for value in values)}


@click.command()
@click.argument("sources", metavar="SRC...", nargs=-1, required=True, type=click.Path(readable=False, allow_dash=True))
@click.argument("out", type=click.Path(readable=False))
@click.option("--append", is_flag=True, help="Add to the dataset in OUT.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset in OUT.")
@click.option("--workers", type=click.IntRange(0), metavar="N", help="Processes to use.  [default: all cores]")
@shard_size_option
@click.option("--skip-bad", is_flag=True, help="Leave out bad records, and say where they are.")
@click.option(
    "--labels",
    multiple=True,
    metavar="COLUMN[=A,B,...]",
    callback=_labels,
    help="Take a column as labels, optionally with their ids in this order. Repeatable.",
)
def write(
    sources: tuple[str, ...],
    out: str,
    append: bool,
    overwrite: bool,
    workers: int | None,
    shard_size: int,
    skip_bad: bool,
    labels: dict[str, list[str] | None],
) -> None:
    """Convert JSONL files to a dataset in the folder OUT. SRC may be - for stdin."""
    from rich.filesize import decimal

    from shardio.cli.progress import MOST_NOTICES, WriteProgress
    from shardio.cli.report import count, printable
    from shardio.sources import jsonl
    from shardio.write.convert import convert
    from shardio.write.options import Options
    from shardio.write.pool import cores

    if append and overwrite:
        raise click.UsageError("choose either --append or --overwrite, not both")
    options = Options.of(shard_size, labels, skip_bad)
    workers = cores() if workers is None else max(workers, 1)
    with WriteProgress(jsonl.total_size(sources)) as progress:
        new = convert(
            jsonl.parts(sources), out, options, append=append, overwrite=overwrite, workers=workers, observer=progress
        )
    if progress.skips:
        unlisted = f"; the first {MOST_NOTICES:,} are listed above" * (progress.skips > MOST_NOTICES)
        click.echo(f"Skipped {count(progress.skips, 'bad record')}{unlisted}", err=True)
    total = f"now {count(new.examples, 'example')}, " * (new.examples != progress.examples)
    size = f"{count(len(new.shards), 'shard')}, {decimal(sum(file.bytes for file in new.files()))}"
    click.echo(f"Wrote {count(progress.examples, 'example')} to {printable(out)} ({total}{size})")
