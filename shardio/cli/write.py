"""shardio write"""

from typing import Any

import click

from shardio.cli.options import cluster_option, labels_option, out_argument, shard_size_option, split, storage_option
from shardio.errors import InputError, UsageError
from shardio.sources.options import SourceOptions
from shardio.sources.registry import FORMAT_NAMES


def _renames(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [split(pair, "=") for value in values for pair in value.split(",")]
    if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise click.BadParameter("expected OLD=NEW, once for each field")
    return dict(pairs)


@click.command()
@click.argument("sources", metavar="SRC...", nargs=-1, required=True, type=click.Path(readable=False, allow_dash=True))
@out_argument
@click.option("--format", type=click.Choice(FORMAT_NAMES), help="The input's format.  [default: told from the content]")
@click.option("--encoding", metavar="NAME", help="Of text that is not UTF-8 or UTF-16, such as cp1252.")
@click.option("--eos", metavar="WORD", help="End each line of plain text with this word.")
@click.option("--fields", metavar="A,B,...", help="Keep only these fields, named as in the input.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", callback=_renames, help="Rename a field. Repeatable.")
@click.option("--append", is_flag=True, help="Add to the dataset in OUT.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset in OUT.")
@click.option("--shuffle", is_flag=True, help="Store the examples in random order.")
@click.option("--seed", type=int, metavar="N", help="The seed of --shuffle.  [default: 0]")
@click.option("--workers", type=click.IntRange(0), metavar="N", help="Processes to use.  [default: all cores]")
@shard_size_option
@click.option("--skip-bad", is_flag=True, help="Leave out bad records, and say where they are.")
@labels_option
@cluster_option
@storage_option
def write(
    sources: tuple[str, ...],
    out: str,
    format: str | None,
    encoding: str | None,
    eos: str | None,
    fields: str | None,
    rename: dict[str, str],
    append: bool,
    overwrite: bool,
    shuffle: bool,
    seed: int | None,
    workers: int | None,
    shard_size: int,
    skip_bad: bool,
    labels: dict[str, list[str] | None],
    cluster: str | None,
    storage_options: dict[str, Any],
) -> None:
    """Convert files to a dataset in the folder or URL OUT.

    SRC is a file, a folder, a glob, a URL or - for stdin. It may hold JSONL, JSON, CoNLL, CoNLL-U, plain text, Parquet
    or Arrow, and be compressed with gzip, zstd, bzip2 or xz.
    """
    from rich.filesize import decimal

    from shardio.cli.progress import MOST_NOTICES, WriteProgress
    from shardio.cli.wording import count, printable
    from shardio.write import BadRecordError, WriteOptions, dask_executor, writable, write_source

    if append and overwrite:
        raise click.UsageError("choose either --append or --overwrite, not both")
    if seed is not None and not shuffle:
        raise click.UsageError("--seed is the seed of --shuffle, which is not given")
    try:
        options = WriteOptions.of(shard_size, labels, skip_bad)
        kept = None if fields is None else split(fields)
        reading = SourceOptions.of(format, encoding, eos, kept, rename, storage_options)
    except UsageError as error:
        raise click.UsageError(printable(str(error))) from error
    label = printable(writable(out, storage_options).label)
    with WriteProgress(None) as progress, dask_executor(cluster, progress.note) as executor:
        try:
            new = write_source(
                sources,
                out,
                reading,
                options,
                append=append,
                overwrite=overwrite,
                workers=workers,
                shuffle_seed=(seed or 0) if shuffle else None,
                executor=executor,
                observer=progress,
            )
        except BadRecordError as error:
            raise InputError(f"{error} (--skip-bad leaves out bad records)") from error
    if progress.skips:
        unlisted = f"; the first {MOST_NOTICES:,} are listed above" * (progress.skips > MOST_NOTICES)
        click.echo(f"Skipped {count(progress.skips, 'bad record')}{unlisted}", err=True)
    if progress.examples == 1 and not any(column.type.is_list for column in new.columns):
        click.echo("Note: the input is one object, so one example. If it wraps many, unwrap it first", err=True)
    total = f"now {count(new.examples, 'example')}, " * (new.examples != progress.examples)
    size = f"{count(len(new.shards), 'shard')}, {decimal(new.size)}"
    click.echo(f"Wrote {count(progress.examples, 'example')} to {label} ({total}{size})")
