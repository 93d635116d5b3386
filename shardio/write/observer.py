"""How a write tells its caller what it is doing."""

from shardio.sources.base import Place


class Observer:
    """Hears how a write is going. This one ignores it."""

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

    def already_committed(self) -> None:
        """An earlier run of this write was stopped after its commit, so only its clean-up was left."""
