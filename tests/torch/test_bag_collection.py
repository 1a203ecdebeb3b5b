"""`EmbeddingBagCollection`, against separate bags and optimizers of PyTorch's own."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsa as sa
import sparsa.torch as st
from sparsa.torch.lookup_autograd import pool
from sparsa.torch.tables import raw

ROWS = 9, 5, 7


def separate(widths=(3, 3, 3), modes=("sum",) * 3, **options):
    torch.manual_seed(0)
    return nn.ModuleList(nn.EmbeddingBag(*size, mode=m, **options) for *size, m in zip(ROWS, widths, modes)).double()


def jagged(examples=4):
    """Each table's ids and offsets, with some bags empty."""
    lengths = torch.randint(4, (3, examples))
    return [torch.randint(n, (int(own.sum()),)) for n, own in zip(ROWS, lengths)], [*(lengths.cumsum(1) - lengths)]


def fixed(*shape):
    return torch.randint(min(ROWS), shape)


def side_by_side(bags, *arguments):
    return torch.cat([bag(*own) for bag, *own in zip(bags, *arguments)], 1)


def test_first_weights_and_state_dict_are_those_of_separate_bags():
    sizes = {"user": (40, 4), "item": (5, 2), "tag": (30, 4)}
    torch.manual_seed(1)
    plain = nn.Sequential(
        nn.ModuleDict({n: nn.EmbeddingBag(*s, padding_idx=1) for n, s in sizes.items()}), nn.Linear(1, 1)
    )
    torch.manual_seed(1)
    model = nn.Sequential(st.EmbeddingBagCollection(sizes, padding_id=1), nn.Linear(1, 1))
    assert [*model.state_dict()] == [*plain.state_dict()] and len(list(model[0].parameters())) == 2
    assert (model[0].names, model[0].widths) == ([*sizes], [4, 2, 4])
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    saved = {key: value + 1 for key, value in plain.state_dict().items()}
    model.load_state_dict(saved)
    assert_close(copy.deepcopy(model).state_dict(), saved)

    with torch.device("meta"):
        late = st.EmbeddingBagCollection(sizes)
    late.load_state_dict({f"embedding_bags.{k}": v for k, v in plain[0].state_dict().items()}, assign=True)
    assert_close(late.state_dict(), plain[0].state_dict())
    wrong = {"user.weight": torch.ones(41, 4), "item.weight": torch.ones(5, 2), "other.weight": torch.ones(1)}
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"tag.weight".*Unexpected.*"other.weight".*\(41, 4\)'):
        late.load_state_dict(wrong)


def test_every_form_of_batch_gives_the_same_bags_and_gradients():
    plain = separate(widths=(3, 2, 3))
    bags, (ids, offsets), block = st.EmbeddingBagCollection(plain), jagged(), fixed(4, 3, 2)
    scales = [torch.rand(len(own), dtype=torch.float64, requires_grad=True) for own in ids]
    starts = itertools.accumulate(map(len, ids), initial=0)
    flat = torch.cat([own + start for own, start in zip([*offsets, torch.zeros(1, dtype=torch.int64)], starts)])
    named = [dict(zip(bags.names, own)) for own in (ids, offsets, scales)]
    expected = side_by_side(plain, ids, offsets, scales)
    slopes = torch.randn_like(expected)
    first, second, third, *for_scales = torch.autograd.grad(expected, [*plain.parameters(), *scales], slopes)
    for arguments in (ids, offsets, scales), named, (torch.cat(ids), flat, torch.cat(scales)):
        assert_close(result := bags(*arguments), expected)
        found = torch.autograd.grad(result, [*bags.parameters(), *scales], slopes)
        assert_close(found, (torch.cat([first, third]), second, *for_scales))
    scale = torch.rand(block.shape, dtype=torch.float64)
    assert_close(bags(block, None, scale), side_by_side(plain, block.unbind(1), [None] * 3, scale.unbind(1)))
    assert_close(bags(block.unbind(1)), side_by_side(plain, block.unbind(1)))
    assert_close(bags(block[:, :, 0].int().numpy()), side_by_side(plain, block[:, :, :1].unbind(1)))
    assert bags(block[:0]).shape == bags(ids[0][:0], flat[:1]).shape == (0, 8)


def test_minus_one_can_be_the_padding():
    plain = separate(modes=["mean"] * 3)
    bags, ids = st.EmbeddingBagCollection(plain, padding_id=-1), torch.tensor([[[2, -1], [-1, -1], [-1, 6]]])
    assert_close(bags(ids)[0], torch.cat([plain[0].weight[2], torch.zeros(3), plain[2].weight[6]]))


@pytest.mark.parametrize(
    ("rule", "is_fused", "options"),
    [
        ("Adagrad", False, {}),
        ("AdamW", True, {}),
        ("SGD", True, {"modes": ("mean", "max", "mean"), "padding_idx": 1}),
    ],
)
def test_training_ends_with_the_weights_of_pytorch(rule, is_fused, options):
    plain = nn.Sequential(separate(**options), nn.Linear(9, 1).double())
    model = nn.Sequential(st.EmbeddingBagCollection(plain[0]), copy.deepcopy(plain[1]))
    for own, optim in (plain, torch.optim), (model, st.optim):
        optimizer = getattr(optim, rule)(own.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        if own is model and is_fused:
            model[0].fuse(optimizer)
        torch.manual_seed(2)
        for _ in range(5):
            optimizer.zero_grad()
            batch = jagged(2)
            own[1](model[0](*batch) if own is model else side_by_side(plain[0], *batch)).square().mean().backward()
            assert own is plain or all((weight.grad is None) == is_fused for weight in model[0].parameters())
            optimizer.step()
            scheduler.step()
    if rule == "AdamW":  # the rows outside the batch were left behind
        assert not torch.equal(raw(model[0].stacks[0].weight).clone(), model[0].stacks[0].weight)
    assert_close(model.state_dict(), plain.state_dict())


def test_a_backward_pass_is_one_step_and_nothing_else_is():
    plain, first, second = separate(), fixed(4, 3, 2), fixed(4, 3, 2)
    bags, scale = st.EmbeddingBagCollection(plain), torch.rand(4, 3, 2, dtype=torch.float64, requires_grad=True)
    optimizer = st.optim.RowWiseAdagrad(bags.parameters(), lr=0.1, eps=0.5)
    bags.fuse(optimizer)
    (for_tables,) = torch.autograd.grad(bags(first).sum(), [*bags.parameters()])
    torch.autograd.grad(bags(first, None, scale).sum(), scale)
    assert for_tables.is_sparse and not optimizer.state
    (bags(first) * bags(second)).sum().backward()
    (side_by_side(plain, first.unbind(1)) * side_by_side(plain, second.unbind(1))).sum().backward()
    for bag, found in zip(plain, bags.state_dict().values()):
        gradient = bag.weight.grad
        assert_close(found, bag.weight - 0.1 * gradient / (gradient.square().mean(1, keepdim=True).sqrt() + 0.5))
    twin = copy.deepcopy(bags)
    for own in bags, twin:
        (own(first) * own(second)).sum().backward()
    assert_close(twin.state_dict(), bags.state_dict())
    bags.fuse(None)(first).sum().backward()
    assert_close(bags.stacks[0].weight.grad, for_tables)


def test_a_frozen_table_stays():
    plain = separate()
    plain[1].requires_grad_(False)
    bags = st.EmbeddingBagCollection(plain)
    bags.fuse(st.optim.SGD([w for w in bags.parameters() if w.requires_grad], lr=1))(fixed(4, 3, 2)).sum().backward()
    assert [torch.equal(bag.weight, found) for bag, found in zip(plain, bags.state_dict().values())] == [0, 1, 0]


def test_bad_input_is_named():
    bags, t = st.EmbeddingBagCollection(separate()), torch.tensor
    make, one = st.EmbeddingBagCollection, t([0])
    cases = [
        (IndexError, "id 5 in example 1 .* table '1', which has 5 rows", lambda: bags(t([[0, 0, 0], [8, 5, 0]]))),
        (IndexError, "id -1 in example 0 .* table '2'", lambda: bags(t([[0, 0, -1]]))),
        (IndexError, "id 9 in example 1 .* table '0'", lambda: bags(t([9, 0]), t([0, 0, 1, 1, 1, 2, 2]))),
        (ValueError, r"\(examples, 3\)", lambda: bags(t([[0, 0]]))),
        (TypeError, "integers", lambda: bags(torch.zeros(1, 3))),
        (ValueError, r"3 \* examples \+ 1", lambda: bags(t([0, 0, 0]), t([0, 1, 2]))),
        (ValueError, "from 0 to the 3 ids", lambda: bags(t([0, 0, 0]), t([0, 1, 2, 4]))),
        (ValueError, r"offsets\[2\] = 1", lambda: bags(t([0, 0, 0]), t([0, 9, 1, 3]))),
        (ValueError, "per_sample_weights has shape", lambda: bags(t([[0, 0, 0]]), None, torch.ones(3))),
        (ValueError, "2 items", lambda: bags([one, one])),
        (ValueError, "table '1': it was given no ids", lambda: bags({"0": one[None]})),
        (ValueError, "table '1': the offsets must run", lambda: bags([one] * 3, [one, one + 1, one])),
        (ValueError, "table '2' has 2 bags", lambda: bags([one] * 3, [one, one, t([0, 1])])),
        (ValueError, "mode='sum'", lambda: make([(2, 2)], "mean")(one[None], None, torch.ones(1, 1))),
        (TypeError, "torch.func", lambda: torch.func.vmap(bags)(fixed(2, 1, 3))),
        (TypeError, "on the CPU", lambda: make([(2, 2)]).to("meta")(one[None])),
        (TypeError, "sparsa.torch.optim", lambda: bags.fuse(torch.optim.SGD(bags.parameters()))),
        (ValueError, "does not have", lambda: bags.fuse(st.optim.SGD(nn.Linear(1, 1).parameters()))),
        (ValueError, "at least one table", lambda: make([])),
        (ValueError, "at least one row", lambda: make([(0, 2)])),
        (TypeError, "a pair", lambda: make([10, 20])),
        (ValueError, "64 bits", lambda: make([(2, 2)], padding_id=2**70)),
        (ValueError, "no dot", lambda: make({"a.b": (2, 2)})),
        (ValueError, "max_norm", lambda: make([nn.EmbeddingBag(2, 2, max_norm=1)])),
        (ValueError, "share their weights", lambda: make([nn.EmbeddingBag(2, 2)] * 2)),
        (MemoryError, "shard it", lambda: make([(2**50, 2)])),
    ]
    for kind, message, call in cases:
        with pytest.raises(kind, match=message) as caught:
            call()
        assert isinstance(caught.value, sa.SparsaError)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_rank_that_fetched_no_rows_pools_its_padding(mode):
    rows = torch.zeros(0, 3, requires_grad=True)
    pooled = pool(rows, torch.tensor([-1, -1]), torch.tensor([0, 2, 2]), None, -1, mode, False, blocks=2)
    pooled.sum().backward()
    assert torch.equal(pooled, torch.zeros(1, 2, 3)) and rows.grad.shape == (0, 3)
