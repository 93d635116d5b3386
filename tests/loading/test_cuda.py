import pytest
import torch
from torch.utils.data import DataLoader

from shardio import Collate, Loader, ShardDataset
from shardio.torch.device import _side_stream
from tests.loading.ways import plain
from tests.support import python

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
paths = pytest.mark.parametrize("transform", [None, lambda example, rng: example])


def dataset(path, **options):
    data = ShardDataset(path, batch_size=8, window=64, **options)
    data.set_epoch(0)
    return data


@paths
def test_a_loader_pins_columns_and_lengths(shards, transform):
    data = dataset(shards, transform=transform)
    for pinned, batch in zip(Loader(data, pin_memory=True), Loader(data), strict=True):
        assert all(column.is_pinned() for column in pinned) and pinned.lengths.is_pinned()
        assert plain(pinned) == plain(batch)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataloader_pins_through_the_hook(shards, workers):
    for batch in DataLoader(dataset(shards), 8, num_workers=workers, pin_memory=True):
        assert batch["token"].is_pinned() and batch.lengths.is_pinned()


@paths
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_batches_are_whole_when_the_gpu_lags_behind(shards, transform, workers):
    """The sums are queued behind slow kernels, so memory that was reused too early would show in them."""
    data, load = dataset(shards, transform=transform), torch.rand(2048, 2048, device="cuda")
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in Loader(data, device="cuda", workers=workers):
            assert batch["token_idx"].is_cuda and batch.mask.is_cuda and batch.lengths.is_cpu
            torch.mm(load, load)
            sums.append(batch["token_idx"].sum())
    torch.cuda.synchronize()
    assert [int(value) for value in sums] == [int(batch["token_idx"].sum()) for batch in Loader(data)]


@paths
def test_a_batch_is_not_read_before_its_copy_has_ended(shards, transform):
    """The side stream is held up, so a loop that did not wait for it would read memory that is not yet written."""
    data = dataset(shards, transform=transform)
    wanted = [int(batch["token_idx"].sum()) for batch in Loader(data)]
    # Allocating fresh memory can wait for the whole GPU, and cached memory may still hold the same batches. This epoch
    # leaves enough memory in the caches, filled with zeros.
    for batch in list(Loader(data, device="cuda")):
        for column in batch:
            column.zero_().sum()  # Loading the kernel of the sum can wait for the whole GPU too.
    del batch, column
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
        torch.cuda._sleep(2_000_000_000)
    sums = [batch["token_idx"].sum() for batch in Loader(data, device="cuda")]
    assert [int(value) for value in sums] == wanted


def test_reserved_memory_does_not_grow_with_the_epochs(shards):
    def reserved_after(epochs):
        for _ in range(epochs):
            list(Loader(dataset(shards), device="cuda"))
            torch.cuda.synchronize()
        return torch.cuda.memory_reserved()

    assert reserved_after(3) == reserved_after(20)


def test_pinning_works_if_the_default_device_is_the_gpu(shards):
    with torch.device("cuda"):
        assert all(batch["token"].is_pinned() for batch in Loader(dataset(shards), pin_memory=True, workers=0))


def test_an_lstm_on_the_gpu_takes_a_packed_batch(shards):
    batch = next(iter(Loader(dataset(shards, shuffle=False), device="cuda", collate=Collate(batch_first=False))))
    embed, lstm = torch.nn.Embedding(300, 4).cuda(), torch.nn.LSTM(4, 3).cuda()
    _, (last, _) = lstm(batch.pack(embed(batch["token"])))
    for row, length in enumerate(batch.lengths.tolist()):
        torch.testing.assert_close(last[0, row], lstm(embed(batch["token"][:length, row]))[0][-1], atol=1e-3, rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_rank_on_the_second_gpu_makes_no_context_on_the_first(shards):
    script = """
import sys, torch, shardio
torch.cuda.set_device(1)
loader = shardio.Loader(shardio.ShardDataset(sys.argv[1], batch_size=8), device="cuda")
print({str(batch["token"].device) for batch in loader}, torch._C._cuda_hasPrimaryContext(0))
"""
    assert python("-c", script, shards).stdout == "{'cuda:1'} False\n"
