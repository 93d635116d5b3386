"""The tagger script at a tiny size, and the demo that ends with it."""

import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_packed_sequence

from benchmarks.tagging import baseline
from shardio import Collate, Loader, ShardDataset
from tests.support import ROOT, cli, corpus, files, sentence, write, write_jsonl
from tools import train_tagger

EMPTY = {"token": [], "tag": []}
# With batches of 8, an epoch has 8 steps, and a batch with no tokens at all.
RECORDS = [sentence(number, 1 + number % 7) for number in range(52)]
RECORDS[20:20] = [EMPTY] * 12


@pytest.fixture(autouse=True)
def one_thread():
    """The tensors are tiny, so more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data", RECORDS)


def arguments(data, run, *more):
    return list(map(str, ["train", data, run, "--size", 16, "--batch-size", 8, "--device", "cpu", *more]))


def train(*given):
    return train_tagger.train(train_tagger.parse(arguments(*given)))


def weights(run):
    return torch.load(run / "checkpoint.pt")["model"]


@pytest.fixture
def model_and_batch(data):
    dataset = ShardDataset(data, columns="token", chars=5, batch_size=6, shuffle=False)
    torch.manual_seed(0)
    model = train_tagger.Tagger(len(dataset.vocab["token"]), len(dataset.vocab["chars"]), 5, 8).eval()
    batch = list(Loader(dataset))[3]
    assert batch.lengths.tolist() == [5, 6, 0, 0, 0, 0]
    rows = [0, 2, 1, 3]  # out of order, with an empty row in each half
    return model, (batch["token"][rows], batch["chars"][rows], batch.lengths[rows])


def test_a_batch_gives_each_sentence_what_it_gives_alone(model_and_batch):
    model, batch = model_and_batch
    for scores, token, chars, length in zip(model(*batch), *batch, strict=True):
        torch.testing.assert_close(scores[:length], model(token[None, :length], chars[None, :length], length[None])[0])


def test_the_halves_that_data_parallel_makes_keep_the_full_width(model_and_batch):
    model, batch = model_and_batch
    halves = [model(*half) for half in zip(*(tensor.chunk(2) for tensor in batch), strict=True)]
    assert [half.shape for half in halves] == [(2, 6, 5)] * 2
    torch.testing.assert_close(torch.cat(halves), model(*batch))


@pytest.mark.parametrize("batch_first", [True, False])
def test_an_lstm_in_either_layout_unpacks_to_the_batchs_shape_and_mask(data, batch_first):
    dataset = ShardDataset(data, columns="token", batch_size=9, shuffle=False)
    batch = next(iter(Loader(dataset, collate=Collate(batch_first=batch_first, pad_to=8))))
    embed = torch.nn.Embedding(len(dataset.vocab["token"]), 4)
    lstm = torch.nn.LSTM(4, 3, bidirectional=True, batch_first=batch_first)
    outputs, _ = pad_packed_sequence(lstm(batch.pack(embed(batch["token"])))[0], batch_first, total_length=8)
    assert torch.equal(outputs.any(dim=2), batch.mask)


@pytest.mark.integration
@pytest.mark.parametrize("way", [[], ["--no-bucket"]])
def test_it_learns_and_then_tags_in_input_order_without_the_dataset(data, tmp_path, way, capsys, monkeypatch):
    run = tmp_path / "run"
    epochs = train(data, run, "--dev", data, "--epochs", 15, "--rate", 0.03, *way)
    assert epochs[-1].loss < epochs[0].loss / 2 and epochs[-1].accuracy > 0.8
    predicted = (run / "predictions.txt").read_text().splitlines()
    pairs = [
        pair for x, line in zip(RECORDS, predicted, strict=True) for pair in zip(x["tag"], line.split(), strict=True)
    ]
    assert sum(given == found for given, found in pairs) / len(pairs) == epochs[-1].accuracy

    shutil.rmtree(data)
    lines = [" ".join(record["token"]) for record in RECORDS]
    text = "\n".join([*lines[::-1], *[" "] * 64, *lines, "Größe\tnever-seen-in-training"])
    (tmp_path / "text").write_text(text, "utf-8")
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    for source in ([str(tmp_path / "text")], []):
        capsys.readouterr()
        train_tagger.main(["tag", str(run), *source, "--device", "cpu"])
        *found, last = capsys.readouterr().out.splitlines()
        assert found == [*predicted[::-1], *[""] * 64, *predicted] and len(last.split()) == 2


@pytest.mark.integration
def test_a_run_stopped_at_every_checkpoint_ends_with_the_same_weights(data, tmp_path, monkeypatch):
    options, save = ("--dev", data, "--epochs", 2, "--save-every", 3), train_tagger.save
    whole = train(data, tmp_path / "whole", *options)
    train(data, tmp_path / "other", *options, "--seed", 1)
    assert not torch.equal(weights(tmp_path / "other")["score.bias"], weights(tmp_path / "whole")["score.bias"])

    def save_and_stop(*parts):
        save(*parts)
        raise KeyboardInterrupt

    monkeypatch.setattr(train_tagger, "save", save_and_stop)
    for _ in range(6):  # after steps 3, 6 and 8 of each epoch
        with pytest.raises(KeyboardInterrupt):
            train(data, tmp_path / "broken", *options)
    assert train(data, tmp_path / "broken", *options)[-1].accuracy == whole[-1].accuracy
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("change", "told"), [(["--size", 8], "--size 16"), (["--no-bucket"], "bucket"), (["--words", 9], "vocab")]
)
def test_a_checkpoint_of_other_options_is_refused_and_kept(data, tmp_path, change, told):
    train(data, tmp_path / "run", "--epochs", 1)
    before = files(tmp_path / "run")
    with pytest.raises(SystemExit, match=told):
        train_tagger.main(arguments(data, tmp_path / "run", *change))
    assert files(tmp_path / "run") == before


@pytest.mark.integration
@pytest.mark.parametrize(
    ("records", "scored"),
    [(RECORDS[:1], 1), ([EMPTY, {"token": ["untagged"]}, RECORDS[1]], 3), (RECORDS[:10], 1), (RECORDS[:7] * 900, 5)],
)
def test_without_dev_data_it_holds_out_a_tenth_of_what_it_reads(tmp_path, records, scored):
    (epoch,) = train(write(tmp_path / "data", records), tmp_path / "run", "--epochs", 1, "--tokens", 200)
    assert 0 <= epoch.accuracy <= 1 and all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())
    assert len((tmp_path / "run" / "predictions.txt").read_text().splitlines()) == scored


@pytest.mark.parametrize("record", [{"token": ["a"]}, {"token": ["a"], "tag": [3]}, EMPTY])
def test_data_without_words_and_tags_gets_a_message(tmp_path, record, capsys):
    with pytest.raises(SystemExit, match="3"):
        train_tagger.main(arguments(write(tmp_path / "data", [record]), tmp_path / "run"))
    assert "lacks the columns token and tag" in capsys.readouterr().err


@pytest.mark.integration
@pytest.mark.parametrize("own", [None, RECORDS * 30, [{"token_idx": [1]}]], ids=["made", "own", "untagged"])
def test_the_demo_ends_with_a_tagger_that_has_learnt(tmp_path, own):
    venv = Path(sys.executable).parent.parent
    if not shutil.which("make") or not (venv / "bin" / "shardio").exists():
        pytest.skip("needs make, and shardio installed beside this Python")
    (tmp_path / "demo" / "tagger").mkdir(parents=True)
    (tmp_path / "demo" / "tagger" / "checkpoint.pt").write_text("of an earlier demo")
    given = [f"CORPUS={write_jsonl(tmp_path / 'my corpus.jsonl', own)}"] if own else []
    command = ["make", "demo", f"VENV={venv}", f"--old-file={venv}/.installed", f"DEMO={tmp_path / 'demo'}", *given]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if own and "tag" not in own[0]:
        assert "No tagger is trained" in done.stderr
    else:
        assert float(re.findall(r"accuracy (\S+)%", done.stdout)[-1]) > 70


@pytest.mark.integration
def test_one_epoch_on_ewt_reaches_90_percent(tmp_path):
    for part in ("train", "dev"):
        assert cli("write", corpus(f"ewt-{part}.conllu.gz"), tmp_path / part).exit_code == 0
    assert round(baseline(tmp_path / "train", tmp_path / "dev"), 3) == 0.861
    given = ["train", tmp_path / "train", tmp_path / "run", "--dev", tmp_path / "dev", "--epochs", 1]
    (epoch,) = train_tagger.train(train_tagger.parse(list(map(str, given))))
    assert epoch.accuracy >= 0.9
