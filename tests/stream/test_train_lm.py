"""The language-model script at a tiny size, and its model under DDP."""

import re
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shardio import TokenStream, Vocab
from tests.distributed import launch
from tests.stream.model import TOKENS, expected, plain
from tests.support import cli
from tools import train_lm

LINES = ["the cat sat down", "a dog ran off", "the bird flew up"]


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """An epoch has 5 windows. Alone, the other texts would have other ids."""
    folder = tmp_path_factory.mktemp("lm")
    texts = {"train": LINES * 6, "valid": [*LINES[1:], *LINES * 2], "test": [LINES[2], *LINES * 2]}
    for name, lines in texts.items():
        (folder / f"{name}.txt").write_text("\n".join(lines))
        assert cli("write", folder / f"{name}.txt", folder / name, "--format", "text", "--eos", "<eos>").exit_code == 0
    sizes = "--size 16 --batch-size 3 --eval-batch-size 1 --bptt 7 --save-every 2 --device cpu"
    return lambda out, *more: [*(str(folder / name) for name in texts), str(out), *sizes.split(), *more]


def weights(folder):
    return torch.load(folder / "checkpoint.pt")["model"]


def test_it_learns_and_lowers_the_rate_after_six_epochs(arguments, tmp_path, capsys):
    result = train_lm.main(
        arguments(tmp_path, "--epochs", "14", "--layers", "1", "--dropout", "0", "--save-every", "9")
    )
    rates, scores = zip(*re.findall(r"rate (\S+) valid perplexity (\S+)", capsys.readouterr().out), strict=True)
    assert rates[:8] == (*["1.0000"] * 6, "0.8333", "0.6944")
    assert float(scores[-1]) < 3 < 8 < float(scores[0]) and result < 3
    assert "<eos>" in Vocab.load(tmp_path / "vocab.json")


def test_a_run_stopped_at_every_checkpoint_ends_with_the_same_weights(arguments, tmp_path, monkeypatch):
    result, save = train_lm.main(arguments(tmp_path / "whole", "--epochs", "2")), train_lm.save

    def save_and_stop(*parts):
        save(*parts)
        raise KeyboardInterrupt

    monkeypatch.setattr(train_lm, "save", save_and_stop)
    for _ in range(6):  # after windows 2, 4 and 5 of each epoch
        with pytest.raises(KeyboardInterrupt):
            train_lm.main(arguments(tmp_path / "broken", "--epochs", "2"))
    assert train_lm.main(arguments(tmp_path / "broken", "--epochs", "2")) == result
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)


def tiny_model():
    torch.manual_seed(0)
    return train_lm.LanguageModel(len(TOKENS) + 1, 8, 1, 0)


def learn(model, batches, hidden=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        loss, hidden = model(x, y, hidden)
        optimizer.zero_grad()
        (loss / len(x)).backward()
        optimizer.step()
    return hidden


def stop_and_resume(folder, text):
    stream = TokenStream(text, batch_size=3, bptt=3)  # before there is a process group
    dist.init_process_group("gloo")
    model, before = DistributedDataParallel(tiny_model()), list(islice(stream, 2))
    hidden, shared = learn(model, before), [stream.state_dict()]
    dist.broadcast_object_list(shared)
    resumed = TokenStream(text, batch_size=3, bptt=3)
    resumed.load_state_dict(shared[0])
    after = list(resumed)
    learn(model, after, hidden)
    return {"batches": plain(before + after), "state": stream.state_dict(), "bias": model.module.score.bias.tolist()}


@pytest.mark.integration
def test_two_ranks_that_resume_train_like_one_process_with_all_lanes(text, tmp_path):
    ranks, model = launch.children(stop_and_resume, tmp_path, 2, text), tiny_model()
    learn(model, TokenStream(text, batch_size=6, bptt=3))
    assert ranks[0]["state"] == ranks[1]["state"]
    for rank, result in enumerate(ranks):
        assert result["batches"] == expected(TOKENS, 3, 3, rank, 2)
        assert result["bias"] == pytest.approx(model.score.bias.tolist(), abs=1e-6)
