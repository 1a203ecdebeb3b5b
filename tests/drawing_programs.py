"""Draws an expression, formats, a schedule and data together, and checks the result against NumPy.

For a long run:  python tests/drawing_programs.py FIRST_SEED COUNT
"""

import collections
import sys
import traceback
from dataclasses import dataclass

import conftest  # noqa: F401  (makes small inputs take the threaded and prefetching paths)
import ml_dtypes
import numpy as np
from drawing_formats import check_invariants, draw_format

import sparsa as sa
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.compiler.notation.expressions import Apply, accesses, subexpressions
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.schedule.schedule import apply_steps
from sparsa.compiler.scheduling import initial_stage
from sparsa.dispatch.programs import trace_call
from sparsa.ops.index_notation import _compute, _prepare

INDICES = "ijkl"
DTYPES = (
    ["float32"] * 6 + ["float64"] * 4 + ["int32", "int64", "complex64", "complex128", "int16", "float16", "bfloat16"]
)
COMMON = {1: ["csf"], 2: ["csr", "csr", "csc", "dcsr", "coo"], 3: ["csf"], 4: ["csf"]}


def pick(rng, options):
    return options[rng.integers(len(options))]


@dataclass
class Term:
    """An expression, with its value and presence as arrays over all the indices."""

    text: str
    indices: frozenset
    value: np.ndarray
    present: np.ndarray


class Program:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.names = INDICES[: pick(rng, [1, 2, 2, 2, 3, 3, 3, 3, 4, 4])]
        sizes = [0, 1, 1, 2, 3, 3, 4, 5, 5, 6, 7, 8, 9] + [11, 13, 16, 17, 19, 33] * (len(self.names) < 4)
        self.sizes = {name: pick(rng, sizes if rng.random() < 0.3 else sizes[3:]) for name in self.names}
        self.dtype = np.dtype(pick(rng, DTYPES))
        self.is_narrow = self.dtype.itemsize == 2
        self.operands, self.tensors = {}, []
        self.has_inner_sums = rng.random() < 0.25
        self.has_nan = not self.has_inner_sums and self.dtype.name in ("float32", "float64") and rng.random() < 0.15
        self.sparse_chance = pick(rng, [0, 0.4, 0.5, 0.7, 1])
        body = self.expression(pick(rng, [1, 2, 2, 2, 3, 3, 4] if not self.is_narrow else [1, 2, 2]))
        summed = [name for name in sorted(body.indices) if rng.random() < 0.4]
        if summed:
            body = self.reduced(body, summed, may_be_implicit=True)
        self.left = list(rng.permutation(sorted(body.indices))) if rng.random() < 0.4 else sorted(body.indices)
        self.text = f"R[{','.join(self.left)}] = {body.text}"
        self.value, self.present = (self.on_left(array) for array in (body.value, body.present))
        self.format = draw_format(rng, len(self.left)) if self.left and rng.random() < 0.2 else None

    def on_left(self, array):
        shape = [self.sizes[name] if name in self.left else 1 for name in self.names]
        kept = np.broadcast_to(array, shape).reshape([self.sizes[name] for name in self.names if name in self.left])
        return kept.transpose([sorted(self.left).index(name) for name in self.left])

    def spread(self, array, indices):
        distinct = sorted(set(indices))
        diagonal = np.einsum(f"{''.join(indices)}->{''.join(distinct)}", array)
        return diagonal.reshape([self.sizes[name] if name in distinct else 1 for name in self.names])

    def values(self, shape):
        limit = 2 if self.is_narrow else 4
        values = self.rng.integers(1 - limit, limit + 1, shape).astype(np.float64)
        if self.dtype.kind == "c":
            values = values + 1j * self.rng.integers(-2, 3, shape)
        if self.has_nan:
            values = np.where(self.rng.random(shape) < 0.05, np.nan, values)
        return np.asarray(values).astype(self.dtype)

    def dense(self, shape):
        """In any memory order, and perhaps with gaps or reversed."""
        rng, array = self.rng, self.values(shape)
        if rng.random() < 0.3:
            order = rng.permutation(len(shape))
            steps = [pick(rng, [1, 1, 1, 2, -1]) for _ in shape]
            room = np.zeros([shape[axis] * abs(steps[axis]) + pick(rng, [0, 0, 1]) for axis in order], self.dtype)
            view = room.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
            view = view[tuple(map(slice, shape))]
            view[...] = array
            return view
        return array

    def sparse(self, shape):
        rng = self.rng
        twins = [tensor for tensor in self.tensors if tensor.shape in (shape, shape[::-1])]
        if twins and rng.random() < 0.3:
            twin = pick(rng, twins)
            twin = twin if twin.shape == shape else twin.T
            return twin.with_values(self.values(twin.nnz))
        stored = rng.random(shape) < pick(rng, [0, 0.1, 0.3, 0.3, 0.6, 1])
        if shape[0] and rng.random() < 0.5:
            stored[rng.integers(shape[0])] = rng.random() < 0.3
        coords = np.array(np.nonzero(stored))
        if twins and twins[0].shape == shape and rng.random() < 0.4:
            format = twins[0].format
        else:
            format = pick(rng, COMMON[len(shape)]) if rng.random() < 0.4 else draw_format(rng, len(shape))
        tensor = sa.from_coo(coords, self.values(coords.shape[1]), shape=shape, format=format)
        self.tensors.append(tensor)
        return tensor.pattern if self.dtype == np.float64 and rng.random() < 0.2 else tensor

    def leaf(self):
        rng, name = self.rng, "ABCDEFGH"[len(self.operands)]
        everywhere = np.ones([1] * len(self.names), bool)
        if self.operands and rng.random() < 0.08:
            self.operands[name] = number = pick(rng, [2, -1, 3])
            return Term(name, frozenset(), number * everywhere, everywhere)
        rank = max(rng.integers(1, len(self.names) + 1) for _ in range(1 if self.operands else 2))
        indices = list(rng.choice(list(self.names), rank, replace=rng.random() < 0.06))
        indices = sorted(indices) if rng.random() < 0.6 else indices
        shape = tuple(self.sizes[index] for index in indices)
        present = np.ones(shape, bool)
        if rng.random() < self.sparse_chance or (self.sparse_chance and not self.operands):
            operand = self.sparse(shape)
            value, present = np.zeros(shape, operand.dtype), np.zeros(shape, bool)
            value[tuple(operand.coords)], present[tuple(operand.coords)] = operand.values, True
        else:
            value = operand = self.dense(shape)
        self.operands[name] = operand
        wide = value.astype(complex if self.dtype.kind == "c" else float)
        return Term(
            f"{name}[{','.join(indices)}]",
            frozenset(indices),
            self.spread(wide, indices),
            self.spread(present, indices),
        )

    def expression(self, leaves):
        rng, is_real = self.rng, self.dtype.kind != "c"
        if leaves == 1:
            term = self.leaf()
        else:
            share = rng.integers(1, leaves)
            a, b = self.expression(share), self.expression(leaves - share)
            symbol = pick(rng, ["*"] * 6 + ["+", "+", "-"] + ["maximum", "where"] * is_real)
            indices, either = a.indices | b.indices, a.present | b.present
            if not a.indices or not b.indices:
                symbol = symbol if len(symbol) == 1 else "*"
            if symbol == "*":
                present = a.present & b.present
                term = Term(f"({a.text} * {b.text})", indices, np.where(present, a.value * b.value, 0), present)
            elif symbol == "maximum":
                term = Term(f"maximum({a.text}, {b.text})", indices, np.maximum(a.value, b.value), either)
            elif symbol == "where":
                value = np.where(a.value > 1, b.value, 0)
                term = Term(f"where({a.text} > 1, {b.text}, 0)", indices, value, a.present & b.present)
            else:
                term = Term(f"({a.text} {symbol} {b.text})", indices, a.value + b.value * int(f"{symbol}1"), either)
        chance = rng.random() if term.indices else 1
        if chance < 0.05:
            return Term(f"(-{term.text})", term.indices, -term.value, term.present)
        if chance < 0.1 and is_real:
            return Term(f"abs({term.text})", term.indices, abs(term.value), term.present)
        if chance < 0.13:
            return Term(f"({term.text} + 1)", term.indices, term.value + 1, np.ones_like(term.present))
        return term

    def reduced(self, term, summed, may_be_implicit=False):
        rng, axes = self.rng, tuple(self.names.index(name) for name in summed)
        shape = [self.sizes[name] if name in term.indices else 1 for name in self.names]
        value, present = np.broadcast_to(term.value, shape), np.broadcast_to(term.present, shape)
        can_order = self.dtype.kind != "c" and all(self.sizes[name] for name in summed)
        kind = pick(rng, ["sum"] * 6 + ["max", "min"] * can_order)
        text = f"{kind}({', '.join(summed)}, {term.text})"
        if (
            may_be_implicit
            and kind == "sum"
            and not any(word in term.text for word in ("+", "-", "abs", "max", "wh", "min", "sum"))
        ):
            text = term.text
        total = Term(
            text,
            term.indices - set(summed),
            getattr(np, kind)(value, axes, keepdims=True),
            present.any(axes, keepdims=True),
        )
        if not (self.has_inner_sums and may_be_implicit and total.indices) or self.is_narrow:
            return total
        # Something follows the reduction. It uses only the indices that are left.
        other = self.leaf_over(sorted(total.indices))
        outcome = pick(rng, ["product", "sum", "abs", "again"])
        total.text = f"{kind}({', '.join(summed)}, {term.text})"
        if outcome == "abs" and self.dtype.kind != "c":
            total = Term(f"abs({total.text})", total.indices, abs(total.value), total.present)
        if outcome == "sum":
            return Term(
                f"{total.text} + {other.text}", total.indices, total.value + other.value, total.present | other.present
            )
        result = Term(
            f"({other.text} * {total.text})", total.indices, total.value * other.value, total.present & other.present
        )
        return self.reduced(result, sorted(result.indices)[-1:]) if outcome == "again" else result

    def leaf_over(self, allowed):
        while True:
            before = dict(self.operands)
            term = self.leaf()
            if term.indices <= set(allowed):
                return term
            self.operands = before

    def main_stage(self):
        static, arguments, names = _prepare(self.text, self.format, sa.Schedule(), None, None, None, self.operands)
        graph = trace_call(_compute, static, arguments, names).trace.graph
        return initial_stage(next(node for node in graph.nodes if getattr(node, "schedule", None) is not None))

    def draw_schedule(self):
        """Mostly legal steps, found by trying; now and then an illegal one stays in."""
        rng, schedule = self.rng, sa.Schedule()
        if rng.random() < 0.25:
            return None
        first = stage = self.main_stage()
        shaping = ["split"] * 4 + [
            "divide",
            "fuse",
            "fuse",
            "reorder",
            "reorder",
            "reorder",
            "pos",
            "pos",
            "pos",
            "coord",
        ]
        marking = (
            ["vectorize"] * 4
            + ["parallel"] * 4
            + ["unroll", "unroll", "prefetch", "cache", "cache", "precompute", "bound"]
        )
        kinds = [pick(rng, shaping) for _ in range(rng.integers(7))] + [
            pick(rng, marking) for _ in range(rng.integers(1, 6))
        ]
        for number, kind in enumerate(kinds):
            longer = self.draw_step(schedule, stage, kind, f"v{number}") if stage.loops else schedule
            try:
                stage, schedule = apply_steps(longer, first, CpuBackend().plan).stage, longer
            except sa.ScheduleError:
                if rng.random() < 0.015:
                    return longer
        return schedule

    def draw_step(self, schedule, stage, kind, new):
        rng, loops = self.rng, [loop.name for loop in stage.loops]
        place = rng.integers(len(loops))
        loop, operand = loops[place], pick(rng, [a.operand.name for a in accesses(stage.value, stage.target)])
        if kind in ("split", "divide"):
            return getattr(schedule, kind)(loop, f"{new}o", f"{new}i", pick(rng, [1, 2, 2, 3, 4, 5, 8, 16]))
        if kind == "fuse":
            return schedule.fuse(loops[max(place - 1, 0)], loop, new)
        if kind == "reorder":
            return schedule.reorder(*map(str, rng.permutation(loops)[: pick(rng, [2, 2, 3, 9])]))
        if kind == "pos":
            return schedule.pos(loop, new, operand)
        if kind == "coord":
            return schedule.coord(loop, new)
        if kind == "vectorize":
            return schedule.vectorize(loops[-1] if rng.random() < 0.7 else loop)
        if kind == "parallel":
            return schedule.parallel(loops[0] if rng.random() < 0.6 else loop)
        if kind == "unroll":
            return schedule.unroll(loop, pick(rng, [None, 2, 3]))
        if kind == "prefetch":
            return schedule.prefetch(operand, loop, pick(rng, [1, 4, 100]))
        if kind == "cache":
            return schedule.cache(operand, loop)
        if kind == "bound":
            return schedule.bound(loop, pick(rng, [4, 9, 20, 33, 33]))
        parts = [part for part in subexpressions(stage.term) if isinstance(part, Apply)] or [stage.term]
        return schedule.precompute(show(pick(rng, parts), casts=False), loop)

    def check(self, result):
        if isinstance(result, sa.Tensor):
            check_invariants(result)
            assert self.format is None or result.format == sa.Format(self.format)
            stored = np.zeros(result.shape, bool)
            stored[tuple(result.coords)] = True
            assert stored[self.present].all(), "an entry is missing from the pattern"
            is_exact = self.format is None and not self.has_inner_sums and all(self.sizes.values())
            assert not is_exact or np.array_equal(stored, self.present), "the pattern has too many entries"
            result = result.to_numpy()
        else:
            assert isinstance(result, np.ndarray if self.value.ndim else np.generic)
            assert self.format is None or sa.Format(self.format) == "dense"
        assert result.shape == self.value.shape
        assert result.dtype == self.dtype or (self.dtype, result.dtype) == (np.int16, np.int64)
        tolerance = {np.dtype(np.float16): 2e-3, np.dtype(ml_dtypes.bfloat16): 2e-2}.get(self.dtype, 0)
        actual = result.astype(self.value.dtype if self.value.dtype.kind in "fc" else float)
        np.testing.assert_allclose(actual, self.value, rtol=tolerance or 1e-6, atol=tolerance)


def run_draw(seed):
    """Says what became of the draw's schedule. Raises if anything else goes wrong."""
    program, schedule = Program(seed), None
    try:
        schedule = program.draw_schedule()
        try:
            result = sa.compute(program.text, format=program.format, schedule=schedule, **program.operands)
        except sa.ScheduleError:
            if not schedule:
                raise
            return "refused"
        program.check(result)
    except Exception as error:
        operands = {
            name: o if not isinstance(o, np.ndarray) else (o.shape, o.strides) for name, o in program.operands.items()
        }
        error.add_note(f"seed {seed}: {program.text}\n{program.dtype} {operands}\nformat {program.format}\n{schedule}")
        raise
    return "scheduled" if schedule else "default" if schedule is None else "empty"


if __name__ == "__main__":
    outcomes = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        try:
            outcomes[run_draw(seed)] += 1
        except Exception:
            outcomes["failed"] += 1
            print(traceback.format_exc(-2), flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["failed"]))
