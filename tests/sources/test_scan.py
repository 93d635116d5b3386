"""Scanning JSON lines into columns gives the same dataset, and the same errors, as parsing each line."""

import json
import random

import pytest

from shardio import InputError, ShardReader, write_shards
from shardio.kernels import IS_COMPILED
from shardio.sources.formats import json as json_format
from shardio.write import stage
from tests.sources.support import save
from tests.support import cli
from tools.fuzz_json_lines import INTS, WORDS, damage

STYLES = [{"separators": (",", ":"), "ensure_ascii": False}, {}]
SELECTIONS = [{}, {"fields": ["late", "id", "token"]}, {"rename": {"token": "word", "id": "token_id"}}]
pytestmark = pytest.mark.filterwarnings("ignore:field .* mixes")
needs_kernel = pytest.mark.skipif(not IS_COMPILED, reason="the kernel is not built, or SHARDIO_KERNEL is off")


def record(rng, number):
    """Keys come in any order, and may be missing or null. One field begins late, and one changes its type."""
    size = rng.randint(0, 4)
    fields = {
        "token": rng.choices(WORDS, k=size),
        "tag_idx": rng.choices(INTS, k=size),
        "id": rng.choice([1, 2.5, "a,b", {"k": [1]}]),
        "score": number if number < 1000 else number / 2,
    }
    if number > 5:
        fields["late"] = [f"word {rng.randrange(500)}"]
    names = rng.sample(list(fields), len(fields) - rng.randint(0, 1))
    return {name: fields[name] if rng.random() < 0.9 else None for name in names}


def lines(style, end="\n"):
    """More than a MiB of them, since a smaller file is bundled with its neighbours and is not scanned."""
    rng = random.Random(0)
    texts = [(json.dumps(record(rng, number), **style) + end).encode() for number in range(12_000)]
    assert sum(map(len, texts)) > 1 << 20
    return texts


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("style", STYLES)
def test_the_dataset_is_the_same_without_scanning(tmp_path, monkeypatch, style, selection):
    texts = lines(style)
    texts[1500:1500] = [b"\n", b'{"tag_idx": [1.5], "more": true}\n']
    texts[2000:2000] = [b'{"id": 1, "id": 2}\n']
    source = save(tmp_path / "in.jsonl", b"".join(texts))
    write_shards(source, tmp_path / "scanned", shard_size="4KB", **selection)
    monkeypatch.setattr(stage, "IS_COMPILED", False)
    write_shards(source, tmp_path / "parsed", shard_size="4KB", **selection)
    assert files(tmp_path / "scanned") == files(tmp_path / "parsed")

    records = [json.loads(text) for text in texts if text.strip()]
    kept, rename = selection.get("fields"), selection.get("rename", {})
    wanted = [{rename.get(name, name): row[name] for name in row if not kept or name in kept} for row in records]
    assert list(ShardReader(tmp_path / "scanned")) == wanted


@pytest.mark.parametrize("options", [[], ["--fields", "token,late"], ["--rename", "id=late"]])
def test_the_same_lines_are_skipped_without_scanning(tmp_path, monkeypatch, options):
    """A fault counts also in a field that is left out."""
    rng, texts = random.Random(1), lines({})
    for at in range(300, len(texts), 300):
        texts[at] = damage(rng, texts[at])
    source = save(tmp_path / "in.jsonl", b"".join(texts))
    scanned = cli("write", source, tmp_path / "scanned", "--skip-bad", *options)
    monkeypatch.setattr(stage, "IS_COMPILED", False)
    parsed = cli("write", source, tmp_path / "parsed", "--skip-bad", *options)
    assert scanned.stderr.count("skipped") > 10
    assert scanned.stderr == parsed.stderr
    assert files(tmp_path / "scanned") == files(tmp_path / "parsed")


@needs_kernel
@pytest.mark.parametrize("selection", SELECTIONS)
def test_only_the_run_of_an_odd_line_is_parsed_line_by_line(tmp_path, monkeypatch, selection):
    texts = lines({}, "\r\n")
    texts[1000] = b'{"id": 1, "id": 2}\r\n'
    parsed, parse_lines = [], json_format._parse_lines
    monkeypatch.setattr(json_format, "_parse_lines", lambda text: parsed.append(text) or parse_lines(text))
    write_shards(save(tmp_path / "in.jsonl", b"".join(texts)), tmp_path / "out", workers=1, **selection)
    if selection:  # The first run is searched for the fields that were named.
        assert parsed.pop(0).startswith(texts[0])
    assert [texts[1000] in text for text in parsed] == [True]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ('{"token":["a","b"],"tag_idx":[1]}', "has length 1"),
        ('{"token":["a"],"tag_idx":[01]}', "broken JSON"),
        ('{"token":["a"],"tag_idx":["1"]}', "is a list of strings"),
    ],
)
def test_a_bad_line_among_like_ones_is_named(tmp_path, bad, reason):
    good = json.dumps({"token": ["a"] * 20, "tag_idx": [1] * 20}, separators=(",", ":"))
    (source := tmp_path / "in.jsonl").write_text("\n".join([*[good] * 1500, bad, *[good] * 7000]))
    with pytest.raises(InputError, match=f"line 1501: .*{reason}"):
        write_shards(source, tmp_path / "out")


@pytest.mark.parametrize(("first", "shape"), [('["a"]', "a list of strings"), ("7", "not a list")])
def test_a_clash_names_the_first_line_that_had_a_shape(tmp_path, first, shape):
    texts = ["{}", '{"tag": null}', "", *[f'{{"tag": {first}, "text": "{"a" * 2000}"}}'] * 600, '{"tag": [1]}']
    with pytest.raises(InputError, match=f"line 604: .* but {shape} at .*, line 4$"):
        write_shards(save(tmp_path / "in.jsonl", "\n".join(texts)), tmp_path / "out")


@pytest.mark.filterwarnings("ignore::shardio.ShardWarning")
def test_a_large_file_and_a_list_agree_on_which_records_are_bad(tmp_path):
    records = [{"token": [1, 2] if 300 <= number < 900 else ["a", "b"]} for number in range(60_000)]
    source = save(tmp_path / "in.jsonl", "\n".join(map(json.dumps, records)).encode())
    for name, given in (("file", source), ("list", records)):
        write_shards(given, tmp_path / name, skip_bad=True)
        assert len(ShardReader(tmp_path / name)) == 59_400
