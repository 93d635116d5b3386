"""Reads from a function's bytecode which names it uses, and how.

Names are not told apart by scope or by owner: if any of the user's code reads `x.limit`, then `limit` counts as read on
every object. That can only make more values count, so the worst outcome is that a result is computed again.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from types import CodeType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_STORES = ("STORE_SUBSCR", "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_ADDING_METHODS = ("append", "extend", "add", "update")
ENVIRONMENT_NAMES = frozenset({"environ", "getenv"})
_LOOKUP_ENDS = ("CALL", "CALL_KW", "BINARY_SUBSCR", "STORE_SUBSCR")
_FIXED_ARGUMENT_STEPS = ("LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL", "KW_NAMES", "PRECALL")
_REFLECTION = {"vars", "dir", "eval", "__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "methodcaller"}


@dataclass
class NameUsage:
    """What some code does with variables and attributes."""

    attributes: set[str] = field(default_factory=set)  # They follow a dot, or are string constants, as for `getattr`.
    read: set[str] = field(default_factory=set)  # Their values are used, other than to update them.
    updated: set[str] = field(default_factory=set)  # They are added to, or are given new items.
    # A name whose value is used other than through a dot, and the function that it is an argument of, or else "".
    passed: set[tuple[str, str]] = field(default_factory=set)
    # Its own functions, except those that turn an argument into text, which reads all of the argument's attributes.
    functions: set[str] = field(default_factory=set)
    reflection: set[str] = field(default_factory=set)  # The means by which it reads attributes that it does not name.
    untraceable: set[str] = field(default_factory=set)  # What it reads by names that are known only when it runs.

    def update(self, other: "NameUsage") -> None:
        for kind, names in vars(other).items():
            getattr(self, kind).update(names)


@lru_cache(1024)
def name_usage(code: CodeType) -> NameUsage:
    """Returns what a function, and the functions nested in it, do with names. The result must not be changed."""
    usage = NameUsage()
    steps = _instructions(code)
    # In `self.counts[word] += 1`, the loads of `self` and `counts` begin at the same place in the text as the store.
    store_starts = {_start(step) for step in steps if step.opname in _STORES} - {None}
    for index, step in enumerate(steps):
        if isinstance(step.argval, CodeType):
            usage.update(name_usage(step.argval))
        elif step.opname == "LOAD_CONST":
            constants = step.argval if isinstance(step.argval, tuple) else [step.argval]
            strings = [constant for constant in constants if isinstance(constant, str)]
            usage.attributes.update(strings)
            usage.read.update(strings)
        for name in _loaded_names(step):
            following = steps[index + 1]
            method = following.argval if following.opname in _ATTRIBUTE_LOADS else None
            is_update = _start(step) in store_starts or method in _ADDING_METHODS
            if is_update or method == "setdefault":
                usage.updated.add(name)
            if not is_update:
                usage.read.add(name)
            if step.opname in _ATTRIBUTE_LOADS:
                usage.attributes.add(name)
            if method is None:
                usage.passed.add((name, _receiver(steps, index)))
            if name in _REFLECTION or (name == "getattr" and not _has_constant_attribute(steps[index:])):
                usage.reflection.add(name)
            if name in ENVIRONMENT_NAMES and step.opname != "IMPORT_FROM" and not _has_fixed_key(steps[index:]):
                usage.untraceable.add(f"an environment variable whose name is computed in {code.co_name}")
            if name == "globals" and step.opname == "LOAD_GLOBAL":
                usage.untraceable.add(f"globals() in {code.co_name}")
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if usage.passed.isdisjoint(product(parameters, ("format", "str", "repr"))):
        usage.functions.add(code.co_name)
    return usage


def operands(code: CodeType, operation: str) -> Iterator[str]:
    """Yields the names that a bytecode operation is applied to, in nested functions too."""
    for step in _instructions(code):
        if step.opname == operation:
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from operands(step.argval, operation)


def imports(code: CodeType) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """Yields the module, the imported names and the number of leading dots of each import statement in a function."""
    steps = _instructions(code)
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield step.argval, steps[index - 1].argval or (), steps[index - 2].argval
        elif isinstance(step.argval, CodeType):
            yield from imports(step.argval)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [_with_general_name(step) for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _with_general_name(step: dis.Instruction) -> dis.Instruction:
    """Python 3.14 has other instructions for small constants and for subscripts than earlier versions do."""
    if step.opname == "LOAD_SMALL_INT":
        return step._replace(opname="LOAD_CONST")
    if step.opname == "BINARY_OP" and step.argrepr == "[]":
        return step._replace(opname="BINARY_SUBSCR")
    return step


def _loaded_names(step: dis.Instruction) -> tuple[str, ...]:
    """Since Python 3.13, one instruction may load two variables."""
    if not step.opname.startswith((*_VARIABLE_LOADS, *_ATTRIBUTE_LOADS, "STORE_FAST_LOAD_FAST")):
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _start(step: dis.Instruction) -> tuple[int, int] | None:
    """Returns the line and column at which an instruction's expression begins, if Python has recorded them."""
    place = step.positions
    if place is None or place.lineno is None or place.col_offset is None:
        return None
    return place.lineno, place.col_offset


def _receiver(steps: list[dis.Instruction], index: int) -> str:
    """Returns the name of the function in whose arguments a value is loaded, or "" if there is none.

    An f-string counts as a function named "format", and a comparison as one named "compare".
    """
    next_operations = [step.opname for step in steps[index + 1 : index + 3]]
    if next_operations[0].startswith(("FORMAT_", "CONVERT_VALUE")):
        return "format"
    if "COMPARE_OP" in next_operations:
        return "compare"
    start = _start(steps[index])
    for step in steps[index + 1 :]:
        call_start = _start(step) if step.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") else None
        if start and call_start and call_start < start:
            names = [name for each in steps[:index] if _start(each) == call_start for name in _loaded_names(each)]
            return names[-1] if names else ""
    return ""


def _has_constant_attribute(steps: list[dis.Instruction]) -> bool:
    """Returns whether these instructions begin with `getattr(x, "name")`, with or without a constant default."""
    call = next((index for index, step in enumerate(steps) if step.opname in ("PRECALL", "CALL")), 0)
    return {step.opname for step in steps[2:call]} == {"LOAD_CONST"}


def _has_fixed_key(steps: list[dis.Instruction]) -> bool:
    """Returns whether these instructions begin with a lookup whose arguments are constants, globals or closures."""
    for step in steps[1:]:
        if step.opname not in _FIXED_ARGUMENT_STEPS and step.argval != "get":
            return step.opname == "CONTAINS_OP" or (step.opname in _LOOKUP_ENDS and _start(step) == _start(steps[0]))
    return False
