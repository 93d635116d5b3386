"""Plain text: one example to a line, split on whitespace, or whole for a tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardio.sources.content import decode_lines
from shardio.sources.formats.base import Fit, InputFormat
from shardio.sources.parts import Layout, Parser, Place, Records, group_into_runs


@dataclass(frozen=True)
class TextParser(Parser):
    """Gives the words of each line that is not blank as `token`, followed by `eos` if there is one."""

    eos: str | None

    def layout(self) -> Layout:
        return Layout("plain text, with one example to a line", (("token", "the words between spaces"),))

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        lines, faults = decode_lines(data)
        end = [] if self.eos is None else [self.eos]
        entries = (
            (faults.get(index) or {"token": words + end}, len(line), Place(source, index + 1))
            for index, line in enumerate(lines)
            if (words := line.split())
        )
        return group_into_runs(entries, len(lines))


@dataclass(frozen=True)
class LineParser(Parser):
    """Gives each line that is not blank as `text`, with its spaces as they are."""

    def layout(self) -> Layout:
        return Layout("plain text, with one example to a line", (("text", "the line"),))

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        lines, faults = decode_lines(data)
        entries = (
            (faults.get(index) or {"text": line}, len(line), Place(source, index + 1))
            for index, line in enumerate(lines)
            if line.strip()
        )
        return group_into_runs(entries, len(lines))


TEXT = InputFormat(
    name="text",
    family="text",
    suffixes=(),  # Files of every format are saved as .txt.
    fits=lambda content: Fit.MAYBE,
    parser=lambda content, context: LineParser() if context.options.keeps_lines else TextParser(context.options.eos),
    example="a line of words with no tags",
    options=("eos",),
    reads_any_text=True,
)
