"""The list of input formats.

To add a format, subclass `InputFormat` or `LineFormat` (formats/base.py) in a new module of formats/, and list it here.
The classes are named and not imported, so that `shardio --help` loads no parser.
"""

from typing import Literal, get_args

FormatName = Literal["jsonl", "json", "conll", "conllu", "text", "parquet", "arrow"]
FORMAT_NAMES: tuple[FormatName, ...] = get_args(FormatName)

# A file is read as the first of these that fits it, so a special case stands before the more general one.
FORMAT_CLASSES: dict[FormatName, str] = {
    "parquet": "shardio.sources.formats.tables:ParquetFormat",
    "arrow": "shardio.sources.formats.tables:ArrowFormat",
    "jsonl": "shardio.sources.formats.json:JsonLinesFormat",
    "json": "shardio.sources.formats.json:JsonFormat",
    "conllu": "shardio.sources.formats.conllu:ConlluFormat",
    "conll": "shardio.sources.formats.conll:ConllFormat",
    "text": "shardio.sources.formats.text:TextFormat",
}
