"""Progress and notices, on stderr."""

from collections.abc import Iterable
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn, track

from shardio.cli.wording import count, printable
from shardio.sources.parts import Place
from shardio.write import Observer

MOST_NOTICES = 1000
T = TypeVar("T")


def tracked(steps: Iterable[T], total: int, title: str) -> Iterable[T]:
    """The steps, with a bar if stderr is a terminal."""
    console = Console(stderr=True)
    return track(steps, title, total, console=console, transient=True) if console.is_terminal else steps


class WriteProgress(Observer):
    """Draws only on a terminal, and only when told: a drawing thread would not be safe to fork workers from."""

    def __init__(self, total_bytes: int | None) -> None:
        self.examples = self.skips = self._combined = 0
        self._demoted: set[str] = set()
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[examples]:,} examples"),
            TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._parsing = self._bar.add_task("Reading", total=total_bytes, visible=total_bytes != 0, examples=0)
        self._writing: TaskID | None = None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def expect(self, total_bytes: int | None) -> None:
        self._bar.update(self._parsing, total=total_bytes)

    def left_out(self, why: str) -> None:
        self._say(f"Left out: {why}")

    def note(self, text: str) -> None:
        self._say(f"Note: {text}")

    def risk(self, text: str) -> None:
        self._say(f"Warning: {text}")

    def parsed(self, size: int, examples: int) -> None:
        self.examples += examples
        self._bar.update(self._parsing, advance=size, examples=self.examples, refresh=True)

    def skipped(self, place: Place, reason: str) -> None:
        self.skips += 1
        if self.skips <= MOST_NOTICES:
            self._say(f"skipped {place}: {reason}")

    def resumed(self, parts: int, examples: int) -> None:
        self._say(f"Resumed: an earlier run had staged {count(parts, 'part')} ({count(examples, 'example')})")

    def demoted(self, column: str, why: str) -> None:
        if column not in self._demoted:
            self._demoted.add(column)
            self._say(f"Note: field {column!r} {why}")

    def already_committed(self) -> None:
        self._say("An earlier run had committed this write, so only its clean-up was left to do")

    def combined(self, examples: int) -> None:
        if self._writing is None:
            self._writing = self._bar.add_task("Writing", total=self.examples or None, examples=0)
        self._combined += examples
        self._bar.update(self._writing, advance=examples, examples=self._combined, refresh=True)

    def _say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)
