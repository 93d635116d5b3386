"""Tells the user's functions apart, with the same answer in every process.

A function's `identity` is part of its result's name, so another identity gives another result. Its `fingerprint` sees
much more, and a change in it gives a warning. Neither depends on file names, line numbers or addresses, nor on the
function's module, which has another name in a spawned process. Both are stored, so their values must not change.
"""

import dis
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shardio.format.vocab import Vocab

_ADDRESS_IN_REPR = re.compile(r" at 0x[0-9a-fA-F]+")
_LIBRARY_FILE = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}|.*/(site|dist)-packages/")
_PLAIN_TYPES = (type(None), bool, int, float, str, bytes)
_IDENTITY_DEPTH = 4  # A function may be bound to itself, so there must be a limit.
_FINGERPRINT_DEPTH = 24


def identity(value: Any, depth: int = 0) -> object:
    """Returns which function this is: its name, or a lambda's code, and the plain values that are bound to it."""
    if depth > _IDENTITY_DEPTH:
        return None
    if type(value) in _PLAIN_TYPES or isinstance(value, np.generic):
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
        assigned = set(_operands(code, "STORE_DEREF"))
        settings = [content for variable, content in _closure(value).items() if variable not in assigned]
        parts = [name, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *settings]
    else:
        return getattr(value, "__qualname__", type(value).__qualname__)
    return [identity(part, depth + 1) for part in parts]


def fingerprint(value: object) -> str:
    """Returns a hash of all that can be seen of a value. For a function, that is its code and the values it uses."""
    return _Hasher().digest(value, 0)


class _Hasher:
    """Hashes a graph of objects, which may have cycles."""

    def __init__(self) -> None:
        self._digests: dict[int, str] = {}
        self._visited: list[object] = []  # They are kept alive, so that no other object gets one of their ids.
        self._names_in_code: set[str] = set()

    def digest(self, value: Any, depth: int) -> str:
        if type(value) in _PLAIN_TYPES:
            return ascii(value)
        if id(value) in self._digests:
            return self._digests[id(value)]
        if depth >= _FINGERPRINT_DEPTH:
            return "deep"
        self._visited.append(value)
        self._digests[id(value)] = "cycle"
        digests = [self.digest(content, depth + 1) for content in self._contents(value)]
        if isinstance(value, set | frozenset):
            digests.sort()
        self._digests[id(value)] = hashlib.sha256(ascii((type(value).__qualname__, digests)).encode()).hexdigest()
        return self._digests[id(value)]

    def _contents(self, value: Any) -> Iterator[object]:
        """Yields what a value consists of.

        Of a class or an object, only the attributes that the code names count, since the rest of an `args` object may
        differ by rank or by run. This must stay lazy: hashing one item adds the names that select the next ones.
        """
        if isinstance(value, list | tuple | set | frozenset | Vocab):
            yield from value
        elif isinstance(value, Mapping) and value is not os.environ:
            yield from (*value, *value.values())
        elif isinstance(value, np.ndarray):
            yield value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
        elif isinstance(value, CodeType):
            self._names_in_code.update(value.co_names)
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, FunctionType):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, *_closure(value).values())
            if _is_user_code(value):
                yield from (value.__globals__.get(name) for name in _operands(value.__code__, "LOAD_GLOBAL"))
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType | BuiltinMethodType):
            yield from (value.__name__, getattr(value, "__func__", None), value.__self__)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            for base in filter(_is_user_code, value.__mro__):
                for name, member in vars(base).items():
                    if name in self._names_in_code or name == "__call__":
                        yield member
        elif hasattr(value, "__dict__"):
            yield type(value)
            yield from (attribute for name, attribute in vars(value).items() if name in self._names_in_code)
        else:
            yield _ADDRESS_IN_REPR.sub("", repr(value))


def _closure(function: FunctionType) -> dict[str, Any]:
    """Returns the variables that a function has from enclosing functions, except those that are not yet set."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def _operands(code: CodeType, operation: str) -> Iterator[str]:
    """Yields the names that a bytecode operation is applied to, in nested functions too."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == operation:
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _operands(instruction.argval, operation)


def _is_user_code(value: FunctionType | type) -> bool:
    """Returns False for a library's code, whose globals and attributes hold caches that differ from run to run."""
    module = str(value.__module__)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] not in ("shardio", *sys.builtin_module_names) and not _LIBRARY_FILE.match(file)
