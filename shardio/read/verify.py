"""Check a dataset's files against the digests in its manifest."""

import hashlib

from shardio.errors import CorruptError
from shardio.format.manifest import File
from shardio.read.store import Store

_STEP = 4 << 20


def check_file(store: Store, file: File) -> None:
    place, digest = store.folder.place(file.name), hashlib.sha256()
    with store.expecting(file.name):
        if (size := store.folder.size(file.name)) != file.bytes:
            raise CorruptError(f"{place} is damaged: it has {size:,} bytes, not {file.bytes:,}")
        for offset in range(0, size, _STEP):
            digest.update(store.folder.read_ranges(file.name, [(offset, _STEP)])[0])
    if digest.hexdigest() != file.sha256:
        raise CorruptError(f"{place} is damaged: the checksum does not match")
