"""However a file was saved, it gives the records of a clean one, or a message that says what to do."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import pytest
import zstandard

from tests.sources.support import (
    FORMS,
    RECORDS,
    attempt,
    conll,
    converted,
    expected,
    jsonl,
    refusal,
    save,
    text,
)

every_form = pytest.mark.parametrize("form", FORMS)
CODECS = {"gzip": gzip.compress, "zstd": zstandard.compress, "bzip2": bz2.compress, "xz": lzma.compress}
SAVED = {
    "clean": lambda s: s.encode(),
    "bom": lambda s: s.encode("utf-8-sig"),
    "utf-16": lambda s: s.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be, no mark": lambda s: s.encode("utf-16-be"),
    "utf-32": lambda s: s.encode("utf-32"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "no final newline": lambda s: s.rstrip().encode(),
    "blank lines": lambda s: ("\n \t\n" + s + "\t\n\n  \n").encode(),
    "trailing spaces": lambda s: s.replace("\n", " \n").encode(),
}


@every_form
@pytest.mark.parametrize("how", SAVED)
def test_the_content_alone_tells_how_to_read_it(form, how):
    assert converted("-", input=SAVED[how](form(RECORDS))) == expected(form)


@every_form
def test_joined_files_may_each_have_a_byte_order_mark(tmp_path, form):
    path = save(tmp_path / "DATA.DAT", form(RECORDS).encode("utf-8-sig") * 2)
    assert converted(path) == expected(form) * 2


@pytest.mark.parametrize(("form", "name"), [(jsonl, "a.conll"), (jsonl, "a.JSON"), (conll, "a.json"), (conll, "a.gz")])
def test_a_suffix_is_only_a_hint(tmp_path, form, name):
    assert converted(save(tmp_path / name, form(RECORDS))) == RECORDS


@every_form
def test_a_legacy_encoding_must_be_named(tmp_path, form):
    content = form(RECORDS)
    path = save(tmp_path / "data", content.encode("cp1252"))
    line = content[: content.index("é")].count("\n") + 1
    message = refusal(path)
    assert f"data, line {line}: not UTF-8" in message and "--encoding" in message
    assert converted(path, "--encoding", "cp1252") == expected(form)


def test_a_wrong_or_unknown_encoding_is_refused():
    assert "line 2: not valid ascii" in refusal("-", "--encoding", "ascii", input="one\ntwo é\n".encode())
    assert "not valid utf-16" in refusal("-", input=text(RECORDS).encode("utf-16")[:-1])
    assert attempt("-", "--encoding", "base64", input=b"a")[0].exit_code == 2


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_may_begin_with_any_letter(encoding):
    assert converted("-", input="Это мой дом .\n".encode(encoding)) == [{"token": ["Это", "мой", "дом", "."]}]


@pytest.mark.parametrize("lines", [3, 50_000])
@pytest.mark.parametrize(
    ("encoding", "damage"), [("utf-16-le", b"\0\xdc"), ("utf-16-be", b"\xdc\0"), ("gb18030", b"\xff")]
)
def test_a_byte_that_cannot_be_decoded_is_reported_with_its_line(lines, encoding, damage):
    sound = ("上 a\n" * lines).encode(encoding)  # In UTF-16, one byte of this character is that of a line end.
    assert f"line {lines + 1}: not valid {encoding}" in refusal(
        "-", "--encoding", encoding, input=sound + damage + sound
    )


@pytest.mark.parametrize("codec", CODECS)
def test_joined_compressed_streams_are_all_read(tmp_path, codec):
    compress, data = CODECS[codec], conll(RECORDS).encode("utf-16")
    joined = compress(data[:11]) + compress(b"") + bytes(4) + compress(data[11:])
    assert converted(save(tmp_path / "a.conll", joined)) == RECORDS
    assert converted("-", input=gzip.compress(joined)) == RECORDS


def test_zstd_may_begin_with_a_skippable_frame():
    assert (
        converted("-", input=b"\x50\x2a\x4d\x18\x02\0\0\0hi" + zstandard.compress(jsonl(RECORDS).encode())) == RECORDS
    )


@pytest.mark.parametrize("codec", CODECS)
def test_a_cut_or_damaged_stream_is_an_error_even_when_skipping(codec):
    whole = CODECS[codec](jsonl(RECORDS).encode())
    for broken in (whole[:-1], whole[: len(whole) // 2], whole[:7], whole + whole[:3], whole + b"x" + whole[1:]):
        assert f"the {codec} data is" in refusal("-", "--skip-bad", input=broken)


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "<a/>")
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.json"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (zipped("xl/workbook.xml"), "spreadsheet"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500), "spreadsheet"),
        (zipped("a.jsonl"), "zip"),
        (tarred(), "tar"),
        (b"%PDF-1.7\n", "PDF"),
        (pickle.dumps(RECORDS), "pickle"),
        (b"A fine film,1\nDull,0\nSo so,0\n", "CSV table with no header"),
        (b"A fine film;1\nDull;0\n", "CSV table with no header"),
        (b"A fine film\tPOS\nSo dull\tNEG\nNot bad at all\tPOS\n", "TSV"),
        (b'"A"\t"O"\n"b"\t"O"\n\n"C"\t"O"\n"d"\t"O"\n', "TSV"),
        (b'<?xml version="1.0"?>\n<corpus/>\n', "XML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (bytes(range(256)), "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name(tmp_path, content, name):
    assert name in refusal(save(tmp_path / "a.txt", content), "--skip-bad").rpartition("a.txt")[2]


def test_a_spreadsheet_is_not_text_even_on_request():
    assert "spreadsheet" in refusal("-", "--format", "text", input=zipped("xl/workbook.xml"))


@pytest.mark.parametrize(
    "content",
    [
        "[Chapter 1]\nIt was a dark night.\n",
        "[1] See the note, below.\nAnd more.\n",
        "<unk> said so\n<s> and <unk> too </s>\n",
        "the cat sat .\nthe dog ran .\n",
        "this is line 1\nthis is line 2\nthis is line 3\n",
        "Well, no.\nYes, then.\n",
        "HE HOPED THERE WOULD BE STEW\nSTUFF IT INTO YOU\nAFTER EARLY NIGHTFALL\n",
        "# A title\n\n\tAn indented paragraph.\n\n\tAnd one more of them.\n",
        "one\ntwo\n",
        "\tA verse of it\n\tand a rhyme\n\n\tAnother verse\n\tin its time\n",
    ],
)
def test_prose_is_not_taken_for_something_else(content):
    assert converted("-", input=content) == [{"token": line.split()} for line in content.split("\n") if line]


def test_what_could_be_either_asks_for_the_format():
    content = "dog noun\nruns verb\n\ncat noun\nsleeps verb\n"
    assert "--format" in refusal("-", input=content)
    assert converted("-", "--format", "conll", input=content)[1] == {
        "token": ["cat", "sleeps"],
        "tag": ["noun", "verb"],
    }
    assert len(converted("-", "--format", "text", input=content)) == 4


def test_unicode_separators_do_not_end_a_line():
    word = "a\u2028b\u2029c\x85d"
    record = {"token": [word], "tag": ["O"]}
    assert converted("-", input=jsonl([record])) == converted("-", input=conll([record])) == [record]
    assert converted("-", input=word + "\n") == [{"token": ["a", "b", "c", "d"]}]


def test_eos_ends_each_line_of_text_and_nothing_else():
    assert converted("-", "--eos", "<eos>", input=" a b \n\nc") == [
        {"token": ["a", "b", "<eos>"]},
        {"token": ["c", "<eos>"]},
    ]
    assert "--eos" in refusal("-", "--eos", "<eos>", input=jsonl(RECORDS))
