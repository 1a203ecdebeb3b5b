"""The tensors that a captured graph reads from its modules: shared as they are, or packed for a product."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import sparsa as sa
from sparsa import heuristics
from sparsa.array.interop import from_dense_torch
from sparsa.array.operands import add_value, normalised
from sparsa.compiler.formats.format import is_dense
from sparsa.nn.pruned_linear import pack_weights, packed_product
from sparsa.nn.small_tables import look_up, pack_table
from sparsa.storage.pattern import Pattern
from sparsa.torch.capturing.arrangements import float_product
from sparsa.torch.capturing.aten_rules import WEIGHTS, arguments_of, name_of, weight_of
from sparsa.torch.capturing.captured_graph import Captured, ancestors, run_in_torch
from sparsa.torch.fusing.fx_nodes import tensor_objection
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.fusing.regions import Place
from sparsa.torch.writes import Alias, Stamp

FEWEST_IN_A_QUANTIZED_TABLE = 1 << 18  # elements; a smaller table stays in a core's cache as it is


def share_of_zeros(tensor: torch.Tensor) -> float:
    return 1 - int(torch.count_nonzero(tensor)) / max(tensor.numel(), 1)


class Source:
    """A parameter, a buffer or a constant. Reading it raises `UnsupportedError` if no program can stand in for it."""

    def __init__(self, places: Sequence[Place]) -> None:
        (self._table, self._name), *self._tied = self.places = places
        self._shared: tuple[Alias, Any] | None = None

    def tensor(self) -> torch.Tensor:
        tensor = cast(torch.Tensor, self._table.get(self._name))
        if tensor is None or (tensor.requires_grad and torch.is_grad_enabled()):
            raise UnsupportedError("a weight is gone, or needs a gradient")
        for table, name in self._tied:
            if (other := table.get(name)) is not tensor:
                if other is None or not (other.is_cpu and tensor.is_cpu and other.is_set_to(tensor)):
                    raise UnsupportedError("two weights are no longer tied")
        return tensor

    def array(self) -> Any:
        """On the tensor's own memory, so that it needs no watching. It has at least one dimension."""
        tensor, shared = self.tensor(), self._shared
        if shared is None or not shared[0].matches(tensor):
            if objection := tensor_objection(tensor):
                raise UnsupportedError(objection)
            shared = self._shared = (alias := Alias(tensor)), alias.array().reshape(tensor.shape or 1)
        return shared[1]


class Packed(NamedTuple):
    """`flat` and `patterns` are the `constants` as an entry takes them."""

    stamps: Sequence[Stamp]
    given: Sequence[sa.Tensor]
    constants: Sequence[Any]
    flat: list[Any]
    patterns: list[Pattern]


class Matrix:
    """A product's weights or a table, which `nodes` work out from the model's tensors alone."""

    def __init__(self, captured: Captured, node: Node, is_turned: bool, is_table: bool, quantize: str | None) -> None:
        needed = ancestors([node])
        self.sources = {own: Source(places) for own, places in captured.places.items() if own in needed}
        self._nodes, self._node = [own for own in captured.nodes if own in needed], node
        self._is_turned, self.quantize, self._packed = is_turned, quantize, list[Packed]()
        self.zeros = share_of_zeros(self._computed([source.tensor() for source in self.sources.values()]))
        self.is_packed = bool(quantize or self.zeros >= heuristics.LEAST_PRUNED)
        self.is_table, self.size = is_table, node.meta["val"].numel()

    @property
    def key(self) -> Hashable:
        """The same for the same weights in another graph."""
        numbers = {node: number for number, node in enumerate((*self.sources, *self._nodes))}
        steps = [
            (
                own.target,
                map_arg((own.args, own.kwargs), lambda node: node.meta.get("formula", f"%{numbers.get(node)}")),
            )
            for own in self._nodes
        ]
        places = tuple((id(table), name) for source in self.sources.values() for table, name in source.places)
        return places, str(steps), self._is_turned, self.is_table, self.quantize

    def _computed(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        values: dict[Node, Any] = {node: tensor.detach() for node, tensor in zip(self.sources, tensors)}
        run_in_torch(self._nodes, values, {})
        matrix: torch.Tensor = values[self._node]
        return matrix.T if self._is_turned else matrix.flatten(1)

    def packed(self) -> Packed:
        """It is made again whenever the weights have changed."""
        tensors = [source.tensor() for source in self.sources.values()]
        for packed in self._packed:
            if all(map(Stamp.is_current, packed.stamps, tensors)):
                return packed
        for node, tensor in zip(self.sources, tensors):
            if tensor_objection(tensor) or (tensor.shape, tensor.dtype) != (node.meta["shape"], node.meta["val"].dtype):
                raise UnsupportedError("a weight has another shape, dtype or device")
        stamps = [*map(Stamp, tensors)]
        # It gets a clone, since to make an array of a tensor counts as a write.
        matrix = from_dense_torch(self._computed(tensors).clone(memory_format=torch.contiguous_format))
        given = list((pack_table if self.is_table else pack_weights)(matrix, self.quantize))
        for format in (old.given[0].format for old in self._packed):  # other zeros may suggest another format
            given[0] = given[0] if given[0].format == format else sa.constant(given[0].asformat(format))
        packed = Packed(stamps, given, [normalised(own, "weight") for own in given], [], [])
        for constant in packed.constants:
            add_value(constant, packed.flat, packed.patterns)
        self._packed = [packed]
        return packed

    @property
    def wants_rows(self) -> bool:
        """Whether its kernel is faster on a row for each token. Dense floats are not packed, so theirs is not."""
        return self.is_packed and is_dense(self.packed().given[0].format)

    def product(self, constants: Sequence[Any], x: Any, has_columns: bool) -> Any:
        """Or for a table, the rows at the ids `x`."""
        if self.is_table:
            return look_up(x, *constants)
        if not self.quantize:
            return float_product(constants[0], x, has_columns)
        weight, scales, sums = constants
        if has_columns and is_dense(weight.format):
            return packed_product(x.T, weight, scales, sums).T
        return packed_product(x, weight, scales, sums, has_columns)


def table_form(table: torch.Tensor, quantize: str | None) -> str | None:
    """What a table of embeddings is quantized to, if anything."""
    is_narrower = table.is_floating_point() and table.element_size() > (1 if quantize == "int8" else 2)
    return quantize if is_narrower and table.numel() >= FEWEST_IN_A_QUANTIZED_TABLE else None


def find_matrices(captured: Captured, quantize: str | None, known: dict[Hashable, Matrix]) -> dict[Node, Matrix]:
    """For each product with weights, and each lookup in a quantized table. Those that are `known` are packed once."""
    fixed, matrices = set(captured.places), {}
    for node in captured.nodes:
        varying = (own for own in node.all_input_nodes if "formula" not in own.meta or own.meta["formula"].free_symbols)
        if fixed.issuperset(varying):
            fixed.add(node)
        elif name_of(node) in WEIGHTS and (weight := weight_of(node)) in fixed:
            example, is_turned, is_table = weight.meta["val"], WEIGHTS[name_of(node)][1], "embedding" in name_of(node)
            form = table_form(example, quantize) if is_table else quantize if quantize == "int8" else None
            if name_of(node) == "embedding_bag" and arguments_of(node).get("padding_idx") is not None:
                form = None
            is_matrix = example.is_floating_point() and example.numel() and not (is_turned and example.ndim > 2)
            if is_matrix and (form or not is_table):
                matrix = Matrix(captured, weight, is_turned, is_table, form)
                matrices[node] = known.setdefault(matrix.key, matrix)
    return matrices
