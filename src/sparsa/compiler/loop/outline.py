"""Turns each `Parallel` block into a function, and a call to the thread pool."""

from dataclasses import replace
from functools import partial

from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Expression, Global, Symbol, call, cast, offset
from sparsa.compiler.loop.statements import Block, Module, Parallel, Statement, free_symbols, rewrite
from sparsa.compiler.loop.types import ADDRESS, INDEX, UINT8, VOID

RUN_TASKS = "sparsa_run_tasks"  # (function(closure, task), closure, count)
_SLOT_BYTES = 16  # the widest scalar is a complex128


def outline(module: Module) -> Module:
    builder = Builder()

    def rule(owner: str, statement: Statement) -> Block:
        if not isinstance(statement, Parallel):
            return (statement,)
        launch: list[Statement] = []
        with builder.capture(launch.extend):
            _launch(builder, statement, f"{owner}_task{len(builder.functions) // 2}")
        return tuple(launch)

    functions = tuple(replace(own, body=rewrite(own.body, partial(rule, own.name))) for own in module.functions)
    return replace(module, functions=(*functions, *builder.functions.values()))


def _launch(builder: Builder, parallel: Parallel, name: str) -> None:
    captured = [symbol for symbol in free_symbols(parallel.body) if symbol is not parallel.counter]
    received, task = Symbol(ADDRESS, "closure"), Symbol(INDEX, "task")

    def slot(closure: Expression, number: int) -> Expression:
        return cast(offset(closure, number * _SLOT_BYTES), captured[number].type.pointer)

    # Unpacking and work are separate functions, because only parameters can be declared not to overlap.
    with builder.function(f"{name}_work", [parallel.counter, *captured]):
        builder.emit(*parallel.body)
    builder.functions[f"{name}_work"] = replace(builder.functions[f"{name}_work"], distinct=True)
    with builder.function(name, [received, task], glue=True):
        builder.evaluate(call(f"{name}_work", VOID, task, *(slot(received, n)[0] for n in range(len(captured)))))

    closure = builder.local(UINT8, max(1, len(captured)) * _SLOT_BYTES, "closure")
    for number, symbol in enumerate(captured):
        builder.store(slot(closure, number), 0, symbol)
    builder.evaluate(call(RUN_TASKS, VOID, Global(ADDRESS, name), closure, parallel.count))
