"""The options that several commands take, and the parsers of option values that have a syntax of their own."""

import json
from typing import Any

import click

from shardio.errors import UsageError, parse_size


def _split_list(text: str, separator: str = ",") -> list[str]:
    return [item.strip() for item in text.split(separator)]


def parse_names(ctx: click.Context, parameter: click.Parameter, value: str | None) -> list[str] | None:
    return None if value is None else _split_list(value)


def parse_renames(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """Parses OLD=NEW pairs, of which one value may hold several."""
    pairs = [_split_list(pair, "=") for value in values for pair in value.split(",")]
    if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise click.BadParameter("expected OLD=NEW, once for each field")
    return dict(pairs)


def _parse_labels(
    ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, list[str] | None]:
    """Parses COLUMN or COLUMN=A,B,... into each column's order of labels, or None if it has none."""
    labels = {}
    for value in values:
        column, _, order = value.partition("=")
        labels[column.strip()] = _split_list(order) if order else None
    return labels


def _parse_storage_options(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    """Parses KEY=VALUE pairs. A value may be a secret, so no message quotes it, and digits stay text."""
    options: dict[str, Any] = {}
    for value in values:
        key, equals, text = value.partition("=")
        if not (key and equals):
            raise click.BadParameter("expected KEY=VALUE")
        if text in ("true", "True", "false", "False"):
            options[key] = text.lower() == "true"
        elif text.startswith("{"):
            try:
                options[key] = json.loads(text)
            except ValueError:
                raise click.BadParameter(f"the value of {key} begins with {{ and is not JSON") from None
        else:
            options[key] = text
    return options


def _parse_size(ctx: click.Context, parameter: click.Parameter, value: str) -> int:
    try:
        return parse_size(value)
    except UsageError as error:
        raise click.BadParameter(str(error)) from error


def _check_out(ctx: click.Context, parameter: click.Parameter, value: str) -> str:
    if value == "-":
        raise click.BadParameter("a dataset is a folder and cannot go to stdout; for a folder of that name, give ./-")
    return value


dataset_argument = click.argument("dataset", type=click.Path(readable=False))
out_argument = click.argument("out", type=click.Path(readable=False), callback=_check_out)
append_option = click.option("--append", is_flag=True, help="Add to the dataset in OUT.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the dataset in OUT.")
cluster_option = click.option("--cluster", metavar="ADDRESS", help="Run on the Dask cluster whose scheduler is there.")
shard_size_option = click.option(
    "--shard-size",
    default="64MB",
    show_default=True,
    metavar="SIZE",
    callback=_parse_size,
    help="Compressed size of a shard.",
)
labels_option = click.option(
    "--labels",
    multiple=True,
    metavar="COLUMN[=A,B,...]",
    callback=_parse_labels,
    help="Take a column as labels, optionally with their ids in this order, or several columns, as in upos,deprel. "
    "Repeatable.",
)
storage_option = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_storage_options,
    help="An option for the fsspec file system of URLs, such as anon=true. Repeatable.",
)
