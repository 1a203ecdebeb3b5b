"""A module's `forward` on one kind of call, as a graph of ATen's operators that holds for other sizes too."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import itertools
import logging
import operator
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch import nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from sparsa.torch.capturing.aten_rules import is_known, name_of, rule_for
from sparsa.torch.capturing.outlines import Outline, Outliner, filled
from sparsa.torch.capturing.size_formulas import ONE, Formula, evaluate
from sparsa.torch.capturing.size_guards import guards_of, recorded_branches, sizes_of
from sparsa.torch.following import paused
from sparsa.torch.fusing.fx_nodes import tensor_objection
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.fusing.regions import Place
from sparsa.torch.snapshots import Code, Snapshot, recorded_code, unchanged
from sparsa.torch.watching import Call, agrees

IS_CAPTURING = ContextVar("is_capturing", default=False)  # meanwhile, compiled modules run their own `forward`
_CHECKS = "_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size"


def cause_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def parameter_names(module: nn.Module) -> list[str]:
    """Those of its `forward` that take an argument by position."""
    parameters = inspect.signature(type(module).forward.__get__(module)).parameters.values()
    return [own.name for own in itertools.takewhile(lambda own: own.kind is own.POSITIONAL_OR_KEYWORD, parameters)]


def by_name(names: Sequence[str], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[Any, Any]:
    """An argument that has no name gets its number. There are none if one is given twice."""
    named = dict(zip(itertools.chain(names, itertools.count(len(names))), arguments), **keywords)
    return named if len(named) == len(arguments) + len(keywords) else {}


class FlatForward(nn.Module):
    """Calls a module's own `forward` on a call like the example, from its tensors to the new ones.

    `outcomes` has the outline of the arguments and the result, after the latest call.
    """

    def __init__(self, inner: nn.Module, call: Call) -> None:
        super().__init__()
        outliner, named = Outliner(), by_name(parameter_names(inner), *call)
        self.inner, self.names, self.positional = inner, tuple(named), len(call[0])
        self.outline = outliner.outline(tuple(named.values()))
        self.outcomes = _Latest()
        _refuse_opaque(outliner, "takes")

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        values, outliner = filled(self.outline, tensors, {}), Outliner()
        outliner.outline(values)
        keywords = dict(zip(self.names[self.positional :], values[self.positional :]))
        result = type(self.inner).forward(self.inner, *values[: self.positional], **keywords)
        self.outcomes.outline = outliner.again().outline(values), outliner.outline(result)
        _refuse_opaque(outliner, "gives")
        return tuple(outliner.tensors[len(tensors) :])


class _Latest:
    """`torch.export` undoes what a `forward` stores in a module or in a container."""

    outline: tuple[Outline, Outline]


def _refuse_opaque(outliner: Outliner, verb: str) -> None:
    if outliner.opaque:
        raise UnsupportedError(f"it {verb} a {type(outliner.opaque[0]).__name__}")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """What a trial run or a failed export prints is no news to the user, who gets the cause in the report."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _symbolic_lengths(code: Code) -> Iterator[None]:
    """Python's own `len` gives a plain int, which would fix the batch. The model's code gets one that does not."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)

    namespaces = {id(own): own for function, own in code.items() if "len" in function.co_names and "len" not in own}
    try:
        for namespace in namespaces.values():
            namespace["len"] = length
        yield
    finally:
        for namespace in namespaces.values():
            namespace.pop("len", None)


def run_in_torch(nodes: Iterable[Node], values: dict[Node, Any], symbols: Mapping[Formula, int]) -> None:
    def value_of(node: Node) -> Any:
        return evaluate(node.meta["formula"], symbols) if "formula" in node.meta else values[node]

    for node in nodes:
        values[node] = node.target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))  # type: ignore[operator]


def _uneven(tensor: torch.Tensor) -> torch.Tensor:
    """An example of all zeros, or all ones, gets noise: on such, different branches often give equal results."""
    if not tensor.is_floating_point() or bool((tensor != tensor.flatten()[:1]).any()):
        return tensor
    return tensor + torch.empty_like(tensor).uniform_(-1, 1, generator=torch.Generator().manual_seed(0))


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and the tensors that they are computed from."""
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and "formula" not in node.meta:
            found.add(node)
            waiting += node.all_input_nodes
    return found


class Captured:
    """Raises `UnsupportedError` with the cause, if the graph would not do all that the `forward` does.

    `nodes` compute the `outputs` from the `inputs` and from the tensors at `places`, where tied ones have several. Each
    node's `meta` has its "shape" in formulas, or its "formula" if it is a size. The example's sizes of 1 along the
    `varying` axes are taken to vary too, if the module lets them.
    """

    symbols: dict[Formula, tuple[int, int]]  # with each, the input and the axis whose size it is
    guards: list[Formula]

    def __init__(self, module: nn.Module, call: Call, varying: Sequence[int] = (0, 1)) -> None:
        self.module, self._flat = module, FlatForward(module, call)
        self.names, self.outline = self._flat.names, self._flat.outline
        (outliner := Outliner()).outline((*call[0], *call[1].values()))
        self.example = outliner.tensors
        if objection := next(filter(None, map(tensor_objection, self.example)), None):
            raise UnsupportedError(objection)
        if any(own._forward_hooks or own._forward_pre_hooks for own in module.modules() if own is not module):
            raise UnsupportedError("a module in it has a hook")
        token = IS_CAPTURING.set(True)
        try:
            with quietly(), torch.no_grad():
                with unchanged(module), recorded_code() as self.code:
                    self.expected = self._run_module(self.example)
                self.outcome, snapshot = self._flat.outcomes.outline, Snapshot(module, (), self.code)
                self._run_module(self.example)
                if not snapshot.is_current():
                    raise UnsupportedError("it changes something that it reads")
                self._export(widened := self._widened(varying))
                if self.symbols_of(self.example) is None and widened is not self.example:
                    self._export(self.example)
        except UnsupportedError:
            raise
        except Exception as error:  # the user's code can fail in any way on fake tensors
            raise UnsupportedError(f"torch.export failed: {cause_of(error)}") from error
        finally:
            IS_CAPTURING.reset(token)

    def _run_module(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return self._flat.forward([tensor.clone() for tensor in tensors])

    def _widened(self, varying: Sequence[int]) -> list[torch.Tensor]:
        """`torch.export` takes a size of 1 to be fixed."""
        tensors = self.example
        for axis in varying:
            wider = [torch.cat([t] * (2 + axis), axis) if t.shape[axis : axis + 1] == (1,) else t for t in tensors]
            if any(map(operator.is_not, wider, tensors)):
                with contextlib.suppress(Exception):  # the axis has a size of 1 for another reason
                    self._run_module(wider)
                    tensors = wider if self._flat.outcomes.outline == self.outcome else tensors
        return tensors

    def _exported(self, tensors: list[torch.Tensor]) -> tuple[torch.export.ExportedProgram, list[Formula]]:
        """With the conditions under which the module takes the same branches."""
        free = [{axis: torch.export.Dim.AUTO for axis, size in enumerate(t.shape) if size > 1} for t in tensors]
        with _symbolic_lengths(self.code), paused(self.module), recorded_branches(self.code) as branches:
            program = torch.export.export(self._flat, (tensors,), dynamic_shapes=(free,), strict=False)
        return program, branches

    def _export(self, tensors: list[torch.Tensor]) -> None:
        tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        program, self._branches = self._exported(tensors)
        if self._flat.outcomes.outline != self.outcome:
            raise UnsupportedError("its exported form gives another kind of result")
        try:
            self._read(program)
        except UnsupportedError:  # work in place, and operators that are made of others, can be rewritten
            table = torch.export.default_decompositions().materialize()
            self._read(program.run_decompositions({own: table[own] for own in table if not is_known(own)}))
        self.guards = [*dict.fromkeys([*self.guards, *self._branches])]
        self.traced_example, self.may_be_one = tensors, set[Formula]()
        self.hints = {symbol: tensors[number].shape[axis] for symbol, (number, axis) in self.symbols.items()}
        if self.symbols_of(tensors) is None:
            raise UnsupportedError("its guards do not hold for the example")
        self._allow_sizes_of_one()

    def _allow_sizes_of_one(self) -> None:
        """`torch.export` assumes that no varying size is 1, and so has no guard for a branch on that. This tries it.

        Sizes that are equal in the example are tried together, since a guard may tie them, and then each alone.
        """
        groups = ({s for s in self.hints if self.hints[s] == hint} for hint in set(self.hints.values()))
        behind_branches: list[Formula] = []
        holds = functools.partial(self._holds_at_one, guards=behind_branches)
        allowed = set().union(*(passed := [group for group in groups if holds(group)]))
        tested = [group for group in passed if any(group & branch.free_symbols for branch in self._branches)]
        some = (chosen for count in range(2, len(tested) + 1) for chosen in itertools.combinations(tested, count))
        together = {frozenset(allowed), *(frozenset().union(*chosen) for chosen in some)}
        if len(passed) > 1 and not all(map(holds, together)):
            return

        def rules_out_one(guard: Formula, group: set[Formula]) -> bool:
            return [evaluate(guard, self.hints | dict.fromkeys(group, size)) for size in (1, 2, 3)] == [0, 1, 1]

        # Such a guard is waived at 1, where it was tried. It may be a branch too, so it stays for the other sizes.
        as_two = {symbol: sympy.Max(symbol, 2) for symbol in allowed}
        waived = [guard for guard in self.guards if any(rules_out_one(guard, group) for group in passed)]
        guards = [g.xreplace(as_two) for g in waived if g.xreplace({s: s + 1 for s in allowed}) is not sympy.true]
        guards += (guard for guard in self.guards if guard not in waived)
        self.guards, self.may_be_one = [guard for guard in guards if guard is not sympy.true], allowed
        for symbol in (symbol for group in passed if len(group) > 1 for symbol in group):
            is_guarded = not all(evaluate(guard, self.hints | {symbol: 1}) for guard in self.guards)
            if not is_guarded and holds({symbol}) is False:
                self.may_be_one.remove(symbol)
        self.guards += behind_branches

    def _read(self, program: torch.export.ExportedProgram) -> None:
        graph, signature = program.graph, program.graph_signature
        if any(own.kind is not OutputKind.USER_OUTPUT for own in signature.output_specs):
            raise UnsupportedError("it changes an argument or a buffer")
        given = list(zip(graph.find_nodes(op="placeholder"), signature.input_specs))
        self.inputs = [node for node, own in given if own.kind is InputKind.USER_INPUT]
        self.outputs = list(graph.output_node().args[0])
        self._read_sizes(graph)
        needed = ancestors(self.outputs)
        read = ((node, str(own.target)) for node, own in given if node in needed and node not in self.inputs)
        self.places = {node: self._places(program, target) for node, target in read}
        self.nodes = [node for node in graph.nodes if node in needed and node.op != "placeholder"]
        for node in graph.nodes:
            schema = getattr(node.target, "_schema", None)
            has_effects = node.meta.get("val") is None or (schema and schema.is_mutable)
            if node.op not in ("placeholder", "output") and node.target is not operator.getitem:
                if node in needed or (has_effects and (node.op != "call_function" or name_of(node) not in _CHECKS)):
                    rule_for(node)
            if node in needed and isinstance(value := node.meta.get("val"), torch.Tensor):
                if objection := tensor_objection(value):
                    raise UnsupportedError(objection)

    def _places(self, program: torch.export.ExportedProgram, target: str) -> list[Place]:
        if target in program.constants and target not in dict(self._flat.named_buffers(remove_duplicate=False)):
            return [({"": program.constants[target]}, "")]
        path, _, name = target.rpartition(".")
        tensor = getattr(self._flat.get_submodule(path), name)
        tables: Iterable[dict[str, Any]] = (
            table for own in self.module.modules() for table in (own._parameters, own._buffers)
        )
        return [(table, name) for table in tables for name, other in dict.items(table) if other is tensor]

    def _read_sizes(self, graph: torch.fx.Graph) -> None:
        sizes = [
            (size, number, axis)
            for number, node in enumerate(self.inputs)
            for axis, size in enumerate(node.meta["val"].shape)
        ]
        self.guards = guards_of(graph, self.inputs)
        # A slice of the positions has min(512, length) of them, which a guard says is the length.
        equal = [pair for guard in self.guards if guard.is_Equality for pair in itertools.permutations(guard.args)]
        simpler = {long: short for long, short in equal if type(long).__name__ in ("Min", "Max") and short in long.args}

        def formula(size: Any) -> Formula:
            return sympy.Integer(size) if isinstance(size, int) else size.node.expr.xreplace(simpler)

        for node in graph.nodes:
            if isinstance(value := node.meta.get("val"), int | torch.SymInt | torch.SymFloat | torch.SymBool):
                node.meta["formula"] = formula(value)
            else:
                node.meta["shape"] = map_aggregate(value, lambda t: tuple(map(formula, getattr(t, "shape", ()))))
        self.symbols = {own: (number, axis) for size, number, axis in sizes[::-1] if (own := formula(size)).is_Symbol}

    def _holds_at_one(self, symbols: Collection[Formula], guards: list[Formula]) -> bool | None:
        """None if the graph itself fails there. Each node must have its formulas' shape, which a `squeeze` has not.

        If it holds only for some of the other sizes, `guards` gets the conditions on those.
        """
        sizes = self.hints | dict.fromkeys(symbols, 1)

        def has_its_shape(node: Node) -> bool:
            shape = map_aggregate(values[node], lambda tensor: tuple(getattr(tensor, "shape", ())))
            return tree_leaves(shape) == [evaluate(size, sizes) for size in tree_leaves(node.meta["shape"])]

        try:
            keys = [tuple(slice(evaluate(size, sizes)) for size in node.meta["shape"]) for node in self.inputs]
            tensors = [_uneven(tensor)[key].contiguous() for tensor, key in zip(self.traced_example, keys)]
            values = {node: table[name] for node, ((table, name), *_) in self.places.items()}
            values.update(zip(self.inputs, tensors))
            run_in_torch(self.nodes, values, sizes)
        except Exception:
            return None
        with contextlib.suppress(Exception):  # the module takes no such size
            is_same = all(map(agrees, map(values.get, self.outputs), self._run_module(tensors)))
            if is_same and self._flat.outcomes.outline == self.outcome and all(map(has_its_shape, self.nodes)):
                if len(symbols) < len(sizes) and not all(evaluate(branch, sizes) for branch in self._branches):
                    guards += self._guards_behind_branches(symbols, tensors)
                return True
        return False

    def _guards_behind_branches(self, symbols: Collection[Formula], tensors: list[torch.Tensor]) -> list[Formula]:
        """At these sizes of 1 the module takes another path. Exporting that one shows where a trial on it holds."""
        program, branches = self._exported([tensor.clone() for tensor in tensors])
        ones, graph = dict.fromkeys(symbols, ONE), program.graph
        inputs = graph.find_nodes(op="placeholder")[-len(tensors) :]
        found = sizes_of([*inputs, *graph.output_node().args[0]])
        expected = [size.xreplace(ones) for size in sizes_of([*self.inputs, *self.outputs])]
        names = {new: old for new, old in reversed([*zip(found, expected)]) if new.is_Symbol}
        if [size.xreplace(names) for size in found] != expected:
            raise UnsupportedError("a branch for a size of 1 fixes another size, or gives another shape")
        known, is_larger = {guard.xreplace(ones) for guard in self.guards}, sum(symbols) > len(symbols)
        guards = (guard.xreplace(names) for guard in (*guards_of(graph, inputs), *branches))
        return [is_larger | guard for guard in guards if guard not in known]

    def symbols_of(self, tensors: Sequence[torch.Tensor]) -> dict[Formula, int] | None:
        """The value of each symbol. None if the graph does not hold for tensors of these shapes and dtypes."""
        pairs = list(zip(tensors, self.inputs))
        if any(t.dtype != node.meta["val"].dtype or t.ndim != len(node.meta["shape"]) for t, node in pairs):
            return None
        sizes = {symbol: tensors[number].shape[axis] for symbol, (number, axis) in self.symbols.items()}
        is_served = (
            all(size > 1 or (size and symbol in self.may_be_one) for symbol, size in sizes.items())
            and all(evaluate(own, sizes) == size for t, node in pairs for size, own in zip(t.shape, node.meta["shape"]))
            and all(evaluate(guard, sizes) for guard in self.guards)
        )
        return sizes if is_served else None
