"""shardio verify"""

from typing import Any

import click

from shardio.cli.options import dataset_argument, storage_option
from shardio.cli.wording import count, printable

_REMOTE_WORKERS = 8  # they mostly wait


@click.command()
@dataset_argument
@storage_option
def verify(dataset: str, storage_options: dict[str, Any]) -> None:
    """Check every byte of a dataset. Names each damaged file, and then exits with 1."""
    from rich.filesize import decimal

    from shardio.parallel import cores
    from shardio.read.store import Store
    from shardio.read.verify import faults
    from shardio.storage.folders import open_folder

    store = Store(open_folder(dataset, storage_options), cache=False)
    dataset = store.folder.label  # without credentials
    files = list(store.manifest.files())
    bad = 0
    for fault in faults(store, workers=_REMOTE_WORKERS if store.folder.remote else cores()):
        bad += 1
        click.echo(printable(str(fault)), err=True)
    if bad:
        raise click.ClickException(printable(f"{dataset} failed the check in {bad:,} of its {len(files) + 1:,} files"))
    size = f"{count(len(files) + 1, 'file')}, {decimal(sum(file.bytes for file in files))}"
    click.echo(f"{printable(dataset)} is OK ({count(store.manifest.examples, 'example')}, {size})")
