"""A lookup with elementwise work after it, through `optimize`, beside eager PyTorch, TorchScript and Inductor."""

import argparse
import statistics
import warnings

import torch
from timing import duration, race

import sparsa.torch

ROWS, WIDTHS, SHAPES = 10_000, (16, 128, 512), ((16,), (128,), (256, 256))


class Chain(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(ROWS, width)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(ids)
        x = x + x
        return x * x


def measure(width: int, shape: tuple[int, ...], rounds: int) -> float:
    model, ids = Chain(width).eval(), torch.randint(ROWS, shape)
    torch.compiler.reset()
    forms = {
        "sparsa": sparsa.torch.optimize(model, ids),
        "eager": model,
        "TorchScript": torch.jit.optimize_for_inference(torch.jit.script(model)),
        "Inductor": torch.compile(model, dynamic=False),
    }
    for form in forms.values():
        for _ in range(3):  # TorchScript profiles its first calls
            torch.testing.assert_close(form(ids), model(ids))
    times = race(*(lambda form=form: form(ids) for form in forms.values()), rounds=rounds)
    gain = min(times[1:]) / times[0]
    figures = ", ".join(f"{name} {duration(seconds)}" for name, seconds in zip(forms, times))
    print(f"width {width}, {' x '.join(map(str, shape))} ids: {figures}: {gain:.2f}x", flush=True)
    return gain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch")
    torch.manual_seed(0)
    with torch.no_grad():
        gains = [measure(width, shape, options.rounds) for width in WIDTHS for shape in SHAPES]
    print(f"mean {statistics.mean(gains):.2f}x, geometric mean {statistics.geometric_mean(gains):.2f}x")


if __name__ == "__main__":
    main()
