"""From staged parts or other datasets to a committed dataset, exactly once."""

import hashlib
from collections.abc import Sequence

from shardio.format.manifest import Manifest
from shardio.read.store import Store
from shardio.storage.local import Folder
from shardio.write.combine import combine
from shardio.write.observer import Observer
from shardio.write.options import Options
from shardio.write.output import Output


def finish(
    inputs: Sequence[Folder],
    output: Output,
    options: Options,
    *,
    workers: int,
    shuffle_seed: int | None = None,
    observer: Observer,
) -> Manifest:
    """Combine and commit, unless an earlier run committed the same and was stopped before it could say so."""
    # An input that is also the output changes with the commit, so it cannot be known again by its content.
    contents = ["itself" if each.path == output.folder.path else Store(each).manifest.digest for each in inputs]
    recipe = hashlib.sha256(ascii((contents, options, shuffle_seed, output.append)).encode()).hexdigest()
    if done := output.committed(recipe):
        output.clean_up(done)
        observer.already_committed()
        return done
    new = combine(
        inputs, output.folder, options, base=output.base, workers=workers, shuffle_seed=shuffle_seed, observer=observer
    )
    output.commit(new, recipe)
    return new
