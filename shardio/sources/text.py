"""Plain text: one example to a line, split on whitespace."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from shardio.sources.encoding import text_lines
from shardio.sources.parts import Place, Records, group_into_runs


@dataclass(frozen=True)
class Text:
    eos: str | None
    record_end: ClassVar = re.compile(b"\n")

    def parse(self, data: bytes, source: str) -> Iterator[Records]:
        lines, faults = text_lines(data)
        end = [] if self.eos is None else [self.eos]
        entries = (
            (faults.get(index) or {"token": words + end}, len(line), Place(source, index + 1))
            for index, line in enumerate(lines)
            if (words := line.split())
        )
        return group_into_runs(entries, len(lines))
