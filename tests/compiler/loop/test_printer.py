from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Constant, Symbol, cast, minimum
from sparsa.compiler.loop.loop_printer import format_function
from sparsa.compiler.loop.types import FLOAT32, INDEX
from sparsa.compiler.loop.vectorize import vectorize

x, size = Symbol(FLOAT32.pointer, "x"), Symbol(INDEX, "size")


def test_control_flow_and_repeated_names():
    builder = Builder()
    with builder.function("example", [x, size], FLOAT32):
        total = builder.variable(Constant(FLOAT32, 0.0), "total")
        with builder.loop(0, size, 2, "i") as outer, builder.loop(outer, size - 1, name="i") as inner:
            builder.branch(
                x[inner] < 0, builder.leave, lambda: builder.assign(total, (total + 1) * x[4 * outer - inner])
            )
        builder.finish(total / cast(size, FLOAT32))
    assert format_function(builder.functions["example"]).splitlines() == [
        "def example(x: float32*, size: index):",
        "    var total = 0.0",
        "    for i in range(0, size, 2):",
        "        for i.1 in range(i, size - 1):",
        "            if x[i.1] < 0:",
        "                break",
        "            else:",
        "                total = (total + 1) * x[4 * i - i.1]",
        "    return total / float32(size)",
    ]


def test_lanes_before_and_after_vectorizing():
    builder = Builder()
    with builder.function("double", [x, size]), builder.lanes(8, 0, minimum(size, 8)) as lane:
        builder.store(x, lane + 8, x[lane] * 2)
    assert "for lane in lanes(0, minimum(size, 8), of=8):" in format_function(builder.functions["double"])
    assert "x[8 : +8 if mask] = x[0 : +8 if mask] * 2" in format_function(vectorize(builder.module()).functions[0])
