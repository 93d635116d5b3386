"""Plain text: one example to a line, split on whitespace."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardio.sources.content import Content, decode_lines
from shardio.sources.formats.base import Fit, LineFormat, ReadContext
from shardio.sources.parts import Parser, Place, Records, group_into_runs


class TextFormat(LineFormat):
    """The format of whatever fits no other."""

    name = family = "text"
    title = "plain text"
    suffixes = ()  # Files of every format are saved as .txt.
    reads_any_text = True

    def fits(self, content: Content) -> Fit:
        return Fit.MAYBE

    def parser(self, content: Content, context: ReadContext) -> Parser:
        return TextParser(context.options.eos)


@dataclass(frozen=True)
class TextParser(Parser):
    """Gives the words of each line that is not blank as `token`, followed by `eos` if there is one."""

    eos: str | None

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        lines, faults = decode_lines(data)
        end = [] if self.eos is None else [self.eos]
        entries = (
            (faults.get(index) or {"token": words + end}, len(line), Place(source, index + 1))
            for index, line in enumerate(lines)
            if (words := line.split())
        )
        return group_into_runs(entries, len(lines))
