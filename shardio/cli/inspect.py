"""shardio inspect"""

import json
from typing import Any

import click

from shardio.cli.options import dataset_argument, storage_option


@click.command()
@dataset_argument
@click.option("--samples", type=click.IntRange(0), default=0, metavar="N", help="Show N records, from first to last.")
@click.option(
    "--scan",
    is_flag=True,
    help="Read what takes longer on more data: count all words and labels, and compare some batch sizes and budgets.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option(
    "--batch-size", type=click.IntRange(1), metavar="B", help="Show the steps and padding of this batch size."
)
@click.option(
    "--max-tokens", type=click.IntRange(1), metavar="T", help="Show the steps and padding of this token budget."
)
@click.option("--length-column", metavar="COLUMN", help="The list column to count.  [default: the tokens]")
@click.option("--vocab", metavar="DATASET", help="Show how much is unknown to this dataset's vocabularies.")
@storage_option
def inspect(
    dataset: str,
    samples: int,
    scan: bool,
    as_json: bool,
    batch_size: int | None,
    max_tokens: int | None,
    length_column: str | None,
    vocab: str | None,
    storage_options: dict[str, Any],
) -> None:
    """Show a dataset's sizes, lengths, labels and commonest words.

    Only --samples and --scan read its shards.
    """
    from shardio.cli.progress import tracked
    from shardio.cli.report import show
    from shardio.plan.options import PlanOptions
    from shardio.read.store import Store
    from shardio.read.summary import summarise
    from shardio.storage.folders import open_folder

    if batch_size and max_tokens:
        raise click.UsageError("choose either --batch-size or --max-tokens, not both")
    options = (
        PlanOptions(batch_size, max_tokens, "alone" if max_tokens else "error") if batch_size or max_tokens else None
    )
    store = Store(open_folder(dataset, storage_options), cache=False)
    other = None if vocab is None else Store(open_folder(vocab, storage_options), cache=False)
    summary = summarise(store, options, length_column, other, samples=samples, scan=scan, track=tracked)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        show(summary)
