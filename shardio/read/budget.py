"""Whether a dataset can be cut into batches by a token budget, or packed into rows."""

from shardio.errors import InputError, UsageError
from shardio.plan.options import PlanOptions
from shardio.read.view import View


def check_budget(view: View, options: PlanOptions) -> None:
    supply, name = view.supply, view.length_column
    option, size = ("pack_to", options.pack_to) if options.pack_to else ("max_tokens", options.max_tokens)
    if name is None:
        raise UsageError(f"{option} needs a list column, and {supply.label} has none")
    if not (limit := options.longest_allowed):
        raise UsageError(f"no width of pad_to={options.pad_to} fits in max_tokens={options.max_tokens}")
    if any(quota < member.examples for member, quota in zip(supply.members, supply.quotas, strict=True)):
        raise UsageError(
            f"batches under {option} are planned once, so a mixture with a set number of examples would give the "
            "same ones in every epoch and never the rest: leave out examples, and stop after a number of steps"
        )
    if options.pack_to:
        _check_packing(view, name)
    if options.overlong == "error" and (found := supply.longer_than(limit, name))[0]:
        padded = f" with pad_to={options.pad_to}" * (options.pad_to is not None)
        alone = " or overlong='alone'" * (not options.pack_to)
        raise InputError(
            f"{supply.label}: {found[0]:,} example(s) do not fit in {option}={size}{padded}; the longest has "
            f"{found[1]} tokens in {name!r}. Raise {option}, or choose overlong='truncate'{alone}"
        )


def _check_packing(view: View, name: str) -> None:
    if name not in view.fields:
        raise UsageError(f"pack_to packs by the lengths of {name!r}, which columns leaves out")
    if "attention_mask" in view.fields:
        raise UsageError(
            "packed, the stored attention_mask would let the examples of a row attend to each other: leave it out "
            "of columns, and give the model batch.attention_bias(causal=...) in its place"
        )
