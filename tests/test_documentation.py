"""The docs are true: each page's examples run from top to bottom, its links lead somewhere, and no name is missing."""

import contextlib
import doctest
import gzip
import importlib.util
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import reference_page
from processes import run

import sparsa as sa
from sparsa.cli import main
from sparsa.compiler.notation.functions import FUNCTIONS

ROOT = Path(__file__).parents[1]
README, CONTRIBUTING = ROOT / "README.md", ROOT / "CONTRIBUTING.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, CONTRIBUTING, ROOT / "CHANGELOG.md", *MANUAL]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """Each is padded, so that a traceback gives the page's own line."""
    text = page.read_text("utf-8")
    return ["\n" * text.count("\n", 0, b.start(2)) + b[2] for b in BLOCK.finditer(text) if b[1] == language]


def commands(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words for words in lines if words]


def each_page(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@each_page(page for page in [README, *MANUAL] if blocks(page, "python"))
def test_the_examples_run_and_print_the_text_below_them(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if reporting := sys.modules.get("sparsa.torch.reporting"):
        reporting.COMPILED.clear()  # of what other tests compiled
    names, texts = {"__name__": "__main__"}, blocks(page, "text")
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
        printed, below = capsys.readouterr().out, "\n" * (block.count("\n") + 3)  # two fences and a blank line
        for text in (text for text in texts if re.match(below + "[^\n]", text)):
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(text, printed, flags), printed


def test_the_extensions_work(tmp_path):
    """In a process and a cache of their own, since they change the compiler."""
    assert run("".join(blocks(CONTRIBUTING, "python")) + "print('done')", SPARSA_CACHE_DIR=tmp_path) == "done"


def write_example_files():
    """Those that the commands in the docs name."""
    rng = np.random.default_rng(0)
    for name in "edges.csv", "graph.mtx", "weights.mtx":
        sa.write(name, sa.random(60, density=0.1, rng=rng))
    Path("sales.csv").write_text("date,price,shop\n" + "".join(f"2020-01-01,{row},s{row % 3}\n" for row in range(50)))
    Path("day_0").write_text("".join(f"{row % 2}" + f"\t{row}" * 39 + "\n" for row in range(50)))
    rows = "".join(f"{row % 2} {1 + row % 2}:1 {3 + row % 7}:0.5\n" for row in range(100))
    for name in "a9a", "a9a.t", "day-1.svm.gz", "day-2.svm.gz", "today.svm.gz":
        Path(name).write_bytes(gzip.compress(rows.encode()) if ".gz" in name else rows.encode())


@each_page(page for page in PAGES if commands(page))
def test_the_commands_run(page, tmp_path, monkeypatch):
    """Only those of `sparsa` can. The others install things, need more machines or run this suite."""
    monkeypatch.chdir(tmp_path)
    write_example_files()
    for program, *words in commands(page):
        if program == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        elif program.endswith("python"):
            assert words[0] == "-m" or (ROOT / words[0]).is_file()
        elif program != "sparsa":
            assert program in ("pip", "pytest", "torchrun")
        else:
            words, output = (words[:-2], words[-1]) if ">" in words else (words, "output")
            words += ["--seconds", "0.2"] * ("--seconds" in words)
            with open(output, "w") as file, contextlib.redirect_stdout(file), pytest.raises(SystemExit) as caught:
                main(words)
            assert not caught.value.code, words


@each_page(PAGES)
def test_every_block_is_run_or_is_only_text_and_every_link_leads_somewhere(page):
    text = page.read_text("utf-8")
    languages = [block[1] for block in BLOCK.finditer(text)]
    known = {"python", "sh", "text", *["py"] * page.name.startswith("gpu")}  # the GPU tests run those
    assert set(languages) <= known and text.count("```") == 2 * len(languages)
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", BLOCK.sub("", text))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (path, anchor)


def test_the_readme_lists_every_page():
    readme = README.read_text("utf-8")
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("package", reference_page.PACKAGES)
def test_every_public_name_has_a_docstring_and_is_in_the_reference(package):
    if (extra := reference_page.PACKAGES[package]) and not importlib.util.find_spec(extra):
        pytest.skip(f"needs {extra}")
    named = reference_page.exports(package) | (reference_page.RETURNED if package == "sparsa" else {})
    for name, kind in list(named.items()):
        named |= {f"{name}.{own}": member for own, member in reference_page.members(kind).items()}
    page = reference_page.PAGE.read_text("utf-8")
    assert [name for name, value in named.items() if not reference_page.summary(value)] == []
    missing = [name for name in named if f"| `{name}`" not in page and f"| `{name}(" not in page]
    assert missing == [], "run tests/reference_page.py"


def test_every_elementwise_function_is_exported():
    assert set(FUNCTIONS) <= set(sa.__all__)
