"""ATen's operators on arranged tensors.

Views, products, reductions and what is made of them have rules here, since they look at the arrangement. Any other
operator takes the rule that `fusing` has under its name.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.fx.node import map_aggregate, map_arg

import sparsa as sa
from sparsa.torch.capturing.arrangements import Arranged, Product, batched_product, elementwise, float_product, weighted
from sparsa.torch.capturing.size_formulas import ONE, Formula, Shape, TracedSizes
from sparsa.torch.fusing import fx_nodes
from sparsa.torch.fusing.fx_values import UnsupportedError, Value
from sparsa.torch.fusing.translation import RULES, Function, Role

# The argument of each product or lookup that may be a matrix of weights, and whether that is in x out.
WEIGHTS = {"addmm": ("mat2", True), "mm": ("mat2", True), "matmul": ("other", True)}
_CONVOLUTIONS = "conv1d", "conv2d", "conv3d", "convolution"
WEIGHTS |= dict.fromkeys(["linear", *_CONVOLUTIONS], ("weight", False))
WEIGHTS |= dict.fromkeys(["embedding", "embedding_bag"], ("weight", False))
_OF_STORAGE = "device", "layout", "pin_memory", "memory_format"
_LARGEST = 2**63 - 1  # which stands for the end in a slice


class Site(NamedTuple):
    """`shape` is that of an operator's result, or a list with that of each."""

    sizes: TracedSizes
    shape: Any
    features_first: bool  # whether the result of a product should have them so
    weight_shape: Shape  # of a convolution's weights, which may be packed


_RULES: dict[str, tuple[Callable[..., Any], Callable[..., Any] | None]] = {}


def _rule(names: str, unless: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """`unless` takes examples of the arguments by name, and gives something true if the rule does not apply."""

    def register(translate: Function) -> Function:
        _RULES.update(dict.fromkeys(names.split(), (translate, unless)))
        return translate

    return register


def name_of(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", node.target).__name__)  # type: ignore[union-attr]


def is_known(target: Any) -> bool:
    return (name := target.overloadpacket.__name__) in _RULES or name.strip("_") in RULES


def arguments_of(node: Node) -> dict[str, Any]:
    names = ("input" if own.name == "self" else own.name for own in node.target._schema.arguments)  # type: ignore[union-attr]
    named = dict(zip(names, node.args)) | node.kwargs
    return {name: value for name, value in named.items() if name not in _OF_STORAGE}


def weight_of(node: Node) -> Node:
    weight: Node = arguments_of(node)[WEIGHTS[name_of(node)][0]]
    return weight


def rule_for(node: Node) -> Callable[..., Any]:
    """Raises `UnsupportedError` if there is none."""
    name, refusal = name_of(node), UnsupportedError(f"there is no rule for {node.target} with these arguments")
    if getattr(node.target, "namespace", None) != "aten":
        raise refusal
    examples: Any = map_arg(arguments_of(node), lambda other: other.meta["val"])
    if name in _RULES:
        translate, unless = _RULES[name]
        if unless and unless(**examples):
            raise refusal
        return translate
    found = RULES.get(name.strip("_"))
    if not found or found.role not in (Role.LOOKUP, Role.ARITHMETIC, Role.CREATION) or node.target._schema.is_mutable:  # type: ignore[union-attr]
        raise refusal
    try:
        (bound := inspect.signature(found.translate).bind(**examples)).apply_defaults()
        if found.objection and found.objection(**bound.arguments):
            raise refusal
    except (TypeError, AttributeError):
        raise refusal from None
    is_elementwise = found.role is Role.ARITHMETIC and name != "stack"
    return functools.partial(_by_elements if is_elementwise else _on_values, found.translate)


def translate(
    nodes: Iterable[Node], values: dict[Node, Any], sizes: TracedSizes, packed: Mapping[Node, Product]
) -> None:
    """Adds each node's result to the `values`. The products that are `packed` do not read their weights' node."""

    def value_of(node: Node) -> Any:
        return sizes.simplified(node.meta["formula"]) if "formula" in node.meta else values[node]

    for node in nodes:
        if node.target is operator.getitem:
            values[node] = values[node.all_input_nodes[0]][node.args[1]].astype(node.meta["val"].dtype)
            continue
        arguments: Any = arguments_of(node) | ({WEIGHTS[name_of(node)][0]: packed[node]} if node in packed else {})
        shape = map_aggregate(node.meta["shape"], sizes.simplified)
        weight_shape = weight_of(node).meta["shape"] if name_of(node) in _CONVOLUTIONS else ()
        site = Site(sizes, shape, node.meta.get("features_first", False), weight_shape)
        try:
            result = rule_for(node)(site, **map_arg(arguments, value_of))
        except (sa.SparsaError, UnsupportedError) as error:
            raise UnsupportedError(f"{node.target}: {error}") from error
        values[node] = result.astype(node.meta["val"].dtype) if isinstance(result, Arranged) else result


def _array(result: Any) -> Any:
    return result.array if isinstance(result, Value) else result


def _on_values(translate: Callable[..., Any], site: Site, /, **arguments: Any) -> Arranged:
    def plain(value: Any) -> Any:
        return Value(value.logical) if isinstance(value, Arranged) else site.sizes.number(value)

    return Arranged.plain(site.sizes, _array(translate(**map_aggregate(arguments, plain))), site.shape)


def _by_elements(translate: Callable[..., Any], site: Site, /, **arguments: Any) -> Arranged:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Arranged)}
    others = {name: site.sizes.number(value) for name, value in arguments.items() if name not in tensors}
    return elementwise(
        lambda *arrays: _array(translate(**dict(zip(tensors, map(Value, arrays))), **others)), *tensors.values()
    )


# Views, copies and casts. `translate` gives each result its dtype.


@_rule("_unsafe_view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
@_rule("contiguous clone alias detach detach_ lift_fresh_copy to _to_copy type_as")
@_rule("view", unless=lambda dtype=None, **_: dtype)
@_rule("dropout dropout_ feature_dropout", unless=lambda p, train, **_: train and p)
def _same_elements(site: Site, input: Arranged, **_: Any) -> Arranged:
    return input.reshaped(site.shape)


@_rule("permute")
def _permute(site: Site, input: Arranged, dims: Sequence[int]) -> Arranged:
    return input.permuted(dims)


@_rule("transpose swapaxes mT")
def _transpose(site: Site, input: Arranged, **axes: int) -> Arranged:
    return input.swapped(*axes.values()) if input.ndim else input


@_rule("t numpy_T")
def _reverse(site: Site, input: Arranged) -> Arranged:
    return input.permuted(reversed(range(input.ndim)))


@_rule("expand expand_as broadcast_to")
def _expand(site: Site, input: Arranged, **_: Any) -> Arranged:
    if (input := input.padded(len(site.shape))).shape == tuple(site.shape):
        return input
    return Arranged.plain(site.sizes, sa.full(site.sizes.numbers(site.shape), input.logical), site.shape)


@_rule("copy")
def _copy(site: Site, src: Arranged, **_: Any) -> Arranged:
    return _expand(site, src)


@_rule("repeat")
def _repeat(site: Site, input: Arranged, repeats: Sequence[Formula]) -> Arranged:
    pairs = list(zip(map(sympy.sympify, repeats), input.padded(len(repeats)).shape))
    spread = input.reshaped([size for _, own in pairs for size in (ONE, own)])
    return _expand(site._replace(shape=sum(pairs, ())), spread).reshaped(site.shape)


@_rule("slice")
def _slice(site: Site, input: Arranged, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Arranged:
    if site.shape[dim] == input.shape[dim]:
        return input
    return input.sliced(
        dim, slice(*site.sizes.numbers([start, None if end == _LARGEST else end, step])), site.shape[dim]
    )


@_rule("select")
def _select(site: Site, input: Arranged, dim: int, index: Any) -> Arranged:
    key = slice(*site.sizes.numbers([index, None if index == -1 else index + 1]))
    return input.sliced(dim, key, ONE).reshaped(site.shape)


@_rule("split split_with_sizes chunk unbind")
def _split(site: Site, input: Arranged, dim: int = 0, **_: Any) -> list[Arranged]:
    start, pieces = sympy.Integer(0), []
    for shape in site.shape:
        size = shape[dim] if len(shape) == input.ndim else ONE
        pieces.append(input.sliced(dim, slice(*site.sizes.numbers([start, start + size])), size).reshaped(shape))
        start += size
    return pieces


@_rule("cat concat concatenate")
def _cat(site: Site, tensors: Sequence[Arranged], dim: int = 0) -> Arranged:
    """PyTorch skips an empty vector, whatever the rank of the others."""
    pieces = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors
    return _on_values(RULES["cat"].translate, site, tensors=pieces, dim=dim)


# Products


def _on_one_token(sizes: TracedSizes, product: Product, x: Any, has_columns: bool) -> Any:
    """The kernel of packed weights wants a loop over the tokens, even for one."""
    y = product(x.reshape(sizes.single(), x.shape[1]), False)
    return y.reshape(1, y.shape[1])


def _product(site: Site, x: Arranged, weight: Arranged | Product, bias: Arranged | None = None) -> Arranged:
    """`weight` is out x in. The result has its features last."""
    if isinstance(weight, Arranged):
        y = weighted(x, functools.partial(float_product, weight.logical), weight.shape[0], site.features_first)
    else:
        product = weight if math.prod(x.shape[:-1]) != 1 else functools.partial(_on_one_token, site.sizes, weight)
        y = weighted(x, product, site.shape[-1], site.features_first)
    return y if bias is None else elementwise(operator.add, y, bias)


@_rule("linear", unless=lambda weight, **_: weight.ndim != 2)
def _linear(site: Site, input: Arranged, weight: Arranged | Product, bias: Arranged | None = None) -> Arranged:
    return _product(site, input, weight, bias)


@_rule("matmul mm bmm", unless=lambda **operands: any(own.ndim < 2 for own in operands.values()))
def _matmul(site: Site, **operands: Any) -> Arranged:
    left, right = operands.values()
    if not isinstance(right, Arranged):
        return _product(site, left, right)
    return _product(site, left, right.swapped()) if right.ndim == 2 else batched_product(left, right)


@_rule("addmm baddbmm", unless=lambda beta=1, alpha=1, **_: (beta, alpha) != (1, 1))
def _addmm(site: Site, input: Arranged, beta: float = 1, alpha: float = 1, **operands: Any) -> Arranged:
    return elementwise(operator.add, _matmul(site, **operands), input)


def _is_no_product(
    input: Any,
    weight: Any,
    stride: Sequence[int] = (1,),
    padding: Any = (),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    transposed: bool = False,
    **_: Any,
) -> bool:
    """A window must be one place, or tile an input of fixed size, as the patches of a vision transformer do."""
    is_padded = (padding == "same" and weight.shape[2:].numel() > 1) if isinstance(padding, str) else any(padding)
    if is_padded or transposed or groups != 1 or input.ndim != weight.ndim:
        return True
    axes = zip(input.shape[2:], weight.shape[2:], itertools.cycle(stride), itertools.cycle(dilation))
    return not all(
        window == 1 or (is_concrete_int(size) and (step, gap, int(size) % window) == (window, 1, 0))
        for size, window, step, gap in axes
    )


@_rule(" ".join(_CONVOLUTIONS), unless=_is_no_product)
def _convolution(
    site: Site, input: Arranged, weight: Any, bias: Arranged | None = None, stride: Sequence[int] = (1,), **_: Any
) -> Arranged:
    """Its result keeps the channels ahead of the places, as PyTorch's does."""
    places, windows = range(2, input.ndim), site.weight_shape[2:]
    for axis, step, window in zip(places, itertools.cycle(stride), windows):
        input = _slice(site, input, axis, step=step) if window == 1 else input
    input = input.reshaped([*input.shape[:2], *itertools.chain(*zip(site.shape[2:], windows))])
    input = input.permuted([0, *range(2, input.ndim, 2), 1, *range(3, input.ndim, 2)])
    terms = math.prod(site.weight_shape[1:])
    weight = weight.reshaped([site.shape[1], terms]) if isinstance(weight, Arranged) else weight
    x = input.reshaped([site.shape[0], *site.shape[2:], terms])
    y = _product(site._replace(shape=site.shape[:2], features_first=True), x, weight, bias)
    return y.permuted([0, -1, *(axis - 1 for axis in places)])


# Reductions, and what is made of them. PyTorch computes these on 16-bit floats in float32.


def _widened(x: Arranged) -> Arranged:
    return x.astype(torch.float32) if x.array.dtype.name in ("float16", "bfloat16") else x


def _reduced(function: Callable[..., Any], x: Arranged, dim: Any, **options: Any) -> Arranged:
    axes = [dim][: x.ndim] if isinstance(dim, int) else (dim or range(x.ndim))
    return x.along(axes, lambda array, places: function(array, axis=places, keepdims=True, **options), reduces=True)


def _define_reduction(name: str, function: Callable[..., Any]) -> None:
    @_rule(name)
    def reduce(site: Site, input: Arranged, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Arranged:
        return _reduced(function, input.astype(dtype) if dtype else input, dim).reshaped(site.shape)


for _name, _function in {"sum": sa.sum, "mean": sa.mean, "amax": sa.max, "amin": sa.min}.items():
    _define_reduction(_name, _function)


@_rule("var")
def _variance(
    site: Site, input: Arranged, dim: Any = None, unbiased: bool = True, correction: Any = None, keepdim: bool = False
) -> Arranged:
    ddof = int(unbiased) if correction is None else correction
    return _reduced(sa.var, _widened(input), dim, ddof=ddof).reshaped(site.shape)


@_rule("var_mean")
def _variance_and_mean(site: Site, input: Arranged, dim: Any = None, **options: Any) -> list[Arranged]:
    variance = _variance(site._replace(shape=site.shape[0]), input, dim, **options)
    return [variance, _reduced(sa.mean, input, dim).reshaped(site.shape[1])]


def _scaled(x: Arranged, variance: Arranged, eps: float, weight: Arranged | None, bias: Arranged | None) -> Arranged:
    y = elementwise(operator.mul, x, elementwise(lambda own: sa.rsqrt(own + eps), variance))
    y = y if weight is None else elementwise(operator.mul, y, weight)
    return y if bias is None else elementwise(operator.add, y, bias)


@_rule("layer_norm")
def _layer_norm(
    site: Site,
    input: Arranged,
    normalized_shape: Sequence[Formula],
    weight: Arranged | None = None,
    bias: Arranged | None = None,
    eps: float = 1e-5,
    **_: Any,
) -> Arranged:
    x, axes = _widened(input), range(-len(normalized_shape), 0)
    mean = _reduced(sa.mean, x, axes)
    squares = elementwise(lambda x, mean: sa.square(mean - x), x, mean)  # `x - mean` would be shared, and so stored
    return _scaled(elementwise(operator.sub, x, mean), _reduced(sa.mean, squares, axes), eps, weight, bias)


@_rule("batch_norm", unless=lambda training, **_: training)
@_rule("_native_batch_norm_legit_no_training")
def _batch_norm(site: Site, input: Arranged, eps: float, **given: Any) -> Any:
    mean, variance, weight, bias = (
        own and own.reshaped([*own.shape, *[ONE] * (input.ndim - 2)])
        for own in map(given.get, ("running_mean", "running_var", "weight", "bias"))
    )
    assert mean and variance
    y = _scaled(elementwise(operator.sub, _widened(input), mean), _widened(variance), eps, weight, bias)
    return y if "training" in given else [y]


def _define_softmax(names: str, function: Callable[..., Any]) -> None:
    @_rule(names, unless=lambda input, **_: not input.ndim)
    def softmax(site: Site, input: Arranged, dim: int, dtype: Any = None, half_to_float: bool = False) -> Arranged:
        return (input.astype(dtype) if dtype else input).along([dim], function, reduces=False)


_define_softmax("softmax _softmax", sa.softmax)
_define_softmax("log_softmax _log_softmax", sa.log_softmax)


def _by_groups(left: Arranged, right: Arranged) -> Arranged:
    """A product in which several of the left operand's heads may share each of the right one's."""
    if min(left.ndim, right.ndim) < 3 or left.shape[-3] in (1, right.shape[-3]):
        return batched_product(left, right)
    *batch, heads, rows, terms = left.shape
    grouped = left.reshaped([*batch, right.shape[-3], heads / right.shape[-3], rows, terms])
    product = batched_product(grouped, right.reshaped([*right.shape[:-2], ONE, *right.shape[-2:]]))
    return product.reshaped([*product.shape[:-4], heads, *product.shape[-2:]])


@_rule(
    "scaled_dot_product_attention",
    unless=lambda query, dropout_p=0, **_: dropout_p or not is_concrete_int(query.shape[-1]),
)
def _attention(
    site: Site,
    query: Arranged,
    key: Arranged,
    value: Arranged,
    attn_mask: Arranged | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Arranged:
    """A query that may attend to nothing gives zeros."""
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = elementwise(lambda own: own * factor, _by_groups(_widened(query), _widened(key).swapped()))
    if is_causal:
        rows, columns = (Arranged.plain(site.sizes, sa.arange(site.sizes.number(n)), (n,)) for n in scores.shape[-2:])
        rows = rows.reshaped([*rows.shape, ONE])
        scores = elementwise(lambda own, i, j: sa.where(j <= i, own, -math.inf), scores, rows, columns)
    if attn_mask is not None and attn_mask.array.dtype == bool:
        scores = elementwise(lambda own, mask: sa.where(mask, own, -math.inf), scores, attn_mask)
    elif attn_mask is not None:
        scores = elementwise(operator.add, scores, attn_mask)
    shift = elementwise(lambda top: sa.where(top == -math.inf, 0, top), _reduced(sa.max, scores, -1))
    weights = elementwise(lambda own, top: sa.exp(own - top), scores, shift)
    share = elementwise(lambda total: 1 / sa.where(total == 0, 1, total), _reduced(sa.sum, weights, -1))
    return elementwise(operator.mul, _by_groups(weights, _widened(value)), share)


# Operators whose arguments differ from those of the functions that `fusing` has rules for, or that it leaves alone


@_rule("rsub")
def _subtract_from(site: Site, input: Arranged, other: Any, alpha: Any = 1) -> Arranged:
    return _by_elements(RULES["sub"].translate, site, input=other, other=input, alpha=alpha)


@_rule("hardtanh")
def _hardtanh(site: Site, input: Arranged, min_val: float = -1, max_val: float = 1) -> Arranged:
    return _by_elements(RULES["clamp"].translate, site, input=input, min=min_val, max=max_val)


@_rule("embedding")
def _embedding(site: Site, weight: Arranged | Product, indices: Arranged, **_: Any) -> Arranged:
    ids = indices.logical
    rows = sa.take(weight.logical, ids) if isinstance(weight, Arranged) else weight(ids, False)
    return Arranged.plain(site.sizes, rows, site.shape)


@_rule("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    site: Site, weight: Arranged | Product, indices: Arranged, mode: int = 0, padding_idx: Any = None, **given: Any
) -> list[Arranged]:
    """The rows of a quantized table are pooled by their places among the ids."""
    padding = None if padding_idx == -1 else padding_idx
    if not isinstance(weight, Arranged):
        weight = _embedding(site._replace(shape=(*indices.shape, site.shape[0][-1])), weight, indices)
        indices = _arange(site._replace(shape=indices.shape))
    given |= {"input": indices, "weight": weight, "mode": ("sum", "mean", "max")[mode], "padding_idx": padding}
    return [_on_values(RULES["embedding_bag"].translate, site._replace(shape=site.shape[0]), **given)]


@_rule(
    "index", unless=lambda indices, **_: any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices)
)
def _index(site: Site, input: Arranged, indices: Sequence[Arranged | None]) -> Arranged:
    key = tuple(slice(None) if ids is None else ids.logical for ids in indices)
    return Arranged.plain(site.sizes, input.logical[key], site.shape)


@_rule("arange")
def _arange(site: Site, start: Any = 0, step: Any = 1, **_: Any) -> Arranged:
    counts, (first, stride) = sa.arange(site.sizes.number(site.shape[0])), site.sizes.numbers([start, step])
    return Arranged.plain(site.sizes, counts if (start, step) == (0, 1) else counts * stride + first, site.shape)


@_rule("full_like scalar_tensor fill", unless=lambda value=0, **_: not isinstance(value, fx_nodes.NUMBERS))
def _filled(site: Site, input: Arranged | None = None, dtype: Any = None, **given: Any) -> Arranged:
    (value,) = given.values()
    dtype = dtype or (input.array.dtype if input else torch.get_default_dtype())
    return Arranged.plain(
        site.sizes, sa.full(site.sizes.numbers(site.shape), site.sizes.number(value), dtype), site.shape
    )


@_rule("cumsum")
def _cumsum(site: Site, input: Arranged, dim: int, dtype: Any = None) -> Arranged:
    return Arranged.plain(site.sizes, sa.cumsum((input.astype(dtype) if dtype else input).logical, dim), site.shape)


@_rule("diff", unless=lambda input, n=1, **_: n != 1 or input.dtype == torch.bool)
def _difference(
    site: Site, input: Arranged, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Arranged:
    whole = sa.concatenate([own.logical for own in (prepend, input, append) if own], dim)
    before = [slice(None)] * (dim % input.ndim)
    return Arranged.plain(site.sizes, whole[(*before, slice(1, None))] - whole[(*before, slice(-1))], site.shape)


def _define_triangle(name: str) -> None:
    @_rule(name)
    def triangle(site: Site, input: Arranged, diagonal: Any = 0) -> Arranged:
        return Arranged.plain(site.sizes, getattr(sa, name)(input.logical, site.sizes.number(diagonal)), site.shape)


_define_triangle("tril")
_define_triangle("triu")
