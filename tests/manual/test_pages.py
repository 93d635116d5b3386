"""Everything that the pages mention exists, and the reference pages leave nothing out."""

import inspect
import re
import tomllib

import pytest

import shardio
from shardio.cli.main import main
from tests.manual.pages import PAGES
from tests.support import ROOT

# Members that other modules or Lightning call, and users do not.
INNER = {
    "Loader": {"sampler"},
    "Example": {"origin"},
    "Mixture": {"examples", "quotas", "weights"},
    "Subset": {"key", "of", "steps"},
    "Vocab": {"array", "first", "identity", "lookup", "unknown"},
}
RECEIVED = {"Batch", "Example", "IndexedDataset", "Mixture", "Subset"}  # Users never construct these.
ERRORS = [name for name in shardio.__all__ if name.endswith(("Error", "Warning"))]


def sections(name):
    parts = re.split(r"^## (.*)\n", (ROOT / "docs" / name).read_text(), flags=re.MULTILINE)
    return {"": parts[0], **dict(zip(parts[1::2], parts[2::2], strict=True))}


def quoted(text):
    """Returns the names that stand within backticks."""
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    reports = {ROOT / "docs" / "peers.md"}  # a benchmark writes it, and the benchmarks' page links to it
    assert {ROOT / path for path in listed} - reports == set(PAGES[1:]) - reports


def test_the_code_map_names_every_package_and_only_files_that_exist():
    text = (ROOT / "docs" / "code-map.md").read_text()
    for line in text.splitlines():
        paths = re.findall(r"`([\w.]+/[\w./]*|\w+\.py)`", line)
        for path in paths:  # from the root, from the package, or from the folder that begins a row
            assert any((base / path).exists() for base in (ROOT, ROOT / "shardio", ROOT / "shardio" / paths[0])), path
    packages = {path.parent.name for path in (ROOT / "shardio").glob("*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+)/` \| [^|]* \| ", text, re.MULTILINE)) == packages


def test_the_make_targets_and_extras_exist():
    text = "".join(page.read_text() for page in PAGES)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)(?=`| +#| [A-Z]+=|$)", text, re.MULTILINE)) == set(targets)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(",".join(re.findall(r'pip install "\.\[(.*?)\]"', text)).split(",")) <= set(extras)


@pytest.mark.parametrize("name", main.commands)
def test_a_command_has_its_options_in_the_reference(name):
    page = sections("commands.md")
    options = {flag for option in main.commands[name].params for flag in option.opts if flag.startswith("--")}
    described = {word for word in quoted(page[f"shardio {name}"] + page[""]) if word.startswith("--")}
    assert described - {"--help", "--version"} == options


def test_the_environment_variables_are_in_the_reference():
    source = "".join(path.read_text() for path in (ROOT / "shardio").rglob("*.py"))
    listed = re.findall(r"^\| `(\w+)`", sections("commands.md")["Environment variables"], re.MULTILINE)
    assert set(listed) == set(re.findall(r"SHARDIO_\w+", source))


def test_every_error_is_in_the_reference():
    assert set(re.findall(r"^\| `(\w+)`", sections("api.md")["Errors"], re.MULTILINE)) == set(ERRORS)


@pytest.mark.parametrize("name", sorted(set(shardio.__all__) - set(ERRORS)))
def test_a_public_name_has_its_arguments_and_members_in_the_reference(name):
    thing, section = getattr(shardio, name), sections("api.md")[name]
    if name not in RECEIVED:
        parameters, described = inspect.signature(thing).parameters, arguments(name, section)
        assert set(described) == set(parameters)
        for argument, shown in described.items():
            if re.fullmatch(r'`(True|False|\d+|"\w+")`', shown):
                assert shown.strip("`").replace('"', "'") == repr(parameters[argument].default), argument
    members = {member for member in vars(thing) if not member.startswith("_")} - INNER.get(name, set())
    assert members - quoted(section) == set()
    for member in members:
        if callable(method := getattr(thing, member)):
            (shown,) = set(re.findall(rf"`(?:{name}\.)?{member}\((.*?)\)`", section)) - {""} or [""]
            assert names(shown) == [each for each in inspect.signature(method).parameters if each != "self"], member


def names(signature):
    return re.findall(r"(?:^|, )\*?(\w+)", signature)


def arguments(name, section):
    """Returns the arguments in a section's signature and table, each with the default that the table shows."""
    found = dict.fromkeys(names(re.search(rf"`{name}\((.*?)\)`", section)[1]), "")
    for table in re.findall(r"^\| argument .*?\n\n", section, re.DOTALL | re.MULTILINE):
        for cell, default in re.findall(r"^\| (`.*?) \|(.*?)\|", table, re.MULTILINE):
            found |= dict.fromkeys(quoted(cell), default.strip())
    return found
