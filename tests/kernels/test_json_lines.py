"""The compiled JSON scanner gives the same columns and dictionaries as parsing each line, or leaves the lines alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardio import kernels
from tools.fuzz_json_lines import compare, run_case

pytestmark = pytest.mark.skipif(not kernels.IS_COMPILED, reason="the kernel is not built, or SHARDIO_KERNEL is off")

LINE = b'{"w": ["a", "long \\"word\\" \\u00e9", "\xc3\xa9"], "n":[0,-12,123456789],"x":{"k":[1.5,"]"]},"y":null}\r\n'


def test_valid_lines_are_all_accepted_and_equal_the_reference():
    for seed in range(300):
        assert all(run_case(seed, damaged_share=0))


def test_damaged_lines_equal_the_reference_or_are_not_accepted():
    accepted = [run for seed in range(500) for run in run_case(seed, damaged_share=1)]
    assert 0.05 < np.mean(accepted) < 0.5


def test_every_cut_of_a_line():
    accepted = compare([LINE + LINE[:size] for size in range(1, len(LINE) + 1)])
    assert accepted == [False] * (len(LINE) - 3) + [True] * 3


@pytest.mark.parametrize("byte", b'\0\n\t "\\,:[]{}-.0e\xb0\xff')
def test_a_byte_in_every_place_of_a_line(byte):
    for at in range(len(LINE)):
        assert compare([LINE[:at] + bytes([byte]) + LINE[at + skip :] for skip in (0, 1)] + [LINE])[-1]


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ('["a", ""]', "strings"),
        ("[ 0, -0, 9999999, 10000000, 2147483647, -2147483648 ]", "ints"),
        *[(text, "other") for text in ("[2147483648]", "[-2147483649]", "[1.0]", "[1e2]", '[1, "a"]', '["a", null]')],
        *[(text, "other") for text in ("[]", "null", "7", '"a"', "[true]", "[[1]]", "[NaN]", f"[{'9' * 30}]")],
    ],
)
def test_which_values_the_kernel_converts_itself(value, kind):
    line = f'{{"field": {value}}}'.encode()
    assert [field[1] for field in kernels.JsonLinesScanner().scan(line)] == [kind]
    assert compare([line]) == [True]


@pytest.mark.parametrize(
    "line",
    [
        b'{"w": ["a"], "w": ["b"]}',
        b'{"w": ["a"], "\\u0077": ["b"]}',
        b'{"w": ["\\ud800"]}',
        b'{"w": ["new", 1e999]}',
        b'\xef\xbb\xbf{"w": ["a"]}',
        b'[{"w": ["a"]}]',
        b'{"w": ' + b"[" * 1_000_000 + b"]" * 1_000_000 + b"}",
        json.dumps({f"key {number}": [number] for number in range(5000)}).encode(),
    ],
    ids=lambda line: repr(line[:30]),
)
def test_an_odd_line_costs_only_its_own_run(line):
    assert compare([LINE, LINE + line, LINE]) == [True, False, True]


def test_a_string_is_returned_once_and_keeps_its_number():
    words = [f"{number}{'x' * (number % 20)}" for number in range(50_000)]
    scanner = kernels.JsonLinesScanner()
    for order, new in [(np.arange(len(words)), words), (np.arange(len(words))[::-1], [])]:
        ((*_, strings, _, items),) = scanner.scan(json.dumps({"w": [words[at] for at in order]}).encode())
        assert json.loads(strings) == new
        assert np.array_equal(np.frombuffer(items, np.int32), order)


def test_strings_whose_hashes_collide_are_coded_rightly():
    """These words of six letters all begin their search in one of the first slots of the kernel's table."""
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (1_000_000, 8), np.uint8)
    letters[:, 6:] = 0, 7
    hashes = letters.view("<u8").ravel() * np.uint64(0x9E3779B97F4A7C15)
    words = list({bytes(row[:6]).decode(): None for row in letters[hashes < 2**53]})
    line = json.dumps({"w": words * 2}).encode()
    ((*_, strings, _, _),) = kernels.JsonLinesScanner().scan(line)
    assert len(json.loads(strings)) > len(words)  # The table gave up on some, rather than search on.
    assert compare([line, line]) == [True, True]


def test_a_scanner_refuses_a_second_thread_while_it_runs_without_the_gil():
    scanner, lines = kernels.JsonLinesScanner(), LINE * 50_000
    with ThreadPoolExecutor(2) as threads, pytest.raises(RuntimeError, match="two threads"):
        list(threads.map(scanner.scan, [lines] * 50))


def test_the_lines_must_be_bytes():
    with pytest.raises(TypeError):
        kernels.JsonLinesScanner().scan("{}")
