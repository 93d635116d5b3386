"""Which changes in a function give `derive` a new result, and which do not."""

import os
import subprocess
import sys
import textwrap
from types import ModuleType

import pytest

from shardio import ShardReader, ShardWarning, derive, head
from tests.support import ROOT, write

IMPORTS = """
import collections, dataclasses, enum, functools, logging, operator, os, pathlib, random, re, sys, threading, types
from argparse import Namespace
from functools import partial
import numpy as np
from shardio import ShardReader, Vocab
def on(get, value): return partial(lambda value, record: {"n": int(get(value))}, value)
"""

# Each program defines a function `f` that gives {"n": $}, where $ is replaced by a number.
PROGRAMS = {
    "code": "def f(r): return {'n': $}",
    "helper": "def g(): return $\ndef f(r): return {'n': g()}",
    "cached helper": "@functools.lru_cache\ndef g(): return $\ndef f(r): return {'n': g()}",
    "dispatching helper": "@functools.singledispatch\ndef g(x): return $\ndef f(r): return {'n': g(r)}",
    "global": "N = $\nf = lambda r: [{'n': N} for _ in 'x']",
    "closure": "f = (lambda n: lambda r: {'n': n})([$][0])",
    "default": "def f(r, n=[$]): return {'n': n[0]}",
    "function attribute": "def f(r): return {'n': f.n}\nf.n = $",
    "list": "f = on(len, [0] * $)",
    "nested dict": "f = on(lambda d: d['a'][0]['b'], {'a': [{'b': $}]})",
    "order of a dict": "f = on(lambda d: next(iter(d)), dict.fromkeys([$, 5 - $]))",
    "defaultdict": "f = on(lambda d: d['a'], collections.defaultdict(lambda: $))",
    "set": "f = on(len, set('abcdef'[:$]))",
    "set of enums": "E = enum.Enum('E', 'a b c d')\nf = on(len, set(list(E)[:$]))",
    "enum": "class E(enum.Enum): A = $\ndef f(r): return {'n': E.A.value}",
    "StrEnum": "E = enum.StrEnum('E', {'x2': '2', 'x3': '3'})\nf = on(int, E.x$)",
    "named tuple": "f = on(lambda t: t.a, collections.namedtuple('T', 'a')($))",
    "long regex": "f = on(lambda p: p.pattern[-1], re.compile('a|' * 200 + '$'))",
    "path": "f = on(lambda p: p.name, pathlib.Path('a/$'))",
    "vocab": "f = on(lambda v: v.counts[2], Vocab(['a'], counts=[$]))",
    "array": "f = on(lambda a: a[1500], np.arange(3000) // 1500 * $)",
    "shape of an array": "f = on(len, np.zeros(6).reshape($, -1))",
    "array of objects": "f = on(lambda a: a[0], np.array([$, None]))",
    "numpy number": "f = on(int, np.float32($))",
    "seeded generator": "g = random.Random($)\nf = on(lambda g: 2 + (g.getstate() != random.Random(2).getstate()), g)",
    "library class": "f = on(lambda kind: len(kind.__name__) - 1, {2: int, 3: bool}[$])",
    "library callable": "f = on(lambda get: get(range(9)), operator.itemgetter($))",
    "builtin method": "get = {'a': $}.get\ndef f(r): return {'n': get('a')}",
    "class attribute": "class C: n = $\ndef f(r): return {'n': C.n}",
    "constructor": "class C:\n def __init__(self): self.n = $\ndef f(r): return {'n': C().n}",
    "property": "class C:\n @property\n def n(self): return $\nc = C()\nf = lambda r: {'n': c.n}",
    "cached property": "class C: n = functools.cached_property(id)\nc = C()\nc.n = $\nf = lambda r: {'n': c.n}",
    "inherited method": "class B:\n def g(self): return $\nclass C(B): pass\nc = C()\nf = lambda r: {'n': c.g()}",
    "bound method": "class C:\n def g(self, r): return {'n': self.n}\nc = C()\nc.n = $\nf = c.g",
    "slots": "class C: __slots__ = ['n']\nc = C()\nc.n = $\nf = lambda r: {'n': c.n}",
    "callable object": "class C:\n def __call__(self, r): return {'n': self.n}\nf = C()\nf.n = $",
    "partial": "f = partial(lambda r, args: {'n': args.inner.n}, args=Namespace(inner=Namespace(n=$)))",
    "dataclass": "c = dataclasses.make_dataclass('C', ['n'], frozen=True)($)\nf = lambda r: {'n': c.n}",
    "astuple": "c = dataclasses.make_dataclass('C', 'ab')(0, $)\nf = lambda r: {'n': c.a + dataclasses.astuple(c)[1]}",
    "formatted object": "c = Namespace(a=0, b=$)\ndef f(r): return {'n': c.a + int(f'{c}'[-2])}",
    "formatted argument": "c = Namespace(a=0, b=$)\ndef g(x): return int(str(x)[-2])\nf = lambda r: {'n': c.a + g(c)}",
    "cycle": "rows = [{'n': $} for _ in range(99)]\nfor r in rows: r[0] = rows\nf = on(lambda x: x[5]['n'], rows)",
    "object for a library": "c = Namespace(a=0, b=$)\ndef f(r): return {'n': c.a + int('{0.b}'.format(c))}",
    "computed attribute": "c, key = Namespace(a=0, b=$), 'b'\nf = lambda r: {'n': c.a + getattr(c, key)}",
    "constant attribute": "c = Namespace(a=0, b=$)\nf = lambda r: {'n': c.a + getattr(c, 'b', 0)}",
    "module": "m = types.ModuleType('mine')\nm.n = $\ndef f(r): return {'n': m.n}",
    "environment": "os.environ['DERIVE_TEST'] = '$'\ndef f(r): return {'n': int(os.getenv('DERIVE_TEST'))}",
    "table that grows": "ids = {'a': $}\ndef f(r): return {'n': ids.setdefault('a', len(ids))}",
    "variable named by a global": "K = 'DERIVE_TEST'\nos.environ[K] = '$'\ndef f(r): return {'n': int(os.environ[K])}",
    "cache that is added to": "cache = {'a': $}\ndef f(r):\n cache['b'] = 0\n return {'n': cache['a']}",
    "cache that is only read": "cache = {'a': $}\ndef f(r): return {'n': cache['a']}",
    "counter that is read": "n = $ - 1\ndef f(r):\n global n\n n += 1\n return {'n': n}",
}
TORCH_PROGRAMS = {
    "tensor": "import torch\nf = on(lambda t: t[1500], torch.arange(3000) // 1500 * $)",
    "bfloat16": "import torch\nf = on(int, torch.tensor($, dtype=torch.bfloat16))",
    "sparse tensor": "import torch\nf = on(torch.sum, torch.tensor([0, $]).to_sparse())",
    "weights": "import torch\nm = torch.nn.PReLU(init=-$)\nf = on(torch.no_grad()(lambda m: m(-torch.ones(1))), m)",
    "forward": "import torch\nclass M(torch.nn.Module):\n def forward(self): return $\nf = on(lambda m: m(), M())",
}
LIBRARY_PROGRAMS = {
    "frame": "import pandas\nf = on(lambda d: d.loc['x', 'a'], pandas.DataFrame({'a': [$], 'b': ['y']}, index=['x']))",
    "pydantic": "import pydantic\nclass C(pydantic.BaseModel): n: int = $\nf = lambda r: {'n': C().n}",
    "tokenizer": """
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast
        backend = Tokenizer(models.WordLevel({"?": 0, "_": 1, "a": $, "b": 5 - $}, unk_token="?"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="_")
        f = on(lambda t: t("a", truncation=True, max_length=4, padding="max_length").input_ids[0], tokenizer)
    """,
}

# Each program defines the same function `f` for any number in place of $.
EQUAL_PROGRAMS = {
    "unused setting": "args = Namespace(n=1, rank=$)\ndef f(r): return {'n': args.n + getattr(args, 'more', 0)}",
    "unused setting in a method": """
        @dataclasses.dataclass(frozen=True)
        class Args:
            n: int
            rank: int
            def __post_init__(self): assert self.rank >= 0
        class Step:
            def __init__(self, args): self.args, self.rank = args, args.rank
            def get(self, args): return args.n
            def __call__(self, r): return {'n': self.get(self.args)}
        f = Step(Args(1, $))
    """,
    "line numbers": "exec('\\n' * $ + 'def f(r): return r')",
    "counters": """
        total, seen, counts = $, [0] * $, collections.Counter(a=$)
        def f(r):
            global total
            total += 1
            seen.append(r)
            counts['a'] += 1
            return r
    """,
    "warm caches": """
        @functools.cache
        def g(n): return n * 2
        g($)
        def f(r): return {'n': g(r['n'])}
    """,
    "logger, lock and stream": """
        log, lock, out = logging.getLogger('rank$'), threading.RLock(), sys.stderr
        def f(r):
            with lock:
                log.debug('%s', out.name)
            return r
    """,
    "global generator": "from random import choice\nchoice(range($))\ndef f(r): return choice([r])",
}


def define(program, number):
    """Runs a program as a module of the user's, and returns the function that it defines."""
    module = ModuleType(__name__)
    exec(IMPORTS + textwrap.dedent(program).replace("$", str(number)), vars(module))
    return module.f


def run(source, function):
    return derive(head(source, 1), function, version=1, workers=1)


def number_from(source, function):
    return ShardReader(run(source, function))[0]["n"]


@pytest.mark.parametrize(
    "kind",
    [*PROGRAMS, *TORCH_PROGRAMS, *(pytest.param(kind, marks=pytest.mark.integration) for kind in LIBRARY_PROGRAMS)],
)
def test_a_change_gives_a_new_result_and_the_old_one_stays(numbered, cache, monkeypatch, kind):
    monkeypatch.setenv("DERIVE_TEST", "")
    program = (PROGRAMS | TORCH_PROGRAMS | LIBRARY_PROGRAMS)[kind]
    assert [number_from(numbered, define(program, number)) for number in (2, 3, 2)] == [2, 3, 2]
    assert len(os.listdir(cache)) == 2


@pytest.mark.parametrize("kind", EQUAL_PROGRAMS)
def test_what_cannot_change_the_records_does_not_give_a_new_result(numbered, kind):
    assert run(numbered, define(EQUAL_PROGRAMS[kind], 2)) == run(numbered, define(EQUAL_PROGRAMS[kind], 3))


@pytest.mark.integration
def test_a_tokenizer_is_the_same_after_it_has_been_called(numbered):
    function = define(LIBRARY_PROGRAMS["tokenizer"], 2)
    (tokenizer,) = function.args
    first = run(numbered, function)
    tokenizer(["a", "b"], truncation=True, max_length=9, padding=True)
    assert run(numbered, function) == first
    tokenizer.padding_side = "left"
    assert number_from(numbered, function) == 1


def test_a_function_is_the_same_after_it_has_changed_its_own_state(numbered):
    program = """
        table, n = None, $
        def f(r):
            global table
            table = table or {'n': n}
            return table
    """
    function = define(program, 2)
    first = run(numbered, function)
    assert run(numbered, function) == first
    function.__globals__["table"] = {"n": 3}
    assert number_from(numbered, function) == 3


def test_a_result_that_depends_on_an_earlier_run_is_not_given_to_a_fresh_function(numbered):
    program = "seen = set()\ndef f(r): return None if r['n'] in seen else seen.add(r['n']) or r"
    used = define(program, 0)
    run(numbered, used)
    results = [derive(head(numbered, 2), function, version=1, workers=1) for function in (used, define(program, 0))]
    assert [len(ShardReader(result)) for result in results] == [1, 2]


def test_a_dataset_counts_by_its_content(numbered, tmp_path):
    def last_of(reader):
        return lambda record: reader[-1]

    table = write(tmp_path / "table", [{"n": 2}])
    first = run(numbered, last_of(ShardReader(table)))
    assert run(numbered, last_of(ShardReader(table))) == first
    write(table, [{"n": 3}], append=True)
    assert number_from(numbered, last_of(ShardReader(table))) == 3


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_an_edited_module_gives_a_new_result(numbered, tmp_path, monkeypatch, folder):
    package = tmp_path / folder / "edited_package"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("def f(r):\n from .helpers import g\n return {'n': g()}")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for number in (2, 3):
        (package / "helpers.py").write_text(f"N = {number}\ndef g(): return N")
        assert number_from(numbered, __import__("edited_package").f) == number
        del sys.modules["edited_package"], sys.modules["edited_package.helpers"]


def test_a_value_that_cannot_be_fingerprinted_is_named_at_every_call(numbered):
    program = """
        numbers, args = (n for n in [$]), Namespace(view=memoryview(b''), unused=memoryview(b''))
        def f(r): return {'n': next(numbers) + len(args.view)}
    """
    for _ in range(2):
        with pytest.warns(ShardWarning, match=r"uses: numbers \(generator\), view \(memoryview\)\. .*another version"):
            assert number_from(numbered, define(program, 2)) == 2


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        ("os.getenv(f'DERIVE_{name}')", "environment variable whose name is computed in f"),
        ("os.environ['DERIVE_' + name]", "environment variable whose name is computed in f"),
        ("os.environ.get(key())", "environment variable whose name is computed in f"),
        ("globals()['x']", r"globals\(\) in f"),
    ],
)
def test_what_is_read_by_a_computed_name_is_named(numbered, monkeypatch, expression, named):
    monkeypatch.setenv("DERIVE_TEST", "2")
    program = f"x, name, key = 2, 'TEST', lambda: 'DERIVE_TEST'\ndef f(r): return {{'n': int({expression})}}"
    with pytest.warns(ShardWarning, match=f"cannot fingerprint.*{named}"):
        assert number_from(numbered, define(program, 0)) == 2


def test_another_command_line_gives_a_new_result(numbered, monkeypatch):
    for number in (2, 3):
        monkeypatch.setattr(sys, "argv", ["program", str(number)])
        assert number_from(numbered, define("def f(r): return {'n': int(sys.argv[1])}", 0)) == number


def test_a_variable_that_a_helper_reads_gives_a_new_result(numbered, monkeypatch):
    program = "def env(name): return os.environ.get(name, '')\ndef f(r): return {'n': int(env('DERIVE_TEST'))}"
    for number in (2, 3):
        monkeypatch.setenv("DERIVE_TEST", str(number))
        with pytest.warns(ShardWarning, match="computed in env"):
            assert number_from(numbered, define(program, 0)) == number


@pytest.mark.integration
def test_other_processes_find_every_result(numbered, tmp_path):
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
            import multiprocessing, sys
            from tests.derived import test_reuse as t

            class Step:
                def __call__(self, record):
                    return record

            def main():
                programs = t.PROGRAMS | t.TORCH_PROGRAMS | t.LIBRARY_PROGRAMS | t.EQUAL_PROGRAMS
                for function in [Step(), *(t.define(program, 3) for program in programs.values())]:
                    print(t.run(sys.argv[1], function))

            if __name__ == "__main__" and sys.argv[2] == "1":
                main()
            elif __name__ == "__main__":
                multiprocessing.get_context("spawn").Process(target=main).start()
        """)
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, tmp_path / "script.py", numbered, seed],
            env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONHASHSEED": seed},
            text=True,
        ).split()
        for seed in "12"
    )
    assert first == second and len(first) > len(PROGRAMS)
