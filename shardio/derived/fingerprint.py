"""Tell functions apart by their code and the values that they use, alike in every process."""

import dis
import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from shardio.format.vocab import Vocab
from shardio.read.store import Vocabs

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LIBRARY = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}|.*/(site|dist)-packages/")
_DEEPEST = 24


def fingerprint(value: object) -> str:
    """File names, line numbers and addresses are left out. So is the module, which a spawned rank calls otherwise."""
    return _digest(value, {}, 0)


def _digest(value: Any, seen: dict[int, tuple[object, str]], depth: int) -> str:
    if value is None or type(value) in (bool, int, float, str, bytes):
        return ascii(value)
    if id(value) not in seen and depth < _DEEPEST:
        seen[id(value)] = value, "cycle"  # the value is held so that its id is not used again
        found = [_digest(each, seen, depth + 1) for each in _contents(value)]
        text = ascii((type(value).__qualname__, sorted(found) if isinstance(value, set | frozenset) else found))
        seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
    return seen.get(id(value), (value, "deep"))[1]


def _contents(value: Any) -> Iterator[object]:
    if isinstance(value, list | tuple | set | frozenset | Vocab):
        yield from value
    elif isinstance(value, dict | Vocabs):
        yield from (*value, *value.values())
    elif isinstance(value, np.ndarray):
        yield from (value.shape, value.dtype.str)
        yield value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
    elif isinstance(value, CodeType):
        yield from (value.co_qualname, value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
        yield from (cell.cell_contents for cell in value.__closure__ or () if "empty>" not in repr(cell))
        if _is_own(value):
            yield from map(value.__globals__.get, _globals(value.__code__))
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType | BuiltinMethodType):
        yield from (value.__name__, getattr(value, "__func__", None), value.__self__)
    elif isinstance(value, property | staticmethod | classmethod):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, type):
        yield from (value.__qualname__, *_own_members(value))
    else:
        text = repr(value)
        by_fields = _own_members(type(value)) or is_dataclass(value) or isinstance(value, SimpleNamespace)
        yield type(value)
        yield object.__getstate__(value) if by_fields or _ADDRESS.search(text) else text


def _globals(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _globals(step.argval)


def _is_own(value: FunctionType | type) -> bool:
    """Whether the user wrote it. A library's globals and attributes hold its caches, which differ from run to run."""
    name = str(value.__module__)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] not in ("shardio", *sys.builtin_module_names) and not _LIBRARY.match(file)


def _own_members(kind: type) -> list[object]:
    """The methods and constants of the user's classes."""
    members = (item for each in kind.__mro__ if _is_own(each) for item in vars(each).items())
    return [each for name, each in members if name[:1] != "_" or isinstance(each, FunctionType)]
