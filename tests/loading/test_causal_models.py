"""`Collate(causal=True)` with real models of transformers, and the script that trains one."""

import numpy as np
import pytest
import torch

from shardio import Collate, InputError, Loader, ShardDataset, ShardReader, ShardWarning, mix, write_shards
from tests.derived.test_subwords import hub
from tests.support import cli, write

pytestmark = pytest.mark.integration

GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The river rose all night, and by morning the lower field was a lake.",
    "def area(radius):\n    return 3.14159 * radius ** 2",
    "Hello",
    "She counted the coins twice, because the first total had seemed too good to be true, and then once more.",
    "Trains to the coast leave every hour.",
    "Mix flour, water and salt, and leave the dough to rest.",
]
LAYOUTS = {
    "padded": ({"batch_size": 8}, {"pad_to": 8}),
    "packed": ({"batch_size": 4, "pack_to": 48}, {}),
    "packed to one shape": ({"batch_size": 4, "pack_to": 64, "drop_last": True}, {}),
    "split": ({"batch_size": 12, "pack_to": 12, "overlong": "split"}, {}),
    "flattened": ({"batch_size": 8}, {"flatten": True}),
}


def tiny_decoder(name, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, **sizes), dtype=torch.float32)


@pytest.fixture(scope="module", params=[GPT2, LLAMA])
def model_and_data(request, tmp_path_factory):
    tokenizer = hub(request.param)
    from transformers import AutoModelForCausalLM

    documents = tokenizer(TEXTS)["input_ids"]
    records = [{"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]} for ids in documents]
    model = AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32).eval()
    return model, write(tmp_path_factory.mktemp("documents") / "data", records)


@pytest.mark.parametrize(("attention", "columns"), [("sdpa", ["input_ids"]), ("eager", ["input_ids", "labels"])])
@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_the_loss_is_that_of_the_documents_alone(model_and_data, layout, attention, columns):
    model, path = model_and_data
    model.set_attn_implementation(attention)
    options, collate = LAYOUTS[layout]
    (batch,) = Loader(ShardDataset(path, columns=columns, **options), collate=Collate(causal=True, **collate))

    total = count = 0
    size = options.get("pack_to", 999)
    for record in ShardReader(path):
        tokens, labels = (torch.tensor(record[name]).split(size) for name in ("input_ids", columns[-1]))
        for piece, targets in zip(tokens, labels, strict=True):
            logits = model(piece[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits[:-1], targets[1:], reduction="sum")
            count += (targets[1:] != -100).sum()
    assert (batch["labels"] != -100).sum() == count
    assert float(model(**batch).loss) == pytest.approx(float(total / count), abs=1e-4)


@pytest.mark.parametrize("columns", [["input_ids"], ["input_ids", "labels"]])
def test_a_flattened_batch_is_that_of_transformers(tmp_path, columns):
    transformers = pytest.importorskip("transformers")
    rng = np.random.default_rng(0)
    records = [{name: rng.integers(99, size=size).tolist() for name in columns} for size in rng.integers(1, 40, 200)]
    dataset = ShardDataset(write(tmp_path / "data", records), batch_size=3, pack_to=64)
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    for batch in Loader(dataset, collate=Collate(causal=True, flatten=True)):
        for name, wanted in theirs([records[id] for id in batch.ids]).items():
            assert type(batch[name]) is type(wanted)
            torch.testing.assert_close(batch[name], wanted, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"pack_to": 40, "overlong": "split"}])
def test_texts_among_chats_are_learnt_whole_and_chats_keep_their_labels(tmp_path, options):
    tokenizer, texts, chats = hub(LLAMA), tmp_path / "texts", tmp_path / "chats"
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": TEXTS[3]}]
    write_shards([{"text": text} for text in TEXTS], texts, tokenizer=tokenizer)
    write_shards([{"messages": chat}], chats, tokenizer=tokenizer)
    assert cli("merge", texts, chats, tmp_path / "merged").exit_code == 0
    rows = [record["input_ids"] for record in ShardReader(texts)] + [ShardReader(chats)[0]["labels"]]
    size = options.get("pack_to", 999)
    wanted = [[-100, *row[start + 1 : start + size]] for row in rows for start in range(0, len(row), size)]
    for data in (mix([texts, chats]), mix([chats, texts], [1, 6]), tmp_path / "merged"):
        (batch,) = Loader(ShardDataset(data, batch_size=9, **options), collate=Collate(causal=True))
        assert sorted(row.tolist() for row in batch.unpad("labels")) == sorted(wanted)
    with pytest.warns(ShardWarning, match="will learn the prompts too"):
        Loader(ShardDataset(chats, columns="input_ids", batch_size=1), collate=Collate(causal=True))
    with pytest.warns(ShardWarning, match=r"give Collate\(causal=True\)"):
        Loader(ShardDataset(texts, batch_size=1, pack_to=64))


def test_data_of_two_tokenizers_cannot_be_mixed(tmp_path):
    paths = [tmp_path / "gpt2", tmp_path / "llama"]
    for path, name in zip(paths, (GPT2, LLAMA), strict=True):
        write_shards([{"text": "Hello"}], path, tokenizer=hub(name))
    with pytest.raises(InputError, match="the same id would stand for different tokens"):
        ShardDataset(mix(paths))
    assert len(ShardDataset(mix(paths, [0, 1]))) == 1


def test_the_script_refuses_a_model_that_ignores_the_bounds_of_documents(tmp_path, shards):
    transformers = pytest.importorskip("transformers")
    from tools.train_causal_lm import main

    transformers.BloomConfig(vocab_size=99, hidden_size=16, n_layer=1, n_head=1).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="lets packed documents see each other"):
        main([str(shards), str(tmp_path / "out"), "--model", str(tmp_path), "--from-scratch"])


def test_the_script_resumes_exactly_and_with_fewer_rows(tmp_path, capsys):
    hub(GPT2)
    from tools.train_causal_lm import main

    tiny_decoder(GPT2).save_pretrained(tmp_path / "tiny")
    data = write(tmp_path / "data", [{"input_ids": list(range(5, 5 + size))} for size in range(2, 14)])

    def train(out, updates, rows=2):
        options = f"--length 8 --rows {rows} --accumulate 2 --updates {updates} --rate 0.05 --warm-up 1"
        main([str(data), str(tmp_path / out), "--model", str(tmp_path / "tiny"), *options.split()])
        return capsys.readouterr().out.splitlines()

    whole = train("whole", 9)
    losses = [float(line.split()[-1]) for line in whole]
    assert losses[-1] < losses[0] - 1 and "epoch 2" in whole[-1]
    assert train("resumed", 3) + train("resumed", 9) == whole
    assert len(train("resumed", 11, rows=1)) == 2
