"""Records, datasets and commands that many tests need."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from shardio import ShardWriter
from shardio.cli.main import main

ROOT = Path(__file__).parent.parent
TAGS = ["NOUN", "VERB", "ADJ", "DET", "PUNCT"]


def sentence(number, length):
    """A record whose every value tells which record it is, and where in it."""
    words = [(number * 7 + place * place) % 211 for place in range(length)]
    return {
        "token": [f"w{word}" for word in words],
        "token_idx": [number * 1000 + place + 1 for place in range(length)],
        "tag": [TAGS[word % 5] for word in words],
        "tag_idx": [word % 5 + 1 for word in words],
    }


def english_lengths(count, seed=0):
    """Sentence lengths like those of English web text: mean 16, with a long tail."""
    return (1 + np.random.default_rng(seed).gamma(1.7, 9.3, count).astype(int)).tolist()


def sentences(count, seed=0):
    return [sentence(number, length) for number, length in enumerate(english_lengths(count, seed))]


def write(path, records, **options):
    with ShardWriter(path, **options) as writer:
        for record in records:
            writer.write(record)
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def files(folder):
    """Every file under a folder, by name."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def cli(*args, input=None):
    """Run a command in this process. A traceback fails the test."""
    return CliRunner().invoke(main, list(map(str, args)), input=input, catch_exceptions=False)


def notices(stderr):
    """The lines that a write printed, apart from its summary of how the input was read."""
    return [line for line in stderr.splitlines() if not line.startswith(("Reading ", "  "))]


def cat(path):
    result = cli("cat", path)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout_bytes.split(b"\n")[:-1]]


def python(*args, check=True, timeout=120, **options):
    """Run a fresh interpreter."""
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def corpus(name):
    """A real corpus from outside the repository, or a skip."""
    path = ROOT.parent / "shared" / "corpora" / name
    if not path.exists():
        pytest.skip(f"the corpus {name} is not in {path.parent}")
    return path
