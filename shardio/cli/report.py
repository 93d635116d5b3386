"""What `shardio inspect` shows: progress bars during a scan, and then the summary, laid out as a report."""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import Any

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.filesize import decimal
from rich.progress import track
from rich.table import Table
from rich.text import Text

from shardio.cli.records import format_word, record_lines
from shardio.cli.text import counted, printable
from shardio.read.summary import Summary

_MOST_SHARDS = 20
_BAR_WIDTH = 40
_COLUMN_GAP = "    "


class _PipeConsole(Console):
    """Leaves a closed pipe to the caller. rich would exit with 1, although `| head` is no failure."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def with_progress_bar(steps: Iterable[Any], total: int, title: str) -> Iterable[Any]:
    """Returns the same steps, which advance a bar if stderr is a terminal."""
    console = Console(stderr=True)
    return track(steps, title, total, console=console, transient=True) if console.is_terminal else steps


def print_report(summary: Summary) -> None:
    """Prints a result of `summarize`, with a section for each part that it has."""
    console = _PipeConsole(markup=False, emoji=False, highlight=False)
    console.print(printable(summary["path"]), style="bold", soft_wrap=True)
    console.print(
        f"{counted(summary['examples'], 'example')}, {counted(summary['tokens'], 'token')}, "
        f"{decimal(summary['bytes'])} in {counted(len(summary['shards']), 'shard')}"
    )
    _print_columns(console, summary["columns"])
    _print_shards(console, summary["shards"])
    if summary["lengths"]:
        _print_lengths(console, summary["length_column"], summary["lengths"])
    for name, counts in summary["counts"].items():
        _print_counts(console, name, counts)
    for name, reason in summary["uncounted"].items():
        _print_heading(console, f"Values of {name}")
        console.print(f"not counted: {printable(reason)}")
    if "unknown" in summary:
        _print_unknown(console, summary["unknown"])
    costs = list(summary.get("batch_table", []))
    if "batches" in summary:
        costs.append(summary["batches"])
    if costs:
        _print_batch_costs(console, costs)
    for sample in summary.get("samples", []):
        _print_sample(console, sample["position"], sample["record"], summary["length_column"])
    if summary["examples"] and "samples" not in summary and "batch_table" not in summary:
        console.print("\nAdd --samples 3 to see records, or --scan to compare batch sizes and budgets.", style="dim")


def _print_columns(console: Console, columns: dict[str, Summary]) -> None:
    rows = [
        [
            printable(name),
            f"{column['type']}, optional" if column["optional"] else column["type"],
            column["kind"],
            "" if column["vocab_size"] is None else f"{column['vocab_size']:,}",
            decimal(column["bytes"] + column["vocab_bytes"]),
            f"{column['compression']:.1f}x",
        ]
        for name, column in columns.items()
    ]
    _print_table(console, "Columns", ["name", "type", "kind"], ["vocabulary", "size", "ratio"], rows)


def _print_shards(console: Console, shards: list[Summary]) -> None:
    rows = [
        [
            shard["file"],
            f"{shard['examples']:,}",
            f"{shard['tokens']:,}",
            decimal(shard["bytes"]),
            f"{shard['compression']:.1f}x",
        ]
        for shard in shards[:_MOST_SHARDS]
    ]
    _print_table(console, "Shards", ["file"], ["examples", "tokens", "size", "ratio"], rows)
    if len(shards) > _MOST_SHARDS:
        console.print(f"and {len(shards) - _MOST_SHARDS:,} more; --json lists them all")


def _print_lengths(console: Console, name: str, lengths: Summary) -> None:
    _print_heading(console, f"Lengths of {name}")
    console.print(
        "shortest {min:,}, median {median:,}, mean {mean:,.1f}, 99% up to {p99:,}, longest {max:,}".format(**lengths)
    )
    fullest = max(row["examples"] for row in lengths["histogram"])
    mark = "#" if console.options.ascii_only else "█"
    grid = Table.grid(padding=(0, 2))
    grid.add_column(justify="right", no_wrap=True, overflow="crop")
    grid.add_column(justify="right", no_wrap=True, overflow="crop")
    grid.add_column(overflow="crop")
    for row in lengths["histogram"]:
        span = f"{row['from']:,}-{row['to']:,}" if row["to"] > row["from"] else f"{row['from']:,}"
        bar = mark * ceil(_BAR_WIDTH * row["examples"] / fullest)
        grid.add_row(span, f"{row['examples']:,}", Text(bar, "cyan"))
    console.print(grid)


def _print_counts(console: Console, name: str, counts: Summary) -> None:
    """Prints the commonest values in as many columns as fit, but with at least five to a column."""
    commonest, total = counts["commonest"], counts["total"]
    _print_heading(console, f"Values of {name}")
    totals = f"{total:,} in all, {counts['distinct']:,} distinct"
    console.print(f"{totals}; the {len(commonest)} commonest" if len(commonest) < counts["distinct"] else totals)
    if not commonest:
        return
    words = [format_word(entry["value"]) for entry in commonest]
    word_width = max(cell_len(word) for word in words)
    count_width = len(f"{commonest[0]['count']:,}")
    cells = [
        f"{set_cell_size(word, word_width)}  {entry['count']:>{count_width},} {_percent(entry['count'] / total):>6}"
        for word, entry in zip(words, commonest, strict=True)
    ]
    columns = max(1, (console.width + len(_COLUMN_GAP)) // (cell_len(cells[0]) + len(_COLUMN_GAP)))
    rows = max(ceil(len(cells) / columns), min(len(cells), 5))
    for row in range(rows):
        console.print(_COLUMN_GAP.join(cells[row::rows]))


def _print_unknown(console: Console, unknown: dict[str, Summary]) -> None:
    rows = [
        [printable(name), f"{counts['distinct']:,}", f"{counts['tokens']:,}", _percent(counts["share"])]
        for name, counts in unknown.items()
    ]
    _print_table(console, "Unknown to the other vocabulary", ["column"], ["distinct", "tokens", "share"], rows)


def _print_batch_costs(console: Console, costs: list[Summary]) -> None:
    """Prints one row for each batch size and then for each budget. One that is listed twice is shown once."""
    rows, overlong = {}, {}
    for cost in sorted(costs, key=lambda cost: (cost.get("max_tokens", 0), cost.get("batch_size", 0))):
        limit = counted(cost["batch_size"], "example") if "batch_size" in cost else counted(cost["max_tokens"], "token")
        rows[limit] = [limit]
        for epoch in (cost["bucketed"], cost["unbucketed"]):
            padding = f"{epoch['padding']:.1%}"
            rows[limit] += [f"{epoch['steps']:,}", padding if epoch["exact"] else f"~{padding}"]
        if cost.get("overlong"):
            overlong[limit] = cost["overlong"]
    headers = ["with buckets:\nsteps", "padding", "without:\nsteps", "padding"]
    _print_table(console, "An epoch in batches", ["batch"], headers, rows.values())
    for limit, examples in overlong.items():
        console.print(f"Over {limit}: {counted(examples, 'example')}, counted here as overlong='alone'")


def _print_sample(console: Console, position: int, record: dict[str, Any], length_column: str | None) -> None:
    length = len(record.get(length_column or "") or [])
    _print_heading(console, f"Example {position:,}, of length {length:,}" if length else f"Example {position:,}")
    for line in record_lines(record, length, console.width):
        console.print(line)


def _print_heading(console: Console, title: str) -> None:
    console.print(f"\n{printable(title)}", style="bold")


def _print_table(
    console: Console, title: str, text_headers: list[str], number_headers: list[str], rows: Iterable[Sequence[str]]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="")
    for header in text_headers:
        table.add_column(header, overflow="fold")
    for header in number_headers:
        table.add_column(header, justify="right", no_wrap=True, overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) for cell in row))
    _print_heading(console, title)
    console.print(table)


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"
