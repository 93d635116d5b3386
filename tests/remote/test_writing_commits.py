"""Commits without rename: a kill, a lost answer or a rival at each request of a write."""

import itertools
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from shardio import ShardWarning, ShardWriter, StorageError
from shardio.format.manifest import Manifest
from shardio.storage.address import Address
from shardio.storage.folder import open_folder
from shardio.write.commit import BusyError, OccupiedError
from tests.storage.support import Given, in_parts, read, refusal, run, write_parts
from tests.storage.test_crashes import Interrupting, Listening
from tests.support import files, write

pytestmark = pytest.mark.integration
fsspec = pytest.importorskip("fsspec")

OLD, NEW, RIVAL = ([{"token": [f"{word}{n}", "w"], "id": n} for n in range(6)] for word in ("old", "new", "rival"))
MODES = {"create": {}, "append": {"append": True}, "overwrite": {"overwrite": True}}


@pytest.fixture
def memory(monkeypatch):
    """A store that has create-if-absent and nothing more, and is quick enough to be stopped at every request."""
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    yield f"memory://{secrets.token_hex(4)}"
    fsspec.filesystem("memory").store.clear()
    fsspec.filesystem("memory").pseudo_dirs[1:] = []


@pytest.fixture(params=["memory", "s3"])
def store(request, monkeypatch):
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    found = request.getfixturevalue(request.param)
    return getattr(found, "url", found)


@contextmanager
def intercepting(hook):
    """`hook(address, action, send)` stands in for each attempt at a request."""
    call = Address.call

    def intercepted(self, action, work):
        return call(self, action, lambda fs, path: hook(self, action, lambda: work(fs, path)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Address, "call", intercepted)
        patch.setattr("shardio.storage.address.sleep_unless_cancelled", lambda seconds: None)
        yield


def each_request(store, mode, reads=False):
    """A fresh output, and a test of whether a request is the chosen one, until a write has no more requests.

    Only changes count, unless `reads`. On a real server, only those from the commit on, outside the staging folder.
    """
    for number in itertools.count():
        out, counter, state = f"{store}/{number}", itertools.count(), set()
        if mode != "create":
            write(out, OLD)

        def is_chosen(address, action, number=number, counter=counter, state=state):
            if address.label.endswith(".commit") and action == "write":
                state.add("committing")
            changes = action in ("write", "delete")
            counts = (
                (changes or reads)
                if store.startswith("memory")
                else (changes and state and "staging" not in address.label)
            )
            if chosen := counts and next(counter) == number:
                state.add("reached")
            return chosen

        yield out, is_chosen
        if "reached" not in state:
            assert number >= 4
            return


def found(out):
    try:
        records = read(out)
    except StorageError:
        assert not open_folder(out).exists("manifest.json")
        return None
    run("verify", out)
    return records


def stray(out):
    """What is there beside the dataset and the commit log."""
    folder = open_folder(out)
    needed = {file.name for file in Manifest.decode(folder.read("manifest.json"), "").files()}
    staged = Address(f"{out}/.shardio-staging", None).call("list", lambda fs, path: fs.find(path))
    staged = [name for name in staged if not name.endswith("staging")]  # SeaweedFS keeps empty folders
    return set(folder.names()) - needed - {"manifest.json", ".shardio-commits", ".shardio-staging"} | set(staged)


@contextmanager
def killed(is_chosen):
    """The chosen request and all later ones never leave. Yields a list that is filled if the write says it failed."""
    dead, failed = [], []

    def hook(address, action, send):
        if dead or is_chosen(address, action):
            dead.append(True)
            raise StorageError("killed")
        return send()

    with intercepting(hook):
        try:
            yield failed
        except StorageError:
            assert dead
            failed.append(True)


@pytest.mark.parametrize("store, mode", [*(("memory", mode) for mode in MODES), ("s3", "append")], indirect=["store"])
def test_killed_at_each_request_and_run_again(store, mode, tmp_path):
    before, after = None if mode == "create" else OLD, OLD + NEW if mode == "append" else NEW
    clean = write_parts(write(tmp_path / "a", OLD) if before else tmp_path / "a", [NEW], **MODES[mode])
    for out, is_chosen in each_request(store, mode):
        with killed(is_chosen) as failed:
            write_parts(out, [NEW], **MODES[mode])
        assert found(out) in ((before, after) if failed else (after,))
        if failed:
            write_parts(out, [NEW], **MODES[mode])
        assert {name: open_folder(out).read(name) for name in files(clean)} == files(clean)
        assert not stray(out)


def test_killed_at_each_request_and_followed_by_another_write(memory):
    for out, is_chosen in each_request(memory, "append"):
        with killed(is_chosen) as failed:
            write_parts(out, [NEW], append=True)
        seen = found(out)
        write(out, RIVAL, append=True)
        assert found(out) in (seen + RIVAL, OLD + NEW + RIVAL)
        assert all(name.startswith(".shardio-untold-") for name in stray(out))
        if failed:
            write_parts(out, [NEW], append=True)
            assert found(out) in (OLD + RIVAL + NEW, OLD + NEW + RIVAL) and not stray(out)


@pytest.mark.parametrize("store, mode", [("memory", "append"), ("s3", "create")], indirect=["store"])
def test_an_answer_that_is_lost_changes_nothing(store, mode):
    for out, is_chosen in each_request(store, mode):

        def hook(address, action, send, is_chosen=is_chosen):
            answer = send()
            if is_chosen(address, action):
                raise ConnectionResetError
            return answer

        with intercepting(hook):
            write_parts(out, [NEW], **MODES[mode])
        assert found(out) == (NEW if mode == "create" else OLD + NEW) and not stray(out)


@contextmanager
def overtaken(is_chosen, rival):
    """The chosen request is held up while `rival` runs. Yields a list that is filled if the write is refused."""
    call, refused = Address.call, []

    def held(self, action, work):
        if is_chosen(self, action):
            rival()
        return call(self, action, work)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Address, "call", held)
        try:
            yield refused
        except (BusyError, OccupiedError):
            refused.append(True)


def test_no_append_is_lost_wherever_two_rivals_overtake_it(store):
    for out, is_chosen in each_request(store, "append"):
        added = []

        def rival(out=out, added=added):
            for records in (RIVAL[:3], RIVAL[3:]):
                write(out, records, append=True)
                added += records

        with overtaken(is_chosen, rival) as refused:
            write_parts(out, [NEW], append=True)
        assert found(out) in ([OLD + added] if refused else [OLD + NEW + added, OLD + added + NEW])
        assert not stray(out)


@pytest.mark.parametrize("theirs", [OLD, NEW], ids=["the files being deleted", "the files being written"])
def test_a_rival_that_writes_the_same_files_keeps_them(memory, theirs):
    for out, is_chosen in each_request(memory, "overwrite", reads=True):
        won = []
        with overtaken(is_chosen, lambda out=out, won=won: won.append(write(out, theirs, overwrite=True))) as refused:
            write_parts(out, [NEW], overwrite=True)
        assert found(out) in ([theirs] if refused else [theirs, NEW])


def test_of_two_first_writes_one_fails(memory):
    for out, is_chosen in each_request(memory, "create", reads=True):
        won = []

        def rival(out=out, won=won):
            with suppress(OccupiedError):
                won.append(write(out, RIVAL))

        with overtaken(is_chosen, rival) as refused:
            write_parts(out, [NEW])
        assert bool(won) == bool(refused) and found(out) == (RIVAL if won else NEW)


def test_a_writer_that_fails_spares_the_files_that_a_rival_is_about_to_commit(memory):
    failing, once = ShardWriter(memory), iter([True])

    def give_up():
        with suppress(KeyboardInterrupt), failing:
            raise KeyboardInterrupt

    with overtaken(lambda address, action: address.label.endswith(".commit") and next(once, False), give_up):
        write_parts(memory, [NEW])
    assert found(memory) == NEW and not next(once, False)


def test_a_slow_writer_cannot_put_an_old_manifest_back(any_s3):
    """It dies as soon as its late manifest is sent, so only the server's If-Match can save the dataset."""
    out, state = write(any_s3.url, OLD), []

    def hook(address, action, send):
        if "dead" in state:
            raise StorageError("killed")
        if address.label == f"{out}/manifest.json" and action == "write" and not state:
            state.append("held")
            write(out, RIVAL, overwrite=True)
            state.append("dead")
        return send()

    with intercepting(hook), pytest.raises(StorageError, match="may be committed"):
        write_parts(out, [NEW], overwrite=True)
    assert found(out) == RIVAL


def test_writers_at_once_add_each_append_once(any_s3):
    def append(number):
        for attempt in range(50):
            try:
                return write(any_s3.url, [{"id": number}], append=True)
            except BusyError:
                time.sleep(0.01 * attempt * number)
        raise AssertionError("it never won")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(append, range(4)))
    assert sorted(record["id"] for record in found(any_s3.url)) == [0, 1, 2, 3]


def test_an_interrupted_write_resumes_from_its_staged_parts(store, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        write_parts(store, in_parts(NEW, 2), observer=Interrupting())
    assert "unfinished write" in refusal("inspect", store)
    monkeypatch.setattr(Given, "read", None)
    write_parts(store, in_parts(NEW, 2), observer=(observer := Listening()))
    assert observer.heard == (3, 6) and found(store) == NEW and not stray(store)


def test_a_writer_whose_folder_is_emptied_commits_nothing(store):
    with pytest.raises(StorageError, match="deleted during the write"):
        last = iter([True])
        with overtaken(
            lambda a, action: a.label.endswith(".index") and "staging" not in a.label and next(last, 0),
            open_folder(store).remove_all,
        ):
            write_parts(store, [NEW])
    assert found(store) is None


def test_a_store_that_ignores_create_if_absent_gets_a_warning(memory, monkeypatch):
    kind = type(fsspec.filesystem("memory"))
    pipe = kind.pipe_file
    monkeypatch.setattr(kind, "pipe_file", lambda fs, path, data, mode="": pipe(fs, path, data))
    warning = pytest.warns(ShardWarning, match="does not enforce create-if-absent")
    with warning, pytest.raises(BusyError), ShardWriter(memory) as slow:
        slow.write(NEW[0])
        write(memory, OLD)
    assert found(memory) == OLD
