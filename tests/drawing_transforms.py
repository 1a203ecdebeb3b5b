"""The property test of `jvp`, `vjp` and `vmap`, on the functions of `drawing_functions.py`.

Derivatives are compared with finite differences, and maps with a Python loop. Consecutive draws share a function and
its compiled programs, and differ in their data. For a long run: `python drawing_transforms.py FIRST_SEED COUNT`.
A third argument is the step between seeds, and 100 gives each draw a function of its own.
"""

import functools
import sys
import traceback

import numpy as np
from drawing_formats import check_invariants
from drawing_functions import Function, dense, moved

import sparsa as sa
from sparsa.compiler.formats.format import is_dense

DRAWS_PER_FUNCTION = 100
KINDS = "jvp", "vmap", "vjp", "vmap of patterns", "jvp of vmap", "vmap of grad", "vmap of vmap"


def is_sparse(value):
    return isinstance(value, sa.Tensor) and not is_dense(value.format)


def direction(rng, value):
    if is_sparse(value):
        return value.with_values(rng.standard_normal(value.nnz))
    return rng.standard_normal(np.shape(value))


def elements(value):
    return value.values if is_sparse(value) else dense(value)


def assert_close(found, expected):
    if isinstance(found, sa.Tensor):
        check_invariants(found)
    assert np.shape(found) == np.shape(expected), (np.shape(found), np.shape(expected))
    np.testing.assert_allclose(dense(found), expected, rtol=1e-7, atol=1e-7)


class Draw:
    """A function, some of whose arguments are chosen to be differentiated or mapped."""

    def __init__(self, seed):
        self.function = function = Function(seed)
        self.run = function.run
        is_real = [value.dtype.kind == "f" for value in function.arguments]
        reals = [number for number, flag in enumerate(is_real) if flag]
        self.chosen = [number for number in reals if function.chance(0.6)] or reals[:1]
        self.kind = KINDS[seed % len(KINDS)]
        if self.kind == "vmap of patterns":
            self.chosen = sorted({*self.chosen, *(n for n in reals if is_sparse(function.arguments[n]))})
        elif self.kind == "vmap of grad":
            self.run = sa.grad(lambda *own: sum(sa.sum(sa.arcsinh(y)) for y in function.run(*own)), tuple(reals))
        elif self.kind == "vmap":
            names = [*function.makers]
            self.chosen += [n for n, name in enumerate(names) if name.startswith("ids") and function.chance(0.5)]
        self.axes = [function.pick([0, 0, -1]) for _ in self.chosen]
        self.out_axis, self.size = function.pick([0, 0, -1]), function.pick([2, 3, 5, 9])
        self.plain = sa.jit(self.run)
        self.compiled = sa.jit(getattr(self, self.kind.replace(" ", "_"), self.vmap))

    def replaced(self, arguments, new):
        changed = dict(zip(self.chosen, new))
        return [changed.get(number, argument) for number, argument in enumerate(arguments)]

    def of_chosen(self, arguments):
        return lambda *new: self.run(*self.replaced(arguments, new))

    def with_elements(self, arguments, items):
        """A sparse argument's items are its values."""
        likes = [arguments[number] for number in self.chosen]
        return [like.with_values(own) if own.ndim < like.ndim else own for like, own in zip(likes, items)]

    def jvp(self, arguments, tangents):
        return sa.jvp(self.of_chosen(arguments), [arguments[number] for number in self.chosen], tangents)

    def vjp(self, arguments, cotangents):
        return sa.vjp(self.of_chosen(arguments), *(arguments[number] for number in self.chosen))[1](cotangents)

    def vmap(self, arguments, batches):
        run = self.of_chosen(arguments)
        return sa.vmap(lambda *items: run(*self.with_elements(arguments, items)), self.axes, self.out_axis)(*batches)

    def jvp_of_vmap(self, arguments, batches, tangents):
        return sa.jvp(lambda *own: self.vmap(arguments, own), batches, tangents)

    def vmap_of_vmap(self, arguments, batches):
        return sa.vmap(lambda *own: self.vmap(arguments, own))(*batches)

    def looped(self, arguments, batches):
        items = zip(*(items_of(batch, axis) for batch, axis in zip(batches, self.axes)))
        results = [self.plain(*self.replaced(arguments, self.with_elements(arguments, own))) for own in items]
        return [np.stack([*map(dense, own)], self.out_axis) for own in zip(*results)]

    def at_step(self, arguments, tangents, step):
        new = (moved(dense_or_sparse(arguments[n]), step * elements(t)) for n, t in zip(self.chosen, tangents))
        return [*map(dense, self.plain(*self.replaced(arguments, new)))]

    def check(self):
        """The sizes stay as they are, since other widths would be compiled for."""
        function, rng, size = self.function, self.function.rng, self.size
        arguments = [dense_or_sparse(make(function.sizes)) for make in function.makers.values()]
        primals = [arguments[number] for number in self.chosen]

        def draw_batches():
            return [draw_batch(rng, own, size, axis, self.kind) for own, axis in zip(primals, self.axes)]

        batches = draw_batches() if "vmap" in self.kind else []
        if self.kind == "vmap of vmap":
            others = draw_batches()
            found = self.compiled(arguments, [*map(np.stack, zip(batches, others))])
            for own, *pair in zip(found, self.looped(arguments, batches), self.looped(arguments, others), strict=True):
                assert_close(own, np.stack(pair))
        elif self.kind.startswith("vmap"):
            for found, expected in zip(self.compiled(arguments, batches), self.looped(arguments, batches), strict=True):
                assert_close(found, expected)
        elif self.kind == "jvp of vmap":
            tangents = [direction(rng, batch) for batch in batches]
            found = self.compiled(arguments, batches, tangents)[1]
            check_slopes(found, lambda step: self.looped(arguments, [b + step * t for b, t in zip(batches, tangents)]))
        else:
            tangents, values = [direction(rng, primal) for primal in primals], self.plain(*arguments)
            at_step = functools.partial(self.at_step, arguments, tangents)
            if self.kind == "jvp":
                found_values, found = self.compiled(arguments, tangents)
                for own, tangent, value in zip(found_values, found, values, strict=True):
                    assert_close(own, dense(value))
                    assert not is_sparse(value) or np.array_equal(own.coords, tangent.coords)
                check_slopes(found, at_step)
            else:
                cotangents = tuple(rng.standard_normal(np.shape(value)) for value in values)
                found = sum(
                    np.sum(elements(c) * elements(t)) for c, t in zip(self.compiled(arguments, cotangents), tangents)
                )
                check_slopes([found], lambda step: [sum(np.sum(c * y) for c, y in zip(cotangents, at_step(step)))])


def dense_or_sparse(value):
    return value if is_sparse(value) else dense(value)


def draw_batch(rng, like, size, axis, kind):
    if like.dtype.kind == "i":
        return np.stack([rng.permuted(like) for _ in range(size)], axis)
    if kind == "vmap of patterns" and is_sparse(like):
        items = [rng.standard_normal(like.shape) * (rng.random(like.shape) < 0.3) for _ in range(size)]
        return sa.asarray(np.stack(items, axis), "csf")
    return np.stack([elements(direction(rng, like)) for _ in range(size)], axis)


def items_of(batch, axis):
    items = np.moveaxis(dense(batch), axis, 0).copy()
    return [sa.asarray(item, "dcsr") for item in items] if is_sparse(batch) else items


def check_slopes(found, at_step):
    """A long step may cross a kink, and a short one drowns in rounding, so each element need match only one."""
    matched = [np.zeros(np.shape(own), bool) for own in found]
    for step in 1e-6, 1e-5, 1e-7, 1e-8, 1e-4:
        for flags, own, high, low in zip(matched, found, at_step(step), at_step(-step), strict=True):
            assert np.shape(own) == np.shape(high)
            flags |= np.isclose((high - low) / (2 * step), dense(own), rtol=1e-4, atol=1e-5)
        if all(flags.all() for flags in matched):
            return
    raise AssertionError(f"{[int((~flags).sum()) for flags in matched]} derivatives differ from finite differences")


_draw = functools.lru_cache(maxsize=1)(Draw)


def run_draw(seed):
    draw = _draw(seed // DRAWS_PER_FUNCTION)
    draw.function.rng = np.random.default_rng([1, seed])
    try:
        draw.check()
    except Exception as error:
        error.add_note(f"seed {seed}: {draw.kind} of {draw.chosen}, axes {draw.axes}\n{draw.function}")
        raise


if __name__ == "__main__":
    import conftest  # noqa: F401  (small inputs take the parallel paths)

    first_seed, count, stride = [*map(int, sys.argv[1:4]), 1][:3]
    for seed in range(first_seed, first_seed + count * stride, stride):
        try:
            run_draw(seed)
        except Exception:
            print(f"--- {seed}", traceback.format_exc(limit=-3), flush=True)
    print(f"drew {count} from seed {first_seed}")
