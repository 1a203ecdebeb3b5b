"""DistilBERT, pruned to 90% and exported: the file's size, a new process's first answer, and first requests.

Needs transformers, and downloads the model. The requests run in a process with an empty cache and no PyTorch.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

TOKENS, LONGEST = 128, 384


def export(folder: Path, quantize: str | None) -> None:
    """Leaves the file there, and PyTorch's answer for the first request."""
    import numpy as np
    import torch
    from transformers import AutoModel

    import sparsa.torch

    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased").eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            sizes = layer.weight.abs()
            layer.weight *= sizes > sizes.flatten().kthvalue(sizes.numel() * 9 // 10).values
    ids = torch.arange(1000, 1000 + TOKENS)[None]
    example, start = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, time.perf_counter()
    sparsa.torch.export(model, example, folder / "model.sparsa", quantize)
    size, dense = (folder / "model.sparsa").stat().st_size, sum(weight.nbytes for weight in model.parameters())
    print(f"export {time.perf_counter() - start:.0f} s")
    print(f"file {size / 1e6:.1f} MB, {size / dense:.1%} of the dense model's {dense / 1e6:.1f} MB", flush=True)
    np.save(folder / "expected.npy", model(**example).last_hidden_state.numpy())


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def serve(folder: Path, step: int) -> None:
    start = time.perf_counter()
    import numpy as np

    import sparsa as sa

    def request(tokens: int) -> Callable[[], np.ndarray]:
        ids = np.arange(1000, 1000 + tokens)[None]
        return lambda: model(input_ids=ids, attention_mask=np.ones_like(ids)).last_hidden_state

    imported = time.perf_counter()
    model = sa.load(folder / "model.sparsa", trusted=True)
    loaded = time.perf_counter()
    answer = request(TOKENS)()
    end = time.perf_counter()
    print(f"first answer {end - start:.2f} s: import {imported - start:.2f}, load {loaded - imported:.2f}")

    times, lengths = {}, [length for length in range(1, LONGEST + 1, step) if length != TOKENS]
    for length in TOKENS, *random.Random(0).sample(lengths, len(lengths)):
        first = end - loaded if length == TOKENS else seconds(request(length))
        times[length] = first, statistics.median(seconds(request(length)) for _ in range(3))
    ratios = {length: first / warm for length, (first, warm) in times.items()}
    worst, expected = max(ratios, key=ratios.__getitem__), np.load(folder / "expected.npy")
    print(f"first request over warm, at {len(ratios)} lengths: {ratios[TOKENS]:.2f}x for the very first")
    print(f"    median {statistics.median(ratios.values()):.2f}x, worst {ratios[worst]:.2f}x at {worst} tokens")
    print(f"warm {times[1][1] * 1e3:.1f} ms at 1 token, {times[TOKENS][1] * 1e3:.1f} ms at {TOKENS}")
    print(f"relative error {np.linalg.norm(answer - expected) / np.linalg.norm(expected):.1e}")
    assert sa.stats()["compiles"] == 0 and "torch" not in sys.modules


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--step", type=int, default=1, help="between the lengths that are tried")
    parser.add_argument("--folder", type=Path, help="keeps the file between runs")
    parser.add_argument("--only", choices=["export", "serve"], help="one half, in this process")
    options = parser.parse_args()
    if options.only == "serve":
        return serve(options.folder, options.step)
    with tempfile.TemporaryDirectory() as scratch:
        if not ((folder := options.folder or Path(scratch)) / "expected.npy").exists() or options.only:
            export(folder, options.quantize)
        if not options.only:
            command = [sys.executable, __file__, "--only=serve", f"--folder={folder}", f"--step={options.step}"]
            subprocess.run(command, env=os.environ | {"SPARSA_CACHE_DIR": f"{scratch}/cache"}, check=True)


if __name__ == "__main__":
    main()
