"""Text generation by a pruned DistilGPT-2, through `optimize`, beside PyTorch.

Needs transformers, and downloads the model. Its head is pruned too, and so is the table of words that is tied to it.
"""

import argparse
import time

import torch
from timing import duration, race
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import sparsa.torch

PROMPT, TOKENS = 16, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pruned", type=float, default=0.9, help="the share of weights that become zero")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval().requires_grad_(False)
    for layer in model.modules() if options.pruned else ():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            sizes = layer.weight.abs()
            layer.weight.data = layer.weight * (sizes > sizes.flatten()[::37].quantile(options.pruned))
    prompt, start = torch.randint(1000, 20_000, (1, PROMPT)), time.perf_counter()
    fast = sparsa.torch.optimize(model, prompt)
    print(f"optimize took {time.perf_counter() - start:.0f} s: {sparsa.torch.report(fast)[0].reason}")

    def generate(form: torch.nn.Module) -> torch.Tensor:
        mask, lengths = torch.ones_like(prompt), {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        return form.generate(prompt, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)

    assert torch.equal(generate(fast), generate(model))
    ours, theirs = race(lambda: generate(fast), lambda: generate(model), rounds=3)
    print(f"each token: sparsa {duration(ours / TOKENS)}, PyTorch {duration(theirs / TOKENS)}, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
