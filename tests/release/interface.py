"""Describes the public interface as a list of plain statements, of which a later release may only make more."""

import inspect
import tempfile

import click

import shardio
from shardio.cli.main import main
from tests.release.cases import DATA

# The members that the release documents. "Batches" is the result of `ShardDataset.batches()`.
MEMBERS = {
    "Batch": """__getitem__ __iter__ __len__ attention_bias cu_seqlens filler ids items keys lengths lengths_of mask
        pack pin_memory position_ids segment_ids size source to to_dict""",
    "Batches": "__iter__ __len__ set_epoch tokens_per_batch",
    "Collate": "__call__",
    "Example": "filler id source",
    "Loader": """__enter__ __exit__ __iter__ __len__ close dataset device epoch load_state_dict set_epoch state_dict
        stats step tokens_per_batch""",
    "ShardDataset": "__iter__ __len__ batches columns set_epoch tokens_per_batch vocab",
    "ShardReader": "__getitem__ __iter__ __len__ columns vocab",
    "ShardWriter": "__enter__ __exit__ close write",
    "TokenStream": "__iter__ __len__ batch_size bptt epoch load_state_dict set_epoch state_dict step vocab",
    "Vocab": """__contains__ __getitem__ __iter__ __len__ counts decode encode fold fold_case kind load pad save spell
        trim words""",
}


def statements():
    found = []
    for name in shardio.__all__:
        found += describe_export(name, getattr(shardio, name))
    with tempfile.TemporaryDirectory() as folder, shardio.ShardWriter(folder) as writer:
        writer.write({"token": ["a"]})
        for name, instance in instances(writer).items():
            found += describe_members(name, instance)
    for name, command in {"shardio": main, **{f"shardio {n}": each for n, each in main.commands.items()}}.items():
        found += describe_command(name, command)
    return found


def instances(writer):
    dataset = shardio.ShardDataset(DATA, batch_size=4)
    return {
        "Batch": next(iter(dataset.batches())),
        "Batches": dataset.batches(),
        "Collate": shardio.Collate(),
        "Example": next(iter(dataset)),
        "Loader": shardio.Loader(dataset),
        "ShardDataset": dataset,
        "ShardReader": shardio.ShardReader(DATA),
        "ShardWriter": writer,
        "TokenStream": shardio.TokenStream(DATA, batch_size=2, bptt=3),
        "Vocab": dataset.vocab["token"],
    }


def describe_export(name, value):
    yield f"{name} is exported"
    if inspect.isclass(value):
        for base in value.__mro__[1:]:
            if issubclass(base, Exception) or base.__name__ == "IterableDataset":
                yield f"{name} derives from {base.__name__}"
    if not name.endswith(("Batch", "Example", "Error", "Warning")):  # Users do not construct these.
        yield from describe_signature(name, value)


def describe_members(name, instance):
    for member in MEMBERS[name].split():
        if not hasattr(instance, member):
            continue
        value = getattr(instance, member)
        yield f"{name}.{member} is {'a method' if inspect.isroutine(value) else 'an attribute'}"
        if inspect.isroutine(value) and not member.startswith("__"):
            yield from describe_signature(f"{name}.{member}", value)


def describe_signature(name, function):
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values(), 1):
        if parameter.kind == parameter.VAR_POSITIONAL:
            yield f"{name} takes any number of arguments from position {position}"
            continue
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            default = "" if parameter.default is parameter.empty else f"{parameter.default!r}"
            yield f"{name} takes {parameter.name}={default}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
    yield f"{name} requires {', '.join(sorted(required)) or 'nothing'}"


def describe_command(name, command):
    context = click.Context(command)
    yield f"{name} is used as: {' '.join(command.collect_usage_pieces(context))}"
    for option in command.params:
        if not isinstance(option, click.Option):
            continue
        for flag in option.opts:
            yield f"{name} {flag} {'is a flag' if option.is_flag else 'takes a value'}"
            if option.multiple:
                yield f"{name} {flag} may be repeated"
            if type(option.default) in (str, int):
                yield f"{name} {flag} is {option.default} by default"
            for choice in getattr(option.type, "choices", ()):
                yield f"{name} {flag} accepts {choice}"
