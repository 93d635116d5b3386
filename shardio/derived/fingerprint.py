"""The hashes by which shardio 0.1.0 named its results. They are stored, so their values must not change.

`tokenize` still names its results by a `fingerprint` of plain values. `derive` uses these hashes only to find what the
release has cached: a function's `identity` was part of its result's name, and its `fingerprint` was stored beside it.
"""

import hashlib
import re
from collections.abc import Iterable
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from shardio.derived.bytecode import ENVIRONMENT_NAMES, imports, name_usage, operands
from shardio.derived.function_hash import PLAIN_TYPES, closure, is_user_module

_IDENTITY_DEPTH = 4  # A function may be bound to itself, so there must be a limit.
_FINGERPRINT_DEPTH = 24


class IncompleteFingerprintError(TypeError):
    """A value has parts that a fingerprint does not cover."""


def identity(value: Any, depth: int = 0) -> object:
    """Returns which function this is: its name, or a lambda's code, and the plain values that are bound to it."""
    if depth > _IDENTITY_DEPTH:
        return None
    if type(value) in PLAIN_TYPES or isinstance(value, np.generic):
        return str(value), type(value).__name__
    parts: list[Any]
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, partial):
        parts = [value.func, value.args, *sorted(value.keywords.items())]
    elif isinstance(value, FunctionType):
        code = value.__code__
        name = fingerprint(code) if code.co_name == "<lambda>" else code.co_qualname
        # A variable that the function assigns to, such as a counter, is its state and not a setting.
        assigned = set(operands(code, "STORE_DEREF"))
        settings = [content for variable, content in closure(value).items() if variable not in assigned]
        parts = [name, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *settings]
    else:
        return getattr(value, "__qualname__", type(value).__qualname__)
    return [identity(part, depth + 1) for part in parts]


def fingerprint(value: object) -> str:
    """Returns a hash of plain values, of lists, tuples, sets and dicts of them, or of a function that uses no others.

    Raises:
        IncompleteFingerprintError: For anything else, of which the release hashed only a part. An equal hash would
            then not prove that the value is the same.
    """
    return _Hasher().digest(value, 0)


class _Hasher:
    """Hashes a graph of objects, which may have cycles."""

    def __init__(self) -> None:
        # Each object is kept alive beside its digest, so that no other object gets its id.
        self._digests: dict[int, tuple[object, str]] = {}

    def digest(self, value: Any, depth: int) -> str:
        if type(value) in PLAIN_TYPES:
            return ascii(value)
        if id(value) not in self._digests:
            if depth >= _FINGERPRINT_DEPTH:
                raise IncompleteFingerprintError("a value is nested too deeply to be fingerprinted")
            self._digests[id(value)] = value, "cycle"
            digests = [self.digest(content, depth + 1) for content in _contents(value, depth)]
            if isinstance(value, set | frozenset):
                digests.sort()
            text = ascii((type(value).__qualname__, digests))
            self._digests[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._digests[id(value)][1]


def _contents(value: Any, depth: int) -> Iterable[object]:
    """Returns what a value consists of."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset):
        return list(value)
    if isinstance(value, str | np.number | np.bool_):  # This may be a subclass of str, such as numpy's.
        return [repr(value)]
    if kind is dict:
        return [*value, *value.values()]
    if kind is CodeType:
        return [value.co_code, value.co_consts, value.co_names]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind is FunctionType and is_user_module(value.__module__) and not _has_hidden_inputs(value):
        used_globals = map(value.__globals__.get, operands(value.__code__, "LOAD_GLOBAL"))
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *closure(value).values(), *used_globals]
    if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType):
        return [value.__name__, None, value.__self__]
    if kind is ModuleType and not is_user_module(value.__name__):
        return [value.__name__]
    if kind is re.Pattern and repr(value.pattern) in repr(value):  # The repr of a long pattern is cut short.
        return [repr(value)]
    # If the function itself is a class or an object, its identity has the name of the class.
    if depth == 0 and value is dict:
        return []
    if depth == 0 and _has_only_call(kind) and not vars(value):
        return [kind]
    if depth == 1 and kind is type and _has_only_call(value):
        return [vars(value)["__call__"]]
    raise IncompleteFingerprintError(f"a {kind.__qualname__} cannot be fingerprinted")


def _has_hidden_inputs(function: FunctionType) -> bool:
    """Returns whether a function has attributes, reads the environment, or imports the user's modules in its body."""
    code = function.__code__
    imports_own = any(level or is_user_module(name) for name, _, level in imports(code))
    return bool(imports_own or vars(function) or name_usage(code).read & ENVIRONMENT_NAMES)


def _has_only_call(kind: type) -> bool:
    """Returns whether this is a class of the user's that defines `__call__` and nothing else."""
    automatic = {"__module__", "__dict__", "__weakref__", "__doc__", "__firstlineno__", "__static_attributes__"}
    return (
        is_user_module(kind.__module__) and kind.__bases__ == (object,) and set(vars(kind)) - automatic == {"__call__"}
    )
