"""The backend of `torch.compile(model, backend="sparsa")`.

It works on the graph as Dynamo gives it, before any backward graph is made. PyTorch's backward pass would need each
lookup's result kept, and the one that Sparsa generates for a whole region does not.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from sparsa.torch.fusing.fx_rewrites import example_of, rewrite
from sparsa.torch.fusing.masked_sizes import capture_for, require_no_assumptions
from sparsa.torch.fusing.partition import fuse
from sparsa.torch.fusing.shared_ids import share_ids
from sparsa.torch.reporting import COMPILED


def compile_graph(module: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Inductor's `mode` and `options`, which are among the `settings`, mean nothing here."""
    require_no_assumptions(module.graph)
    masks = rewrite(module.graph)
    examples = {node: example_of(node) for node in module.graph.nodes}
    share_ids(module.graph, examples)
    fusion = fuse(module.graph, examples, pure=masks, is_dynamos=True)
    COMPILED.extend([*(region.decision for region in fusion.regions), *fusion.kept])
    return GraphModule(module, fusion.graph).forward


capture_for(compile_graph)
