import pytest

from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Symbol
from sparsa.compiler.loop.loop_verifier import verify
from sparsa.compiler.loop.types import FLOAT32, INDEX
from sparsa.errors import CompilerError

x, size = Symbol(FLOAT32.pointer, "x"), Symbol(INDEX, "size")


def counter_after_its_loop(builder):
    with builder.loop(0, size, name="row") as row:
        builder.store(x, row, 0)
    builder.store(x, row, 1)


def value_after_its_branch(builder):
    with builder.when(size > 0):
        first = builder.let(x[0], "first")
    builder.store(x, 1, first)


def shared_variable(builder):
    total = builder.variable(0, "total")
    with builder.parallel(size) as task:
        builder.assign(total, total + task)


def index_as_condition(builder):
    with builder.when(size):
        builder.store(x, 0, 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (counter_after_its_loop, "row is used outside its scope"),
        (value_after_its_branch, "first is used outside its scope"),
        (shared_variable, "total cannot be assigned here"),
        (index_as_condition, "a condition is index"),
        (lambda builder: builder.assign(size, 0), "size cannot be assigned here"),
        (lambda builder: builder.assign(builder.variable(0, "count"), x[0]), "count is index, but is given float32"),
        (lambda builder: builder.store(x, 0, size), r"index is stored through float32\*"),
        (lambda builder: builder.store(x, 0, x[0] + size), "add of float32 and index"),
    ],
)
def test_malformed_modules_are_refused(body, message):
    builder = Builder()
    with builder.function("malformed", [x, size]):
        body(builder)
    with pytest.raises(CompilerError, match=message):
        verify(builder.module())
