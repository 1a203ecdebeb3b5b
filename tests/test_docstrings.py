"""Public docstrings name the parameters that the code takes, and their examples print what they show."""

import doctest
import importlib.util
import inspect
import re

import numpy as np
import pytest
import reference_page

import sparsa as sa

# Users are handed these, or catch them, and never make one.
NEVER_MADE = {"Tensor", "Decision", "Report", *reference_page.RETURNED}


@pytest.fixture(params=reference_page.PACKAGES)
def named(request):
    """A package's public functions, classes and methods, each under one of its names."""
    package = request.param
    if (extra := reference_page.PACKAGES[package]) and not importlib.util.find_spec(extra):
        pytest.skip(f"needs {extra}")
    exported = reference_page.exports(package)
    if package == "sparsa":
        exported |= reference_page.RETURNED
    else:
        exported = {name: value for name, value in exported.items() if value is not getattr(sa, name, None)}
    found = dict(exported)
    for name, kind in exported.items():
        members = reference_page.members(kind).items()
        found |= {f"{name}.{own}": member for own, member in members if member not in found.values()}
    return {name: value for name, value in found.items() if callable(value)}


def is_called_by_users(name, value):
    return name not in NEVER_MADE and not (inspect.isclass(value) and issubclass(value, BaseException))


def documented_parameters(value):
    section = re.search(r"^Parameters\n-+\n(.*?)(\n\n|\Z)", inspect.cleandoc(value.__doc__), re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^\S.*", section[1], re.MULTILINE) if section else []
    return sorted(name for heading in headings for name in heading.split(", "))


def actual_parameters(value):
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(value).parameters.values()
    return sorted(stars.get(p.kind, "") + p.name for p in parameters if p.name != "self" and p.name[0] != "_")


def test_the_parameters_are_those_of_the_signature(named):
    """A method that only forwards to a function may refer to it instead."""
    checked = {
        name: value
        for name, value in named.items()
        if is_called_by_users(name, value) and not ("." in name and "See `sparsa." in value.__doc__)
    }
    documented = {name: documented_parameters(value) for name, value in checked.items()}
    assert documented == {name: actual_parameters(value) for name, value in checked.items()}


def test_every_function_and_class_has_an_example(named):
    wanted = [name for name, value in named.items() if "." not in name and is_called_by_users(name, value)]
    assert [name for name in wanted if ">>> " not in named[name].__doc__] == []


def test_the_examples_print_what_they_show(named, tmp_path, monkeypatch):
    parser, runner, failures = doctest.DocTestParser(), doctest.DocTestRunner(verbose=False), []
    for number, (name, value) in enumerate(named.items()):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        names = {"__name__": "__main__", "np": np, "sa": sa}
        runner.run(parser.get_doctest(value.__doc__, names, name, None, None), out=failures.append)
    assert not failures, "".join(failures)
