"""One small corpus in every format, and ways to convert it."""

import csv
import io
import json
import tempfile
from pathlib import Path

from shardio import ShardReader
from tests.support import cli, notices

RECORDS = [
    {"token": ["Café", "is", "open", "."], "tag": ["B-LOC", "O", "O", "O"]},
    {"token": ["#go", "Zoë", "#"], "tag": ["O", "B-PER", "O"]},
    {"token": ['"', "{", "\\", "],"], "tag": ["O", "O", "O", "O"]},
]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def array(records, indent=2):
    return json.dumps(records, ensure_ascii=False, indent=indent) + "\n"


def pretty(records):
    return "".join(map(array, records))


def conll(records, row="{1}\t{2}"):
    """`row` is filled with a token's number, the token and its tag."""
    return "".join(
        "".join(row.format(n, *pair) + "\n" for n, pair in enumerate(zip(r["token"], r["tag"], strict=True), 1)) + "\n"
        for r in records
    )


def conll2003(records):
    return "-DOCSTART- -X- -X- O\n\n" + conll(records, "{1} NN I-NP {2}")


def conllu(records):
    return "".join("# sent_id = 1\n" + conll([r], "{0}\t{1}\t_\t{2}\tX\t_\t0\troot\t_\t_") for r in records)


def text(records):
    return "".join(" ".join(record["token"]) + "\n" for record in records)


def tagged(records, separator="/"):
    return "".join(" ".join(map(separator.join, zip(r["token"], r["tag"], strict=True))) + "\n" for r in records)


def table(rows, **options):
    """The rows as a CSV writer saves them."""
    csv.writer(file := io.StringIO(), lineterminator="\n", **options).writerows(rows)
    return file.getvalue()


def token_rows(records):
    return [[n, *pair] for n, r in enumerate(records) for pair in zip(r["token"], r["tag"], strict=True)]


def token_table(records):
    return table([["sentence_id", "word", "tag"], *token_rows(records)])


def list_table(records):
    return table([["token", "tag"], *([r["token"], r["tag"]] for r in records)])


FORMS = [jsonl, array, pretty, conll, conll2003, conllu, text, tagged, token_table, list_table]


def expected(form, records=RECORDS):
    return [{"token": record["token"]} for record in records] if form is text else records


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def attempt(*args, input=None):
    """The result of `shardio write`, and the records written or None."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        result = cli("write", *args, out, input=input)
        assert out.exists() == (result.exit_code == 0)
        return result, list(ShardReader(out)) if out.exists() else None


def converted(*args, input=None):
    """The records of a write that must succeed."""
    result, records = attempt(*args, input=input)
    assert result.exit_code == 0, result.stderr
    return records


def noticed(*args, input=None):
    """The records of a write that must succeed, and its notices as one text."""
    result, records = attempt(*args, input=input)
    assert result.exit_code == 0, result.stderr
    return records, "\n".join(notices(result.stderr))


def refusal(*args, input=None):
    """The message of a write that must fail."""
    result, records = attempt(*args, input=input)
    assert result.exit_code == 1, (result.stderr, records)
    return result.stderr
