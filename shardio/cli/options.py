"""Arguments that several commands take."""

import click

from shardio.errors import UsageError


def _size(ctx: click.Context, parameter: click.Parameter, value: str) -> int:
    from shardio.write.options import parse_size

    try:
        return parse_size(value)
    except UsageError as error:
        raise click.BadParameter(str(error)) from error


dataset_argument = click.argument("dataset", type=click.Path(readable=False))
shard_size_option = click.option(
    "--shard-size",
    default="64MB",
    show_default=True,
    metavar="SIZE",
    callback=_size,
    help="Compressed size of a shard.",
)
