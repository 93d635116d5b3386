"""Shows how a write or a merge goes: a summary, notices and progress bars on stderr, and a closing line on stdout."""

import shlex
from collections.abc import Mapping
from itertools import islice
from typing import Any, Self

import click
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from shardio.cli.records import record_lines
from shardio.cli.text import counted, printable
from shardio.format.manifest import Manifest
from shardio.format.schema import JSON, LABEL_PAD, WORD_NAMES
from shardio.sources.parts import Layout, Place
from shardio.write.options import Observer

_MOST_LISTED_SKIPS = 1000
_MOST_LAYOUTS = 5
_MOST_FIELDS = 12


class WriteProgress(Observer):
    """Prints the notices of a write or a merge, and draws its progress bars if stderr is a terminal.

    The bars are redrawn only on events, because forking workers would not be safe while a drawing thread runs.

    Args:
        reads_input: Whether to show a bar for reading the input. A merge has no such phase.
    """

    def __init__(self, *, reads_input: bool) -> None:
        super().__init__()
        self._examples_read = 0
        self._examples_written = 0
        self._skipped_records = 0
        self._layouts = 0
        self._class_columns: list[str] = []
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

    def reading(self, source: str, layout: Layout) -> None:
        self._layouts += 1
        if self._layouts > _MOST_LAYOUTS:
            return
        self._print(f"Reading {source} as {layout.format}")
        origins = [name if origin == repr(name) else f"{name} from {origin}" for name, origin in layout.fields]
        if origins:
            self._print(f"  fields: {_first_few(origins)}")
        if layout.left_out:
            self._print(f"  left out: {_first_few(list(layout.left_out))}")

    def first_example(self, record: Mapping[str, Any], span_field: str | None) -> None:
        shown = dict(islice(record.items(), _MOST_FIELDS))
        lists = [name for name in (*WORD_NAMES, *shown) if isinstance(shown.get(name), list)]
        self._print("  first example:")
        for line in record_lines(shown, len(shown[lists[0]]) if lists else 0, self._console.width - 4):
            self._print(f"    {line}")
        if len(record) > len(shown):
            self._print(f"    and {counted(len(record) - len(shown), 'more field')}")
        if span_field:
            self._print(f"  {span_field!r} holds character spans, which --spans {span_field} turns into tags")

    def looks_like_classes(self, column: str) -> None:
        self._class_columns.append(column)

    def omitted(self, what: str) -> None:
        self._print(f"  left out: {what}")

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

    def already_committed(self) -> None:
        self._print("An earlier run had committed this write, so only its clean-up was left to do")

    def encoded(self, examples: int) -> None:
        if self._writing is None:
            self._writing = self._bars.add_task("Writing", total=self._examples_read or None, examples=0)
        self._examples_written += examples
        self._bars.update(self._writing, advance=examples, examples=self._examples_written, refresh=True)

    # The closing lines, for the committed dataset at `label`

    def report_write(self, label: str, manifest: Manifest) -> None:
        plain = {column.name for column in manifest.columns if column.type == JSON}  # An append may have made labels.
        self._suggest_labels([name for name in self._class_columns if name in plain])
        self._report_pads(manifest)
        self._report_skips()
        totals = _describe_shards(manifest)
        if manifest.examples != self._examples_read:
            totals = f"now {counted(manifest.examples, 'example')}, {totals}"
        click.echo(f"Wrote {counted(self._examples_read, 'example')} to {printable(label)} ({totals})")

    def report_merge(self, label: str, manifest: Manifest, datasets: int) -> None:
        self._report_pads(manifest)
        totals = f"{counted(manifest.examples, 'example')}, {_describe_shards(manifest)}"
        click.echo(f"Merged {counted(datasets, 'dataset')} into {printable(label)} ({totals})")

    def report_dry_run(self, has_more: bool) -> None:
        self._suggest_labels(self._class_columns)
        self._report_skips()
        where = "at the start of" if has_more else "in"
        click.echo(f"Dry run: read {counted(self._examples_read, 'example')} {where} the input, and wrote nothing")

    def _suggest_labels(self, columns: list[str]) -> None:
        for name in columns[:_MOST_FIELDS]:
            self._print(f"  {name!r} stays a string; if it is a class, --labels {shlex.quote(name)} gives it ids")

    def _report_pads(self, manifest: Manifest) -> None:
        for column in manifest.columns:
            if column.kind == "numbers" and column.pad == LABEL_PAD:
                self._print(f"  {column.name!r} holds {LABEL_PAD}, which losses ignore, so it is padded with that")

    def _report_skips(self) -> None:
        if self._skipped_records:
            message = f"Skipped {counted(self._skipped_records, 'bad record')}"
            if self._skipped_records > _MOST_LISTED_SKIPS:
                message += f"; the first {_MOST_LISTED_SKIPS:,} are listed above"
            self._print(message)

    def _print(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)


def _first_few(items: list[str]) -> str:
    more = f"; and {len(items) - _MOST_FIELDS:,} more" if len(items) > _MOST_FIELDS else ""
    return "; ".join(items[:_MOST_FIELDS]) + more


def _describe_shards(manifest: Manifest) -> str:
    return f"{counted(len(manifest.shards), 'shard')}, {decimal(manifest.size)}"
