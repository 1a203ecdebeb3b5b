"""PyTorch Geometric's layers: how each is made for a width, and how it is called. A benchmark times them too."""

import torch
from torch.nn import Linear, ReLU, Sequential
from torch_geometric import nn

EDGE_WIDTH, RELATIONS = 4, 3


def mlp(inputs, width):
    return Sequential(Linear(inputs, width), ReLU(), Linear(width, width))


def plain(layer, x, edges, more):
    return layer(x, edges)


def weighted(layer, x, edges, more):
    return layer(x, edges, more[:, 0].abs())


def with_attributes(layer, x, edges, more):
    return layer(x, edges, more)


def typed(layer, x, edges, more):
    return layer(x, edges, edges.sum(0) % RELATIONS)


def aggregated(layer, x, edges, more):
    return layer(x[edges[0]], edges[1], dim_size=len(x))


DEGREES = torch.tensor([1, 4, 9, 4, 2])
LAYERS = {
    "GCNConv": (lambda w: nn.GCNConv(w, w), weighted),
    "SAGEConv": (lambda w: nn.SAGEConv(w, w), plain),
    "GraphConv": (lambda w: nn.GraphConv(w, w), weighted),
    "GINConv": (lambda w: nn.GINConv(mlp(w, w), train_eps=True), plain),
    "GINEConv": (lambda w: nn.GINEConv(mlp(w, w), edge_dim=EDGE_WIDTH), with_attributes),
    "GATConv": (lambda w: nn.GATConv(w, w // 4, heads=4, dropout=0.3), plain),
    "GATv2Conv": (lambda w: nn.GATv2Conv(w, w // 4, heads=4), plain),
    "TransformerConv": (lambda w: nn.TransformerConv(w, w // 4, heads=4, edge_dim=EDGE_WIDTH), with_attributes),
    "APPNP": (lambda w: nn.APPNP(2, 0.1), plain),
    "SGConv": (lambda w: nn.SGConv(w, w, K=2), plain),
    "TAGConv": (lambda w: nn.TAGConv(w, w, K=2), plain),
    "LGConv": (lambda w: nn.LGConv(), plain),
    "LEConv": (lambda w: nn.LEConv(w, w), weighted),
    "ResGatedGraphConv": (lambda w: nn.ResGatedGraphConv(w, w), plain),
    "FeaStConv": (lambda w: nn.FeaStConv(w, w, heads=2), plain),
    "RGCNConv": (lambda w: nn.RGCNConv(w, w, RELATIONS), typed),
    "EdgeConv": (lambda w: nn.EdgeConv(mlp(2 * w, w)), plain),
    "PNAConv": (lambda w: nn.PNAConv(w, w, ["mean", "max", "std"], ["identity", "amplification"], DEGREES), plain),
    "GENConv": (lambda w: nn.GENConv(w, w, norm="layer"), plain),
    "SumAggregation": (lambda w: nn.SumAggregation(), aggregated),
    "MeanAggregation": (lambda w: nn.MeanAggregation(), aggregated),
    "MaxAggregation": (lambda w: nn.MaxAggregation(), aggregated),
    "MinAggregation": (lambda w: nn.MinAggregation(), aggregated),
    "VarAggregation": (lambda w: nn.VarAggregation(), aggregated),
    "SoftmaxAggregation": (lambda w: nn.SoftmaxAggregation(learn=True), aggregated),
    "PowerMeanAggregation": (lambda w: nn.PowerMeanAggregation(), aggregated),
}
