"""`help()` is enough to use every public name: its docstring has all the arguments, and an example that runs."""

import doctest
import inspect
import re
import shutil
from functools import cached_property

import pytest

import shardio
from tests.manual.test_pages import INNER, RECEIVED
from tests.support import sentences, write, write_jsonl

NAMES = shardio.__all__
NEEDS_DOWNLOAD = {"to_words", "tokenize"}


def public_members(name):
    """Returns the methods and properties of a public class by name, and nothing for a function."""
    exported = getattr(shardio, name)
    if not inspect.isclass(exported):
        return {}
    members = {}
    for member, value in inspect.getmembers(exported):
        is_code = inspect.isroutine(value) or isinstance(value, property | cached_property)
        is_own = any(member in vars(base) for base in exported.__mro__ if base.__module__.startswith("shardio"))
        if is_code and is_own and not member.startswith("_") and member not in INNER.get(name, ()):
            members[member] = value
    return members


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def section(docstring, title):
    """Returns the indented lines under a title such as "Args"."""
    match = re.search(rf"^{title}:\n((?:(?: .*)?\n)*)", docstring + "\n", re.MULTILINE)
    return match[1] if match else ""


def documented_arguments(docstring):
    entries = re.findall(r"^    \**(\w+(?:, \w+)*):", section(docstring, "Args"), re.MULTILINE)
    return {name for entry in entries for name in entry.split(", ")}


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_lists_its_arguments_and_has_an_example(name):
    exported = getattr(shardio, name)
    docstring = inspect.cleandoc(exported.__doc__ or "")
    assert ">>> " in section(docstring, "Example")
    if not inspect.isclass(exported):
        assert section(docstring, "Returns")
    elif issubclass(exported, Exception) or name in RECEIVED:  # Users do not construct these.
        return
    assert documented_arguments(docstring) == set(arguments(exported))


@pytest.mark.parametrize(("name", "member"), [(name, member) for name in NAMES for member in public_members(name)])
def test_a_public_member_has_a_docstring_that_names_its_arguments(name, member):
    value = public_members(name)[member]
    assert value.__doc__
    if inspect.isfunction(value) or inspect.ismethod(value):
        assert set(arguments(value)) - set(re.findall(r"\w+", value.__doc__)) == set()


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """The files that the examples expect: `corpus.jsonl`, and its dataset `out/`."""
    folder = tmp_path_factory.mktemp("docstrings")
    records = [{"token": record["token"], "tag": record["tag"]} for record in sentences(200)]
    write_jsonl(folder / "corpus.jsonl", records)
    write(folder / "out", records)
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.integration] if name in NEEDS_DOWNLOAD else []) for name in NAMES]
)
def test_the_examples_run(name, example_files, tmp_path, monkeypatch):
    """The examples of a class and those of each of its members run apart, each in a new copy of the folder."""
    if name in NEEDS_DOWNLOAD:
        from tests.derived.test_subwords import ROBERTA, hub

        hub(ROBERTA)
    monkeypatch.setenv("SHARDIO_CACHE", str(tmp_path / "cache"))
    runner, failures = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for test in doctest.DocTestFinder().find(getattr(shardio, name), name, globs={"__name__": "__main__"}):
        if test.examples:
            monkeypatch.chdir(shutil.copytree(example_files, tmp_path / test.name))
            runner.run(test, out=failures.append)
    assert runner.tries > 0
    assert not failures, "".join(failures)
