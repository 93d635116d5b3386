"""A write with a tokenizer, checked against `tokenize` and against transformers itself."""

import json
from pathlib import Path

import pytest

from shardio import InputError, ShardDataset, ShardReader, ShardWarning, UsageError, head, tokenize, write_shards
from tests.derived.test_subwords import BERT, ROBERTA, hub
from tests.derived.test_texts_and_chats import CHATS, GPT2, SMOL, chat
from tests.sources.test_large import interrupt
from tests.support import cli, files, sentences, write_jsonl

pytestmark = pytest.mark.integration
DOCUMENTS = [{"id": n, "text": " ".join(record["token"]) + "\n"} for n, record in enumerate(sentences(200))]


@pytest.fixture(scope="module", autouse=True)
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDIO_CACHE", str(tmp_path / "cache"))


def ids_of(text):
    return [*hub(GPT2)(text)["input_ids"], 50256]


def written(source, name, path="out", **options):
    write_shards(source, path, tokenizer=hub(name), **options)
    return list(ShardReader(path))


def as_tokenize_gives(source, name, write_options=None, **options):
    write_shards(source, "plain", **(write_options or {}))
    return ShardReader(tokenize("plain", hub(name), **options))


def test_the_command_stores_ids_and_small_fields_and_says_what_it_drops():
    records = [{**record, "html": "<p>" * 200, "copy": record["text"], "tokens": ["a"]} for record in DOCUMENTS]
    source = write_jsonl(Path("corpus.jsonl"), records)
    dry = cli("write", source, "out", "--tokenizer", GPT2, "--dry-run")
    assert "Dry run: read 200 examples" in dry.stdout and not Path("out").exists()
    result = cli("write", source, "out", "--tokenizer", GPT2)
    for line in (f"for the tokenizer {GPT2}", "input_ids from 'text'; id", "left out: 'copy'; 'tokens'; 'html'"):
        assert line in result.stderr and line in dry.stderr
    assert "stored without 'html'" in result.stderr
    assert list(ShardReader("out")) == [{"input_ids": ids_of(each["text"]), "id": each["id"]} for each in DOCUMENTS]
    assert json.loads(Path("out/manifest.json").read_text())["tokenizer"]["name"] == GPT2
    assert written(source, GPT2, "chosen", fields=["html", "copy"], rename={"copy": "text"})[0] == {
        "input_ids": ids_of(DOCUMENTS[0]["text"]),
        "html": "<p>" * 200,
    }


def test_lines_of_plain_text_keep_their_spaces():
    Path("book.txt").write_bytes(b"It was  a dark night.\r\n\r\n  The end came, at last\r\n")
    lines = ["It was  a dark night.", "  The end came, at last"]
    assert written("book.txt", GPT2) == [{"input_ids": ids_of(line)} for line in lines]
    with pytest.raises(UsageError, match="goes with no tokenizer"):
        written("book.txt", GPT2, "other", eos="<eos>")


def test_chats_from_parquet_equal_those_of_tokenize():
    import pyarrow.parquet

    records = [{"prompt": messages[0]["content"], "messages": messages, "source": "web"} for messages in CHATS]
    records[0]["messages"] = [{**CHATS[0][0], "name": "Ann"}, CHATS[0][1]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "chats.parquet")
    assert written("chats.parquet", SMOL) == list(as_tokenize_gives(records, SMOL, messages="messages", keep="source"))
    with pytest.warns(ShardWarning, match=r"record 1: chats have no turn with the role 'assistant'.*\(1 in all\)"):
        written([{"messages": CHATS[0]}, {"messages": chat("U:Hello?")}], SMOL, "unanswered")


def test_sharegpt_and_prompts_with_completions_are_chats():
    messages = chat("U:a", "A:b", "U:c", "A:d")
    sharegpt = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages]
    last_only = [messages[0], {**messages[1], "weight": 0}, *messages[2:]]
    for record, same in [
        ({"conversations": sharegpt}, messages),
        ({"prompt": "a", "completion": "b"}, messages[:2]),
        ({"prompt": messages[:3], "completion": messages[3:]}, last_only),
    ]:
        assert written([record], SMOL, overwrite=True) == written([{"messages": same}], SMOL, overwrite=True)


@pytest.mark.parametrize(("prompt", "completion"), [("QQ", "A"), (chat("U:a", "A:b", "U:QQ"), chat("A:A"))])
def test_tokenize_joins_a_prompt_and_a_completion_as_the_write_does(prompt, completion):
    records = [{"prompt": prompt, "completion": completion}]
    (row,) = as_tokenize_gives(records, SMOL, messages="completion")
    assert [row] == written(records, SMOL)
    assert "QQ" in hub(SMOL).decode(row["input_ids"])
    assert hub(SMOL).decode([label for label in row["labels"] if label != -100]) == "A<|im_end|>"


def test_a_list_named_labels_beside_a_text_gets_a_notice_and_a_class_does_not():
    with pytest.warns(ShardWarning, match="lists in 'labels'.*next tokens.*--rename labels="):
        written([{"text": "a", "labels": [3, 1]}], GPT2)
    assert written([{"text": "a", "labels": 3}], GPT2, "classes") == [{"input_ids": ids_of("a"), "labels": 3}]


@pytest.mark.parametrize("order", [None, ["PUNCT", "DET", "X", "ADJ", "VERB", "NOUN"]])
def test_tags_get_the_ids_that_tokenize_gives_over_many_parts(order, monkeypatch):
    monkeypatch.setattr("shardio.sources.cuts.PART_BYTES", 2000)
    rows = ["".join(map("{}\t{}\n".format, each["token"], each["tag"])) for each in sentences(200)]
    Path("train.conll").write_text("\n".join(rows))
    labels = {"labels": {"tag": order}}
    wanted = as_tokenize_gives("train.conll", ROBERTA, labels)
    assert written("train.conll", ROBERTA, **labels) == list(wanted)
    vocab = ShardReader("out").vocab["labels"]
    assert (vocab.words, vocab.counts) == (wanted.vocab["labels"].words, wanted.vocab["labels"].counts)
    assert sorted(map(str, written("train.conll", ROBERTA, "mixed", shuffle=True, **labels))) == sorted(
        map(str, wanted)
    )
    assert written(head("plain", 3), ROBERTA, "subset") == wanted[:3]


def test_tags_from_a_reader_get_a_warning_if_their_ids_change():
    write_shards([{"token": ["a", "b", "c"], "tag": list("OOB")}], "plain", labels={"tag": ["B", "O"]})
    with pytest.warns(ShardWarning, match="the labels of 'labels' get other ids than in the source"):
        written(ShardReader("plain"), BERT)
    assert written(ShardReader("plain"), BERT, "same", labels={"labels": ["B", "O"]})[0]["labels"][1:-1] == [1, 1, 0]


def test_appended_tags_keep_the_ids_and_other_data_is_refused():
    written([{"token": ["a", "b", "c"], "tag": list("OOB")}], BERT)
    rows = written([{"token": ["a", "b", "c"], "tag": list("IIB")}, {"token": ["d"]}], BERT, append=True)
    assert [row["labels"][1:-1] for row in rows] == [[0, 0, 1], [2, 2, 1], [-100]]
    vocab = ShardReader("out").vocab["labels"]
    assert (vocab.words, vocab.counts) == (tuple("OBI"), (2, 2, 2)) and cli("verify", "out").exit_code == 0
    with pytest.raises(InputError, match="make both with one tokenizer"):
        written([{"token": ["a"], "tag": ["O"]}], ROBERTA, append=True)
    written([{"messages": CHATS[0]}], SMOL, "chats")
    with pytest.raises(InputError, match="which has no tags in"):
        written([{"token": ["a"], "tag": ["O"]}], SMOL, "chats", append=True)


def test_several_columns_of_tags_and_a_class():
    record = {"text": "a b", "tokens": ["a", "b"], "pos_tags": ["N", "V"], "ner_tags": [1, 0], "intent": "ask"}
    (row,) = written([record], BERT, labels={"intent": None})
    assert list(row) == ["input_ids", "token_type_ids", "attention_mask", "pos_tags", "ner_tags", "intent"]
    assert (row["pos_tags"], row["ner_tags"]) == ([-100, 0, 1, -100], [-100, 1, 0, -100])
    assert next(iter(ShardDataset("out")))["intent"] == 0
    with pytest.warns(ShardWarning, match="stored without 'pos_tags'"):
        (row,) = written([record], BERT, "one", labels={"ner_tags": ["O", "B"]})
    assert ShardReader("one").vocab["labels"].decode(row["labels"][1:-1]) == ["B", "O"]


@pytest.mark.parametrize(
    ("early", "name", "options"),
    [
        ({"tag": None}, "tag", {}),
        ({"ner_tags": []}, "ner_tags", {"skip_bad": True}),
        ({"text": "a b", "tag": None}, "tag", {}),
        ({}, "ner", {"fields": ["token", "ner"]}),
        ({}, "ner", {"labels": ["ner"]}),
    ],
)
def test_tags_that_the_first_records_lack_are_refused(early, name, options):
    untagged = {"token": ["a", "b"], **early}
    records = [untagged] * 2000 + [{**untagged, name: ["O", "B"]}]
    with pytest.raises(InputError, match=f"record 2000: field '{name}' has an item for each word.*with tags first"):
        written(records, BERT, **options)


def test_tags_may_be_null_in_all_records_or_in_all_but_the_first():
    untagged = [{"token": ["a", "b"], "tag": None}] * 2001
    assert len(written(untagged, BERT, "untagged")) == 2001
    rows = written([{"token": ["a", "b"], "tag": ["B", "O"]}, *untagged], BERT)
    assert [row["labels"] for row in rows[:2]] == [[-100, 0, 1, -100], [-100] * 4]


@pytest.mark.parametrize("options", [{"fields": ["token", "tag", "boxes"]}, {"labels": ["tag", "boxes"]}])
def test_a_named_list_for_each_word_that_cannot_be_tags_is_refused(options):
    records = [{"token": ["a", "b"], "tag": ["O", "B"], "boxes": [[0, 0, 1, 1], [1, 0, 2, 1]]}]
    with pytest.raises(InputError, match=r"lists in 'boxes' have an item for each word.*leave these lists out"):
        written(records, BERT, **options)
    assert "boxes" not in written(records, BERT)[0]


def test_int_tags_keep_the_names_that_a_table_has_for_them():
    datasets = pytest.importorskip("datasets")
    classes = datasets.Sequence(datasets.ClassLabel(names=["O", "B"]))
    table = datasets.Dataset.from_list([{"tokens": ["a"], "pos_tags": [0], "ner_tags": [1]}])
    table = table.cast_column("pos_tags", classes).cast_column("ner_tags", classes)
    (row,) = written(table, BERT, fields=["tokens", "ner_tags"])
    assert ShardReader("out").vocab["labels"].decode(row["labels"][1:-1]) == ["B"]
    written(table, BERT, "both")
    assert set(ShardReader("both").vocab) == {"pos_tags", "ner_tags"}


def test_long_sentences_are_split_and_lost_words_counted():
    record = {"token": ["a"] * 600 + ["\u200b"], "tag": ["O"] * 601}
    with pytest.warns(ShardWarning) as caught:
        rows = written([record], BERT)
    assert [len(row["labels"]) for row in rows] == [512, 92]
    lost, split = (str(warning.message) for warning in caught)
    assert "get no piece" in lost and "stored as several" in split


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a", "messages": CHATS[0]}, "both 'text' and 'messages'.*--fields"),
        ({"content": "a", "id": 1}, "the input has 'content', 'id'.*--rename"),
        ({"messages": CHATS[0], "labels": 1}, "has a field 'labels'"),
    ],
)
def test_unclear_input_is_refused(record, message):
    with pytest.raises(InputError, match=message):
        written([record], SMOL)


def test_bad_records_are_named_or_skipped_and_late_fields_are_not_lost_in_silence():
    lines = ['{"text": "a"}'] * 2000 + ["{oops", '{"text": 5}', '{"body": "b"}', r'{"text": "\ud800"}', "7"]
    Path("a.jsonl").write_text("\n".join([*lines, '{"text": "z", "n": 1, "late": [1]}']))
    with pytest.raises(InputError, match=r"a\.jsonl, line 2001: broken JSON"):
        written("a.jsonl", GPT2)
    result = cli("write", "a.jsonl", "out", "--tokenizer", GPT2, "--skip-bad")
    for text in (
        "2002: field 'text' must be a string",
        "2003: the record has no field 'text'",
        "2004: field 'text' holds",
    ):
        assert text in result.stderr
    assert "Skipped 5 bad records" in result.stderr and "line 2006: values of 'late'" in result.stderr
    assert ShardReader("out")[2000:] == [{"input_ids": ids_of("z"), "n": 1}]


def test_one_worker_tokenizes_an_input_whose_first_parts_have_no_record(monkeypatch):
    monkeypatch.setattr("shardio.sources.cuts.PART_BYTES", 100)
    monkeypatch.setattr("shardio.sources.split._SMALL_FILE_BYTES", 0)
    Path("a.jsonl").write_text("\n" * 350 + '{"text": "a"}\n')
    assert written("a.jsonl", GPT2, workers=1) == [{"input_ids": ids_of("a")}]


def test_messages_with_their_words_under_another_name_are_not_stored_as_empty(transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<|im_end|>{% endfor %}"
    messages = [{"role": "user", "text": "Hello?"}, {"role": "assistant", "text": "Hi."}]
    with pytest.raises(InputError, match="record 0: field 'messages' must be a list of objects that have 'role' and"):
        write_shards([{"messages": messages}], "out", tokenizer=tokenizer)


def test_the_bytes_are_the_same_for_any_workers_and_on_a_cluster(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("shardio.sources.cuts.PART_BYTES", 8000)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # Threads in this process must not hang the forked workers.
    source = write_jsonl(Path("a.jsonl").absolute(), DOCUMENTS)
    for workers in (1, 2, 9):
        written(source, GPT2, str(workers), workers=workers)
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        written(source, GPT2, Path("dask").absolute(), executor=client.get_executor())
    assert files(Path("1")) == files(Path("2")) == files(Path("9")) == files(Path("dask"))


def test_a_write_is_resumed_only_with_the_same_tokenizer(monkeypatch):
    source = write_jsonl(Path("a.jsonl"), DOCUMENTS)
    for name in (GPT2, SMOL):
        out = name.partition("/")[2]
        interrupt(monkeypatch, source, Path(out).absolute(), tokenizer=GPT2)
        assert ("Resumed" in cli("write", source, out, "--tokenizer", name).stderr) == (name == GPT2)
        assert ShardReader(out)[0]["input_ids"][:-1] == hub(name)(DOCUMENTS[0]["text"])["input_ids"]
