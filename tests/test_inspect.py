"""`shardio inspect`: the summary as JSON, and the report for people."""

import json
import re
import shutil
from collections import Counter

import pytest
from click.testing import CliRunner
from rich.cells import cell_len

from shardio.cli.main import main
from tests.storage.test_tokenizer_record import BERT, GPT, write_ids
from tests.support import cat, cli, files, write, write_jsonl


def inspected(*args):
    return json.loads(cli("inspect", *args, "--json").stdout)


def tally(counts):
    return {entry["value"]: entry["count"] for entry in counts["commonest"]}


def test_inspect_needs_only_the_index(shards, records, tmp_path):
    summary = json.loads(cli("inspect", shards, "--json", "--batch-size", 24).stdout)
    lengths = [len(record["token"]) for record in records]
    assert (summary["examples"], summary["tokens"]) == (1000, sum(lengths))
    assert summary["bytes"] == sum(map(len, files(shards).values()))
    for key in ("examples", "tokens"):
        assert sum(shard[key] for shard in summary["shards"]) == summary[key]
    assert [shard["bytes"] for shard in summary["shards"]] == [p.stat().st_size for p in sorted(shards.glob("*.shard"))]
    assert sum(c["bytes"] for c in summary["columns"].values()) == sum(s["bytes"] for s in summary["shards"])
    assert summary["columns"]["token"]["vocab_size"] == 2 + len({word for r in records for word in r["token"]})
    assert summary["columns"]["tag"]["vocab_size"] == 5 and summary["columns"]["tag_idx"]["vocab_size"] is None
    bins = summary["lengths"]["histogram"]
    assert [b["examples"] for b in bins] == [sum(b["from"] <= n <= b["to"] for n in lengths) for b in bins]
    assert sum(b["examples"] for b in bins) == 1000 and summary["lengths"]["max"] == max(lengths)

    bare = shutil.copytree(shards, tmp_path / "bare", ignore=shutil.ignore_patterns("*.shard"))
    assert inspected(bare, "--batch-size", 24) == summary | {"path": str(bare)}
    for dictionary in bare.glob("*.dict"):
        dictionary.unlink()
    found = inspected(bare, "--batch-size", 24)
    assert [why.endswith(".dict is missing") for why in found["uncounted"].values()] == [True, True]
    assert found == summary | {"path": str(bare), "counts": {}, "uncounted": found["uncounted"]}
    assert ".dict" in cli("inspect", bare).stdout and cli("inspect", bare, "--scan").exit_code == 1


def test_inspect_reports_in_80_columns(shards):
    shown = cli("inspect", shards, "--batch-size", 24).stdout
    assert all(text in shown for text in ("1,000 examples", "tag_idx", "Lengths of token", "with buckets", "%"))
    assert max(map(len, shown.splitlines()[1:])) <= 80 and "\x1b" not in shown


@pytest.mark.parametrize("line", ["{}", '{"id": 1}', '{"token": []}'])
def test_inspect_copes_with_data_that_has_no_tokens(tmp_path, line):
    assert cli("write", "-", tmp_path / "out", "--format", "jsonl", input=line + "\n").exit_code == 0
    assert "1 example, 0 tokens" in cli("inspect", tmp_path / "out", "--batch-size", 2).stdout
    assert "Example 0" in cli("inspect", tmp_path / "out", "--scan", "--samples", 3).stdout
    assert cat(tmp_path / "out") == [json.loads(line)]


def test_tags_and_the_commonest_words_are_counted_after_an_append(tmp_path, records):
    more = [{"token": ["late"] * 5000, "tag": ["NEW"] * 5000}]
    out = write(write(tmp_path / "out", records), more, append=True)
    counts = inspected(out)["counts"]
    words, tags = (Counter(item for r in records + more for item in r[name]) for name in ("token", "tag"))
    assert list(counts) == ["token", "tag"] and tally(counts["tag"]) == tags
    assert (counts["token"]["total"], counts["token"]["distinct"]) == (words.total(), len(words))
    assert list(tally(counts["token"]).values()) == [count for _, count in words.most_common(20)]
    assert tally(counts["token"]).items() <= words.items()
    assert f"NEW 5,000 {5000 / tags.total():.1%}" in " ".join(cli("inspect", out).stdout.split())


def test_labels_that_no_dictionary_counts_need_a_scan(tmp_path):
    rows = [
        {"token_idx": [7, 7, 9], "tag_idx": [1, 1, 2], "ner_tags": [0, 0, 2], "label": 1, "labels": "pos", "id": 1},
        {"token_idx": [7], "tag_idx": [1], "ner_tags": [0], "label": None, "labels": "neg", "id": 2},
        {"token_idx": [8], "tag_idx": [2], "ner_tags": [0]},
    ]
    source, out = write_jsonl(tmp_path / "in.jsonl", rows * 2000), tmp_path / "out"
    assert cli("write", source, out, "--labels", "ner_tags=O,B,I").exit_code == 0
    expected = {
        "token_idx": {7: 6000, 8: 2000, 9: 2000},
        "tag_idx": {1: 6000, 2: 4000},
        "ner_tags": {"O": 8000, "I": 2000},
        "label": {1: 2000},
        "labels": {"pos": 2000, "neg": 2000},
    }
    plain = inspected(out)
    assert plain["uncounted"] == dict.fromkeys(expected.keys() - {"ner_tags"}, "needs --scan")
    assert tally(plain["counts"]["ner_tags"]) == expected["ner_tags"]
    scanned = inspected(out, "--scan")
    assert {name: tally(counts) for name, counts in scanned["counts"].items()} == expected
    assert scanned["uncounted"] == {}


def test_a_large_dictionary_needs_a_scan(tmp_path):
    words = [f"{number:01000}" for number in range(2200)]
    out = write(tmp_path / "out", [{"token": [word] * 3, "tag": ["X"] * 3} for word in [*words, words[5]]])
    plain = inspected(out)
    assert list(plain["counts"]) == ["tag"] and plain["uncounted"] == {"token": "needs --scan"}
    assert inspected(out, "--scan")["counts"]["token"]["commonest"][0] == {"value": words[5], "count": 6}


def test_samples_run_from_first_to_last(shards, records):
    assert inspected(shards, "--samples", 4)["samples"] == [
        {"position": at, "record": records[at]} for at in (0, 333, 666, 999)
    ]
    assert [sample["record"] for sample in inspected(shards, "--samples", 5000)["samples"]] == records


def test_a_scan_compares_batch_sizes_and_budgets(shards):
    table = inspected(shards, "--scan")["batch_table"]
    asked = [("--batch-size", size) for size in (8, 32, 128)] + [("--max-tokens", size) for size in (128, 512, 2048)]
    assert table == [inspected(shards, *option)["batches"] for option in asked]
    shown = cli("inspect", shards, "--scan", "--max-tokens", 512).stdout
    assert shown.count("\n512 tokens") == shown.count("\n32 examples") == 1


def test_a_dataset_of_no_examples(tmp_path):
    result = cli("inspect", write(tmp_path / "out", []), "--scan", "--samples", 3)
    assert result.exit_code == 0 and "0 examples" in result.stdout


@pytest.mark.parametrize("charset", ["utf-8", "latin-1", "ascii"])
def test_any_word_is_shown_safely(tmp_path, charset):
    words = ["[/b]", "\x1b[2J", "a\nb", "", " ", "\u202e", "中文", "宽" * 500, "x" * 100_000, "e" + "\u0301" * 5000]
    out = write(tmp_path / "out", [{"token": words, "tag": words, "名\x07": {"deep": words}}])
    result = CliRunner(charset=charset).invoke(main, ["inspect", str(out), "--scan", "--samples", "1"])
    lines = result.stdout.split("\n")[1:]
    assert result.exit_code == 0 and all(map(str.isprintable, lines))
    assert max(map(cell_len, lines)) <= 80 and len("\n".join(lines)) < 5000
    chinese = "中文" if charset == "utf-8" else "\\u4e2d\\u6587"
    assert all(word in result.stdout for word in ("[/b]", "\\x1b[2J", "a\\nb", '""', '" "', "xxx...", chinese))
    assert set(tally(inspected(out)["counts"]["token"])) == set(words)


def test_samples_wrap_with_the_names_of_int_labels_under_their_tokens(tmp_path):
    tokens = [f"word{number}" + "宽" * (number % 20) for number in range(150)]
    text = " ".join(f"text{number}" for number in range(100))
    row = {"token": tokens, "ner_tags": [1, 0, -100] * 50, "label": 1, "text": text}
    out = write(tmp_path / "out", [row], labels={"ner_tags": ["O", "B-LONG-NAME"], "label": ["no", "yes"]})
    assert inspected(out, "--samples", 1)["samples"][0]["record"] == row
    shown = cli("inspect", out, "--samples", 1).stdout.partition("Example 0")[2]
    lines = shown.splitlines()

    def words_and_offsets(name):
        found = (word for line in lines if line.startswith(name) for word in list(re.finditer(r"\S+", line))[1:])
        return zip(*((word[0], cell_len(word.string[: word.start()])) for word in found), strict=True)

    (words, word_offsets), (tags, tag_offsets) = words_and_offsets("token"), words_and_offsets("ner_tags")
    assert list(words) == tokens and tags == ("B-LONG-NAME", "O", "-100") * 50 and word_offsets == tag_offsets
    assert max(map(cell_len, lines)) <= 80 and f'label "yes" text "{text}"' in " ".join(shown.split())


def test_classes_are_counted_and_compared(tmp_path):
    train = write(tmp_path / "train", [{"token": ["a"], "intent": "play"}], labels=["intent"])
    rows = [{"token": ["a"], "intent": intent} for intent in ("play", "stop", "stop", "play", None)]
    classes, strings = write(tmp_path / "classes", rows, labels=["intent"]), write(tmp_path / "strings", rows)
    found, scanned = inspected(classes, "--vocab", train), inspected(strings, "--vocab", train, "--scan")
    assert tally(found["counts"]["intent"]) == {"play": 2, "stop": 2}
    assert (found["format_version"], scanned["format_version"], found["tokenizer"]) == (2, 1, None)
    for summary in (found, scanned):
        assert summary["unknown"]["intent"] == {"distinct": 1, "tokens": 2, "share": 0.5}
        assert summary["unknown_labels"] == {"intent": ["stop"]}
    shown = cli("inspect", classes, "--vocab", train).stdout
    assert "format version 2" in shown and "Unknown labels of intent: 'stop'" in shown


def test_the_tokenizer_is_shown_and_the_ids_of_two_are_not_compared(tmp_path):
    gpt, bert = write_ids(tmp_path / "a", GPT), write_ids(tmp_path / "b", BERT)
    found = inspected(gpt, "--scan", "--vocab", gpt)
    assert (found["tokenizer"], found["overlap"]) == ({"name": "gpt", "digest": "aa"}, 1)
    assert "Tokenizer gpt, digest aa" in cli("inspect", gpt).stdout
    result = cli("inspect", gpt, "--scan", "--vocab", bert)
    assert result.exit_code == 1 and "one tokenizer" in result.stderr
