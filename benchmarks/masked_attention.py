"""Both passes of batched attention under an exact mask, beside PyTorch's masked `scaled_dot_product_attention`."""

import torch
from timing import compare

import sparsa as sa

LENGTH = 4096
MASKS = {
    "window and global tokens": lambda i, j: ((i - j).abs() <= 128) | (i < 16) | (j < 16),
    "causal documents": lambda i, j: (j <= i) & (i // 500 == j // 500),
}


@sa.jit
def attention(mask, q, k, v):
    scores = sa.einsum("ij,bhid,bhjd->bhij", mask, q, k) * 0.125
    return sa.einsum("bhij,bhjd->bhid", sa.softmax(scores, axis=3), v)


def measure(name: str, kept: torch.Tensor) -> None:
    mask, cotangent = sa.from_coo(kept.nonzero().T, shape=kept.shape), torch.randn(2, 8, LENGTH, 64)
    qkv = [torch.randn_like(cotangent, requires_grad=True) for _ in range(3)]

    def ours() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(attention(mask, *qkv), qkv, cotangent)

    def theirs() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(*qkv, kept), qkv, cotangent)

    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-3)
    compare(name, rounds=3, sparsa=ours, PyTorch=theirs)


if __name__ == "__main__":
    torch.manual_seed(0)
    places = torch.arange(LENGTH)
    for label, keeps in MASKS.items():
        measure(label, keeps(places[:, None], places))
