"""`vmap`: applies a function to each item of a batch.

The function is traced once, as the body of a loop over the items. If every node that depends on them has a batching
rule, those rules take the loop's place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sparsa.array.type_aliases import PyTree
from sparsa.compiler.formats.format import Format
from sparsa.compiler.graph.batch_rules import RULES, Batch, Batched, NoBatchingRule, inserted, on_shared_pattern
from sparsa.compiler.graph.graph_builder import add_kernel, define
from sparsa.compiler.graph.nodes import Graph, Link
from sparsa.compiler.graph.views import densified, on_pattern, reshaped, set_outputs
from sparsa.compiler.notation.expressions import Access, Index, Operand, everywhere, total
from sparsa.compiler.notation.presence import deciding_dimensions, masked, pattern_root
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.storage.checks import checked_integer
from sparsa.tracing import pytrees
from sparsa.tracing.body_trace import BodyTrace
from sparsa.tracing.nesting import nested
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.traced_entries import stored_values_of
from sparsa.tracing.tracer import TensorTracer
from sparsa.transforms.batched_loops import batch_loop
from sparsa.transforms.grad import under_trace
from sparsa.transforms.scan import by_rows, stackable
from sparsa.transforms.scan_node import CountedScan, add_loop, as_array, sliced

RULES[CountedScan] = batch_loop


def vmap(f: Callable[..., PyTree], in_axes: PyTree = 0, out_axes: PyTree = 0) -> Callable[..., PyTree]:
    """The function that applies `f` to each item along an axis of its arguments, and stacks the results.

    Parameters
    ----------
    f
        A function of Sparsa's operators.
    in_axes
        The axis that is mapped: an integer, or None for an argument that all the items share. A tuple gives one for
        each positional argument, and may go on into an argument's own nesting. Keywords are mapped along axis 0.
    out_axes
        Where the mapped axis goes in the results, in the same form. None is for a result that does not depend on it.

    Returns
    -------
    callable
        It takes the arguments of `f`, each with its mapped axis. A sparse result whose items have one pattern stores
        that once, with the mapped axis as its last, dense level.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.vmap(lambda values, x: A.with_values(values) @ x, in_axes=(0, None))(np.eye(3), np.array([1.0, 2, 3]))
    array([[1., 0.],
           [3., 0.],
           [0., 2.]])
    """
    if not callable(f):
        raise SparsaTypeError(f"vmap takes a function, not {type(f).__name__}")
    for name, axes in ("in_axes", in_axes), ("out_axes", out_axes):
        [*_axes_for(axes, axes, name)]

    @functools.wraps(f, updated=())
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(arguments):
            raise SparsaValueError(f"in_axes has {len(in_axes)} items, and the call has {len(arguments)} arguments")
        leaves, names = list[Any](), list[str]()
        labelled = [*((f"argument {number}", own) for number, own in enumerate(arguments)), *keywords.items()]
        shapes = [pytrees.flatten(own, leaves, names, name) for name, own in labelled]
        axes = [*_axes_for(in_axes, arguments, "in_axes"), *_axes_for(0, keywords, "in_axes")]

        def on_leaves(*traced: Any) -> Any:
            remaining = iter(traced)
            values = [pytrees.unflatten(shape, remaining) for shape in shapes]
            return f(*values[: len(arguments)], **dict(zip(keywords, values[len(arguments) :])))

        return under_trace(functools.partial(_map, on_leaves, axes, names, out_axes), leaves, ())

    return mapped


def _axes_for(axes: Any, tree: Any, what: str) -> Iterator[int | None]:
    """An axis for each leaf of the tree, of whose nesting `axes` has the top."""
    if not isinstance(axes, tuple | list | dict):
        axis = None if axes is None else checked_integer(axes, f"each of {what}")
        pytrees.flatten(tree, leaves := list[Any]())
        yield from [axis] * len(leaves)
        return
    if isinstance(axes, dict):
        fits = isinstance(tree, dict) and set(tree) == set(axes)
    else:
        fits = isinstance(tree, tuple | list) and len(tree) == len(axes)
    if not fits:
        raise SparsaValueError(f"{what} has {axes!r} for a {type(tree).__name__} that is not nested so")
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield from _axes_for(axes[key], tree[key], what)


def _checked_axis(axis: int, rank: int, what: str) -> int:
    if not -rank <= axis < rank:
        raise SparsaValueError(f"vmap cannot map axis {axis} of {what}, which has {rank} dimensions")
    return axis % rank


@nested("scan")
def _map(f: Callable[..., Any], axes: Sequence[int | None], names: Sequence[str], out_axes: Any, *leaves: Any) -> Any:
    trace = CURRENT.get()
    assert trace is not None
    tensors = {n: trace.tensor_of(trace.lift(leaves[n], names[n])) for n, axis in enumerate(axes) if axis is not None}
    chosen = {n: _checked_axis(axes[n] or 0, tensor.ndim, names[n]) for n, tensor in tensors.items()}
    sizes = {n: tensors[n].sizes[axis] for n, axis in chosen.items()}
    if not sizes:
        raise SparsaValueError("vmap needs an argument to map, and in_axes gives an axis to none")
    if len({size.example for size in sizes.values()}) > 1:
        found = ", ".join(f"{size.example} along axis {chosen[n]} of {names[n]}" for n, size in sizes.items())
        raise SparsaValueError(f"vmap's mapped axes have unequal sizes: {found}")
    size, *others = sizes.values()
    for other in others:
        other.unify(size)

    loop, given, outputs = _Loop(trace, size), list(leaves), list[Any]()
    with loop.inner.active() as inner:
        for n, tensor in tensors.items():
            given[n] = TensorTracer(inner, loop.item_of(Batched(tensor.operand, chosen[n])), tensor.kind)
        loop.start = len(inner.graph.nodes)
        shape = pytrees.flatten(returned := f(*given), outputs)
        outputs = [*map(inner.tensor_of, outputs)]
    if any(node.writes for node in inner.graph.all_nodes()):
        raise SparsaValueError("an optimizer cannot take a step under vmap")
    results = []
    stacks = loop.finish([output.operand for output in outputs])
    for output, stack, axis in zip(outputs, stacks, _axes_for(out_axes, returned, "out_axes")):
        if axis is None and stack is not None:
            raise SparsaValueError("out_axes is None for a result that depends on the mapped arguments")
        operand, indices = output.operand, everywhere(output.operand)
        if axis is not None:
            axis = _checked_axis(axis, output.ndim + 1, "a result")
            if stack is None:
                operand = define(trace.graph, inserted(indices, axis, loop.item), Access(operand, indices))
            else:
                operand = stack.moved(trace.graph, axis)
        results.append(TensorTracer(trace, operand))
    return pytrees.unflatten(shape, iter(results))


class _Loop:
    """The body's nodes up to `start` make the `items` of the mapped arguments, from its `slices`."""

    def __init__(self, outer: Trace, size: Size) -> None:
        self.outer, self.item, self.start = outer, Index("b", size), 0
        self.slices: list[Link] = []
        self.items: dict[Operand, Batched] = {}
        self.inner = BodyTrace(outer, self.items)

    def _slice(self, whole: Operand) -> Operand:
        self.slices.append(sliced(self.outer.graph, whole))
        return self.slices[-1].inner

    def item_of(self, whole: Batched) -> Operand:
        graph, item, operand = self.outer.graph, self.item, whole.operand
        indices = tuple(index for axis, index in enumerate(everywhere(operand)) if axis != whole.axis)
        if not (operand.is_sparse and indices):
            whole = whole._replace(operand=densified(graph, operand) if operand.structure else operand)
            own = self._slice(whole.moved(graph, 0))
        elif isinstance(operand.format, Format) and whole.axis not in deciding_dimensions(operand.format):
            access = whole.at(indices, item)
            shared = Access(add_kernel(graph, indices, masked(access, total((item,), access)), access), indices)
            whole = Batched(add_kernel(graph, (*indices, item), masked(shared, access), shared), len(indices))
            count = stored_values_of(TensorTracer(self.outer, shared.operand)).sizes[0]
            values = Batched(reshaped(graph, whole.operand, (count, item.extent)), 1).moved(graph, 0)
            own = on_pattern(self.inner.graph, self._slice(values), shared.operand)
        else:
            whole = Batched(by_rows(graph, whole.moved(graph, 0)), 0, is_ragged=True)
            own = self._slice(whole.operand)
        self.items[own] = whole
        return own

    def finish(self, outputs: Sequence[Operand]) -> list[Batched | None]:
        """Adds the work to the outer graph. Gives all the items of each output, or None for one that does not vary."""
        graph = self.outer.graph
        count, known = len(graph.nodes), dict(graph.known)
        try:
            return self._at_once(outputs)
        except NoBatchingRule:
            graph.nodes[count:], graph.known = [], known
        return self._in_turn(outputs)

    def _at_once(self, outputs: Sequence[Operand]) -> list[Batched | None]:
        graph, body = self.outer.graph, self.inner.graph
        batch = Batch(graph, self.item, dict(self.items))
        for link in self.slices:
            if not link.inner.is_sparse:
                batch.add_zeros(link.inner)
        graph.nodes += body.nodes[: self.start]
        needed = Graph(nodes=body.nodes[self.start :], outputs=list(outputs), measured=graph.measured)
        needed.drop_dead_nodes()
        batch.add(needed.nodes)
        if any(map(batch.is_ragged, graph.measured)):
            raise NoBatchingRule
        return [batch.mapped.get(output) for output in outputs]

    def _in_turn(self, outputs: Sequence[Operand]) -> list[Batched | None]:
        graph, body = self.outer.graph, self.inner.graph
        varying, nodes, body.nodes = {link.inner for link in self.slices}, body.nodes, []
        for node in nodes:  # any later node may use a size that differs from item to item
            if varying.isdisjoint(node.operands) and varying.isdisjoint(graph.measured):
                graph.nodes.append(node)
            else:
                body.nodes.append(node)
                varying.update(node.results)
        stacked = [output for output in dict.fromkeys(outputs) if output in varying]
        roots = {own: pattern_root(Access(own, everywhere(own))).operand for own in stacked if own.is_sparse}
        shared = [own for own, root in roots.items() if root not in varying and isinstance(own.format, Format)]
        set_outputs(body, [as_array(body, own) if own in shared else stackable(body, own) for own in stacked])
        found = {}
        for output, stack in zip(stacked, add_loop(graph, body, [], self.slices, self.item.extent, False)):
            found[output] = Batched(stack, 0)
            if output in shared:
                found[output] = on_shared_pattern(graph, found[output].moved(graph, 1), output, self.item)
        return [found.get(output) for output in outputs]
