"""Plain text: one example to a line, split on whitespace, or whole for a tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardio.sources.content import decode_lines
from shardio.sources.formats.base import Fit, InputFormat
from shardio.sources.parts import Layout, Parser, Place, Records, group_into_runs


@dataclass(frozen=True)
class TextParser(Parser):
    """Gives the words of each line that is not blank as `token`, followed by `eos` if there is one.

    If it `keeps_lines`, it gives the line as `text` instead, with its spaces as they are.
    """

    eos: str | None
    keeps_lines: bool

    def layout(self) -> Layout:
        field = ("text", "the line") if self.keeps_lines else ("token", "the words between spaces")
        return Layout("plain text, with one example to a line", (field,))

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        lines, faults = decode_lines(data)
        end = [] if self.eos is None else [self.eos]

        def entries() -> Iterator[tuple[Any, int, Place]]:
            for index, line in enumerate(lines):
                if line.strip():
                    record = {"text": line} if self.keeps_lines else {"token": line.split() + end}
                    yield faults.get(index) or record, len(line), Place(source, index + 1)

        return group_into_runs(entries(), len(lines))


TEXT = InputFormat(
    name="text",
    family="text",
    suffixes=(),  # Files of every format are saved as .txt.
    fits=lambda content: Fit.MAYBE,
    parser=lambda content, context: TextParser(context.options.eos, context.options.keeps_lines),
    example="a line of words with no tags",
    options=("eos",),
    reads_any_text=True,
)
