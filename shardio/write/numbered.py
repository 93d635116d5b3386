"""Commits in an object store, which has no rename and no lock: of the writers after one number, one creates it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from shardio.errors import ShardError, StorageError
from shardio.format import manifest
from shardio.format.manifest import STAGING, Manifest
from shardio.storage.folder import Folder
from shardio.storage.threads import each
from shardio.write import target
from shardio.write.ledger import Commit, Ledger, files_of, fingerprint
from shardio.write.target import BusyError, Output, listed


@dataclass(kw_only=True)
class _Numbered(Output):
    ledger: Ledger
    number: int  # of the commit that this writer is after
    token: str
    found: bytes | None  # manifest.json, when it began
    unfinished: Commit | None  # the commit before, if its clean-up did not end
    proposed: bool = False  # whether a commit may name this writer's files

    @property
    def mark(self) -> str:
        return f"{self.number:08}-{self.token}.writer"

    def committed(self, recipe: str) -> Manifest | None:
        if self.found and self.unfinished and self.unfinished.recipe == recipe:
            return Manifest.decode(self.found, self.folder.place(manifest.NAME))
        if self.found is not None and not (self.append or self.overwrite):
            raise target.occupied(self.folder)
        self._require_unchanged()
        return None

    def unfinished_recipe(self) -> str | None:
        commit = self.unfinished and self.ledger.commit(self.number - 1)
        return commit.recipe if commit and not commit.is_finished else None

    def commit(self, new: Manifest, recipe: str) -> None:
        if missing := listed(new) - set(self.folder.names()):
            raise StorageError(f"{self.folder.place(min(missing))} was deleted during the write: run it again")
        self._require_unchanged()
        commit = Commit(self.token, recipe, fingerprint(self.found), new.encode())
        self.proposed = True
        try:
            self.proposed = self.ledger.propose(self.number, commit)
            if self.proposed:
                self.ledger.publish()
        except StorageError as error:
            raise StorageError(
                f"{error}. The write may be committed; run it again, which finishes it and adds nothing twice"
            ) from error
        if not self.proposed:
            raise self.beaten()
        self._finish(self.number, commit)

    def clean_up(self, new: Manifest) -> None:
        assert self.unfinished is not None
        self._finish(self.number - 1, self.unfinished)

    def leave(self, keep: set[str], keep_staging: bool) -> None:
        """Delete what no writer needs any more. Staging goes last: it explains whatever else is left."""
        ledger, root = self.ledger, self.folder.scratch(STAGING)
        ledger.entries.remove(self.mark)
        ledger.sweep(keep, files_of(self.found))
        look = ledger.look()
        each(ledger.entries.remove, [name for name, number in look.writers.items() if number <= look.latest])
        if not look.is_swept():
            each(ledger.entries.remove, look.sweepers)
        (self.work if keep_staging or look.has_rivals() else self.staging).remove_all()
        for name in root.names():
            if name.isdecimal() and int(name) <= look.latest:
                root.scratch(name).remove_all()

    def beaten(self) -> BusyError:
        return BusyError(
            f"{self.folder.label} was changed by another writer meanwhile, so this write was not committed: "
            "run it again if it is still wanted"
        )

    def is_beaten(self) -> bool:
        return self.ledger.look().latest >= self.number or self.ledger.published() != self.found

    def _require_unchanged(self) -> None:
        if self.is_beaten():
            raise self.beaten()

    def _finish(self, number: int, commit: Commit) -> None:
        self.proposed = True
        with target.cleaning_up():
            self.leave(files_of(commit.manifest), keep_staging=False)
        with suppress(StorageError):  # it may have arrived, and then a reported failure would get the write done twice
            self.ledger.finish(number, commit)


@contextmanager
def claim(folder: Folder, append: bool, overwrite: bool, resumable: bool) -> Iterator[Output]:
    ledger = Ledger(folder)
    latest = ledger.look().latest
    found, unfinished = _catch_up(ledger, latest)
    if folder.exists():
        target.check(folder, append, overwrite, unfinished is not None)
    before, token = set(folder.names()), secrets.token_hex(8)
    # Rivals share the staged parts, which are named by their input. Whoever wins the number deletes them.
    staging = folder.scratch(STAGING).scratch(f"{latest + 1:08}")
    output = _Numbered(
        folder=folder,
        staging=staging,
        work=staging.scratch(f"work-{token}"),
        base=None,
        append=append,
        overwrite=overwrite,
        ledger=ledger,
        number=latest + 1,
        token=token,
        found=found,
        unfinished=unfinished,
    )
    try:
        ledger.announce(output.mark)
        if (look := ledger.look()).latest > latest:
            raise output.beaten()
        output.exclusive = ledger.enforced
        if look.is_swept():
            output.first_number = (1 + secrets.randbelow(10**12)) * 10**7
        output.work.make()
        output.base = target.open_base(folder) if append and found is not None else None
        yield output
    except BaseException as error:
        if output.proposed:
            raise
        hopeless, beaten = target.is_hopeless(error), False
        with suppress(ShardError):  # the first error is the one to report
            # The winner deletes the staging folder, which a loser may notice in many ways.
            beaten = isinstance(error, ShardError) and not hopeless and output.is_beaten()
            output.leave(before, keep_staging=resumable and not hopeless)
        if beaten and not isinstance(error, BusyError):
            raise output.beaten() from None
        raise


def _catch_up(ledger: Ledger, latest: int) -> tuple[bytes | None, Commit | None]:
    """Publish the last commit if its writer has not. Returns manifest.json, and its commit if that is unfinished."""
    commit, found = ledger.commit(latest), ledger.published()
    if commit is None or commit.is_finished:
        return found, None
    # Any other manifest was copied here by the user, and counts for more than the commit.
    if fingerprint(found) == commit.replaces and files_of(commit.manifest) <= set(ledger.folder.names()):
        ledger.publish()
        found = ledger.published()
    return found, commit if found == commit.manifest else None
