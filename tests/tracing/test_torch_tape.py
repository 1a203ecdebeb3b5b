"""PyTorch's own work in a traced function has, in every call, the effects that it has without `jit`."""

import functools

import pytest
import torch
from torch.testing import assert_close

import sparsa as sa
import sparsa.torch as st


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, w: w.round())
    backward = staticmethod(lambda context, g: -g)


def with_a_custom_function(module):
    return lambda x: x * (module.weight * Reversal.apply(module.weight))


def with_a_backward_hook(module):
    module.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,))
    return lambda x: x * module(module.bias)


def with_a_forward_hook_that_comes_late(module):
    module.change = lambda: module.register_forward_hook(lambda _, inputs, output: output * 2)
    return lambda x: x * module(module.bias)


def with_a_cached_draw(module):
    projection = functools.cache(torch.rand)
    return lambda x: x * projection(2)


def with_a_seed(module):
    def function(x):
        torch.manual_seed(1)
        return x * torch.rand(2) * torch.rand(2, generator=torch.Generator().manual_seed(2))

    return function


def with_a_write_through_numpy(module):
    def function(x):
        mask = torch.zeros(2)
        mask.numpy()[0] = 3
        return x * mask

    return function


def with_a_write_through_a_view(module):
    def function(x):
        module.total.data[:1].mul_(2)
        return x * module.total + module.total.sum().item()

    return function


def with_a_rebound_buffer(module):
    def function(x):
        module.total = module.total * 2
        return x * module.total

    return function


def with_a_stored_result(module):
    def function(x):
        module.penalty = module.weight.square().sum()
        return x * 2

    return function


def with_autocast(module):
    def function(x):
        with torch.autocast("cpu"):
            square = module.weight @ module.weight
        return x * square.float()

    return function


def with_a_question_about_gradients(module):
    return lambda x: x * (2 if torch.is_grad_enabled() else 1)


def with_a_lazy_layer(module):
    layer = torch.nn.LazyLinear(2)
    return lambda x: x * layer(module.bias)


def with_a_drop_in_embedding(module):
    table, ids = st.Embedding(3, 2), torch.tensor([2, 0])
    module.weight = table.weight
    return lambda x: x * table(ids)


def history(build, transform):
    torch.manual_seed(0)
    module, seen = torch.nn.Linear(2, 2), []
    module.register_buffer("total", torch.ones(2))
    function = transform(build(module))
    for _ in range(3):
        loss = function(torch.ones(2, 2, requires_grad=True)).sum() + getattr(module, "penalty", 0)
        gradients = torch.autograd.grad(loss, [module.weight, module.bias], materialize_grads=True)
        with torch.no_grad():
            seen.append([loss.detach(), gradients, function(torch.ones(2, 2)), module.total.clone()])
            module.weight *= 1.5
        getattr(module, "change", lambda: None)()
    return seen


@pytest.mark.parametrize("build", [value for name, value in list(globals().items()) if name.startswith("with_")])
def test_each_call_matches_the_plain_function(build):
    assert_close(history(build, sa.jit), history(build, lambda function: function))


def test_a_loop_that_draws_with_pytorch_is_refused():
    with pytest.raises(ValueError, match="pass them as scan's xs"):
        sa.scan(lambda total, _: (total + torch.rand(2), None), torch.zeros(2), length=3)
