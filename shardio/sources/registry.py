"""The list of input formats.

To add a format, define an `InputFormat` (formats/base.py) in a new module of formats/, and list it here.
The entries are named and not imported, so that `shardio --help` loads no parser.
"""

from typing import Literal, get_args

FormatName = Literal["jsonl", "json", "conll", "conllu", "conll2012", "csv", "tagged", "text", "parquet", "arrow"]
FORMAT_NAMES: tuple[FormatName, ...] = get_args(FormatName)

# The first of these that is certain of a file reads it, so a special case stands before the more general one.
FORMAT_ENTRIES: dict[FormatName, str] = {
    "parquet": "shardio.sources.formats.arrow:PARQUET",
    "arrow": "shardio.sources.formats.arrow:ARROW",
    "jsonl": "shardio.sources.formats.json:JSON_LINES",
    "json": "shardio.sources.formats.json:JSON",
    "conllu": "shardio.sources.formats.conllu:CONLLU",
    "conll2012": "shardio.sources.formats.conll2012:CONLL_2012",
    "csv": "shardio.sources.formats.csv:CSV",
    "conll": "shardio.sources.formats.conll:CONLL",
    "tagged": "shardio.sources.formats.tagged:TAGGED",
    "text": "shardio.sources.formats.text:TEXT",
}
