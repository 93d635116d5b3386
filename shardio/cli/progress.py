"""Shows how a write or a merge is going: progress bars and notices on stderr, and a closing line on stdout."""

from typing import Self

import click
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from shardio.cli.text import counted, printable
from shardio.format.manifest import Manifest
from shardio.sources.parts import Place
from shardio.write.options import Observer

_MOST_LISTED_SKIPS = 1000


class WriteProgress(Observer):
    """Prints the notices of a write or a merge, and draws its progress bars if stderr is a terminal.

    The bars are redrawn only on events, because forking workers would not be safe while a drawing thread runs.

    Args:
        reads_input: Whether to show a bar for reading the input. A merge has no such phase.
    """

    def __init__(self, *, reads_input: bool) -> None:
        self._examples_read = 0
        self._examples_written = 0
        self._skipped_records = 0
        self._demoted_columns: set[str] = set()
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[examples]:,} examples"),
            TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._reading = self._bars.add_task("Reading", total=None, visible=reads_input, examples=0)
        self._writing: TaskID | None = None

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bars.disable:  # Stopping disabled bars would print an empty line.
            self._bars.stop()

    # The events of a write, which `Observer` describes

    def expect(self, total_bytes: int | None) -> None:
        self._bars.update(self._reading, total=total_bytes)

    def left_out(self, why: str) -> None:
        self._print(f"Left out: {why}")

    def note(self, text: str) -> None:
        self._print(f"Note: {text}")

    def risk(self, text: str) -> None:
        self._print(f"Warning: {text}")

    def parsed(self, size: int, examples: int) -> None:
        self._examples_read += examples
        self._bars.update(self._reading, advance=size, examples=self._examples_read, refresh=True)

    def skipped(self, place: Place, reason: str) -> None:
        self._skipped_records += 1
        if self._skipped_records <= _MOST_LISTED_SKIPS:
            self._print(f"skipped {place}: {reason}")

    def resumed(self, parts: int, examples: int) -> None:
        self._print(f"Resumed: an earlier run had staged {counted(parts, 'part')} ({counted(examples, 'example')})")

    def demoted(self, column: str, why: str) -> None:
        if column not in self._demoted_columns:
            self._demoted_columns.add(column)
            self._print(f"Note: field {column!r} {why}")

    def already_committed(self) -> None:
        self._print("An earlier run had committed this write, so only its clean-up was left to do")

    def encoded(self, examples: int) -> None:
        if self._writing is None:
            self._writing = self._bars.add_task("Writing", total=self._examples_read or None, examples=0)
        self._examples_written += examples
        self._bars.update(self._writing, advance=examples, examples=self._examples_written, refresh=True)

    # The closing lines, for the committed dataset at `label`

    def report_write(self, label: str, manifest: Manifest) -> None:
        if self._skipped_records:
            message = f"Skipped {counted(self._skipped_records, 'bad record')}"
            if self._skipped_records > _MOST_LISTED_SKIPS:
                message += f"; the first {_MOST_LISTED_SKIPS:,} are listed above"
            self._print(message)
        if self._examples_read == 1 and not any(column.type.is_list for column in manifest.columns):
            self.note("the input is one object, so one example. If it wraps many, unwrap it first")
        totals = _describe_shards(manifest)
        if manifest.examples != self._examples_read:
            totals = f"now {counted(manifest.examples, 'example')}, {totals}"
        click.echo(f"Wrote {counted(self._examples_read, 'example')} to {printable(label)} ({totals})")

    def report_merge(self, label: str, manifest: Manifest, datasets: int) -> None:
        totals = f"{counted(manifest.examples, 'example')}, {_describe_shards(manifest)}"
        click.echo(f"Merged {counted(datasets, 'dataset')} into {printable(label)} ({totals})")

    def _print(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)


def _describe_shards(manifest: Manifest) -> str:
    return f"{counted(len(manifest.shards), 'shard')}, {decimal(manifest.size)}"
