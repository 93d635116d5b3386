"""`tokenize` and `to_words` with tokenizers from the Hub, checked against what transformers itself gives."""

import copy
import re
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from shardio import (
    InputError,
    ShardDataset,
    ShardReader,
    ShardWarning,
    StorageError,
    UsageError,
    Vocab,
    derive,
    head,
    mix,
    select,
    to_words,
    tokenize,
)
from tests.loading.ways import LOADER, WAYS, load
from tests.support import ROOT, TAGS, cli, files, sentences, write

pytestmark = pytest.mark.integration
BERT, ROBERTA, GPT2 = "google-bert/bert-base-cased", "FacebookAI/roberta-base", "openai-community/gpt2"
ODD = {"token": ["Unbelievably", "naïve", "東京", "🙂", "don't", "[SEP]", "<s>", "."], "tag": [*TAGS, *TAGS[:3]]}


@pytest.fixture(scope="module", autouse=True)
def transformers():
    return pytest.importorskip("transformers")


@cache
def hub(name, **options):
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached for {name}: {error}")


def tiny_model(name, **options):
    from transformers import AutoConfig, AutoModelForTokenClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    return AutoModelForTokenClassification.from_config(AutoConfig.from_pretrained(name, **sizes, **options))


def expected(name, record, vocab, **options):
    encoding = hub(name, add_prefix_space=True)(record["token"], is_split_into_words=True, **options)
    labels = [-100] * len(encoding["input_ids"])
    for word, tag in enumerate(record["tag"]):
        if span := encoding.word_to_tokens(word):
            labels[span.start] = vocab[tag]
    return {**encoding, "labels": labels}


def round_trip(result):
    """Returns the tags of the words, as `to_words` recovers them from the stored labels."""
    reader = ShardReader(result)
    return to_words(result, {row: reader.vocab["labels"].decode(each["labels"]) for row, each in enumerate(reader)})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("words") / "data", [ODD, *sentences(40)], shard_size=2000)


@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_batches_equal_those_of_the_data_collator_in_every_form(source, name, transformers):
    collator, words = transformers.DataCollatorForTokenClassification(hub(name)), ShardReader(source)
    result, model = tokenize(source, name), tiny_model(name, num_labels=len(TAGS))
    assert ShardReader(result).vocab["labels"] == words.vocab["tag"]
    for way in WAYS:
        seen = []
        for batch in load(way, result, 8):
            wanted = collator([expected(name, record, words.vocab["tag"]) for record in words[batch.ids]])
            assert set(batch.keys()) == set(wanted)
            assert all(torch.equal(batch[column], wanted[column]) for column in wanted)
            assert model(**batch).loss.isfinite()
            seen += batch.ids.tolist()
        assert sorted(seen) == list(range(len(words)))


def test_the_key_follows_what_the_tokenizer_holds(source, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # threads in the parent must not hang the forked workers
    tokenizer = copy.deepcopy(hub(ROBERTA))
    first = tokenize(source, tokenizer, workers=1)
    tokenizer(["a b c d e f", "a"], truncation=True, max_length=4, padding="max_length")
    state = tokenizer.backend_tokenizer.to_str()
    tokenizer.save_pretrained(tmp_path / "saved")
    assert tokenize(source, tokenizer) == tokenize(source, tmp_path / "saved") == tokenize(source, ROBERTA) == first
    assert files(Path(tokenize(source, tokenizer, workers=2, cache_dir=tmp_path / "other"))) == files(Path(first))
    assert tokenizer.backend_tokenizer.to_str() == state
    tokenizer.add_tokens(["Unbelievably"])
    assert ShardReader(tokenize(source, tokenizer))[0]["input_ids"][1] == len(tokenizer) - 1


def test_overlong_examples_raise_or_are_truncated_or_split(source):
    tokenizer, words = hub(ROBERTA), ShardReader(source)
    with pytest.raises(InputError, match=r"example 0 has \d+ pieces, over max_length=9"):
        tokenize(source, tokenizer, max_length=9)
    with pytest.warns(ShardWarning, match="overlong='truncate' drops"):
        cut = tokenize(source, tokenizer, max_length=9, overlong="truncate")
    options = {"truncation": True, "max_length": 9}
    assert list(ShardReader(cut)) == [expected(ROBERTA, record, words.vocab["tag"], **options) for record in words]
    assert round_trip(cut)[0] == [*ODD["tag"][:3], *[None] * 5]
    whole = [piece for row in ShardReader(tokenize(source, tokenizer)) for piece in row["input_ids"][1:-1]]
    for most in (3, 9):  # at 3, words are longer than a row
        result = tokenize(source, tokenizer, max_length=most, overlong="split")
        rows = list(ShardReader(result))
        assert [piece for row in rows for piece in row["input_ids"][1:-1]] == whole
        assert all(len(ids) <= most and (ids[0], ids[-1]) == (0, 2) for ids in (row["input_ids"] for row in rows))
        assert most == 3 or all(row["labels"][1] != -100 for row in rows)
        assert round_trip(result) == {position: record["tag"] for position, record in enumerate(words)}


def test_truncation_tells_what_it_loses(tmp_path):
    tags = [[1, 1, 1, 1, 1], [-1, -1, 1], [-1, -1, -1], [1]]
    rows = [{"token": ["a", "Unbelievably", "b", "c", "d"][: len(each)], "tag": each} for each in tags]
    beyond = 3 * (len(hub(BERT).tokenize("Unbelievably")) - 1) + 5
    message = f"drops {beyond} pieces and 5 words from 3 examples of .*, and leaves 1 with no label"
    with pytest.warns(ShardWarning, match=message):
        tokenize(write(tmp_path / "data", rows), hub(BERT), max_length=4, overlong="truncate")


def test_words_without_pieces_and_examples_without_tags(tmp_path):
    rows = [{"token": ["a", "\u200b", "", "b"], "tag": list("WXYZ")}, {"token": ["c"]}, {"token": [], "tag": []}]
    source = write(tmp_path / "data", rows)
    with pytest.warns(ShardWarning, match="no piece for 2 of the words"):
        result = tokenize(source, hub(BERT))
    assert round_trip(result) == {0: ["W", None, None, "Z"], 1: ["<pad>"], 2: []}
    bare = tokenize(write(tmp_path / "bare", [{"text": ["a", "b"]}]), hub(ROBERTA))
    assert ShardReader(bare).columns == ["input_ids", "attention_mask"]
    assert to_words(bare, {0: torch.arange(9)}) == {0: [1, 2]}
    with pytest.raises(UsageError, match="4 pieces, but 2 predictions"):
        to_words(bare, {0: [1, 2]})
    with pytest.raises(UsageError, match="takes a path from tokenize"):
        to_words(source, {})


def test_dev_data_gets_the_training_ids_or_is_noticed(tmp_path):
    def dataset(name, tags, **options):
        return write(tmp_path / name, [{"token": ["a"] * len(tags), "split_tags": list(tags)}], **options)

    def labels(source, **options):
        return ShardReader(tokenize(source, hub(BERT), **options))[0]["labels"][1:-1]

    source, dev = dataset("train", "OOB"), dataset("dev", "BBO")
    train = ShardDataset(tokenize(source, hub(BERT)))
    for vocab in (train.vocab, ShardReader(source).vocab, Vocab(["O", "B"], kind="labels")):
        assert labels(dev, vocab=vocab) == [1, 1, 0]
    assert labels(dataset("named", [0, -1, 1], labels={"split_tags": ["B", "O"]}), vocab=train.vocab) == [1, -100, 0]
    assert labels(dataset("ints", [7, -1])) == [7, -100]
    with pytest.raises(InputError, match=r"example 0.*labels that vocab does not: 'I'"):
        labels(dataset("unseen", "OI"), vocab=train.vocab)
    with pytest.warns(ShardWarning, match="give different ids to 'split_tags'"):
        own = tokenize(dev, hub(BERT))
    assert [each["labels"] for each in ShardDataset(own, vocab=train.vocab)] == [[-100, 1, 1, 0, -100]]


def test_pads_survive_derive_append_and_merge(source, tmp_path):
    result, merged = tokenize(head(source, 2), hub(ROBERTA)), tmp_path / "merged"
    assert cli("merge", result, derive(result, dict, version=1), merged).exit_code == 0
    assert ROBERTA in cli("inspect", derive(result, dict, version=1)).stdout
    with pytest.warns(ShardWarning, match="records no tokenizer"):
        write(merged, [{"input_ids": [0, 2], "attention_mask": [1, 1], "labels": [-100, -100]}], append=True)
    (batch,) = load(LOADER, merged, 5)
    assert set(batch["input_ids"][~batch.mask].tolist()) == {1}
    refused = cli("merge", result, tokenize(source, hub(BERT)), tmp_path / "mixed")
    assert refused.exit_code == 1 and ROBERTA in refused.stderr and BERT in refused.stderr


def test_unfit_tokenizers_and_columns_are_refused(source, tmp_path, monkeypatch):
    two = write(tmp_path / "two", [{"token": ["a"], "pos_tags": ["N"], "ner_tags": ["O"], "labels": 1}])
    for data, tokenizer, options, message in [
        (source, str.split, {}, "must be a fast one"),
        (source, hub(BERT), {"max_length": 2}, "at least 3"),
        (source, hub(BERT), {"overlong": "drop"}, "overlong must be"),
        (source, hub(BERT), {"words": "tag_idx"}, "words must name"),
        (source, hub(BERT), {"vocab": {"token": Vocab([])}}, "must have 'tag' or 'labels'"),
        (two, hub(BERT), {}, "tags must name one column"),
        (two, hub(BERT), {"tags": "ner_tags", "keep": "pos_tags"}, "'pos_tags' has one for each word"),
        (two, hub(BERT), {"tags": ["ner_tags", "pos_tags"], "vocab": Vocab([])}, "must be a dict by column"),
        (two, hub(BERT), {"tags": "ner_tags", "keep": ["labels"]}, "makes a column 'labels' of its own"),
        (two, hub(BERT), {"tags": "ner_tags", "text": "token"}, "give either"),
        (two, hub(BERT), {"text": "token"}, "text must name a column of strings"),
    ]:
        with pytest.raises(UsageError, match=message):
            tokenize(data, tokenizer, **options)
    assert round_trip(tokenize(two, hub(BERT), tags="ner_tags", keep=[])) == {0: ["O"]}
    with pytest.raises(StorageError, match="cannot load the tokenizer"):
        tokenize(source, tmp_path / "none")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match=re.escape('pip install ".[subwords]"')):
        tokenize(source, BERT)


JOINT = [
    {"token": ["Unbelievably", "good", "food"], "slots": list("OOB"), "upos": list("RAN"), "intent": "eat", "id": 7},
    {"token": ["go"], "slots": ["O"], "upos": ["V"], "intent": "move", "id": 8},
    {"token": ["run", "home"], "slots": list("OB"), "upos": list("VN"), "intent": "move", "id": 9},
]


def first_pieces(result, column):
    reader = ShardReader(result)
    rows = {row: reader.vocab[column].decode(each[column]) for row, each in enumerate(reader)}
    return list(to_words(result, rows).values())


def test_kept_columns_are_on_every_row_and_labels_keep_their_ids(tmp_path):
    source = write(tmp_path / "data", JOINT, labels=["slots", "intent"])
    result = tokenize(head(source, 1), hub(BERT), keep=["intent", "id"], max_length=4, overlong="split")
    assert ShardReader(result).vocab["intent"].words == ("move", "eat")
    (batch,) = load(LOADER, result, 50)
    rows = len(batch.ids)
    assert rows > 1 and batch["intent"].tolist() == [1] * rows and batch["id"].tolist() == [7] * rows


@pytest.mark.parametrize("stored", ["class", "string", "named int"])
def test_a_kept_label_column_takes_a_vocabulary(tmp_path, stored):
    rows = [{"token": ["a"], "intent": int(name == "b") if stored == "named int" else name} for name in "bab"]
    labels = {"class": ["intent"], "string": [], "named int": {"intent": ["a", "b"]}}[stored]
    source = write(tmp_path / "data", rows, labels=labels)
    result = tokenize(source, hub(BERT), keep="intent", vocab={"intent": Vocab(list("xab"), kind="labels")})
    assert [example["intent"] for example in ShardDataset(result, shuffle=False)] == [2, 1, 2]
    with pytest.raises(InputError, match=r"data, example 0: 'intent' has labels that vocab does not"):
        tokenize(source, hub(BERT), keep="intent", vocab={"intent": Vocab(["a"], kind="labels")})


@pytest.mark.parametrize("intents", [["b", "a"], [1, 0]])
def test_a_kept_class_can_be_renamed(tmp_path, intents):
    rows = [{"text": "a", "token": ["a"], "intent": intent, "id": 7} for intent in intents]
    source = write(tmp_path / "data", rows, labels={"intent": ["a", "b"]})
    train = ShardDataset(tokenize(source, hub(BERT), text="text", keep={"intent": "labels"}), shuffle=False)
    assert [each["labels"] for each in train] == [1, 0] and train.vocab["labels"].words == ("a", "b")
    vocab = {"labels": Vocab(list("xba"), kind="labels")}
    dev = tokenize(source, hub(BERT), text="text", keep={"intent": "labels"}, vocab=vocab)
    assert [each["labels"] for each in ShardDataset(dev, shuffle=False)] == [1, 2]
    for name in "xy":
        assert ShardReader(tokenize(source, hub(BERT), keep={"id": name}))[0][name] == 7
    with pytest.raises(UsageError, match="a name of its own"):
        tokenize(source, hub(BERT), keep={"id": "x", "intent": "x"})


def test_a_class_that_was_named_labels_does_not_take_the_vocabulary_of_the_tags(tmp_path):
    rows = [{"token": ["a", "b"], "tag": ["O", "B"], "labels": "B"}]
    source = write(tmp_path / "data", rows, labels={"tag": ["O", "B"], "labels": ["B", "C"]})
    train = ShardReader(tokenize(source, hub(BERT), keep={"labels": "topic"}))
    for vocab in (train.vocab, train.vocab["labels"], ShardReader(source).vocab):
        dev = ShardReader(tokenize(source, hub(BERT), keep={"labels": "topic"}, vocab=vocab))
        assert (dev.vocab["labels"].words, dev.vocab["topic"].words) == (("O", "B"), ("B", "C"))


def test_to_words_takes_the_rows_of_a_subset_in_order(tmp_path):
    result = tokenize(write(tmp_path / "data", [{"token": ["a"]}] * 4), hub(BERT))
    subset, rows = select(result, [1, 3]), torch.tensor([[0, 5, 0], [0, 6, 0]])
    for given in (rows, rows.numpy(), rows.tolist(), {1: rows[0], 3: rows[1]}):
        assert to_words(subset, given) == {1: [5], 3: [6]}
    with pytest.raises(UsageError, match="keys 0, which are not in"):
        to_words(subset, dict(enumerate(rows)))
    with pytest.raises(UsageError, match="has 2 rows, but the data has 4"):
        to_words(result, rows)


def test_dropped_labels_are_named(tmp_path):
    source = write(tmp_path / "data", JOINT, labels=["slots", "upos", "intent"])
    with pytest.warns(ShardWarning, match=r"'upos', 'intent'.*tags=\['slots', 'upos'\] and keep=\['intent'\]"):
        result = tokenize(source, hub(BERT), tags="slots")
    assert tokenize(source, hub(BERT), tags="slots", keep=[]) == result


def test_several_tag_columns_keep_their_names_and_get_no_special_classes(tmp_path):
    source = write(tmp_path / "data", JOINT, labels=["slots"])  # So upos is stored as words.
    result = tokenize(source, hub(ROBERTA), tags=["slots", "upos"])
    assert ShardReader(result).columns == ["input_ids", "attention_mask", "slots", "upos"]
    for column in ("slots", "upos"):
        assert first_pieces(result, column) == [record[column] for record in JOINT]
    (batch,) = load(LOADER, result, 3)
    assert torch.equal(batch["slots"] == -100, batch["upos"] == -100) and (batch["upos"][~batch.mask] == -100).all()
    for vocab in (None, ShardReader(source).vocab):
        single = tokenize(source, hub(ROBERTA), tags="upos", keep=[], vocab=vocab)
        assert ShardReader(single).vocab["labels"].words == tuple("NVAR")
        assert first_pieces(single, "labels") == [record["upos"] for record in JOINT]


def test_a_mixture_gets_one_numbering_and_keeps_its_weights(tmp_path):
    first = write(tmp_path / "first", JOINT, labels=["slots", "intent"])
    other = write(tmp_path / "other", [{"token": list("abc"), "tag": list("IIO"), "intent": "ask"}], labels="intent")
    mixture = tokenize(mix([first, other], [1, 3], examples=12), hub(BERT), keep="intent")
    dataset = ShardDataset(mixture, shuffle=False)
    labels, intents = dataset.vocab["labels"], dataset.vocab["intent"]
    assert (labels.words, intents.words) == (tuple("OBI"), ("move", "eat", "ask"))
    found = [(intents.words[each["intent"]], [labels.words[n] for n in each["labels"] if n >= 0]) for each in dataset]
    assert sorted(found) == sorted([("ask", list("IIO"))] * 9 + [(each["intent"], each["slots"]) for each in JOINT])
    unnamed = write(tmp_path / "unnamed", [{"token": ["a"], "tag": [0]}])
    with pytest.raises(UsageError, match="cannot be numbered jointly"):
        tokenize(mix([other, unnamed]), hub(BERT), keep=[])
    plain_ints = write(tmp_path / "ints", [{"token": ["a"], "tag": ["O"], "intent": 0}])
    with pytest.raises(UsageError, match="labels of 'intent' have names in"):
        tokenize(mix([other, plain_ints]), hub(BERT), keep="intent")


def test_words_need_no_pad_token_and_no_padding_on_the_right(source):
    tokenizer = hub(GPT2, padding_side="left")
    (batch,) = load(LOADER, tokenize(head(source, 4), tokenizer), 4)
    assert set(batch["input_ids"][batch["attention_mask"] == 0].tolist()) == {tokenizer.eos_token_id}
    assert batch["attention_mask"][:, 0].all() and tokenizer.pad_token is None


def test_a_byte_level_step_late_in_a_sequence_gets_one_space_a_word(tmp_path, transformers):
    from tokenizers import Tokenizer, pre_tokenizers

    backend = Tokenizer.from_str(hub(GPT2).backend_tokenizer.to_str())
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(False)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<|endoftext|>")
    result = tokenize(write(tmp_path / "data", [{"token": ["well-known", "words"]}]), tokenizer)
    assert tokenizer.decode(ShardReader(result)[0]["input_ids"]) == " well-known words"


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch, transformers):
    hub(ROBERTA)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.AutoModelForTokenClassification, "from_pretrained", tiny_model)  # no weights
    write(tmp_path / "train", sentences(30))
    write(tmp_path / "dev", dev := sentences(20, seed=1))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "derived.md").read_text(), re.DOTALL):
        exec(compile(block, "docs/derived.md", "exec"), names)
    assert [len(names["tags"][n]) for n in range(20)] == [len(record["tag"]) for record in dev]
    assert {tag for tags in names["tags"].values() for tag in tags} <= set(TAGS)
