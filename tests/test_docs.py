"""The docs' commands are accepted, and the names, flags and files that they point to exist."""

import functools
import importlib
import re
import shlex

import pytest

import common
from helpers import ROOT, SCRIPTS

PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def found(pattern):
    matches = sorted({match for text in PAGES.values() for match in re.findall(pattern, text)})
    assert matches
    return matches


@pytest.mark.parametrize(
    "command", found(r"(?:python|dqn-lessons) ((?!tests/)\S+\.py[^`#&|\n]*|dqn [^`#\n]*)")
)
def test_command_is_accepted(command):
    path, *flags = shlex.split(command)
    module = importlib.import_module(path.removeprefix("experiments/").removesuffix(".py"))
    if path.startswith("experiments/"):
        assert module.parse(flags)
    else:
        cfg = common.parse_args(module.Config, flags)
        assert cfg.load or module.resolve(cfg)


@pytest.mark.parametrize("script, name", found(r"`(\w+)\.py:([\w.]+)`"))
def test_name_exists(script, name):
    assert functools.reduce(getattr, name.split("."), importlib.import_module(script))


@pytest.mark.parametrize("test", found(r"\| `(test_\w+)` \|\n"))
def test_named_test_exists(test):
    assert any(f"def {test}(" in path.read_text("utf-8") for path in ROOT.glob("tests/*.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", PAGES[page])
    assert links and [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_flag():
    flags = {name for script in SCRIPTS.values() for name in common.setting_types(script.Config)}
    assert flags <= set(re.findall(r"--(?:no-)?(\w+)", PAGES[ROOT / "docs" / "reference.md"]))
