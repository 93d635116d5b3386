"""How a write tells its caller what it is doing."""

import warnings

from shardio.errors import ShardWarning
from shardio.sources.parts import Place


class Observer:
    """Hears how a write is going. This one minds only risks."""

    def expect(self, total_bytes: int | None) -> None:
        """The size of the input, if it is known."""

    def left_out(self, why: str) -> None:
        """A file is not read."""

    def note(self, text: str) -> None:
        """A choice in how a file is read."""

    def parsed(self, size: int, examples: int) -> None:
        """One more part is staged, or one more dataset to merge is open."""

    def skipped(self, place: Place, reason: str) -> None:
        """A bad record was left out."""

    def resumed(self, parts: int, examples: int) -> None:
        """So much of what was parsed had been staged by an earlier run, and was found whole."""

    def demoted(self, column: str, why: str) -> None:
        """A column gets no typed array, or no dictionary. One column may be reported more than once."""

    def combined(self, examples: int) -> None:
        """More examples have reached their shards."""

    def risk(self, text: str) -> None:
        """The write goes on without one of its guarantees."""
        warnings.warn(text, ShardWarning, stacklevel=2)

    def already_committed(self) -> None:
        """An earlier run of this write was stopped after its commit, so only its clean-up was left."""
