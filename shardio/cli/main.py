"""The shardio command. Each command imports what it needs, so that --help answers at once."""

import os
import sys
from typing import Any

import click

from shardio import __version__
from shardio.cli import cat, inspect, merge, verify, write
from shardio.cli.wording import printable
from shardio.errors import ShardError
from shardio.storage.urls import redact


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Exit with 1 and one message for bad data or I/O. Click exits with 2 for bad usage."""
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except click.UsageError as error:  # click quotes the arguments that it did not expect
            if (safe := redact(error.format_message())) != error.format_message():
                raise click.UsageError(safe, error.ctx) from None
            raise
        except ShardError as error:
            raise click.ClickException(printable(str(error))) from error
        except OSError as error:  # all other I/O is reported as a ShardError, so this is stdout's
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
            if isinstance(error, BrokenPipeError):  # as in `shardio cat out | head`
                return None
            raise click.ClickException(f"cannot write the output: {error.strerror or error}") from error
        return result


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="shardio")
def main() -> None:
    """Store token/tag sequences as compressed shards, for fast training with PyTorch."""


for command in (write.write, inspect.inspect, verify.verify, cat.cat, merge.merge):
    main.add_command(command)
