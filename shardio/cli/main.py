"""The `shardio` command and its six subcommands.

Each subcommand imports what it needs when it runs, so that `--help` does not wait for numpy and rich.
"""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import click

from shardio import __version__
from shardio.cli import options
from shardio.cli.text import counted, printable
from shardio.errors import InputError, ShardError, ShardWarning, UsageError
from shardio.sources.options import SourceOptions
from shardio.sources.registry import FORMAT_NAMES
from shardio.storage.urls import redact

_SKIP_BAD_ADVICE = "--skip-bad leaves out bad records"


class _ReportingGroup(click.Group):
    """Turns a failure of data or I/O into one message and exit status 1. Click itself exits with 2 for bad usage."""

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except click.UsageError as error:
            message = error.format_message()
            if redact(message) != message:  # Click quotes an unexpected argument, which may be a URL with a login.
                raise click.UsageError(redact(message), error.ctx) from None
            raise
        except ShardError as error:
            raise click.ClickException(printable(str(error))) from error
        except OSError as error:
            # All other I/O raises a ShardError, so stdout has failed. Python would flush it and fail again on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError):  # A closed pipe, as in `shardio cat out | head`, is no failure.
                raise click.ClickException(f"cannot write the output: {error.strerror or error}") from error


def _show_version(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        from shardio.kernels import IS_COMPILED

        kernel = "compiled kernel" if IS_COMPILED else "numpy reference, no compiled kernel"
        click.echo(f"shardio, version {__version__} ({kernel})")
        context.exit()


@click.group(cls=_ReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and the kernel in use, and exit.",
)
def main() -> None:
    """Store token/tag sequences as compressed shards, for fast training with PyTorch."""


@main.command()
@click.argument("sources", metavar="SRC...", nargs=-1, required=True, type=click.Path(readable=False, allow_dash=True))
@options.out_argument
@click.option("--format", type=click.Choice(FORMAT_NAMES), help="The input's format.  [default: told from the content]")
@click.option("--encoding", metavar="NAME", help="Of text that is not UTF-8 or UTF-16, such as cp1252.")
@click.option("--eos", metavar="WORD", help="End each line of plain text with this word.")
@click.option("--group-by", metavar="COLUMN", help="In a table with a token to a row, the column of sentence ids.")
@click.option("--separator", metavar="CHAR", help="Between a word and its tag, or between cells.  [default: detected]")
@click.option(
    "--parallel", metavar="A,B,...", help="The sources are line-aligned files, one for each of these columns."
)
@click.option("--spans", metavar="FIELD", help="Turn the text and this field's character spans into token and tag.")
@click.option(
    "--tokenizer", metavar="NAME", help="Store this Hugging Face tokenizer's ids for the text, chat or words."
)
@click.option("--dry-run", is_flag=True, help="Show how the start of the input is read, and write nothing.")
@click.option(
    "--fields", metavar="A,B,...", callback=options.parse_names, help="Keep only these fields, named as in the input."
)
@click.option(
    "--rename", multiple=True, metavar="OLD=NEW", callback=options.parse_renames, help="Rename a field. Repeatable."
)
@options.append_option
@options.overwrite_option
@click.option("--shuffle", is_flag=True, help="Store the examples in random order.")
@click.option("--seed", type=int, metavar="N", help="The seed of --shuffle.  [default: 0]")
@click.option("--workers", type=click.IntRange(0), metavar="N", help="Processes to use.  [default: all cores]")
@options.shard_size_option
@click.option("--skip-bad", is_flag=True, help="Leave out bad records, and say where they are.")
@options.labels_option
@options.cluster_option
@options.storage_option
def write(
    sources: tuple[str, ...],
    out: str,
    format: str | None,
    encoding: str | None,
    eos: str | None,
    group_by: str | None,
    separator: str | None,
    parallel: str | None,
    spans: str | None,
    tokenizer: str | None,
    dry_run: bool,
    fields: list[str] | None,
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

    SRC is a file, a folder, a glob, a URL or - for stdin. It may hold JSONL, JSON, CoNLL, CoNLL-U, CSV, TSV, plain or
    tagged text, Parquet or Arrow, and be compressed with gzip, zstd, bzip2 or xz.
    """
    from shardio.cli.progress import WriteProgress
    from shardio.write.executors import dask_executor
    from shardio.write.options import WriteOptions
    from shardio.write.pipeline import preview_source, writable, write_source

    _refuse_both("--append", append, "--overwrite", overwrite)
    if seed is not None and not shuffle:
        raise click.UsageError("--seed is the seed of --shuffle, which is not given")
    try:
        write_options = WriteOptions.of(shard_size, labels, skip_bad)
        source_options = SourceOptions.of(
            format=format,
            encoding=encoding,
            eos=eos,
            fields=fields,
            rename=rename,
            group_by=group_by,
            separator=separator,
            parallel=parallel,
            spans=spans,
            storage_options=storage_options,
        )
        if source_options.parallel and len(source_options.parallel) != len(sources):
            raise UsageError(f"--parallel {parallel} needs one file for each column as the sources, in that order")
    except UsageError as error:
        raise click.UsageError(printable(str(error))) from error
    if dry_run:
        with WriteProgress(reads_input=False) as progress, _advice_on_bad_records(_SKIP_BAD_ADVICE):
            has_more = preview_source(sources, out, source_options, write_options, progress, tokenizer)
        progress.report_dry_run(has_more)
        return
    label = writable(out, storage_options).label
    with (
        WriteProgress(reads_input=True) as progress,
        dask_executor(cluster, progress.note) as executor,
        _advice_on_bad_records(f"{_SKIP_BAD_ADVICE}, and --dry-run shows how the input is read"),
    ):
        manifest = write_source(
            sources,
            out,
            source_options,
            write_options,
            tokenizer=tokenizer,
            append=append,
            overwrite=overwrite,
            workers=workers,
            shuffle_seed=(seed or 0) if shuffle else None,
            executor=executor,
            observer=progress,
        )
    progress.report_write(label, manifest)


@main.command()
@options.dataset_argument
@click.option("--samples", type=click.IntRange(0), default=0, metavar="N", help="Show N records, from first to last.")
@click.option(
    "--scan",
    is_flag=True,
    help="Read the data: count all values, entities, invalid tags and duplicates, and compare some batch sizes.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option(
    "--batch-size", type=click.IntRange(1), metavar="B", help="Show the steps and padding of this batch size."
)
@click.option(
    "--max-tokens", type=click.IntRange(1), metavar="T", help="Show the steps and padding of this token budget."
)
@click.option("--length-column", metavar="COLUMN", help="The list column to count.  [default: the tokens]")
@click.option(
    "--vocab",
    metavar="DATASET",
    help="Show what this dataset's vocabularies lack, and with --scan the examples that it has too.",
)
@options.storage_option
def inspect(
    dataset: str,
    samples: int,
    scan: bool,
    as_json: bool,
    batch_size: int | None,
    max_tokens: int | None,
    length_column: str | None,
    vocab: str | None,
    storage_options: dict[str, Any],
) -> None:
    """Show a dataset's sizes, lengths, labels and commonest words.

    Only --samples and --scan read its shards.
    """
    from shardio.cli.report import print_report, with_progress_bar
    from shardio.read.store import Store
    from shardio.read.summary import summarize
    from shardio.storage.folder import open_folder

    _refuse_both("--batch-size", batch_size, "--max-tokens", max_tokens)
    summary = summarize(
        Store(open_folder(dataset, storage_options), cache=False),
        length_column=length_column,
        batch_size=batch_size,
        max_tokens=max_tokens,
        vocab_store=None if vocab is None else Store(open_folder(vocab, storage_options), cache=False),
        samples=samples,
        scan=scan,
        track=with_progress_bar,
    )
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        print_report(summary)


@main.command()
@options.dataset_argument
@options.storage_option
def verify(dataset: str, storage_options: dict[str, Any]) -> None:
    """Check every byte of a dataset. Names each damaged file, and then exits with 1."""
    from rich.filesize import decimal

    from shardio.read.store import Store
    from shardio.read.verify import faults
    from shardio.storage.folder import open_folder

    store = Store(open_folder(dataset, storage_options), cache=False)
    label = printable(store.folder.label)
    file_sizes = [file.bytes for file in store.manifest.files()]
    files = len(file_sizes) + 1  # The manifest was checked as it was read.
    damaged = 0
    for fault in faults(store):
        damaged += 1
        click.echo(printable(str(fault)), err=True)
    if damaged:
        raise click.ClickException(f"{label} failed the check in {damaged:,} of its {files:,} files")
    examples = counted(store.manifest.examples, "example")
    click.echo(f"{label} is OK ({examples}, {counted(files, 'file')}, {decimal(sum(file_sizes))})")


@main.command()
@options.dataset_argument
@click.option("--columns", metavar="A,B,...", callback=options.parse_names, help="Print only these columns.")
@options.storage_option
def cat(dataset: str, columns: list[str] | None, storage_options: dict[str, Any]) -> None:
    """Print a dataset's records as JSONL, in stored order."""
    from shardio.exports.jsonl import json_line
    from shardio.read.reader import ShardReader

    reader = ShardReader(dataset, columns=columns, storage_options=storage_options)
    sys.stdout.buffer.writelines(json_line(record, allow_nan=True) for record in reader)


@main.command()
@options.dataset_argument
@click.argument("file", type=click.Path(readable=False))
@click.option("--format", type=click.Choice(["conll", "jsonl", "parquet"]), help="[default: told from FILE's suffix]")
@click.option(
    "--columns", metavar="A,B,...", callback=options.parse_names, help="Write only these columns, in this order."
)
@options.storage_option
def export(
    dataset: str,
    file: str,
    format: Literal["conll", "jsonl", "parquet"] | None,
    columns: list[str] | None,
    storage_options: dict[str, Any],
) -> None:
    """Write a dataset's records to the path or URL FILE, as CoNLL, JSONL or Parquet."""
    from shardio.exports import api

    if file == "-":
        raise click.UsageError("FILE cannot be stdout; shardio cat prints the records as JSONL")
    with warnings.catch_warnings(record=True, action="always", category=ShardWarning) as notices:
        examples = api.export(dataset, file, format=format, columns=columns, storage_options=storage_options)
    for notice in notices:
        click.echo(printable(str(notice.message)), err=True)
    click.echo(f"Wrote {counted(examples, 'example')} to {printable(redact(file))}")


@main.command()
@click.argument("datasets", metavar="DATASET...", nargs=-1, required=True, type=click.Path(readable=False))
@options.out_argument
@options.append_option
@options.overwrite_option
@options.shard_size_option
@options.labels_option
@options.cluster_option
@options.storage_option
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
    from shardio.cli.progress import WriteProgress
    from shardio.parallel import cores
    from shardio.write.executors import dask_executor
    from shardio.write.options import WriteOptions
    from shardio.write.pipeline import merge_datasets, writable

    _refuse_both("--append", append, "--overwrite", overwrite)
    write_options = WriteOptions.of(shard_size, labels)
    label = writable(out, storage_options).label
    with WriteProgress(reads_input=False) as progress, dask_executor(cluster, progress.note) as executor:
        manifest = merge_datasets(
            datasets,
            out,
            write_options,
            append=append,
            overwrite=overwrite,
            workers=1 if executor else cores(),
            observer=progress,
            executor=executor,
            storage_options=storage_options,
        )
    progress.report_merge(label, manifest, len(datasets))


@contextmanager
def _advice_on_bad_records(advice: str) -> Iterator[None]:
    from shardio.write.validate import BadRecordError

    try:
        yield
    except BadRecordError as error:
        raise InputError(f"{error} ({advice})") from error


def _refuse_both(first_option: str, first_value: object, second_option: str, second_value: object) -> None:
    if first_value and second_value:
        raise click.UsageError(f"choose either {first_option} or {second_option}, not both")
