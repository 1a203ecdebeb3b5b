"""Dense optimizers to compare with: PyTorch's where it has one, and otherwise the paper's formulas in NumPy."""

import numpy as np
import pytest

import sparsa as sa


class Torch:
    def __init__(self, name, arrays, **options):
        self.torch = torch = pytest.importorskip("torch")
        self.tensors = [torch.tensor(array) for array in arrays]
        self.optimizer = getattr(torch.optim, name)(self.tensors, **options)
        self.weights = [tensor.numpy() for tensor in self.tensors]

    def step(self, gradients, lr):
        self.optimizer.param_groups[0]["lr"] = lr
        for tensor, gradient in zip(self.tensors, gradients):
            tensor.grad = self.torch.tensor(gradient, dtype=tensor.dtype)
        self.optimizer.step()


class RowWiseAdagrad:
    def __init__(self, arrays, lr, initial_accumulator_value=0):
        self.weights = [array.copy() for array in arrays]
        self.sums = [np.full(len(array), float(initial_accumulator_value)) for array in arrays]

    def step(self, gradients, lr):
        for weight, total, gradient in zip(self.weights, self.sums, gradients):
            total += (gradient.reshape(len(total), -1) ** 2).mean(axis=1)
            weight -= lr * (gradient.T / (np.sqrt(total) + 1e-10)).T


class FTRL:
    def __init__(self, arrays, lr, beta=1, l1=0, l2=0):
        self.weights, self.options = [array.copy() for array in arrays], (beta, l1, l2)
        self.z, self.n = ([np.zeros_like(array) for array in arrays] for _ in range(2))

    def step(self, gradients, lr):
        beta, l1, l2 = self.options
        for weight, z, n, gradient in zip(self.weights, self.z, self.n, gradients):
            z += gradient - (np.sqrt(n + gradient**2) - np.sqrt(n)) / lr * weight
            n += gradient**2
            weight[...] = np.where(abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / lr + l2))


def reference(name, arrays, **options):
    own = {"RowWiseAdagrad": RowWiseAdagrad, "FTRL": FTRL}
    return own[name](arrays, **options) if name in own else Torch(name, arrays, **options)


def row_sparse(dense, rows):
    """The given rows of a dense gradient, stored even where they are zero."""
    mask = np.zeros(dense.shape)
    mask[rows] = 1
    return sa.asarray(mask, "row_sparse").with_values(dense[np.unique(rows)].reshape(-1))


def resting_batches(rng, steps, rows):
    """A few rows a step, of which the later ones rest for hundreds of steps, and the last for ever."""
    chances = 0.75 ** np.arange(rows - 1)
    return [rng.choice(rows - 1, 3, p=chances / chances.sum()) for _ in range(steps)]
