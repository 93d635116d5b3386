"""Tags inside the text."""

import pytest

from tests.sources.support import RECORDS, converted, noticed, refusal, save, tagged


@pytest.mark.parametrize("separator", "/|:_\\#")
def test_a_word_may_hold_or_be_the_separator(separator):
    words = [separator, f"1{separator}2", f"http{separator * 2}a", f"a{separator}", "B-52"]
    records = [*RECORDS, {"token": words, "tag": ["O", "B-X", "I-X", "O", "B-X"]}]
    assert noticed("-", input=tagged(records, separator)) == (records, "")


@pytest.mark.parametrize(
    ("content", "tokens", "tags"),
    [
        ("\n\tThe/at jury/nn-tl 1-1/2/cd said/vbd ./.\n\n", ["The", "jury", "1-1/2", "said", "."], "at nn-tl cd vbd ."),
        ("Note:NN ::: dogs:NNS ran:VBD", ["Note", ":", "dogs", "ran"], "NN : NNS VBD"),
        ("in_O Oslo_B_LOC a_b_O", ["in", "Oslo", "a_b"], "O B_LOC O"),
        ("Dogs/NNS/dog ran/VBD/run home/NN/home", ["Dogs", "ran", "home"], "NNS VBD NN"),
        ("a|b|NN|O ||SYM|O Ann|NNP|B-PER", ["a|b", "|", "Ann"], "O O B-PER"),
    ],
)
def test_tags_of_every_kind(content, tokens, tags):
    assert converted("-", input=content) == [{"token": tokens, "tag": tags.split()}]


def test_the_middle_of_a_word_comes_on_request():
    assert converted("-", "--rename", "col2=tag", input="Ann|NNP|B-PER ran|VBD|O\n")[0]["tag"] == ["NNP", "VBD"]


def test_a_class_may_end_the_line():
    assert converted("-", input="to:O Oslo:B-city <=> book flight\n") == [
        {"token": ["to", "Oslo"], "tag": ["O", "B-city"], "label": "book flight"}
    ]


def test_unknown_tags_are_told_by_their_repeats_or_asked_about():
    records = [{"token": [f"w{n}", f"x{n}"], "tag": ["n", "v"]} for n in range(40)]
    assert converted("-", input=tagged(records)) == records
    assert "--format tagged" in refusal("-", input=tagged(records[:3]))
    assert converted("-", "--format", "tagged", input=tagged(records[:3])) == records[:3]
    assert converted("-", "--separator", "~", input=tagged(records[:3], "~")) == records[:3]


@pytest.mark.parametrize(
    "content",
    [
        "He and/or she left at 12:30 on 1/2/2020 .\nSee http://a.org/b for more .\n",
        "01/02/2024 03/04/2024 12:30:01\n" * 60,
        "".join(f"1 {n}:0.5 {n + 1}:0.25 {n + 2}:1\n" for n in range(60)),
        "".join(f"user:u{n} host:h{n} path:p{n}\n" for n in range(60)),
        "".join(f"https://a.org/{n}/page\n" for n in range(60)),
        "and/or\n",
    ],
    ids=lambda content: content[:12],
)
def test_text_with_separators_stays_text(content):
    assert converted("-", input=content) == [{"token": line.split()} for line in content.splitlines()]


def test_format_text_is_obeyed(tmp_path):
    content = tagged(RECORDS)
    words = [{"token": line.split()} for line in content.splitlines()]
    assert converted("-", "--format", "text", input=content) == words
    assert converted(save(tmp_path / "ca01", content).parent, "--format", "text") == words


def test_a_word_with_no_tag_is_a_bad_record():
    content = tagged(RECORDS) + "an/O untagged word/O\n"
    assert "line 4: expected word/TAG, found 'untagged'" in refusal("-", input=content)
    assert converted("-", "--skip-bad", input=content) == RECORDS


def test_the_chunks_of_a_treebank_are_refused_as_a_whole():
    assert "many words have none" in refusal("-", "--skip-bad", input="[ The/DT dog/NN ]\nran/VBD off/RP ./.\n" * 5)
