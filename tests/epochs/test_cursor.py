"""The epoch and the position stay right with several iterators, threads and processes at once."""

import concurrent.futures.process
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from shardio import Loader, ShardDataset, ShardWarning, TokenStream, UsageError, head
from tests.epochs.runs import seen, take
from tests.support import python


def epoch_ids(path, epoch, **options):
    dataset = ShardDataset(path, batch_size=8, **options)
    dataset.set_epoch(epoch)
    return seen([take(Loader(dataset))])


def start_second_worker_late(worker):
    time.sleep(0.5 * worker)


def start_first_worker_late(worker):
    time.sleep(0.5 * (1 - worker))


def seeded_loader(dataset, **options):
    return DataLoader(dataset, 8, num_workers=2, generator=torch.Generator().manual_seed(0), **options)


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(method, marks=pytest.mark.integration) for method in ("spawn", "forkserver"))]
)
@pytest.mark.parametrize("persistent", [False, True])
def test_two_equally_seeded_dataloaders_each_get_a_whole_epoch(shards, method, persistent):
    part = head(shards, 960)
    dataset = ShardDataset(part, batch_size=8)
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    first = seeded_loader(dataset, worker_init_fn=start_second_worker_late, **options)
    second = seeded_loader(dataset, worker_init_fn=start_first_worker_late, **options)
    for epochs in ((0, 1), (2, 3)):
        one, other = zip(*zip(first, second, strict=True), strict=True)
        assert sorted([seen([take(one)]), seen([take(other)])]) == sorted(epoch_ids(part, epoch) for epoch in epochs)


def test_dataloaders_that_start_their_workers_from_two_threads_each_get_a_whole_epoch(shards):
    dataset = ShardDataset(shards, batch_size=8)
    both_have_started_one = threading.Barrier(2, timeout=60)

    class InTurn(type(multiprocessing.get_context("fork"))):
        def Process(self, **arguments):
            both_have_started_one.wait()
            return super().Process(**arguments)

    loaders = [seeded_loader(dataset, multiprocessing_context=InTurn()) for _ in range(2)]
    found = []
    threads = [threading.Thread(target=lambda each: found.append(seen([take(each)])), args=[each]) for each in loaders]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(found) == sorted(epoch_ids(shards, epoch) for epoch in (0, 1))


@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize("workers", [2, 3])
def test_persistent_workers_stay_in_step_if_only_some_had_reached_the_dataset(shards, set_epoch, workers):
    first, second = (ShardDataset(head(shards, 192), batch_size=8) for _ in range(2))
    loader = DataLoader(first + second, 8, num_workers=workers, persistent_workers=True)
    # The DataLoader has asked for 2 batches a worker ahead, so that all workers but one begin the second dataset.
    list(islice(loader, 24 - workers - 1))
    for epoch in (5, 6):
        if set_epoch:
            second.set_epoch(epoch)
        ids = seen([take(list(loader)[24:])])
        assert sorted(ids) == list(range(192))
        assert not set_epoch or ids == epoch_ids(head(shards, 192), epoch)


class FirstExamples(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from islice(self.dataset, 16)


def test_workers_stay_in_step_if_a_wrapper_stops_one_before_another_has_begun(shards):
    wrapper = FirstExamples(ShardDataset(shards, batch_size=8))
    loader = seeded_loader(wrapper, worker_init_fn=start_second_worker_late, persistent_workers=True)
    for epoch in (0, 1):
        assert seen([take(loader)]) == epoch_ids(shards, epoch)[:32]


class AllOfALoader(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield seen([take(self.loader)])


def test_workers_that_each_run_a_loader_agree_on_the_epoch(shards):
    loader = DataLoader(AllOfALoader(Loader(ShardDataset(shards, batch_size=8))), batch_size=None, num_workers=2)
    for epoch in (0, 1):
        assert list(loader) == [epoch_ids(shards, epoch)] * 2


def test_ranks_that_are_forked_from_one_parent_each_count_their_own_epochs(shards):
    dataset = ShardDataset(shards, batch_size=8)
    take(DataLoader(dataset, 8, num_workers=1))
    fork = multiprocessing.get_context("fork")
    parent_moved_on, results = fork.Event(), fork.SimpleQueue()

    def rank():
        parent_moved_on.wait(60)
        results.put([seen([take(DataLoader(dataset, 8, num_workers=2))]) for _ in range(2)])

    children = [fork.Process(target=rank) for _ in range(2)]
    for child in children:
        child.start()
    dataset.set_epoch(9)
    parent_moved_on.set()
    assert [results.get() for _ in children] == [[epoch_ids(shards, 1), epoch_ids(shards, 2)]] * 2
    for child in children:
        child.join()
    assert seen([take(Loader(dataset))]) == epoch_ids(shards, 9)


MAKERS = {
    "Loader": lambda path: Loader(ShardDataset(path, batch_size=8), workers=0),
    "TokenStream": lambda path: TokenStream(path, batch_size=4, bptt=35),
}
either = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@either
@pytest.mark.parametrize("had_workers", [False, True])
def test_a_thread_that_reads_the_position_never_undoes_set_epoch(shards, make, had_workers):
    loader, done = make(head(shards, 8)), threading.Event()
    if had_workers:  # From then on the epoch is kept where workers can see it.
        list(DataLoader([0], num_workers=1))

    def watch():
        while not done.is_set():
            loader.step, loader.epoch, loader.state_dict()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as thread:
            watching = thread.submit(watch)
            found = []
            for epoch in range(0, 600, 2):
                loader.set_epoch(epoch)
                list(loader)
                found.append(loader.epoch)
            done.set()
            watching.result()
    finally:
        done.set()
        sys.setswitchinterval(interval)
    assert found == list(range(0, 600, 2))


def plain(batches):
    return [[column.tolist() for column in batch] for batch in batches]


@either
@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize("step", [1, 60, "last"])
def test_a_peek_inside_the_loop_does_not_move_the_position(shards, make, set_epoch, step):
    loader, resumed = make(shards), make(shards)
    step = len(loader) if step == "last" else step
    if set_epoch:
        loader.set_epoch(0)
    rest = []
    for done, batch in enumerate(loader, 1):
        if done == step:
            next(iter(loader))
            assert (loader.epoch, loader.step) == (0, step)
            resumed.load_state_dict(loader.state_dict())
        elif done > step:
            rest.append(batch)
    resumed.set_epoch(0)
    assert plain(resumed) == plain(rest)


@either
def test_leaving_the_loop_just_after_a_peek_keeps_the_loops_position(shards, make):
    loader = make(shards)
    for _ in loader:
        if loader.step == 60:
            next(iter(loader))
            break
    assert loader.state_dict()["step"] == 60


@either
def test_a_peek_inside_a_resumed_loop_is_no_lost_resume(shards, make):
    loader = make(shards)
    list(islice(loader, 30))
    loader.load_state_dict(loader.state_dict())
    steps = []
    for _ in loader:
        next(iter(loader))
        steps.append(loader.state_dict()["step"])
    assert steps == list(range(31, len(loader) + 1))


@either
def test_a_kept_peek_from_before_the_loop_is_ignored(shards, make):
    loader = make(shards)
    kept = iter(loader)
    next(kept)
    assert [loader.state_dict()["step"] for _ in loader] == list(range(1, len(loader) + 1))
    assert (loader.state_dict()["epoch"], loader.step) == (1, len(loader))


@either
def test_an_iterator_over_an_earlier_epoch_is_ignored_after_set_epoch(shards, make):
    loader = make(shards)
    kept = iter(loader)
    list(islice(kept, 50))
    loader.set_epoch(1)
    assert [loader.state_dict()["step"] for _ in islice(loader, 3)] == [1, 2, 3]
    assert (loader.state_dict()["epoch"], loader.step) == (1, 3)


@either
@pytest.mark.filterwarnings("ignore:two iterators")
@pytest.mark.parametrize(("warm_up", "epochs", "steps"), [(50, 0, 20), (50, 2, 3), (1, 1, 1)])
def test_a_kept_iterator_from_a_warm_up_does_not_take_over_the_position(shards, make, warm_up, epochs, steps):
    loader = make(shards)
    kept = iter(loader)
    list(islice(kept, warm_up))
    for _ in range(epochs):
        list(loader)
    list(islice(loader, steps))
    state = loader.state_dict()
    assert (loader.epoch, loader.step) == (state["epoch"], state["step"]) == (epochs + 1, steps)


@either
def test_a_peek_at_another_epoch_does_not_move_the_position(shards, make):
    loader = make(shards)
    loader.set_epoch(0)
    loop = iter(loader)
    list(islice(loop, 60))
    loader.set_epoch(9)
    next(iter(loader))
    loader.set_epoch(0)
    assert loader.state_dict()["step"] == 60


@either
@pytest.mark.parametrize(("peeks", "step"), [([1, 1], 60), ([2], 2)])
def test_kept_peeks_inside_the_loop_never_change_the_state_in_silence(shards, make, peeks, step):
    loader = make(shards)
    iterators = []
    for batches in [60, *peeks]:
        iterators.append(iter(loader))
        list(islice(iterators[-1], batches))
    with pytest.warns(ShardWarning, match="two iterators"):
        assert loader.state_dict()["step"] == step


@either
@pytest.mark.parametrize("inner", ["kept peek", "three batches", "whole pass"])
def test_a_state_warns_if_either_of_two_iterators_could_be_the_loop(shards, make, inner):
    loader = make(shards)
    outer = iter(loader)
    list(islice(outer, 60))
    other = iter(loader)
    list(islice(other, {"kept peek": 1, "three batches": 3, "whole pass": None}[inner]))
    if inner != "kept peek":
        del other
    with pytest.warns(ShardWarning, match="two iterators"):
        assert loader.state_dict()["step"] == (len(loader) if inner == "whole pass" else 60)
    next(outer)
    assert loader.state_dict()["step"] == 61


def test_many_datasets_need_few_descriptors_and_no_temporary_folder(shards):
    script = """
import resource, sys, tempfile
from torch.utils.data import DataLoader
from shardio import Loader, ShardDataset, TokenStream, head

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
part = head(sys.argv[1], 8)
tempfile.tempdir = "/no/such/folder"
datasets = [ShardDataset(part, batch_size=4) for _ in range(300)]
streams = [TokenStream(part, batch_size=1, bptt=500) for _ in range(300)]
print(sum(len(list(Loader(dataset))) for dataset in datasets), sum(len(list(stream)) for stream in streams))
tempfile.tempdir = None
print(len(list(DataLoader(datasets[-1], 4, num_workers=1))))
"""
    assert python("-c", script, shards).stdout.split() == ["600", "300", "2"]


def test_workers_say_so_if_the_epoch_cannot_be_shared_with_them(shards):
    script = """
import resource, signal, sys
from torch.utils.data import DataLoader
from shardio import Loader, ShardDataset, StorageError

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
datasets = [ShardDataset(sys.argv[1], batch_size=500) for _ in range(3)]
print(len(list(Loader(datasets[0]))))
try:
    for dataset in datasets:
        list(DataLoader(dataset, 500, num_workers=1))
except StorageError as error:
    print("cannot share the epoch" in str(error))
"""
    assert python("-c", script, shards).stdout.split() == ["2", "True"]


def keep(example, rng):
    return example


@pytest.mark.parametrize("options", [{}, {"workers": 2, "processes": True}])
def test_a_forked_child_cannot_continue_its_parents_pass_but_can_resume_it(shards, options):
    loader = Loader(ShardDataset(shards, batch_size=8, transform=keep if options else None), **options)
    running = iter(loader)
    next(running)
    fork = multiprocessing.get_context("fork")
    results = fork.SimpleQueue()

    def child():
        try:
            results.put(len(list(running)))
        except UsageError as error:
            loader.load_state_dict(loader.state_dict())
            results.put((str(error), take(loader)))

    process = fork.Process(target=child)
    process.start()
    message, rest = results.get()
    process.join()
    assert "begun by the parent process" in message
    assert rest == take(running) and len(rest) == len(loader) - 1


def count_pools(example, rng):
    return {**example, "pools": len(concurrent.futures.process._threads_wakeups)}


def test_a_worker_inherits_no_pool_that_it_could_wait_for_at_its_exit(shards):
    dataset = ShardDataset(shards, batch_size=8, transform=count_pools)
    with Loader(dataset, workers=1, processes=True) as first, Loader(dataset, workers=1, processes=True) as second:
        running = iter(first)
        next(running)
        assert count_pools({}, None)["pools"] > 0
        assert not next(iter(second))["pools"].any()
