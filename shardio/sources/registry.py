"""The list of input formats.

To add a format, define an `InputFormat` (formats/base.py) in a new module of formats/, and list it here.
The entries are named and not imported, so that `shardio --help` loads no parser.
"""

from typing import Literal, get_args

FormatName = Literal["jsonl", "json", "conll", "conllu", "text", "parquet", "arrow"]
FORMAT_NAMES: tuple[FormatName, ...] = get_args(FormatName)

# A file is read as the first of these that fits it, so a special case stands before the more general one.
FORMAT_ENTRIES: dict[FormatName, str] = {
    "parquet": "shardio.sources.formats.tables:PARQUET",
    "arrow": "shardio.sources.formats.tables:ARROW",
    "jsonl": "shardio.sources.formats.json:JSON_LINES",
    "json": "shardio.sources.formats.json:JSON",
    "conllu": "shardio.sources.formats.conllu:CONLLU",
    "conll": "shardio.sources.formats.conll:CONLL",
    "text": "shardio.sources.formats.text:TEXT",
}
