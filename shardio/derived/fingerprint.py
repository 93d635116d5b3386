"""Tell functions apart, alike in every process: no file names, line numbers or addresses, and no module either,
which a spawned rank calls otherwise."""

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

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LIBRARY = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}|.*/(site|dist)-packages/")
_PLAIN = (type(None), bool, int, float, str, bytes)
_DEEPEST = 24


def identity(value: Any, depth: int = 0) -> object:
    """Which function this is: its name, and the plain values that are bound to it. A lambda goes by its code."""
    if depth > 4:  # a function may be bound to itself
        return None
    if type(value) in _PLAIN or isinstance(value, np.generic):
        return str(value), type(value).__name__
    parts: list[Any]
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, partial):
        parts = [value.func, value.args, *sorted(value.keywords.items())]
    elif isinstance(value, FunctionType):
        code = value.__code__
        counters = set(_named(code, "STORE_DEREF"))
        cells = [cell for name, cell in _closure(value).items() if name not in counters]
        name = fingerprint(code) if code.co_name == "<lambda>" else code.co_qualname
        parts = [name, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *cells]
    else:
        return getattr(value, "__qualname__", type(value).__qualname__)
    return [identity(part, depth + 1) for part in parts]


def fingerprint(value: object) -> str:
    """All that can be seen of what a function does: its code, and the values that it uses."""
    return _Walk().digest(value, 0)


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, str]] = {}
        self._names: set[str] = set()  # that the code so far mentions

    def digest(self, value: Any, depth: int) -> str:
        if type(value) in _PLAIN:
            return ascii(value)
        if id(value) not in self._seen and depth < _DEEPEST:
            self._seen[id(value)] = value, "cycle"  # the value is held so that its id is not used again
            found = [self.digest(each, depth + 1) for each in self._contents(value)]
            text = ascii((type(value).__qualname__, sorted(found) if isinstance(value, set | frozenset) else found))
            self._seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._seen.get(id(value), (value, "deep"))[1]

    def _contents(self, value: Any) -> Iterator[object]:
        if isinstance(value, list | tuple | set | frozenset | Vocab):
            yield from value
        elif isinstance(value, Mapping) and value is not os.environ:
            yield from (*value, *value.values())
        elif isinstance(value, np.ndarray):
            yield value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
        elif isinstance(value, CodeType):
            self._names.update(value.co_names)
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, FunctionType):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, *_closure(value).values())
            if _is_own(value):
                yield from map(value.__globals__.get, _named(value.__code__, "LOAD_GLOBAL"))
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType | BuiltinMethodType):
            yield from (value.__name__, getattr(value, "__func__", None), value.__self__)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            members = (item for kind in value.__mro__ if _is_own(kind) for item in vars(kind).items())
            yield from (each for name, each in members if name in self._names or name == "__call__")
        elif hasattr(value, "__dict__"):  # only what the code uses: the rest of `args` may differ by rank or by run
            yield type(value)
            yield from (each for name, each in vars(value).items() if name in self._names)
        else:
            yield _ADDRESS.sub("", repr(value))


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet set
            found[name] = cell.cell_contents
    return found


def _named(code: CodeType, operation: str) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == operation:
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _named(step.argval, operation)


def _is_own(value: FunctionType | type) -> bool:
    """Whether the user wrote it. A library's globals and attributes hold its caches, which differ from run to run."""
    name = str(value.__module__)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] not in ("shardio", *sys.builtin_module_names) and not _LIBRARY.match(file)
