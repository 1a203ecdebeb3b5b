import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sparsa import from_coo
from sparsa.io import AmbiguousFileError, read, write
from sparsa.io.contents import has_values

WEIGHTED = [[0, 0.5, 0], [0, 0, 0], [-2, 0, 0]]


def entries_of(tensor):
    return dict(zip(map(tuple, tensor.coords.T.tolist()), tensor.values.tolist()))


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
        "0\u00a01\u00a00.5\n2 0 -2\n",
        # Names, not places, say what a column holds.
        "rating,user,item\n0.5,0,1\n-2,2,0\n",
        "userId,movieId,rating,timestamp\n0,1,0.5,964982703\n2,0,-2,964981247\n",
        "user,age,item,rating,Remarks\n0,31,1,0.5,fine\n2,45,0,-2,\n",
        "rating,item,user\n0.5,1,0\n-2,0,2\n",
        "Road lengths\n\n0 1 0.5\n2 0 -2\n",
        "title,rating,user,item\nToy Story,0.5,0,1\nHeat,-2,2,0\n",
        "weight;source;target\n0,5;0;1\n-2;2;0\n",
        'tag,user,item,offer,rating\n#one,0,1,50 % off,0.5 # a, b\n# a comment\n"#two",2,0,none,-2\n',
        "source,target,note,weight\n0,1,no. #1,0.5\n#1,1,left out,3\n2,0,,-2\n",
        "a\tb\tweight\n0\t\t1\t\t0.5\n2\t\t0\t\t-2\n",
        "col,row,value\n1,0,0.5\n0,2,-2\n",
        "protein1 protein2 combined_score\n0 1 0.5\n2 0 -2\n",
        "source,target,cost,weight\n0,1,7,0.5\n2,0,8,-2\n",
        "Ratings report\n\nuser,item,rating\n0,1,0.5\n2,0,-2\n",
        "2024 sales\nExported,Monday\nuser,item,rating\n0,1,0.5\n2,0,-2\n",
        "Sales\n\ncustomer,shop,amount\n0,1,0.5\n2,0,-2\n",
        "# shape: 3 3\n# weight source target\n0.5 0 1\n-2 2 0\n",
        "# my small graph\n0 1 0.5\n2 0 -2\n",
        "# data from Paris\n0 1 0.5\n2 0 -2\n",
        "# roads from Paris to Lyon\n0 1 0.5\n2 0 -2\n",
        "# each line: source node, target node, link weight (in km)\n0 1 0.5\n2 0 -2\n",
        "user,item,rating,time\n0,1,0.25,7\n0,1,0.25,8\n2,0,-2,9\n",
        "3 2\n0 1 0.5\n2 0 -2\n",
        # numpy.savetxt
        "# target source weight\n1.000000000000000000e+00 0.000000000000000000e+00 5.0e-01\n0.0e+00 2.0e+00 -2.0e+00\n",
        # pandas
        ",0,1,2\n0,0.0,1.0,0.5\n1,2.0,0.0,-2.0\n",
        "0,1,2\n0.0,1.0,0.5\n2.0,0.0,-2.0\n",
        " source target weight\n0 0 1 0.5\n1 2 0 -2.0\n",
        # R
        '"","from","to","weight"\n"1",0,1,0.5\n"2",2e+00,0,-2\n',
        '"";"from";"to";"weight"\n"1";0;1;0,5\n"2";2;0;-2\n',
        '"from" "to" "weight"\n"7" 0 1 0.5\n"lane 4" 2 0 -2\n',
        "from\tto\tweight\n1\t0\t1\t0.5\n2\t2\t0\t-2\n",
        '"1" 0 1 0.5\n"2" 2 0 -2\n',
        '"","V1","V2","V3"\n"1",0,1,0.5\n"2",2,0,-2\n',
        '"","i","j","x"\n"1",0,1,0.5\n"2",2,0,-2\n',
        # NetworkX
        "0 1 {'weight': 0.5}\n2 0 {'weight': -2}\n",
        "0,1,{'note': \"'weight': 9, #x\", 'weight': 0.5}\n2,0,{'weight': np.float64(-2.0), 'old': {'weight': 3}}\n",
        # KONECT
        "% asym signed\n% 2 2 2\n0 1 0.5 1082040961\n2 0 -2 1082155839\n",
    ],
)
def test_ways_to_write_one_graph(load, text):
    assert load("edges.csv", text).to_numpy().tolist() == WEIGHTED


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n2 0",
        "node_1,node_2\n0,1\n2,0\n",
        "id,target\n0,1\n2,0\n",
        "Monthly sales\n\ncustomer,shop\n0,1\n2,0\n",
        "src,dst,timestamp\n0,1,99\n2,0,98\n",
        "# SRC DST UNIXTS\n0 1 99\n2 0 98\n",
        "id,u,v,relation\n7,0,1,likes\n8,2,0,knows\n",
        "head\trelation\ttail\n0\tpart of\t1\n2\tis\t0\n",
        '"V1" "V2"\n"1" 0 1\n"2" 2 0\n',
        "0 1 {}\n2 0 {'color': 'red', 'time': 1500000000}\n",
        "from,to,time\n0,1,1500000000\n2,0,1500000100.5\n",
        "from,to,time\n0,1,12:30\n2,0,2024-01-31\n",
        "# from node to node\n0 1\n2 0\n",
    ],
)
def test_unweighted_edges_store_no_values(load, text):
    tensor = load("edges.txt", text)
    assert not has_values(tensor)
    assert (tensor.shape, tensor.coords.tolist()) == ((3, 3), [[0, 2], [1, 0]])


@pytest.mark.parametrize(
    ("text", "options", "entries"),
    [
        ("4 2\n0 1\n2 3\n", {"header": True}, {(0, 1): 1, (2, 3): 1}),
        ("4 2\n0 1\n2 3\n", {"header": False}, {(0, 1): 1, (2, 3): 1, (4, 2): 1}),
        ("2 4\n0 1\n2 3\n", {"header": True}, {(0, 1): 1, (2, 3): 1}),
        ("3 1\n0 1\n1 0\n", {"header": True}, {(0, 1): 1, (1, 0): 1}),
        ("1 2 2024-01-31\n", {"columns": (0, 1)}, {(1, 2): 1}),
        ("2 3 1\n2 3 0.5\n", {"header": True}, {(2, 3): 0.5}),
        ("9 9\n0 1 5\n", {"header": True}, {(0, 1): 5}),
        ("1 2 1500000000\n1 2 1500000100\n", {"columns": (0, 1)}, {(1, 2): 2}),
        ("1 2 1500000000123.5\n1 3 0\n", {"columns": (0, 1)}, {(1, 2): 1, (1, 3): 1}),
        ("1 2 20240131\n1 3 20240201\n", {"columns": [0, 1, 2]}, {(1, 2): 20240131, (1, 3): 20240201}),
        ("1 2 1999\n1 3 2004\n", {"columns": range(2)}, {(1, 2): 1, (1, 3): 1}),
        ("% asym unweighted\n1 2 1500000000\n", {"columns": (0, 1)}, {(1, 2): 1}),
        ("196\t242\t3\t881250949\n", {"columns": (0, 1, 2)}, {(196, 242): 3}),
        (",u,i,ts,label,idx\n0,1,2,0.0,1.0,7\n1,1,3,36.0,1.0,8\n", {"columns": ("u", "i")}, {(1, 2): 1, (1, 3): 1}),
        ("user,item,label\n0,1,1\n1,0,0\n", {"columns": ("user", "item", "label")}, {(0, 1): 1, (1, 0): 0}),
        ("user,item,clicked\n0,1,True\n1,0,False\n", {"columns": ("user", 1)}, {(0, 1): 1, (1, 0): 1}),
        ("source,target,port\n0,1,80\n", {"columns": ("Source", "Target")}, {(0, 1): 1}),
        ("source,target,cost,length\n0,1,2,3\n", {"columns": (0, 1, "length")}, {(0, 1): 3}),
        ("tail,head,weight\n1,2,5\n", {"columns": ("head", "tail", "weight")}, {(2, 1): 5}),
        ("id,friend,since\n1,2,5\n", {"columns": ("id", "friend")}, {(1, 2): 1}),
        ("order,customer,shop,amount\n9,1,2,5\n", {"columns": (1, 2, 3)}, {(1, 2): 5}),
        ("user,item,start,end\n1,2,5,6\n", {"columns": ("user", "item")}, {(1, 2): 1}),
        ("# amount customer shop\n5 1 2\n", {"columns": ("customer", "shop", "amount")}, {(1, 2): 5}),
        ("# customer shop year\n1 2 5\n", {"columns": (0, 1)}, {(1, 2): 1}),
        ("# id customer shop\n5 1 2\n", {"columns": (1, 2)}, {(1, 2): 1}),
        ("# customer shop label\n1 2 5\n", {"columns": (0, 1)}, {(1, 2): 1}),
        ("# client,server,port\n1,2,80\n", {"columns": ("client", "server")}, {(1, 2): 1}),
        ("i,j,k,value\n1,2,3,4\n", {"columns": ("i", "j", "value")}, {(1, 2): 4}),
        ("user,item,context,rating\n1,2,3,4\n1,2,4,5\n", {"columns": (0, 1, 3)}, {(1, 2): 9}),
        ("# src dst edge type\n0 1 2\n", {"columns": (0, 1)}, {(0, 1): 1}),
        ("src dst relation kind\n0 1 2\n", {"columns": (0, 1)}, {(0, 1): 1}),
        ("# edge id source node target node\n5 1 2\n", {"columns": (1, 2)}, {(1, 2): 1}),
        ("# src relation kind dst\n1 5 2\n", {"columns": (0, 2)}, {(1, 2): 1}),
        ("# to node from node\n1 2\n", {"columns": (1, 0)}, {(2, 1): 1}),
        ("from,to,time\n1,2,7.5\n2,3,1.25\n", {"columns": (0, 1, "time")}, {(1, 2): 7.5, (2, 3): 1.25}),
        ("from;to;Time (min)\n1;2;7,5\n", {"columns": (0, 1, 2)}, {(1, 2): 7.5}),
        ("0 1 {'time': 5}\n", {"columns": (0, 1, "time")}, {(0, 1): 5}),
        ("from,to,index\n1,2,0.75\n", {"columns": (0, 1, "index")}, {(1, 2): 0.75}),
        (",0,1,2\n0,5,6,1\n1,7,8,2\n2,5,5,3\n", {"columns": (1, 2, 3)}, {(5, 6): 1, (7, 8): 2, (5, 5): 3}),
        ("from to\n1 2 5\n2 3 7\n", {"columns": (1, 2)}, {(2, 5): 1, (3, 7): 1}),
        ("0 1 {'capacity': 3}\n1 2 {}\n", {"columns": (0, 1, "capacity")}, {(0, 1): 3, (1, 2): 1}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(load, refusal, text, options, entries):
    assert f"{next(iter(options))}=" in refusal("a.txt", text, AmbiguousFileError)
    assert entries_of(load("a.txt", text, **options)) == entries


@pytest.mark.parametrize(
    "text",
    [
        ",a,b,c\na,0,1,1\nb,1,0,0\nc,1,0,0\n",
        ",0,1,2\n0,0,1,1\n1,1,0,0\n2,1,0,0\n",
        ";Ann;Bob\nAnn;0;3\nBob;2;0\n",
        "node,a,b,c,d\na,0,1,1,0\nb,1,0,0,0\nc,1,0,0,0\nd,0,0,0,1\n",
        ",tea,milk\nAnn,0,1\nBob,2,0\nCy,1,1\n",
        "A,B,C\n0,1,0\n1,0,1\n0,1,0\n",
        '"","V1","V2","V3"\n"1",0,1,1\n"2",1,0,0\n"3",1,0,0\n',
        '"a" "b" "c"\n"a" 0 1 1\n"b" 1 0 0\n"c" 1 0 0\n',
        "a b c\na 0 1 1\nb 1 0 0\nc 1 0 0\n",
    ],
)
def test_a_labelled_matrix_is_not_taken_for_edges(refusal, text):
    assert "labelled matrix" in refusal("a.csv", text, AmbiguousFileError)


def test_options_overrule_what_a_file_seems_to_be(load):
    assert entries_of(load("a.csv", "source,target,weight\n0,1,5\n", columns=(1, 0))) == {(1, 0): 1}
    assert entries_of(load("a.csv", "0,1,2\n3,4,5\n", header=True)) == {(3, 4): 5}
    assert entries_of(load("a.csv", "1st,2nd\n3,4\n", header=True)) == {(3, 4): 1}
    assert entries_of(load("a.txt", "# u v w\n3 4 5\n", header=True)) == {(3, 4): 5}
    assert entries_of(load("a.txt", "0 1 0.5\n2 1\n", columns=(0, 1))) == {(0, 1): 1, (2, 1): 1}
    assert entries_of(load("a.txt", "0 1 {'weight': 2}\n", columns=(1, 0))) == {(1, 0): 1}
    assert load("a.txt", "4 4 2\n1 2\n3 4\n").shape == (5, 5)
    assert load("a.txt", "9 2\n0 1\n2 3\n", header=True).shape == (9, 9)
    assert load("a.txt", "2 5 1\n2 3 0.5\n", header=True, index_base=1).shape == (2, 5)


@pytest.mark.parametrize(
    ("text", "options", "part"),
    [
        ("a,b\n0,1\n", {"header": False}, "'a' is not"),
        ("a,b\n0,1\n", {"columns": ("a", "c")}, "named 'c'; the names are 'a', 'b'"),
        ("0,1\n", {"columns": ("a", "b")}, "no header"),
        ("0,1\n", {"columns": (0, 2)}, "no column 2"),
        ("a,b\n0,1\n", {"columns": (0, "a")}, "twice"),
        ("0 1 {}\n", {"columns": (0, 1, "cost")}, "attributes"),
        ("# customer shop\n3 4\n5 6\n", {"header": True}, "the comment above"),
        ("0 x 1 5\n2 0 7\n", {"columns": (0, 2)}, "line 2"),
    ],
)
def test_options_that_do_not_fit_the_file(refusal, text, options, part):
    assert part in refusal("a.txt", text, **options)


def test_konect(load):
    club = "% sym unweighted\n% 2 3 3\n1 2\n2 2\n"
    assert entries_of(load("out.club", club)) == {(1, 2): 1, (2, 1): 1, (2, 2): 1}
    assert load("out.club", club, index_base=1).to_numpy().tolist() == [[0, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert load("out.votes", "% bip weighted\n% 1 1 3\n1 2 4\n", index_base=1).to_numpy().tolist() == [[0, 4, 0]]
    assert entries_of(load("out.calls", "% sym positive\n% 4 2 2\n1 2 3\n2 1 1\n")) == {(1, 2): 4, (2, 1): 4}


def test_adjacency_lists(load, refusal):
    lines = "0 1 2\n1 2 0 # two\n\n4\n"
    for name, text in ("a.adjlist", lines), ("a.txt", "#save.py\n# GMT Mon Jan  6 10:00:00 2025\n# \n" + lines):
        tensor = load(name, text)
        assert (tensor.shape, tensor.coords.tolist()) == ((5, 5), [[0, 0, 1, 1], [1, 2, 0, 2]])
    assert "line 2" in refusal("a.adjlist", "0 1\n1 {'weight': 2}\n")
    assert "line 2" in refusal("a.adjlist", "1 2\n2 0\n", IndexError, index_base=1)


@pytest.mark.parametrize(
    ("coords", "values"), [([[2, 0], [1, 2]], None), ([[2, 0], [2, 2]], [1, 5]), ([[0, 1], [1, 0]], [1.5e9, 1.6e9])]
)
def test_what_write_makes_is_never_ambiguous(tmp_path, coords, values):
    for format in "csr", "csc", "(i, j) -> (j: compressed, i: compressed)":
        tensor = from_coo(coords, values, shape=(np.max(coords) + 1,) * 2, format=format)
        write(tmp_path / "a.txt", tensor)
        assert entries_of(read(tmp_path / "a.txt")) == entries_of(tensor)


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
        ("1 3:0.5 7:1\n", ["LIBSVM", 'kind="libsvm"']),
        ("0 1 \u22122\n", ["line 1", "U+2212 MINUS SIGN"]),
        ("0 1 {'weight': (1, 2)}\n", ["line 1"]),
        ("0 1 {'weight': None}\n", ["line 1", "'None'"]),
        ("% sym unweighted\n% 3 2 2\n1 2\n", ["line 2", "promises 3 edges", "holds 1"]),
        ("% sym unweighted\n1 2\n2 1\n", ["line 3", "mirror"]),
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
