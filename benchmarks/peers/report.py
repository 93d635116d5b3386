"""The results as Markdown tables and as an SVG chart."""

from statistics import median
from typing import Any

Result = dict[str, Any]
SIZES = ("24", "256")
NOTES = """\
# Side by side with the peers

`make benchmark-peers` writes this page and its chart. [Benchmarks](benchmarks.md#peers) explains the method.

![Examples a second of each loader](peers.svg)

{machine}. Medians of {repeats} turns, with the range; a slow write is timed once. Files were just written, and imports
are not timed. A rate is that of a whole epoch, opening included; ~ marks one projected from the first {seconds:g} s of
batches. Padding and memory come from one untimed epoch. Memory is the sampled peak above the level after imports, with
workers and mapped files. Sizes are blocks on disk. Writes start from JSONL; shardio's includes starting it.
"""
PANEL, LABELS, BARS, ROW = 440, 130, 230, 20


def values(peer: Result, size: str, key: str) -> list[float]:
    return [run[key] for run in peer["batch"][size]["runs"]]


def spread(numbers: list[float], form: str) -> str:
    return f"{median(numbers):{form}}" + f" ({min(numbers):{form}} to {max(numbers):{form}})" * (len(numbers) > 1)


def table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def writing(name: str, peer: Result) -> dict[str, str]:
    return {
        "loader": name,
        "write, s": spread([write["seconds"] for write in peer["writes"]], ".2f"),
        "size, MB": f"{peer['writes'][-1]['bytes'] / 1e6:,.1f}",
        "shuffles": peer["shuffle"],
    }


def reading(name: str, peer: Result, size: str) -> dict[str, str]:
    found = peer["batch"][size]
    return {
        f"batch {size}": name,
        "examples a second": "~" * any(values(peer, size, "projected")) + spread(values(peer, size, "rate"), ",.0f"),
        "first batch, ms": spread([1000 * first for first in values(peer, size, "first")], ",.0f"),
        "padding": f"{found['padding']:.1%}",
        "memory, MB": f"{found['memory'] / 1e6:,.0f}",
        "best setting": ", ".join(f"{key}={value}" for key, value in found["setting"].items()),
    }


def tables(results: Result) -> str:
    parts = [NOTES.format(**results), ", ".join(" ".join(pair) for pair in results["versions"].items()) + ".\n"]
    for title, corpus in results["corpora"].items():
        peers = corpus["peers"].items()
        parts.append(f"## {title}: {corpus['examples']:,} examples, {corpus['tokens']:,} tokens\n")
        parts.append(table([writing(name, peer) for name, peer in peers]))
        parts += [table([reading(name, peer, size) for name, peer in peers]) for size in SIZES]
    return "\n".join(parts)


def panel(title: str, peers: Result, size: str) -> list[str]:
    """Bars from zero on a linear scale, fastest first, with a line for the range."""
    rates = {name: values(peer, size, "rate") for name, peer in peers.items()}
    scale = BARS / max(map(max, rates.values()))
    parts = [f'<text x="10" y="22" font-weight="bold">{title}, batch {size}: examples a second</text>']
    for row, name in enumerate(sorted(rates, key=lambda name: -median(rates[name]))):
        y, rate = 44 + row * ROW, median(rates[name])
        low, high = (LABELS + scale * end(rates[name]) for end in (min, max))
        colour = "#1f6feb" if name == "shardio" else "#afb8c1"
        label = name + " (unshuffled)" * (peers[name]["shuffle"] == "no")
        parts += [
            f'<text x="{LABELS - 6}" y="{y + 4}" text-anchor="end">{label}</text>',
            f'<rect x="{LABELS}" y="{y - 7}" width="{scale * rate:.1f}" height="14" fill="{colour}"/>',
            f'<path d="M{low:.1f} {y}H{high:.1f}" stroke="black"/>',
            f'<text x="{high + 6:.1f}" y="{y + 4}">{rate:,.0f}</text>',
        ]
    return parts


def chart(results: Result) -> str:
    corpora = results["corpora"]
    height = 50 + ROW * max(len(corpus["peers"]) for corpus in corpora.values())
    box = f'width="{PANEL * len(SIZES)}" height="{height * len(corpora)}"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {box} font-family="sans-serif" font-size="12">']
    parts.append(f'<rect {box} fill="white"/>')
    for row, (title, corpus) in enumerate(corpora.items()):
        for column, size in enumerate(SIZES):
            parts += [
                f'<g transform="translate({column * PANEL} {row * height})">',
                *panel(title, corpus["peers"], size),
            ]
            parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])
