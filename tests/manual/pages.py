"""Runs the examples of a page as its reader would: in order, in a folder that looks like a clone."""

import gzip
import json
import os
import re
import shlex
import struct
import subprocess
import sys
from pathlib import Path
from textwrap import indent

import zstandard

from tests.support import ROOT, cli, sentences

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block like this needs a server, an extra, a model or some seconds, so only the integration tests run it.
HEAVY = re.compile(r"://|tokenize\(|torchrun|tools\.train_|import datasets|tokenizer[ =]")
# Every block of these pages builds on a model or a tokenizer.
HEAVY_PAGES = ("entities.md", "language-models.md")
# These make an environment, run the tests themselves or take timings. Every other line of every block is run.
SET_UP = re.compile(r"(python3 -m venv|pip|make|dask|\S* ?pytest|python -m benchmarks\S*)( |$)")
RECIPES = [path.read_text() for path in (ROOT / "tools" / "recipes").glob("*.py")]


def blocks(page):
    """Returns the language and the code of each fenced block."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples(page):
    """Returns the blocks that run here. One that quotes a recipe runs within that script, in tests/distributed."""
    return [
        (language, code)
        for language, code in blocks(page)
        if language != "text" and not any(code in script or indent(code, "    ") in script for script in RECIPES)
    ]


def run(page, chosen, environment=None):
    """Runs some blocks of a page, and returns the names that they have defined."""
    names = {"__name__": "__main__"}
    for language, code in chosen:
        for scheme, host in re.findall(r"(\w+)://([\w.-]*)", code):  # s3 goes to the server in the environment
            assert scheme in ("s3", "file", "memory") or host == "127.0.0.1", f"no local server stands in for {host}"
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            for line in code.splitlines():
                if not SET_UP.match(line):
                    shell(line, environment or {})
    return names


def shell(line, environment):
    if line.startswith("shardio ") and not re.search(r"[|&;<>$]", re.sub(r"'.*?'", "", line)):
        result = cli(*shlex.split(line, comments=True)[1:])  # in this process, which is quicker
        assert result.exit_code == 0, (line, result.stderr)
    else:
        env = os.environ | environment | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(["bash", "-c", line], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0 and not re.search("Error|ShardWarning", done.stderr), (line, done.stderr)


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def own_files():
    """Returns, by name, the files that the pages expect a reader to have."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    records = sentences(40)
    rows = [list(enumerate(zip(record["token"], record["tag"], strict=True), 1)) for record in records]
    conll = "\n".join("".join(f"{word}\t{tag}\n" for _, (word, tag) in row) for row in rows)
    conllu = "\n".join(
        "".join(f"{n}\t{word}\t{word}\t{tag}\tNN\t_\t0\troot\t_\t_\n" for n, (word, tag) in row) for row in rows
    )
    text = "".join(" ".join(record["token"]) + "\n" for record in records)
    jsonl = json_lines(records)
    pq.write_table(pa.Table.from_pylist(records), parquet := pa.BufferOutputStream())
    entities = "\n".join(
        "".join(f"{word}\t{'B-thing' if tag == 'NOUN' else 'O'}\n" for _, (word, tag) in row) for row in rows
    )
    lines = text.splitlines()
    chats = [[{"role": "user", "content": line[:40]}, {"role": "assistant", "content": line[:20]}] for line in lines]
    documents = np.array([7, 8, 50256, 9, 50256], "<u2").tobytes()
    return {
        **dict.fromkeys(["wnut17-train.conll", "wnut17-dev.conll"], entities.encode()),
        "articles.jsonl": json_lines({"text": line} for line in lines),
        "code.jsonl": json_lines({"text": f"print({line!r})\n" * 3} for line in lines[:8]),
        "chats.jsonl": json_lines({"messages": chat} for chat in chats),
        **dict.fromkeys(["train.bin", "corpus.bin"], documents),
        "corpus.idx": b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2),
        **{path.name: path.read_bytes() for path in (ROOT / "tests/sources/inputs/parallel-seq").iterdir()},
        "news.de": b"Guten Tag\n",
        "news.en": b"Hello\n",
        "train.conll": conll.encode(),
        "en_ewt-ud-train.conllu": conllu.encode(),
        "parts/a/0.jsonl.zst": zstandard.compress(jsonl),
        "raw/0.jsonl.gz": gzip.compress(jsonl),
        "extra.json": json.dumps(records).encode(),
        "train.parquet": parquet.getvalue().to_pybytes(),
        **{f"ptb.{part}.txt": text.encode() for part in ("train", "valid", "test")},
    }
