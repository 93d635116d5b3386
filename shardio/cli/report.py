"""The summary of a dataset, laid out for people."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from shardio.cli.wording import count, printable

_MOST_SHARDS, _BAR, _WORD = 20, 40, 24


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, and `| head` is no failure


def show(summary: dict[str, Any]) -> None:
    console = _Console(markup=False, emoji=False, highlight=False)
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
    for name, counts in summary["counts"].items():
        _counts(console, printable(name), counts)
    for name, why in summary["uncounted"].items():
        console.print(f"\nValues of {printable(name)}", style="bold")
        console.print(f"not counted: {printable(why)}")
    if "unknown" in summary:
        rows = (
            [printable(name), f"{found['distinct']:,}", f"{found['tokens']:,}", _percent(found["share"])]
            for name, found in summary["unknown"].items()
        )
        _table(console, "Unknown to the other vocabulary", ["column"], ["distinct", "tokens", "share"], rows)
    if batches := summary.get("batch_table", []) + ([summary["batches"]] if "batches" in summary else []):
        _batches(console, batches)
    for sample in summary.get("samples", []):
        _sample(console, sample["position"], sample["record"], summary["length_column"])
    if summary["examples"] and not summary.keys() & {"samples", "batch_table"}:
        console.print("\nAdd --samples 3 to see records, or --scan to compare batch sizes and budgets.", style="dim")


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
        grid.add_column(justify=justify, no_wrap=justify == "right", overflow="crop")
    for row in bins:
        span = f"{row['from']:,}" + f"-{row['to']:,}" * (row["to"] > row["from"])
        grid.add_row(span, f"{row['examples']:,}", Text(mark * -(-_BAR * row["examples"] // most), "cyan"))
    console.print(grid)


def _counts(console: Console, name: str, counts: dict[str, Any]) -> None:
    top, total = counts["commonest"], counts["total"]
    console.print(f"\nValues of {name}", style="bold")
    console.print(
        f"{total:,} in all, {counts['distinct']:,} distinct"
        + f"; the {len(top)} commonest" * (len(top) < counts["distinct"])
    )
    if not top:
        return
    words = [_word(entry["value"]) for entry in top]
    wide, digits = max(map(cell_len, words)), len(f"{top[0]['count']:,}")
    cells = [
        f"{set_cell_size(word, wide)}  {entry['count']:>{digits},} {_percent(entry['count'] / total):>6}"
        for word, entry in zip(words, top, strict=True)
    ]
    across = max(1, (console.width + 4) // (cell_len(cells[0]) + 4))
    down = max(-(-len(cells) // across), min(len(cells), 5))
    for row in range(down):
        console.print("    ".join(cells[row::down]))


def _sample(console: Console, position: int, record: dict[str, Any], length_column: str | None) -> None:
    """One line for each field. Lists that are as long as the tokens are lined up with them."""
    tokens = record.get(length_column or "") or []
    console.print(f"\nExample {position:,}" + f", of length {len(tokens):,}" * bool(tokens), style="bold")
    lists = {
        name: list(map(_word, value[: console.width]))
        for name, value in record.items()
        if tokens and isinstance(value, list) and len(value) == len(tokens)
    }
    widths = [max(map(cell_len, words)) for words in zip(*lists.values(), strict=True)]
    margin = max((cell_len(_word(name)) for name in record), default=0)
    for name, value in record.items():
        text = " ".join(map(set_cell_size, lists[name], widths)) if name in lists else _json(value)
        console.print(_cut(f"{set_cell_size(_word(name), margin)}  {text}".rstrip(), console.width))


def _word(value: Any) -> str:
    """Quoted where its ends would not show."""
    return _cut(value if isinstance(value, str) and value and " " not in value else _json(value), _WORD)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _cut(text: str, width: int) -> str:
    """Printable, and at most this many cells wide. Accents take no cells, so the characters are limited too."""
    shown = printable(text[: 4 * width])
    return shown if cell_len(shown) <= width and len(text) <= 4 * width else set_cell_size(shown, width - 3) + "..."


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _batches(console: Console, batches: list[dict[str, Any]]) -> None:
    rows = {}
    for each in sorted(batches, key=lambda each: (each.get("max_tokens", 0), each.get("batch_size", 0))):
        name = count(each["batch_size"], "example") if "batch_size" in each else count(each["max_tokens"], "token")
        rows[name] = [name]
        for cost in (each["bucketed"], each["unbucketed"]):
            rows[name] += [f"{cost['steps']:,}", "~" * (not cost["exact"]) + f"{cost['padding']:.1%}"]
    headers = ["with buckets:\nsteps", "padding", "without:\nsteps", "padding"]
    _table(console, "An epoch in batches", ["batch"], headers, rows.values())
    for budget, over in sorted({(each["max_tokens"], each["overlong"]) for each in batches if each.get("overlong")}):
        console.print(f"Over {count(budget, 'token')}: {count(over, 'example')}, counted here as overlong='alone'")


def _table(console: Console, title: str, left: list[str], right: list[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="")
    for header in left:
        table.add_column(header, overflow="fold")
    for header in right:
        table.add_column(header, justify="right", no_wrap=True, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(f"\n{title}", style="bold")
    console.print(table)
