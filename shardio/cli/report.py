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

from shardio.cli.records import format_word, wrapped_record_lines
from shardio.cli.text import counted, printable
from shardio.errors import listing
from shardio.read.summary import Summary

_MOST_SHARDS = 20
_MOST_TRANSITIONS = 20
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
        f"{decimal(summary['bytes'])} in {counted(len(summary['shards']), 'shard')}, "
        f"format version {summary['format_version']}"
    )
    if tokenizer := summary["tokenizer"]:
        console.print(printable(f"Tokenizer {tokenizer['name']}, digest {tokenizer['digest'][:12]}"))
    _print_columns(console, summary["columns"])
    _print_shards(console, summary["shards"])
    if summary["lengths"]:
        _print_lengths(console, summary["length_column"], summary["lengths"])
    for name, counts in summary["counts"].items():
        _print_counts(console, name, counts)
    for name, reason in summary["uncounted"].items():
        _print_heading(console, f"Values of {name}")
        console.print(f"not counted: {printable(reason)}")
    for name, spans in summary.get("spans", {}).items():
        _print_spans(console, name, spans)
    if "duplicates" in summary and summary["examples"]:
        _print_repeats(console, summary)
    if summary.get("unknown"):
        _print_unknown(console, summary["unknown"], summary["unknown_labels"])
    costs = list(summary.get("batch_table", []))
    if "batches" in summary:
        costs.append(summary["batches"])
    if costs:
        _print_batch_costs(console, costs)
    for sample in summary.get("samples", []):
        record = sample["record"] | sample.get("label_names", {})
        _print_sample(console, sample["position"], record, summary["length_column"])
    if summary["examples"] and "samples" not in summary and "batch_table" not in summary:
        console.print(
            "\nAdd --samples 3 to see records, or --scan to check the corpus and compare batches.", style="dim"
        )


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
    commonest, total = counts["commonest"], counts["total"]
    _print_heading(console, f"Values of {name}")
    totals = f"{total:,} in all, {counts['distinct']:,} distinct"
    console.print(f"{totals}; the {len(commonest)} commonest" if len(commonest) < counts["distinct"] else totals)
    _print_shares(console, [(entry["value"], entry["count"]) for entry in commonest], total)


def _print_shares(console: Console, counts: list[tuple[Any, int]], total: int) -> None:
    """Prints values and their falling counts in as many columns as fit, but with at least five to a column."""
    if not counts:
        return
    words = [format_word(value) for value, _ in counts]
    word_width = max(cell_len(word) for word in words)
    count_width = len(f"{counts[0][1]:,}")
    cells = [
        f"{set_cell_size(word, word_width)}  {count:>{count_width},} {_percent(count / total):>6}"
        for word, (_, count) in zip(words, counts, strict=True)
    ]
    columns = max(1, (console.width + len(_COLUMN_GAP)) // (cell_len(cells[0]) + len(_COLUMN_GAP)))
    rows = max(ceil(len(cells) / columns), min(len(cells), 5))
    for row in range(rows):
        console.print(_COLUMN_GAP.join(cells[row::rows]))


def _print_spans(console: Console, name: str, spans: Summary) -> None:
    total, transitions = sum(spans["entities"].values()), spans["invalid_transitions"]
    _print_heading(console, f"Entities of {name}")
    console.print(f"scheme {spans['scheme']}, {total:,} in all, {counted(spans['invalid'], 'invalid transition')}")
    if spans["scheme"] == "IO" and total:
        console.print("There are no B- tags, so neighbouring entities of one type count as one.")
    _print_shares(console, list(spans["entities"].items()), total)
    for transition in transitions[:_MOST_TRANSITIONS]:
        first = "the start" if transition["from"] is None else format_word(transition["from"])
        second = "the end" if transition["to"] is None else format_word(transition["to"])
        example = transition["example"]
        console.print(
            f"\n{second} after {first}: {counted(transition['count'], 'time')}, "
            f"first in example {example['position']:,} at token {example['index']:,}"
        )
        excerpt = {key: example[key] for key in ("tokens", "tags") if example[key]}
        for line in wrapped_record_lines(excerpt, len(example["tags"]), console):
            console.print(line)
    if len(transitions) > _MOST_TRANSITIONS:
        console.print(f"\nand {counted(len(transitions) - _MOST_TRANSITIONS, 'more kind')}; --json lists them all")


def _print_repeats(console: Console, summary: Summary) -> None:
    def share(examples: int) -> str:
        return f"{counted(examples, 'example')} ({_percent(examples / summary['examples'])})"

    if summary["duplicates"] is None:
        return
    _print_heading(console, f"Repeats of {summary['token_column']}")
    console.print(f"duplicates: {share(summary['duplicates'])} with the tokens of an earlier one")
    if "overlap_uncounted" in summary:
        console.print(f"overlap: not counted: {printable(summary['overlap_uncounted'])}")
    elif "overlap" in summary:
        console.print(f"overlap: {share(summary['overlap'])} with tokens that the other dataset has too")


def _print_unknown(console: Console, unknown: dict[str, Summary], labels: dict[str, list[str]]) -> None:
    rows = [
        [printable(name), f"{counts['distinct']:,}", f"{counts['tokens']:,}", _percent(counts["share"])]
        for name, counts in unknown.items()
    ]
    _print_table(console, "Unknown to the other vocabulary", ["column"], ["distinct", "tokens", "share"], rows)
    for name, values in labels.items():
        console.print(printable(f"Unknown labels of {name}: {listing(value[:40] for value in values)}"))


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
    for line in wrapped_record_lines(record, length, console):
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
