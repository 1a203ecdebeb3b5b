"""Runs the tests of `csr_array` and `coo_array` that come with the installed SciPy, on `sa.Tensor`.

    python benchmarks/scipy_tests.py [--list] [pytest's options, such as -k matmul]

Only the constructors are replaced: each lets SciPy read its arguments, and gives the result to `sa.asarray`. `--list`
names each test that differs. The classes for non-canonical arrays are not run, since their fixtures insert entries in
place. The first run is spent compiling, and takes about four minutes.
"""

import collections
import inspect
import os
import re
import sys
from pathlib import Path

import pytest
import scipy.sparse
import scipy.sparse.linalg  # before the constructors are replaced, since it imports them

import sparsa as sa

FOLDER = Path(scipy.sparse.__file__).parent / "tests"
TESTS = ["base.py::TestCSR", "base.py::TestCOO", "coo.py", "csr.py", "array_api.py"]
TESTS += ["common1d.py", "arithmetic1d.py", "minmax1d.py", "indexing1d.py"]
OTHER_CLASSES = re.compile(r"\[.*((dok|lil|dia|bsr|csc)(_array|\b)|_matrix)")

# A test changes a pattern in place if it calls such a method, or ends at an assignment to an element, array or flag.
IN_PLACE_CALL = re.compile(r"\.(sum_duplicates|eliminate_zeros|sort_indices|prune|setdiag|resize)\(")
IN_PLACE_ERROR = re.compile("pattern(, which)? is fixed|pattern never changes|has no setter|destination is read-only")
BY_CLASS_NAME = "__class__.__name__[:3]"
PASSED, LEFT_OUT = "pass", ("change a pattern in place", "are skipped by SciPy", "make no tensor")
# The kinds of difference in docs/scipy.md. A test is of the first that occurs in its name or its error.
DIFFERENCES = {
    "long double": "float128|complex256|test_mean_dtype",
    "SciPy's private names": "no attribute '_(get|_dict)",
    "SciPy's classes": r"test_tensordot\[|container_type|test_(solve|inv|expm|small_multiplication):|make a Tensor|"
    r"indexing_(randomized|broadcast)|multiply_broadcast:|format_conversions|ACTUAL: Format|"
    r"Expected array|_class__|input is not sparse",
    "printing": "test_repr|test_str",
    "errors": "Regex pattern did not match|different_shapes",
    "no error": "DID NOT (RAISE|WARN)",
    "dense results": r"'numpy\.ndarray' object has no attribute",
    "division": "(elementwise|sparse)_divide",
    "sparse results": "never made dense",
    "scalars": r"test_(empty_arithmetic|matmul)\[",
    "storage": "idx_dtype|index_dtype|reshape|duplicates",
    "rounding": "test_pow:|test_ufuncs|ufunc_overrides",
    "complex comparisons": "not defined for complex",
    "other": "",
}


class Shim:
    """A plugin of pytest, which replaces the constructors and sorts the outcomes."""

    def __init__(self):
        self.made, self.outcomes, self.is_collecting = 0, {}, True
        self.originals = {name: getattr(scipy.sparse, name) for name in ("csr_array", "coo_array", "random_array")}
        vars(scipy.sparse).update({name: self.constructor(own) for name, own in self.originals.items()})

    def constructor(self, scipys):
        def construct(_, source, *arguments, **keywords):
            source = source.to_scipy() if isinstance(source, sa.Tensor) else source
            made = scipys(source, *arguments, **keywords)
            self.made += 1
            try:
                return sa.asarray(made)
            except sa.SparsaError as error:
                if not self.is_collecting:
                    raise
                return Unmade(error)

        return type(scipys.__name__, (), {"__new__": construct})  # as a class's attribute, a function would be bound

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if not OTHER_CLASSES.search(item.name)]
        self.is_collecting = False
        vars(scipy.sparse).update(self.originals)  # the tests have imported them, and `to_scipy` needs SciPy's
        for item in items:
            if hasattr(item.cls, "is_array_test"):  # they would take a tensor for one of the old matrix classes
                item.cls.is_array_test = True

    def pytest_runtest_logstart(self):
        self.made = 0

    def pytest_runtest_makereport(self, item, call):
        if call.when == "call" or (call.when == "setup" and call.excinfo):
            self.outcomes[item.nodeid.rpartition("/")[2]] = self.outcome(item, call.excinfo and call.excinfo.value)

    def outcome(self, item, error):
        source = inspect.getsource(item.function)
        if IN_PLACE_CALL.search(source):
            return LEFT_OUT[0], ""
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            if (error := error.__context__) is None:  # with a cause, SciPy has excused a failure
                return LEFT_OUT[1], ""
        if error is None:
            given = [own for own in getattr(item, "funcargs", {}).values() if isinstance(own, sa.Tensor)]
            if given and BY_CLASS_NAME in source:  # it has returned at once, as it would for SciPy's other formats
                return "SciPy's classes" if f"'{given[0].format.name}'" in source else LEFT_OUT[1], ""
            return PASSED if self.made or given or "datsp" in source else LEFT_OUT[2], ""
        text = " ".join(f"{type(error).__name__}: {error}".split())
        if IN_PLACE_ERROR.search(text):
            return LEFT_OUT[0], ""
        return next(kind for kind, sign in DIFFERENCES.items() if re.search(sign, f"{item.name}: {text}")), text


class Unmade:
    """Stands for what a module makes as it is imported and Sparsa refuses, so that only the tests that use it fail."""

    def __init__(self, error):
        self.error = error

    def _fail(self, *arguments):
        raise self.error

    __getattr__ = __bool__ = __eq__ = __ne__ = __lt__ = __gt__ = __add__ = __sub__ = __mul__ = __rmul__ = _fail


def main():
    shim, options = Shim(), [option for option in sys.argv[1:] if option != "--list"]
    settings = ["--noconftest", "-c", os.devnull, "-p", "no:cacheprovider", "-p", "no:terminal", "-p", "no:warnings"]
    status = pytest.main([*settings, *options, *(f"{FOLDER}/test_{name}" for name in TESTS)], [shim])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(f"pytest could not run the tests: {status!r}")
    counts = collections.Counter(kind for kind, _ in shim.outcomes.values())
    for kind in DIFFERENCES:
        print(f"{counts[kind]:5}  {kind}")
        for name, (own, text) in shim.outcomes.items():
            if own == kind and "--list" in sys.argv:
                print(f"         {name}: {text[:200]}")
    total = counts.total() - sum(counts[kind] for kind in LEFT_OUT)
    print(f"SciPy {scipy.__version__}: {counts[PASSED]} of {total} pass ({counts[PASSED] / max(total, 1):.1%}).")
    print(f"Left out: {', '.join(f'{counts[kind]} that {kind}' for kind in LEFT_OUT)}.")


if __name__ == "__main__":
    main()
