"""The summary of a dataset, laid out for people."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

_MOST_SHARDS, _BAR = 20, 40


def printable(text: str) -> str:
    """Names come from the data, and must not reach a terminal as control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show(summary: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(printable(summary["path"]), style="bold", soft_wrap=True)
    console.print(
        f"{count(summary['examples'], 'example')}, {count(summary['tokens'], 'token')}, {decimal(summary['bytes'])} "
        f"in {count(len(summary['shards']), 'shard')}"
    )
    _table(
        console,
        "Columns",
        ["name", "type", "kind"],
        ["vocabulary", "size", "ratio"],
        map(_column, summary["columns"].items()),
    )
    shards = summary["shards"]
    _table(console, "Shards", ["file"], ["examples", "tokens", "size", "ratio"], map(_shard, shards[:_MOST_SHARDS]))
    if len(shards) > _MOST_SHARDS:
        console.print(f"and {len(shards) - _MOST_SHARDS:,} more; --json lists them all")
    if summary["lengths"]:
        _lengths(console, printable(summary["length_column"]), summary["lengths"])
    if "batches" in summary:
        _batches(console, summary["batches"])
    if "unknown" in summary:
        rows = (
            [printable(name), f"{found['distinct']:,}", f"{found['tokens']:,}", f"{found['share']:.1%}"]
            for name, found in summary["unknown"].items()
        )
        _table(console, "Unknown to the other vocabulary", ["column"], ["distinct", "tokens", "share"], rows)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _column(entry: tuple[str, dict[str, Any]]) -> list[str]:
    name, column = entry
    return [
        printable(name),
        column["type"] + ", optional" * column["optional"],
        column["kind"],
        "" if column["vocab_size"] is None else f"{column['vocab_size']:,}",
        decimal(column["bytes"] + column["vocab_bytes"]),
        f"{column['compression']:.1f}x",
    ]


def _shard(shard: dict[str, Any]) -> list[str]:
    counts = f"{shard['examples']:,}", f"{shard['tokens']:,}"
    return [shard["file"], *counts, decimal(shard["bytes"]), f"{shard['compression']:.1f}x"]


def _lengths(console: Console, name: str, lengths: dict[str, Any]) -> None:
    console.print(f"\nLengths of {name}", style="bold")
    console.print(
        "shortest {min:,}, median {median:,}, mean {mean:,.1f}, 99% up to {p99:,}, longest {max:,}".format(**lengths)
    )
    bins = lengths["histogram"]
    most, mark = max(row["examples"] for row in bins), "#" if console.options.ascii_only else "█"
    grid = Table.grid(padding=(0, 2))
    for justify in ("right", "right", "left"):
        grid.add_column(justify=justify, no_wrap=True)
    for row in bins:
        span = f"{row['from']:,}" + f"-{row['to']:,}" * (row["to"] > row["from"])
        grid.add_row(span, f"{row['examples']:,}", Text(mark * -(-_BAR * row["examples"] // most), "cyan"))
    console.print(grid)


def _batches(console: Console, batches: dict[str, Any]) -> None:
    if "batch_size" in batches:
        title = f"Batches of {count(batches['batch_size'], 'example')}"
    else:
        title = f"Batches of at most {count(batches['max_tokens'], 'token')}"
    rows = [
        [label, f"{cost['steps']:,}", "about " * (not cost["exact"]) + f"{cost['padding']:.1%}"]
        for label, cost in (("with buckets", batches["bucketed"]), ("without buckets", batches["unbucketed"]))
    ]
    _table(console, title, [""], ["steps", "padding"], rows)
    if batches.get("overlong"):
        console.print(f"Over the budget: {count(batches['overlong'], 'example')}, counted here as overlong='alone'")


def _table(console: Console, title: str, left: list[str], right: list[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="")
    for header in left:
        table.add_column(header, overflow="fold")
    for header in right:
        table.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(f"\n{title}", style="bold")
    console.print(table)
