"""DistilBERT pruned to 90%, through `optimize`, beside PyTorch and ONNX Runtime.

Needs transformers, onnx and onnxruntime, and downloads the model.
"""

import argparse
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from timing import duration, race
from torch.nn.utils import prune
from transformers import AutoModel

import sparsa.torch

TOKENS = 128


class Encoder(torch.nn.Module):
    def __init__(self, pruned: float) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
        for layer in self.modules():
            if pruned and isinstance(layer, torch.nn.Linear):
                sizes = layer.weight.detach().abs()
                least = sizes.flatten().kthvalue(int(sizes.numel() * pruned)).values
                prune.custom_from_mask(layer, "weight", sizes > least)
                prune.remove(layer, "weight")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids).last_hidden_state


def onnx_forms(model: Encoder, ids: torch.Tensor, folder: Path) -> dict[str, Callable[[], torch.Tensor]]:
    paths = {"float32": folder / "float32.onnx", "int8": folder / "int8.onnx"}
    if not paths["int8"].exists():
        torch.onnx.export(model, (ids,), paths["float32"], input_names=["ids"], dynamo=False)
        # Without VNNI its sums of 8-bit weights saturate, and the outputs are then noise. Seven bits cost the same.
        quantize_dynamic(paths["float32"], paths["int8"], ["MatMul"], per_channel=True, reduce_range=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    sessions = {f"ONNX Runtime {name}": onnxruntime.InferenceSession(path, options) for name, path in paths.items()}
    return {name: lambda s=s: torch.from_numpy(s.run(None, {"ids": ids.numpy()})[0]) for name, s in sessions.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pruned", type=float, default=0.9, help="the share of weights that become zero")
    parser.add_argument("--seconds", type=float, default=12, help="for each tuning; 0 uses the earlier ones")
    parser.add_argument("--folder", type=Path, help="keeps the ONNX models between runs that prune alike")
    parser.add_argument("--report", action="store_true", help="prints what was done to each layer")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    model, ids = Encoder(options.pruned).eval(), torch.randint(1000, 30000, (1, TOKENS))
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        forms = {"PyTorch": lambda: model(ids)}
        for name, quantize in ("sparsa float32", None), ("sparsa int8", "int8"):
            fast = sparsa.torch.optimize(model, ids, quantize, seconds=options.seconds)
            forms[name] = lambda fast=fast: fast(ids)
            if options.report:
                print(sparsa.torch.report(fast))
        expected = model(ids)
        torch.testing.assert_close(forms["sparsa float32"](), expected, rtol=1e-4, atol=1e-4)
        forms |= onnx_forms(model, ids, options.folder or Path(scratch))
        times = race(*forms.values(), rounds=9)
        for (name, form), seconds in zip(forms.items(), times):
            error = (form() - expected).norm() / expected.norm()
            print(f"{name:22} {duration(seconds):>9}  {times[0] / seconds:.2f}x  relative error {error:.1e}")


if __name__ == "__main__":
    main()
