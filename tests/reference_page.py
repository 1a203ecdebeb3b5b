"""Finds the public names, and writes docs/reference.md from their docstrings when it is run as a script."""

import importlib
import inspect
import re
from pathlib import Path

import sparsa as sa
from sparsa.autotune.listing import Candidate, TuningTask
from sparsa.autotune.report import Report, TaskReport
from sparsa.compiler.explanation import Explanation, KernelExplanation
from sparsa.exporting.loading import Exported
from sparsa.optim.step import Step
from sparsa.transforms.jit import Jitted

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
# Each package, and the extra that it needs.
PACKAGES = dict.fromkeys(["sparsa", "sparsa.io", "sparsa.nn", "sparsa.optim"]) | {
    **dict.fromkeys(["sparsa.torch", "sparsa.torch.optim", "sparsa.torch.distributed"], "torch"),
    "sparsa.keras": "keras",
}
# Classes that users are handed and never make, by where they come from.
RETURNED = {
    "sa.jit(f)": Jitted,
    "sa.load(path)": Exported,
    "sa.explain(...)": Explanation,
    "explanation.kernels[n]": KernelExplanation,
    "optimizer.minimize(loss)": Step,
    "sa.tune(...)": Report,
    "report.tasks[n]": TaskReport,
    "sa.tasks(...)[n]": TuningTask,
    "task.candidates()[n]": Candidate,
}
# Sections of the top package, each with its classes and the files that define its functions.
TOPICS = {
    "Tensors and formats": "Tensor Composite Format constructors generators",
    "Operators": "index_notation products matrices reductions softmaxes running_sums structural "
    "sampling lookups segments creation solve triangular",
    "Semirings, selection and sorting": "Semiring keeping sorts",
    "Elementwise functions": "elementwise",
    "Transforms and loops": "jit grad jvp vjp vmap scan while_loop cond",
    "Parameters, schedules and tuning": "Parameter Schedule listing tuner counters",
    "Files": "reading reader records table_stream writing saving loading",
    "Errors": "ConvergenceError ScheduleError SingularMatrixError SparsaError",
}
INTRODUCTION = """# Reference

Every public name, with the first paragraph of its docstring; `help()` gives the rest. What is not listed is private.
`sa.__version__` is the release. A class also has the methods of the class that it extends.
"""


def exports(package):
    module = importlib.import_module(package)
    return {name: value for name in module.__all__ if not inspect.ismodule(value := getattr(module, name))}


def _is_exported(kind):
    parts = kind.__module__.split(".")
    packages = {".".join(parts[:length]) for length in (1, 2, 3)} & set(PACKAGES)
    return parts[0] != "sparsa" or any(kind is value for package in packages for value in exports(package).values())


def members(kind):
    """The public methods and properties that no exported or foreign base class has."""
    if not inspect.isclass(kind):
        return {}
    inherited = {name for base in kind.__mro__[1:] if _is_exported(base) for name in dir(base)}
    found = {name: getattr(kind, name, None) for name in dir(kind) if name[0] != "_" and name not in inherited}
    return {name: value for name, value in found.items() if inspect.isroutine(value) or isinstance(value, property)}


def summary(value):
    text = inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):  # what a dataclass says for itself
        return ""
    return " ".join(text.partition("\n\n")[0].split())


def _written(name, value):
    if isinstance(value, property) or not callable(value) or value is sa.Tensor:
        return name
    if inspect.isclass(value) and issubclass(value, BaseException | tuple) and not hasattr(value, "_fields"):
        return name
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name[0] != "_"]
    text = str(inspect.Signature([parameter for parameter in bare if parameter.name != "self"]))
    return name + re.sub(r"<class '(?:numpy\.)?(\w+)'>", r"'\1'", text).replace("'", '"')


def _row(name, value, written=None):
    text = summary(value).removesuffix(" Elementwise, with broadcasting.").replace("|", "\\|")
    return f"| `{written or _written(name, value)}` | {text} |"


def _table(title, rows):
    return "\n".join([f"\n## {title}\n", "| name | is |", "|---|---|", *rows, ""])


def _rows(named):
    for name, value in named.items():
        yield _row(name, value)
        yield from (_row(f"{name}.{own}", member) for own, member in members(value).items())


def _origin(value):
    return value.__name__ if inspect.isclass(value) else Path(inspect.unwrap(value).__code__.co_filename).stem


def write():
    top, text = exports("sparsa"), INTRODUCTION
    for title, modules in TOPICS.items():
        names = [name for m in modules.split() for name in top if _origin(top[name]) == m]
        text += _table(f"`sparsa`: {title.lower()}", _rows({name: top.pop(name) for name in names}))
    assert not top, f"{list(top)} are in no topic"
    rows = []
    for origin, kind in RETURNED.items():
        rows += _row(origin, kind, origin), *(_row(f"{origin}.{own}", m) for own, m in members(kind).items())
    text += _table("What calls return", rows)
    for package in list(PACKAGES)[1:]:
        named = {name: value for name, value in exports(package).items() if value is not getattr(sa, name, None)}
        text += _table(f"`{package}`", _rows(named))
    PAGE.write_text(text, "utf-8")


if __name__ == "__main__":
    write()
