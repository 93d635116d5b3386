"""From staged parts or other datasets to a committed dataset, exactly once."""

import hashlib
import re
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

from shardio.errors import StorageError
from shardio.format.manifest import Manifest
from shardio.read.store import Store
from shardio.storage.local import Folder
from shardio.write.combine import combine
from shardio.write.executors import running
from shardio.write.observer import Observer
from shardio.write.options import WriteOptions
from shardio.write.output import Output
from shardio.write.tasks import overlapped

_SMALL = 1 << 20  # bytes of shards that are not worth threads
_APPEND, _UNTOLD = "-append", ".shardio-untold-"


def finish(
    inputs: Sequence[Folder],
    output: Output,
    options: WriteOptions,
    *,
    workers: int,
    shuffle_seed: int | None = None,
    observer: Observer,
    executor: Executor | None = None,
) -> Manifest:
    """Combine and commit, unless an earlier run committed the same and was stopped before it could say so."""
    if not output.exclusive:
        observer.risk(f"{output.folder.label} does not enforce create-if-absent, so never write to it twice at once")
    remote = any(each.remote for each in (output.folder, *inputs))
    # Opened once, so that every pass sees one version of each.
    stores = list(overlapped(remote, partial(Store, cache=False), inputs))
    # An input that is also the output changes with the commit, so it cannot be known again by its content.
    contents = ["itself" if each.folder.path == output.folder.path else each.manifest.digest for each in stores]
    recipe = hashlib.sha256(ascii((contents, options, shuffle_seed, output.append)).encode()).hexdigest()
    recipe += _APPEND * output.append
    if new := output.committed(recipe):
        output.clean_up(new)
        observer.already_committed()
    else:
        if output.base and output.folder.exists(_UNTOLD + recipe):
            new = output.base.manifest
            observer.already_committed()
        else:
            stored = sum(shard.bytes for each in (*stores, output.base) if each for shard in each.manifest.shards)
            with running(executor, workers if remote or stored > _SMALL else 1, output.work) as runner:
                new = combine(stores, output, options, runner, shuffle_seed, observer)
        _remember_untold(output)
        output.commit(new, recipe)
    with suppress(StorageError):  # a failure reported now would get the write done twice
        if output.append and output.folder.exists(_UNTOLD + recipe):
            output.folder.remove(_UNTOLD + recipe)
    return new


def _remember_untold(output: Output) -> None:
    """An append that was stopped after its commit may be run again after this one, and must add nothing then."""
    folder = output.folder
    if output.base is None:  # what those appends added is going away
        for name in folder.names():
            if re.fullmatch(re.escape(_UNTOLD) + "[0-9a-f]{64}" + _APPEND, name):
                folder.remove(name)
    elif (earlier := output.unfinished_recipe()) and earlier.endswith(_APPEND):
        folder.write(_UNTOLD + earlier, b"")
        if not output.unfinished_recipe():  # its writer was only slow, and may have looked for the mark already
            folder.remove(_UNTOLD + earlier)
