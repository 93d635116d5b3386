"""Compares the kernel's JSON scanner with its reference, which parses each line, on random and damaged lines.

    python -m tools.fuzz_json_lines --seconds 600

Each case is made from its seed alone, so a failure can be repeated with `--seed`. Run it on a kernel that was built
with AddressSanitizer and UBSan to find faults of memory too.
"""

import argparse
import itertools
import json
import random
import time
from collections import Counter, defaultdict
from typing import Any

from shardio.format.chunk import ABSENT, Chunk
from shardio.format.infer import Coder, infer
from shardio.sources.formats.json import JsonLinesParser, UnparsedLines
from shardio.sources.scan import ColumnScanner
from shardio.write.table import MANY_COLUMNS

NAMES = ["w", "n", "id", "", "词", 'a"b', "a name of more than eight bytes"]
WORDS = ["", "a", ",", '"', "\\", '","', '\\"', "],", '],"n":[', "]}\n", "\0", "\x7f", "é", "北京", "😀", "1", "\u2028"]
WORDS += ["x" * size + end for size in (5, 6, 7, 8, 14, 15, 16, 40) for end in ("", "y", '"', "\\")]
INTS = [0, 1, -1, 2**31 - 1, -(2**31), *(sign * 1234567890 // 10**cut for sign in (1, -1) for cut in range(10))]
SCALARS = [*INTS, *WORDS, 2**31, -(2**31) - 1, 2**63 - 1, 2**64, 0.5, -0.0, 1e300, float("nan"), True, False, None]
DAMAGE = [b"", b"null", b"true", b"NaN", b"9" * 10, b"9" * 20, b"-0", b"1e999", b'"x"', b',"n":[]', b',"\\u006e":1']
DAMAGE += [b"\\ud800", b"\\u12", b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\xc0\x80", b"[" * 70, b"{}", b"[]", b"\r\n"]
DAMAGE += [bytes([byte]) for byte in b'"\\,:[]{}0-+.eE/ \t\r\n\0\x0c\x1a\xff']
SEPARATORS = [(",", ":"), (", ", ": "), (" ,\t", " : ")]
KINDS = ["strings", "strings", "ints", "ints", "other"]


def random_value(rng: random.Random, kind: str, depth: int = 0) -> Any:
    """A list of strings, a list of ints, or any other JSON value."""
    size = rng.randint(0, 5)
    if kind == "strings":  # The numbered words make the kernel's tables grow.
        return [rng.choice(WORDS) + rng.choice(["", "", str(rng.randrange(1000))]) for _ in range(size)]
    if kind == "ints":
        return rng.choices(INTS, k=size)
    if depth == 2 or rng.random() < 0.6:
        return rng.choice(SCALARS)
    items = [random_value(rng, rng.choice(KINDS), depth + 1) for _ in range(size)]
    return items if rng.random() < 0.5 else dict(zip(rng.sample(WORDS, size), items, strict=True))


def random_lines(rng: random.Random, kinds: dict[str, str]) -> bytes:
    """Valid lines, most of whose fields are of these kinds. Some lack a field, or have another order or type."""
    unevenness, is_ascii = rng.choice([0, 0.05, 0.3]), rng.random() < 0.5
    lines = []
    for _ in range(rng.choice([1, 2, 3, 8, 40])):
        names = [name for name in kinds if rng.random() >= unevenness]
        if rng.random() < unevenness:
            rng.shuffle(names)
        record = {}
        for name in names:
            kind = rng.choice(KINDS) if rng.random() < unevenness / 4 else kinds[name]
            record[name] = None if rng.random() < unevenness else random_value(rng, kind)
        text = json.dumps(record, separators=rng.choice(SEPARATORS), ensure_ascii=is_ascii)
        lines.append(rng.choice(["", "", " "]) + text + rng.choice(["\n", "\n", "\r\n"]))
    return "".join(lines).encode().removesuffix(rng.choice([b"", b"\n"]))


def damage(rng: random.Random, text: bytes) -> bytes:
    """The text with a few bytes inserted, replaced or deleted, or with its end cut off."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randint(0, len(text))
        copied = text[rng.randint(0, len(text)) :][: rng.randint(1, 20)]
        inserted = rng.choice([rng.choice(DAMAGE), rng.choice(DAMAGE), rng.randbytes(1), copied])
        text = text[:at] + inserted + text[at + rng.choice([0, 0, 0, 1, 1, 1, 2, 9, len(text)]) :]
    return text


def reference_columns(lines: UnparsedLines, coders: defaultdict[str, Coder]) -> dict[str, Chunk] | None:
    """The columns that parsing each line gives, or None unless all lines are objects."""
    records = list(lines)
    if not all(isinstance(record, dict) for record in records):
        return None
    names = dict.fromkeys(name for record in records for name in record)
    return {name: infer([record.get(name, ABSENT) for record in records], coders[name]) for name in names}


def describe(columns: dict[str, Chunk] | None, coders: dict[str, Coder]) -> str:
    """All that the stored bytes depend on. It is text, so that 1, 1.0 and True differ, and NaN equals itself."""
    described: list[Any] = [(name, list(coder.codes)) for name, coder in coders.items()]
    for name, chunk in (columns or {}).items():
        arrays = [chunk.values, chunk.lengths, chunk.missing, chunk.was_int]
        described.append((name, chunk.type, [None if array is None else array.tolist() for array in arrays]))
    return repr((columns is None, described))


def compare(texts: list[bytes]) -> list[bool]:
    """Give the texts in turn to one scanner, and compare each run with the reference. Returns which were accepted."""
    scanner = ColumnScanner(MANY_COLUMNS)
    coders: defaultdict[str, Coder] = defaultdict(Coder)
    reference_coders: defaultdict[str, Coder] = defaultdict(Coder)
    accepted = []
    for run in (run for text in texts for run in JsonLinesParser().parse(text, "text")):
        lines = run.records
        assert isinstance(lines, UnparsedLines)
        columns = scanner.scan(lines, coders.__getitem__)
        accepted.append(columns is not None)
        if columns is None:
            columns = reference_columns(lines, coders)
        found = describe(columns, coders)
        wanted = describe(reference_columns(lines, reference_coders), reference_coders)
        if found != wanted:
            raise AssertionError(f"for {bytes(lines.text)!r}\nthe kernel gives {found}\nand the reference {wanted}")
    return accepted


def run_case(seed: int, damaged_share: float) -> list[bool]:
    """Compare a few runs that have the same fields, of which about this share are damaged."""
    rng = random.Random(seed)
    kinds = {name: rng.choice(KINDS) for name in rng.sample(NAMES, rng.randint(1, 4))}
    texts = [random_lines(rng, kinds) for _ in range(rng.randint(1, 8))]
    try:
        return compare([damage(rng, text) if rng.random() < damaged_share else text for text in texts])
    except Exception as error:
        error.add_note(f"The seed is {seed}.")
        raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    runs: Counter[bool] = Counter()
    for seed in itertools.count(args.seed):
        runs.update(run_case(seed, damaged_share=0.6))
        if time.monotonic() > deadline:
            break
    print(f"No difference in {seed - args.seed + 1:,} cases of {runs.total():,} runs; {runs[True]:,} were accepted")


if __name__ == "__main__":
    main()
