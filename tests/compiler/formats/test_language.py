import copy
import pickle

import numpy as np
import pytest
from drawing_formats import draw_format

import sparsa as sa
from sparsa.compiler.formats.format import as_format, is_dense, is_plain, may_repeat, parts_of, sized_for, transposed

NAMED = {
    "csr": "(i, j) -> (i: dense, j: compressed)",
    "csc": "(i, j) -> (j: dense, i: compressed)",
    "dcsr": "(i, j) -> (i: compressed, j: compressed)",
    "coo": "(i, j) -> (i: compressed(nonunique), j: singleton)",
    "bsr(4,2)": "(i, j) -> (i // 4: dense, j // 2: compressed, i % 4: dense, j % 2: dense)",
    "ell": "(i, j) -> (i: dense, j: fixed)",
    "dia": "(i, j) -> (j - i: compressed, j: dense)",
    "row_sparse": "(i, j) -> (i: compressed, j: dense)",
    "nc16n4c": "(i, j) -> (i // 16: dense, j // 4: dense, i % 16: dense, j % 4: dense)",
    "hyb(3)": "(i, j) -> (i: dense, j: fixed) + (i, j) -> (i: dense, j: compressed) by leading(3)",
}


@pytest.mark.parametrize("name", NAMED)
def test_names_are_shorthand(name):
    format = sa.Format(NAMED[name])
    assert format == sa.Format(name) == format and format == name and hash(format) == hash(sa.Format(name))
    assert str(as_format(name, 2)) == NAMED[name] and format.name == name
    assert [other for other in NAMED if format == other] == [name]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("(row,\n column)->(row:dense,column:compressed,)", "CSR"),
        ("(a, b) -> (a + b: compressed, a: dense)", "(i, j) -> ((j + i): compressed, i: dense)"),
        ("(i) -> (i//2//4: dense, i%8//2: dense, i%8%2: dense)", "(i) -> (i//8: dense, i//2%4: dense, i%2: dense)"),
        ("bsr(1,1)", "csr"),
        ("(i) -> (i: compressed(index=8, nonunique))", "(i) -> (i: compressed(nonunique, index=8))"),
    ],
)
def test_equal_maps_are_equal(first, second):
    assert sa.Format(first) == sa.Format(second) and hash(sa.Format(first)) == hash(sa.Format(second))


@pytest.mark.parametrize("name", ["dense", "csf", "coo", "row_sparse"])
def test_a_family_equals_each_instance_but_ranks_differ(name):
    instances = [as_format(name, ndim) for ndim in range(1, 13)]
    assert len(set(instances)) == len(instances) and instances[1] != instances[2]
    assert all(format == name and format in {sa.Format(name)} for format in instances)
    assert all(sa.Format(str(format)) == format for format in instances)
    assert pickle.loads(pickle.dumps(sa.Format(name))).name == name


def test_drawn_formats_print_parse_pickle_and_transpose():
    rng = np.random.default_rng(0)
    for _ in range(400):
        ndim = int(rng.integers(0, 5))
        format, axes = as_format(draw_format(rng, ndim), ndim), rng.permutation(ndim).tolist()
        assert format.ndim == ndim
        for other in sa.Format(str(format)), pickle.loads(pickle.dumps(format)), eval(f"sa.{format!r}"):
            assert other == format and hash(other) == hash(format)
        turned = transposed(format, axes)
        assert sa.Format(str(turned)) == turned and transposed(turned, np.argsort(axes).tolist()) == format


def test_formats_are_immutable():
    for format in sa.Format("csr"), sa.Format("hyb"):
        with pytest.raises(AttributeError):
            format.levels = ()
        assert copy.deepcopy(format) == format and format != "nonsense(" and format != 3


def test_composites():
    hyb = sa.Composite(["ell", sa.Format("csr")], "leading(4)")
    assert hyb == sa.Composite("hyb(4)") == sa.Format("ell + csr by leading(4)") != sa.Format("hyb(5)")
    assert parts_of(hyb) == ("ell", "csr") and may_repeat(hyb) and not is_dense(hyb) and not is_plain(hyb)
    assert str(transposed(hyb, (1, 0))).endswith("by leading(4, axis=1)")
    assert [part.levels[1].index for part in parts_of(sized_for(hyb, (3, 2**31)))] == [64, 64]
    with pytest.raises(ValueError, match="several parts"):
        sa.Composite("csr")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected a format's name"),
        ("crs", "did you mean csr"),
        ("bsr", r"did you mean bsr\(rows,columns\)"),
        ("bsr(0,2)", "a whole number from 1"),
        ("csr csc", "expected the end"),
        ("(i, i) -> (i: dense)", "two dimensions are called i"),
        ("(i, j) -> (i: dense)", "no level stores j"),
        ("(i, j) -> (i: dense, k: dense)", "one of the dimensions"),
        ("(i, j) -> (i: dense, j: sparse)", "a level kind"),
        ("(i, j) -> (i: dense, j: compressed", "found the end"),
        ("(i) -> (i: dense, i: dense)", "overlaps"),
        ("(i) -> (i // 4: dense)", "no level stores i % 4"),
        ("(i) -> (i % 4: dense)", "no level stores i // 4"),
        ("(i) -> (i // 8: dense, i % 2: dense)", "no level stores i // 2 % 4"),
        ("(i) -> (i // 4: dense, i % 3: dense)", "overlaps"),
        ("(i) -> (i % 4 // 3: dense)", "does not divide"),
        ("(i) -> (i: dense, i % 1: compressed)", "always zero"),
        ("(i, j) -> (i + j: compressed, j - i: dense)", "cannot be recovered"),
        ("(i, j) -> (i: dense, j: dense, j - i: dense)", "redundant"),
        ("(i, j) -> (j - i // 2: dense, j: dense)", "two different dimensions"),
        ("(i, j) -> (j - permuted(i): dense, j: dense)", "permuted dimension cannot"),
        ("(i, j) -> (permuted(i): dense, j - i: dense)", "i is permuted"),
        ("(i, j) -> (i: dense, j: singleton)", "must follow"),
        ("(i, j) -> (i: fixed(slice=2), j: singleton)", "only dense levels"),
        ("(i) -> (i: compressed(index=12))", "8, 16, 32 or 64"),
        ("(i) -> (i: compressed(slice=2))", "takes the options index, nonunique"),
        ("(i) -> (i: dense(index=8))", "takes no options"),
        ("(i) -> (i: fixed(slice=2, slice=4))", "given twice"),
        ("(i) -> (" + "(" * 5000, "one of the dimensions"),
        ("ell + csr", "expected 'by'"),
        ("ell + csr by luck", "a rule"),
        ("ell + bsr(2,2) by leading", "must not overlap"),
        ("ell + hyb by leading", "composite itself"),
        ("ell + csr + csr by leading", "2 parts, not 3"),
        ("ell + csr by leading(axis=2)", "no axis 2"),
        ("ell + (i) -> (i: compressed) by leading", "has 1 dimensions"),
        ("bucketed(8,4)", "increasing"),
    ],
    ids=lambda text: text[:45],
)
def test_errors_give_the_cause(text, cause):
    with pytest.raises(sa.SparsaError, match=cause) as caught:
        sa.Format(text)
    assert isinstance(caught.value, ValueError)


def test_errors_point_at_the_place():
    with pytest.raises(ValueError) as caught:
        sa.Format("(i, j) -> (i: dense, j: sparse)")
    _, text, pointer = str(caught.value).splitlines()
    assert text[pointer.index("^") :] == "sparse)"


def test_a_format_must_suit_the_rank_and_be_a_format():
    with pytest.raises(ValueError, match="csr has 2 dimensions, and the tensor has 3"):
        as_format("csr", 3)
    with pytest.raises(TypeError, match="not int"):
        sa.Format(3)
