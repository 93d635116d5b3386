"""Arguments that several commands take."""

import json
from typing import Any

import click

from shardio.errors import UsageError, parse_size


def split(text: str, mark: str = ",") -> list[str]:
    return [item.strip() for item in text.split(mark)]


def _size(ctx: click.Context, parameter: click.Parameter, value: str) -> int:
    try:
        return parse_size(value)
    except UsageError as error:
        raise click.BadParameter(str(error)) from error


def _labels(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, list[str] | None]:
    pairs = (value.partition("=") for value in values)
    return {name.strip(): split(order) if order else None for name, _, order in pairs}


def _out(ctx: click.Context, parameter: click.Parameter, value: str) -> str:
    if value == "-":
        raise click.BadParameter("a dataset is a folder and cannot go to stdout; for a folder of that name, give ./-")
    return value


def _storage_options(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    """Text stays text, even if it is all digits, as a key may be. No message quotes a value."""
    options = {}
    for key, mark, text in (value.partition("=") for value in values):
        if not (key and mark):
            raise click.BadParameter("expected KEY=VALUE")
        text = text.lower() if text in ("True", "False") else text
        try:
            options[key] = json.loads(text) if text in ("true", "false") or text.startswith("{") else text
        except ValueError:
            raise click.BadParameter(f"the value of {key} begins with {{ and is not JSON") from None
    return options


storage_option = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_storage_options,
    help="An option for the fsspec file system of URLs, such as anon=true. Repeatable.",
)
dataset_argument = click.argument("dataset", type=click.Path(readable=False))
out_argument = click.argument("out", type=click.Path(readable=False), callback=_out)
shard_size_option = click.option(
    "--shard-size",
    default="64MB",
    show_default=True,
    metavar="SIZE",
    callback=_size,
    help="Compressed size of a shard.",
)
labels_option = click.option(
    "--labels",
    multiple=True,
    metavar="COLUMN[=A,B,...]",
    callback=_labels,
    help="Take a column as labels, optionally with their ids in this order. Repeatable.",
)
cluster_option = click.option("--cluster", metavar="ADDRESS", help="Run on the Dask cluster whose scheduler is there.")
