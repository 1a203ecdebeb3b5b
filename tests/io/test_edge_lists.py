import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sparsa.io import read
from sparsa.io.contents import has_values

WEIGHTED = [[0, 0.5, 0], [0, 0, 0], [-2, 0, 0]]


@pytest.mark.parametrize(
    "text",
    [
        "0 1 0.5\n2 0 -2\n",
        "0\t1\t.5\t\n\t\t\n2\t0\t-2\t\n",
        "% KONECT\n# SNAP\n0 1 5e-1 # first\n2 0 -2 % second\n",
        "0, 1, 0.5\n  \n2, 0, -2\n",
        "source,target,weight\n0,1,0.5\n2,0,-2\n,,\n",
        "a,b,c,\n0,1,0.5,\n2,0,-2,\n",
        "From Node\tTo Node\tEdge Weight\n0\t1\t0.5\n2\t0\t-2\n",
        "from to cost\n0 1 0.5\n2 0 -2\n",
        "from node, to node, cost\n0 1 0.5\n2 0 -2\n",
        '"u","v","w"\n"0","1","0.5"\n"2","0","-2"\n',
        "sep=;\nsrc;dst;weight\n0;1;0,5\n2;0;-2\n",
        "0|1|0.5\n2|0|-2\n",
        "Weight,Target,Source\n0.5,1,0\n-2,0,2\n",
        ",row,col,data\n0,0,1,0.5\n1,2,0,-2\n",
        "\tsource\ttarget\tweight\n0\t0\t1\t0.5\n1\t2\t0\t-2\n",
        'Source,Target,Label,Weight,Notes\n0,1,"a, #b",0.5,\n2,0,café,-2,new one\n',
        "source\ttarget\tlabel\tweight\n0\t1\ttwo words\t0.5\n2\t0\t\t-2\n",
        "Roads, exported 2024\n\nsource,target,weight\n0,1,0.5\n2,0,-2\n",
        "0.000000000000000000e+00 1.000000000000000000e+00 5.0e-01\n2.0e+00 0.0e+00 -2.0e+00\n",
        "0\u00a01\u00a00.5\n2 0 \u22122\n",
    ],
)
def test_ways_to_write_one_graph(load, text):
    assert load("edges.csv", text).to_numpy().tolist() == WEIGHTED


@pytest.mark.parametrize(
    "text", ["0 1\n2 0", "node_1,node_2\n0,1\n2,0\n", "id,target\n0,1\n2,0\n", "src,dst,timestamp\n0,1,99\n2,0,98\n"]
)
def test_unweighted_edges_store_no_values(load, text):
    tensor = load("edges.txt", text)
    assert not has_values(tensor)
    assert (tensor.shape, tensor.coords.tolist()) == ((3, 3), [[0, 2], [1, 0]])


def test_ids_are_kept_as_written(load):
    assert load("a.edges", "1 2\n").to_numpy().tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 0]]
    assert load("a.edges", "1 2\n", index_base=1).to_numpy().tolist() == [[0, 1], [0, 0]]
    assert load("a.edges", f"{2**62 + 1} 5000000000\n").coords.tolist() == [[2**62 + 1], [5000000000]]
    assert load("a.edges", f"{2**62 + 1} 1.0\n").coords.tolist() == [[2**62 + 1], [1]]
    assert load("a.edges", "# shape: (2, 7)\n1 2\n").shape == (2, 7)
    assert load("a.csv", "source,target\n").shape == (0, 0)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", ["no edges"]),
        ("not a graph\n", ["line 1"]),
        ("1\n2\n", ["line 1", "found 1 field"]),
        ("1 2 3 4\n", ["found 4 fields", "header"]),
        ("1 2\n3 4 5\n", ["line 2", "'3 4 5'", "expected 2"]),
        ("1 x\n3 4\n", ["line 1", "'x'"]),
        ("alice bob\nbob carol\n", ["line 2", "'bob'", "whole number"]),
        ("a,b\n1,2\n\n3,-4\n", ["line 4", "-4"]),
        ("1,2,3\n1,,3\n", ["line 2", "target node is missing"]),
        ("1,2,3\n4,5,\n", ["line 2", "weight is missing"]),
        ("#DIV/0!\t1\n2\t0\n", ["line 1", "'#DIV/0!' is not"]),
        ("0,1\n#N/A,2\n", ["line 2", "'#N/A' is not"]),
        ('0,1\n3,"1,200"\n', ["'1,200'", "no separators"]),
        ("0;1;1,234\n", ["'1,234'", "decimal point"]),
        ("0;1;50%\n", ["'50%'"]),
        ('source,target,label\n0,1,"open\n1,2,b\n', ["line 2", "quote"]),
        ("source,target,cost,length\n0,1,2,3\n", ["'cost' or 'length'"]),
        ("source,target\n0,1,2\n", ["line 2", "found 3"]),
        ("source target\n0 1 2\n", ["line 2", "found 3"]),
        ("source target weight\n0 1\n", ["line 2", "found 2"]),
        (f"1 {2**63}\n", ["line 1", "int64"]),
        ("1 3:0.5 7:1\n", ["LIBSVM"]),
    ],
)
def test_bad_edge_lists(refusal, text, parts):
    message = refusal("edges.txt", text)
    assert all(part in message for part in parts), message


@pytest.mark.parametrize(("name", "size"), [("graphs/email-Enron.txt.gz", 36692), ("cora/net.txt.gz", 2708)])
def test_real_graphs(data, name, size):
    tensor = read(data / name)
    edges = np.loadtxt(data / name, dtype=np.int64)
    assert tensor.shape == (size, size)
    assert_array_equal(tensor.coords[0] * size + tensor.coords[1], np.unique(edges[:, 0] * size + edges[:, 1]))
