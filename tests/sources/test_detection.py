"""Files that look a little like another format."""

import json
from dataclasses import replace

import numpy as np
import pytest

from shardio.sources.detect import open_input
from shardio.sources.options import SourceOptions
from shardio.storage.listing import FileTree
from tests.sources.support import RECORDS, attempt, converted, jsonl, refusal, save
from tests.support import corpus


@pytest.mark.parametrize(
    "content",
    [
        "Made in the USA\n",
        "Made in the USA\nBorn in the USA\n",
        "A GREAT MOVIE\n",
        "A GREAT MOVIE\nA DULL FILM\n",
        "A C G T\nG G T A\n" * 150,
        "A C G T\nG G T A\nT T A C\n\n" * 100,
        "So do I\n",
        "Plan B\n",
        "Ed,\nJuly 12, it is.\n",
        "About 1,200 came.\nIt cost $5,000.\n",
        "Send an E-mail\n",
        "O gato dorme\nO sol brilha\n",
        "<s> <unk> is here </s>\n<s> the cat </s>\n",
        "<unk> <s> a </s>\n",
        "我们,今天 很 好\n你 好,世界\n",
    ],
    ids=lambda content: ascii(content[:20]),
)
def test_text_stays_text(tmp_path, content):
    records = [{"token": line.split()} for line in content.split("\n") if line]
    assert converted(save(tmp_path / "a.txt", content)) == records


def test_no_sentence_of_a_treebank_is_conll_on_its_own(tmp_path):
    file = FileTree().file(str(save(tmp_path / "a.txt", "")))
    for record in converted(corpus("ewt-train.conllu.gz"), "--fields", "token,text"):
        for line in (record["text"], " ".join(record["token"])):
            with open_input(replace(file, data=line.encode() + b"\n"), SourceOptions()) as (detected, _):
                assert detected.name == "text", line


def test_a_folder_of_sentences_is_text(tmp_path):
    lines = ["Made in the USA", "A GREAT MOVIE", "So do I", "It rained ."] * 40
    for number, line in enumerate(lines):
        save(tmp_path / f"{number}.txt", line + "\n")
    assert converted(tmp_path) == [{"token": line.split()} for line in lines]


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a"])
@pytest.mark.parametrize(
    "content",
    [
        "#tag\tO",
        "#\tO",
        "a O",
        "EU NNP B-NP B-ORG",
        "Hi UH",
        "1 LS - O",
        "2 LS - O",
        "THE DT\nDOG NN",
        "Der ART\nHund NN\nlief VVFIN",
    ],
)
def test_tiny_conll_is_conll(tmp_path, name, content):
    rows = [line.split() for line in content.split("\n")]
    record = {"token": [row[0] for row in rows], "tag": [row[-1] for row in rows]}
    assert converted(save(tmp_path / name, content)) == [record]


@pytest.mark.parametrize("content", ["404 NOT FOUND\n", "Status: ERROR\nReason: TIMEOUT\n", "a\tO\n"])
def test_a_broken_json_file_is_a_bad_record(tmp_path, content):
    save(tmp_path / "1.json", jsonl(RECORDS[:1]))
    save(tmp_path / "2.json", content)
    assert "2.json, line 1: broken JSON" in refusal(tmp_path)
    assert converted(tmp_path, "--skip-bad") == RECORDS[:1]


@pytest.mark.parametrize("size", [40_000, 100_000, 600_000])
def test_a_long_first_line_does_not_hide_jsonl(tmp_path, size):
    first, rest = {"a": "x" * size}, [{"a": "y"}] * 5
    assert converted(save(tmp_path / "a.json", jsonl([first]) + '{"a": "cut\n' + jsonl(rest)), "--skip-bad") == [
        first,
        *rest,
    ]
    assert converted("-", input=json.dumps(first)[:-1] + "\n}\n") == [first]


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("a.iob", "BOS to boston EOS\tO O B-toloc atis_flight\n" * 3, "a sentence and its tags on each line"),
        ("a.txt", "<s> <w>a</w> </s>\n", "XML"),
        ("a.txt", '<corpus>\n<doc id="1">\n', "XML"),
        ("a.txt", "好看,正面\n很好,正面\n不错,正面\n喜欢,正面\n太差,负面\n无聊,负面\n", "CSV"),
    ],
)
def test_near_misses_are_refused_by_name(tmp_path, name, content, what):
    assert what in refusal(save(tmp_path / name, content))


def test_damaged_utf8_is_not_called_another_encoding():
    content = "déjà vu\nZoë\n".encode() + b"a \xff\n"
    message = refusal("-", input=content)
    assert "--skip-bad" in message and "--encoding" not in message
    assert len(converted("-", "--skip-bad", input=content)) == 2
    assert "--encoding" in refusal("-", input=("我们今天很好。你好世界\n" * 5).encode("gb18030"))


@pytest.mark.parametrize("encoding", ["idna", "punycode"])
def test_a_codec_for_host_names_is_no_encoding(encoding):
    assert attempt("-", "--encoding", encoding, input="é\n")[0].exit_code == 2


@pytest.mark.parametrize("options", [[], ["--format", "text", "--skip-bad"]])
@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<u4", "<i8", "<f4"])
@pytest.mark.parametrize("words", [65, 5000, 50_257])
def test_token_ids_are_never_taken_for_text(tmp_path, dtype, words, options):
    ids = (words ** np.random.default_rng(0).random(20_000)).astype(int)  # Small ids are commonest, as in real text.
    assert "binary data" in refusal(save(tmp_path / "train.bin", ids.astype(dtype).tobytes()), *options)
