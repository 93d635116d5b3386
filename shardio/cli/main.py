"""The shardio command. Each command imports what it needs, so that --help answers at once."""

import os
import sys
from typing import Any

import click

from shardio import __version__
from shardio.errors import ShardError, UsageError

_DATASET = click.argument("dataset", type=click.Path(readable=False))


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Exit with 1 and one message for bad data or I/O. Click exits with 2 for bad usage."""
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except ShardError as error:
            from shardio.cli.report import printable

            raise click.ClickException(printable(str(error))) from error
        except OSError as error:  # all other I/O is reported as a ShardError, so this is stdout's
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
            if isinstance(error, BrokenPipeError):  # as in `shardio cat out | head`
                return None
            raise click.ClickException(f"cannot write the output: {error.strerror or error}") from error
        return result


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="shardio")
def main() -> None:
    """Store token/tag sequences as compressed shards, for fast training with PyTorch."""


def _size(ctx: click.Context, parameter: click.Parameter, value: str) -> int:
    from shardio.write.options import parse_size

    try:
        return parse_size(value)
    except UsageError as error:
        raise click.BadParameter(str(error)) from error


def _labels(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, list[str] | None]:
    return {name: order.split(",") if order else None for name, _, order in (value.partition("=") for value in values)}


@main.command()
@click.argument("sources", metavar="SRC...", nargs=-1, required=True, type=click.Path(readable=False, allow_dash=True))
@click.argument("out", type=click.Path(readable=False))
@click.option("--append", is_flag=True, help="Add to the dataset in OUT.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset in OUT.")
@click.option("--workers", type=click.IntRange(0), metavar="N", help="Processes to use.  [default: all cores]")
@click.option(
    "--shard-size",
    default="64MB",
    show_default=True,
    metavar="SIZE",
    callback=_size,
    help="Compressed size of a shard.",
)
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


@main.command()
@_DATASET
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option(
    "--batch-size", type=click.IntRange(1), metavar="B", help="Show the steps and padding of this batch size."
)
@click.option(
    "--max-tokens", type=click.IntRange(1), metavar="T", help="Show the steps and padding of this token budget."
)
@click.option("--length-column", metavar="COLUMN", help="The list column to count.  [default: the tokens]")
def inspect(
    dataset: str, as_json: bool, batch_size: int | None, max_tokens: int | None, length_column: str | None
) -> None:
    """Show a dataset's counts, sizes and lengths, without reading its shards."""
    import json

    from shardio.cli.report import show
    from shardio.plan.options import Options
    from shardio.read.store import Store
    from shardio.read.summary import summarise
    from shardio.storage.local import Folder

    if batch_size and max_tokens:
        raise click.UsageError("choose either --batch-size or --max-tokens, not both")
    options = Options(batch_size, max_tokens, "alone" if max_tokens else "error") if batch_size or max_tokens else None
    summary = summarise(Store(Folder(dataset)), options, length_column)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        show(summary)


@main.command()
@_DATASET
@click.option("--columns", metavar="A,B,...", help="Print only these columns.")
def cat(dataset: str, columns: str | None) -> None:
    """Print a dataset's records as JSONL, in stored order."""
    from shardio.cli.jsonl import json_line
    from shardio.read.reader import ShardReader

    records = ShardReader(dataset, columns=None if columns is None else columns.split(","))
    sys.stdout.buffer.writelines(map(json_line, records))
