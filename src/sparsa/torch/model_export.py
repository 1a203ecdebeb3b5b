"""`export`: a model as one file, which runs without PyTorch."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sparsa.array.type_aliases import PyTree
from sparsa.errors import SparsaTypeError
from sparsa.exporting.capture import capture
from sparsa.exporting.nested_values import Outputs, write_tree
from sparsa.exporting.saving import find_targets, write_file
from sparsa.io.kinds import FilePath, file_name
from sparsa.torch.capturing.model_function import as_function
from sparsa.tracing import pytrees
from sparsa.transforms.jit import Jitted


def export(
    model: nn.Module,
    example_inputs: PyTree,
    path: FilePath,
    quantize: str | None = None,
    *,
    targets: Sequence[str | None] = (None,),
) -> None:
    """Writes a model to one file, for inference. `sa.load` reads it, and needs neither PyTorch nor the model's code.

    The loaded function takes the example's arguments, by position or by keyword, as arrays or tensors of any batch size
    and length. A result that is a mapping comes back as a dict whose items are also attributes.

    Parameters
    ----------
    model
        A module that `torch.export` can capture. It is stored as in evaluation mode, with the weights that it has now.
    example_inputs
        A tensor, a tuple of arguments or a dict of keywords. Whatever in it is no tensor stays fixed.
    path
        The file. If the export fails, one that was there stays whole.
    quantize
        With "int8", products run in 8 bits, and large tables are stored so. "float16" halves only those tables.
    targets
        The processors to store code for, as for `sa.export`.

    Raises
    ------
    TypeError
        If some part of the model cannot be compiled. The message names it.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.ReLU())
    >>> st.export(model, torch.ones(2, 8), "model.sparsa")
    >>> sa.load("model.sparsa", trusted=True)(np.ones((5, 8), np.float32)).shape
    (5, 3)
    """
    name, processors = file_name(path), find_targets(targets)
    if not isinstance(model, nn.Module):
        raise SparsaTypeError(f"export takes a torch.nn.Module, not {type(model).__name__}; sa.export takes functions")
    parameters = inspect.signature(model.forward).parameters.values()
    keywords = [own.name for own in parameters if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
    if isinstance(example_inputs, Mapping):  # calls by position then follow the model's order
        example_inputs = {key: example_inputs[key] for key in keywords if key in example_inputs} | dict(example_inputs)
        keywords, arguments = [*example_inputs], tuple(example_inputs.values())
    else:
        arguments = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
        keywords = [own.name for own in parameters if own.kind <= own.POSITIONAL_OR_KEYWORD][: len(arguments)]
    function, example, names = as_function(model, example_inputs, quantize)
    signature = {"arguments": write_tree(_nesting(arguments)), "keywords": keywords}

    def forward(*arrays: Any) -> Any:
        return Outputs(results) if isinstance(results := function(*arrays), dict) else results

    (flat := Jitted(forward, ()))._names = tuple(names)
    (captured := capture(flat, example)).description.update(signature)
    write_file(captured, name, processors)


def _nesting(value: Any) -> pytrees.Shape:
    """Only tensors are leaves, since `torch.export` fixes all else."""
    if isinstance(value, Mapping):
        return dict, tuple(value), tuple(map(_nesting, value.values()))
    if isinstance(value, tuple | list):
        return type(value), None, tuple(map(_nesting, value))
    return pytrees.flatten(value, []) if isinstance(value, torch.Tensor) else pytrees.static(value)
