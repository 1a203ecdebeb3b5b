"""Checks that a graph is well formed, before anything is lowered from it."""

from collections.abc import Iterable

from sparsa.compiler.graph.nodes import Compute, ControlFlow, Graph
from sparsa.compiler.notation.expressions import Operand, Reduce, free_indices, subexpressions
from sparsa.errors import CompilerError


def verify(graph: Graph, outside: Iterable[Operand] = ()) -> None:
    defined = {*outside, *(operand for _, operand in graph.inputs)}
    for node in graph.nodes:
        fault = _fault(node) if isinstance(node, Compute) else None
        if missing := next((operand for operand in node.operands if operand not in defined), None):
            fault = f"{missing.name} is read before it is made"
        if fault:
            raise CompilerError(f"malformed Graph: in {node.describe()}, {fault}")
        if isinstance(node, ControlFlow):
            for body in node.bodies:
                verify(body, [*defined, *node.parameters])
        defined.update(node.results)
    if not defined.issuperset(graph.outputs):
        raise CompilerError("malformed Graph: an output is never made")


def _fault(node: Compute) -> str | None:
    if len({part for part in subexpressions(node.value) if isinstance(part, Reduce)}) > 1:
        return "there is more than one reduction"
    if not set(free_indices(node.value, node.target)) <= set(node.indices):
        return "an index has no loop"
    return None if node.value.dtype == node.result.dtype else f"a {node.value.dtype} is stored as {node.result.dtype}"
