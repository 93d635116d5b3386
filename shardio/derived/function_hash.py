"""Hashes a function together with all that it uses, with the same answer in every process.

The hash follows the user's own code through globals, closures, defaults, classes and modules. It stops at the code of
libraries, whose globals hold caches that differ from run to run. Any other object is taken apart by the protocol that
pickle uses. The hash does not depend on file names, line numbers or addresses, nor on the name of the main module.
"""

import copy
import copyreg
import hashlib
import importlib.util
import inspect
import io
import marshal
import os
import re
import sys
import sysconfig
import weakref
from abc import ABC
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial, partialmethod
from itertools import chain, repeat
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic, NamedTuple, Protocol

import numpy as np
import orjson

from shardio.derived.bytecode import ENVIRONMENT_NAMES, NameUsage, imports, name_usage, operands
from shardio.format.chunk import Array
from shardio.read.store import Store

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_LIBRARY_FILE = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}|.*/(site|dist)-packages/")
_CACHE_NAME = re.compile(r"(.*_)?(cache|memo)", re.IGNORECASE)
_LRU_CACHE_TYPE = type(lru_cache(print))
_MARSHAL_VERSION = 2  # It writes equal values alike, whether or not they are one object.
_SHORT_CONTAINER_ITEMS = 32
_IMMUTABLE_TYPE_FLAG = 1 << 8  # A class that has it is written in C, so its instances have state that is no attribute.
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_TALLY_TYPES = (int, float, list, set, dict, deque, Counter, defaultdict)
# These classes do nothing with the attributes of their instances.
_PASSIVE_CLASSES: tuple[object, ...] = (*Namespace.__mro__, SimpleNamespace, ABC, Generic, Protocol)
# These functions read no attributes of their arguments, except for those that the caller names.
_PASSIVE_FUNCTIONS = {"", "getattr", "hasattr", "isinstance", "type"}
# These methods name every attribute, but an object that is formatted, compared or copied counts whole anyway.
_METHODS_OVER_ALL_ATTRIBUTES = re.compile(r"__create_fn__.*|(.*\.)?__(repr|eq|hash|[gs]etstate)__")
_MEMBER_TABLES = ("_member_map_", "__pydantic_fields__")  # The members of an Enum, and the fields of a pydantic model.
# Instances of these classes have no effect on what a function returns. Each is given by its package and its name.
_IGNORED_CLASSES = {
    "_abc._abc_data",
    "_thread.RLock",
    "_thread.lock",
    "builtins.getset_descriptor",
    "builtins.member_descriptor",
    "logging.Logger",
    "loguru.Logger",
    "multiprocessing.SemLock",
    "os._Environ",  # The variables that the code names are hashed with the code.
    "tqdm.tqdm",
}
# A fast tokenizer's backend has all that matters in these, and they differ by process or by machine.
_TOKENIZER_LEFTOVERS = {"_vocab", "_merges", "init_kwargs", "vocab_file", "name_or_path", "deprecation_warnings"}


class FunctionHash(NamedTuple):
    digest: str
    unhashable: list[str]  # The name and type of each value that the digest does not cover.


def hash_function(function: Callable[..., Any]) -> FunctionHash:
    """Returns a hash of a callable's code and of the values that it uses.

    Which attributes count depends on the code that is found, and they may lead to more code. So the objects are
    walked until no new names turn up: first only to find the code, and then with the data.
    """
    # The function's own package is the user's code, even if it has been installed.
    definition = definition_of(function)
    own_package = _package(definition.__module__) if isinstance(definition, FunctionType) else None
    if own_package in ("shardio", *sys.stdlib_module_names):
        own_package = None
    usage, reads_data = NameUsage(), False
    while True:
        hasher = _FunctionHasher(usage, own_package, reads_data)
        digest = hasher.digest(function, "function", whole=isinstance(function, type))
        if hasher.found != usage:
            usage = hasher.found
        elif reads_data:
            return FunctionHash(digest, sorted(hasher.unhashable | usage.untraceable))
        else:
            reads_data = True


def definition_of(function: Callable[..., Any]) -> FunctionType | type:
    """Returns the function inside any partials and decorators, or the class of a callable object or of a method."""
    if isinstance(function, partial):
        return definition_of(function.func)
    if isinstance(function, FunctionType):
        return definition_of(function.__wrapped__) if hasattr(function, "__wrapped__") else function
    return type(function.__self__ if isinstance(function, MethodType) else function)


def is_user_module(name: object) -> bool:
    """Returns False for a module of Python itself, of shardio or of an installed package, without importing it."""
    package = _package(name)
    if package in ("shardio", *sys.builtin_module_names):
        return False
    if package in sys.modules:
        module = sys.modules[package]
        places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    else:
        spec = importlib.util.find_spec(package)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return not any(place == "frozen" or _LIBRARY_FILE.match(place) for place in places if place)


def closure(function: FunctionType) -> dict[str, Any]:
    """Returns the variables that a function has from enclosing functions, except those that are not yet set."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


class _FunctionHasher:
    """One walk over a graph of objects, which may have cycles.

    Of the user's own objects, classes and modules, only the attributes that the code names count, since the rest of an
    `args` object may differ by rank or by run. Where a method has `whole`, that makes all attributes count, and `name`
    is that of the variable or attribute that holds the value.

    Args:
        usage: What the code that the earlier walks found does with names.
        own_package: An installed package that counts as the user's code.
        reads_data: If False, the walk only looks for code, and its digest means nothing.
    """

    def __init__(self, usage: NameUsage, own_package: str | None, reads_data: bool) -> None:
        self.found = copy.deepcopy(usage)
        self.unhashable: set[str] = set()
        self._usage = usage
        self._own_package = own_package
        self._reads_data = reads_data
        self._passed = {name for name, _ in usage.passed}
        known = usage.functions | _PASSIVE_FUNCTIONS
        self._passed_to_library = {name for name, function in usage.passed if reads_data and function not in known}
        # Each object is kept alive beside its digest, so that no other object gets its id.
        self._digests: dict[tuple[int, bool], tuple[object, str]] = {}
        self._depth = 0

    def digest(self, value: Any, name: str, whole: bool = False) -> str:
        kind = type(value)
        if kind in PLAIN_TYPES:
            return _hash(value)
        # A class whose name is not followed by a dot may be called, and then any of its methods may run.
        whole = whole or name in (self._passed if issubclass(kind, type) else self._passed_to_library)
        key = id(value), whole
        if key not in self._digests:
            self._digests[key] = value, f"cycle to depth {self._depth}"
            self._depth += 1
            try:
                contents = self._contents(value, name, whole)
            except Exception:  # An object that cannot be pickled may raise anything.
                self.unhashable.add(f"{name} ({kind.__qualname__})")
                contents = None
            finally:
                self._depth -= 1
            self._digests[key] = value, _hash([kind.__qualname__, contents])
        return self._digests[key][1]

    def _contents(self, value: Any, name: str, whole: bool) -> object:
        """Returns plain values and digests that stand for an object."""
        kind: Any = type(value)
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return [value.dtype.descr, value.shape, _hash_array(value)] if self._reads_data else None
        if "torch.Tensor" in _class_names(kind):
            return _tensor_contents(value) if self._reads_data else None
        if kind in (list, tuple, *_DICT_VIEWS):
            return self._items(value, name, whole)
        if kind in (dict, MappingProxyType):
            return [self._items(value, name, self._reads_data), self._items(value.values(), name, whole)]
        if kind in (set, frozenset):
            return self._set(value, name)
        if kind is CodeType:
            arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            constants = self._items(value.co_consts, "")
            return [value.co_code, value.co_exceptiontable, value.co_names, arguments, constants]
        if kind is FunctionType:
            return self._function(value)
        if kind in (partial, partialmethod):
            return self._partial(value, name)
        if kind in (MethodType, BuiltinMethodType):
            return self._method(value, name)
        if kind in (staticmethod, classmethod, _LRU_CACHE_TYPE):
            return self.digest(value.__wrapped__, name)
        if isinstance(value, property):
            return self._items([value.fget, value.fset], name)
        if isinstance(value, cached_property):
            return self.digest(value.func, name)
        if isinstance(value, weakref.ref):
            return self.digest(value(), name, whole)
        if isinstance(value, type):
            return [self._class(base, whole) for base in value.__mro__]
        if isinstance(value, ModuleType):
            is_users = self._is_users(value.__name__)
            return self._variables(self._named(vars(value), whole)) if is_users else value.__name__
        return self._instance(value, name, whole)

    def _items(self, values: Iterable[Any], name: str, whole: bool = False) -> object:
        items = list(values)
        if _are_plain(items):
            return _hash(items) if self._reads_data else None
        return [self.digest(item, name, whole) for item in items]

    def _set(self, members: Iterable[Any], name: str) -> object:
        """A set has another order in each process, so what one member's walk has seen must not affect the next one."""
        if _are_plain(list(members)):
            return _hash(sorted(map(marshal.dumps, members, repeat(_MARSHAL_VERSION)))) if self._reads_data else None
        kinds = sorted(set(map(type, members)), key=lambda kind: kind.__qualname__)
        digests = [self.digest(kind, "", self._reads_data) for kind in kinds]
        known = len(self._digests)
        for member in members:
            digests.append(self.digest(member, name, self._reads_data))
            while len(self._digests) > known:
                self._digests.popitem()
        return sorted(digests)

    def _named(self, attributes: Mapping[str, Any], whole: bool) -> dict[str, Any]:
        """Returns the attributes that the code may read."""
        reads_any = whole or (self._reads_data and self._usage.reflection)
        return {
            name: value
            for name, value in sorted(attributes.items())
            if name in self._usage.attributes or (reads_any and not _is_dunder(name))
        }

    def _variables(self, variables: Mapping[str, Any], whole: bool = False, is_users: bool = True) -> object:
        """Hashes named values, except for a library's caches, and tallies that the user adds to and never reads."""
        digests = []
        for name, value in variables.items():
            is_updated = name in self._usage.updated
            is_cache = not is_users and isinstance(value, Mapping) and _CACHE_NAME.fullmatch(name)
            is_tally = type(value) in _TALLY_TYPES and is_updated and name not in self._usage.read
            if not is_cache and not (is_tally and is_users and not whole and not self._usage.reflection):
                digests.append((name, self.digest(value, name, whole)))
        return digests

    def _is_users(self, module: object) -> bool:
        return _package(module) == self._own_package or is_user_module(module)

    def _is_users_class(self, kind: type) -> bool:
        # A class that is made by a call, as with `make_dataclass`, claims to be from the module that made it.
        is_made = kind.__module__ in ("abc", "types") and not hasattr(sys.modules[kind.__module__], kind.__name__)
        return is_made or self._is_users(kind.__module__)

    # Code

    def _function(self, function: FunctionType) -> object:
        code, module = function.__code__, function.__globals__.get("__name__")
        parameters = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
        variables = {**defaults, **(function.__kwdefaults__ or {}), **closure(function)}
        variables.pop("__class__", None)  # This is for `super()`, and the class counts through `self`.
        head = [code.co_qualname, self.digest(code, "")]
        if not self._is_users(module):
            return [*head, module, self._variables(variables, is_users=False)]

        usage = name_usage(code)
        if not _METHODS_OVER_ALL_ATTRIBUTES.fullmatch(code.co_qualname):
            self.found.update(usage)
        names = [*operands(code, "LOAD_GLOBAL"), *operands(code, "LOAD_NAME")]
        used_globals = {name: function.__globals__[name] for name in names if name in function.__globals__}
        used_globals.pop("__name__", None)
        groups = [variables, used_globals, self._named(vars(function), whole=False), self._imported_by(function)]
        if self._usage.read & ENVIRONMENT_NAMES:  # One function may name a variable that another one reads.
            strings = {value for value in (*variables.values(), *used_globals.values()) if isinstance(value, str)}
            named = (usage.attributes | strings).intersection(os.environ)
            groups.append({name: os.environ[name] for name in sorted(named)})
        if usage.read & {"argv", "parse_args", "parse_known_args"}:
            groups.append({"sys.argv": sys.argv[1:]})
        return [*head, *map(self._variables, groups)]

    def _imported_by(self, function: FunctionType) -> dict[str, ModuleType]:
        """Imports those of the user's modules that a function imports in its body."""
        modules = {}
        for name, members, level in imports(function.__code__):
            if level or self._is_users(name):
                with suppress(ImportError):  # The function may have a fallback, or else it will raise this itself.
                    modules[name] = __import__(name, function.__globals__, None, members, level)
        return modules

    def _partial(self, value: Any, name: str) -> object:
        """Each positional argument gets its parameter's name, if the function is the user's."""
        function = value.func
        is_users = self._is_users(definition_of(function).__module__)
        parameters = list(inspect.signature(function).parameters) if is_users else []
        whole = self._reads_data and not is_users
        arguments = [
            self._variables({parameter: argument}, whole)
            for argument, parameter in zip(value.args, chain(parameters, repeat("argument")), strict=False)
        ]
        return [self.digest(function, name), arguments, self._variables(value.keywords, whole)]

    def _method(self, method: Any, name: str) -> object:
        owner = method.__self__
        home, own_name = type(owner).__module__, getattr(method, "__name__", "")
        # The functions of `random` and `numpy.random` are methods of a generator that is seeded anew in each process.
        if not self._is_users(home) and getattr(sys.modules.get(home), own_name, None) is method:
            return [home, own_name]
        function = getattr(method, "__func__", None)
        return [own_name, self.digest(function, name), self.digest(owner, name)]

    def _class(self, kind: type, whole: bool) -> object:
        """Returns what a class itself defines, without its bases."""
        if not self._is_users_class(kind):
            return [kind.__module__, kind.__qualname__]
        members = self._named(vars(kind), whole)
        is_constructed = whole or "cls" in self._passed
        for name, member in vars(kind).items():
            is_code = isinstance(member, FunctionType | staticmethod | classmethod | _LRU_CACHE_TYPE)
            # Python calls special methods without naming them. What a constructor has done shows in the instance.
            is_special = _is_dunder(name) and is_code and (is_constructed or name not in ("__init__", "__post_init__"))
            # Since Python 3.14, a class has a function that evaluates its annotations, and that refers to all members.
            if (is_special and name != "__annotate_func__") or name in _MEMBER_TABLES:
                members[name] = member
        return [kind.__qualname__, self._variables(members)]

    # Data

    def _instance(self, value: Any, name: str, whole: bool) -> object:
        kind: Any = type(value)
        if _class_names(kind) & _IGNORED_CLASSES or _is_output(value):
            return None
        if all(map(self._is_passive, kind.__mro__)):
            attributes = _attributes(value)
            if self._reads_data:
                # An object is of some use, so if the code names none of its attributes, it reads them in another way.
                is_named = not self._usage.attributes.isdisjoint(chain(attributes, *map(vars, kind.__mro__)))
                whole = whole or not is_named or "self" in self._passed_to_library
            return [self.digest(kind, "", whole), self._variables(self._named(attributes, whole), whole)]
        # A library's code may call any method of the user's subclass, and read any attribute.
        return [self.digest(kind, "", whole=True), self._library_object(value, name) if self._reads_data else None]

    def _is_passive(self, kind: type) -> bool:
        """Returns whether a class reads the attributes of its instances only in code that this walk sees."""
        if kind in _PASSIVE_CLASSES or (self._is_users_class(kind) and not kind.__flags__ & _IMMUTABLE_TYPE_FLAG):
            return True
        # A library's dataclass of settings, such as `TrainingArguments`, is passive unless one of its methods is used.
        methods = {name for name, member in vars(kind).items() if isinstance(member, FunctionType | property)}
        return is_dataclass(kind) and methods.isdisjoint({"__call__", "__getitem__", *self._usage.attributes})

    def _library_object(self, value: Any, name: str) -> object:
        """Returns the contents of an instance of a library's class."""
        if isinstance(value, Store):
            return value.manifest.digest
        if isinstance(value, Enum):
            return [value.name, self.digest(value.value, name, whole=True)]
        if isinstance(value, set | frozenset):
            return [self._set(value, name), self._variables(_attributes(value), whole=True)]
        kind: Any = type(value)
        classes = _class_names(kind)
        if "torch.device" in classes:
            return value.type  # Each rank has a GPU of its own.
        if "transformers.PreTrainedTokenizerBase" in classes and value.is_fast:
            return self._fast_tokenizer(value)

        reducer = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # This is the name of a global.
            return [reduced, self.digest(getattr(value, "__wrapped__", None), name)]
        constructor, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict and all(type(key) is str for key in state):
            state = self._variables(state, whole=True, is_users=self._is_users_class(kind))
        return self._items([constructor, arguments, state, list(items or ()), dict(pairs or ())], name, whole=True)

    def _fast_tokenizer(self, tokenizer: Any) -> object:
        """Each call of a tokenizer sets the truncation and padding of its backend, and leaves them as they are."""
        backend = orjson.loads(tokenizer.backend_tokenizer.to_str())
        if self._usage.attributes.isdisjoint({"backend_tokenizer", "_tokenizer"}):
            del backend["truncation"], backend["padding"]
        unused = {"_tokenizer"} | (_TOKENIZER_LEFTOVERS - self._usage.attributes)
        settings = {name: value for name, value in sorted(vars(tokenizer).items()) if name not in unused}
        return [_hash(backend), self._variables(settings, whole=True, is_users=False)]


def _are_plain(items: list[Any], depth: int = 3) -> bool:
    """Returns whether these are plain values, or lists, tuples and dicts of them, which can be hashed in one call."""
    kinds = set(map(type, items)) - PLAIN_TYPES
    if not kinds or not depth or not kinds <= {list, tuple, dict}:
        return not kinds
    containers = [item for item in items if type(item) in kinds]
    # Long containers are better hashed one by one, since many items may share one, or it may be part of a cycle.
    if sum(map(len, containers)) > _SHORT_CONTAINER_ITEMS * len(containers):
        return False
    values = [item.values() for item in containers if type(item) is dict]
    return _are_plain(list(chain.from_iterable(containers + values)), depth - 1)


@lru_cache(1024)
def _class_names(kind: Any) -> frozenset[str]:
    """Returns the package and name of a class and its bases, so that no package must be imported to recognize it."""
    return frozenset(f"{_package(base.__module__)}.{base.__name__}" for base in kind.__mro__)


def _hash(plain: Any) -> str:
    return hashlib.sha256(marshal.dumps(plain, _MARSHAL_VERSION)).hexdigest()


def _hash_array(array: Array) -> str:
    return hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()


def _tensor_contents(tensor: Any) -> object:
    """Returns a tensor's type, shape and values, which are the same on every device."""
    torch = sys.modules["torch"]  # It is loaded, since a tensor exists.
    values = tensor.detach().cpu()
    if values.layout != torch.strided:
        values = values.to_sparse().coalesce()
        return [tuple(values.shape), _tensor_contents(values.indices()), _tensor_contents(values.values())]
    if values.is_quantized:
        values = values.dequantize()
    # This goes through bytes, since numpy lacks some of torch's types, such as bfloat16.
    flat = values.resolve_conj().reshape(-1).contiguous().unsqueeze(1).view(torch.uint8)
    return [str(tensor.dtype), tuple(values.shape), _hash_array(flat.numpy())]


def _attributes(value: object) -> dict[str, Any]:
    """Returns an object's own attributes, those in `__slots__` too, by name."""
    members = [member for base in type(value).__mro__ for member in vars(base).values()]
    slots = [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]
    attributes = {name: getattr(value, name) for name in slots if name != "__dict__" and hasattr(value, name)}
    return {**attributes, **getattr(value, "__dict__", {})}


def _is_dunder(name: str) -> bool:
    """Names such as `__module__`, and an Enum's `_value2member_map_`, hold Python's own bookkeeping."""
    return len(name) > 2 and name[0] == name[-1] == "_"


def _is_output(value: object) -> bool:
    """Returns whether this is a stream that can only be written to, such as a log file."""
    is_write_only = isinstance(value, io.IOBase) and not set(str(getattr(value, "mode", "r"))) & set("r+")
    return is_write_only or value is sys.stdout or value is sys.stderr


def _package(module: object) -> str:
    return str(module).partition(".")[0]
