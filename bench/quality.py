"""How far each scheme's next-token distributions are from the float model's.

    python -m bench.quality MODEL TEXT_FILE [--schemes w8a8,w4a16,w4a8] [--windows 8]

The text is cut from its start into windows of 512 tokens, and the second half of each is scored.
The float model is transformers in float32. Daybreak runs as served: quantized head, 16-bit KV.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.runner import load_runner
from engine.step import Chunk, SamplingParams
from families.registry import open_model
from mesh.settings import Settings

WINDOW, FIRST_SCORED = 512, 256


def float_logprobs(model: str, windows: torch.Tensor) -> torch.Tensor:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        return torch.cat([network(w[None]).logits[0, FIRST_SCORED:-1].log_softmax(-1) for w in windows])


def served_logprobs(settings: Settings, windows: torch.Tensor) -> torch.Tensor:
    runner = load_runner(settings, open_model(settings))
    pages, rows = np.arange(WINDOW // runner.page_tokens, dtype=np.int32), []
    for window in windows.int().numpy():
        chunk = Chunk(window, WINDOW, 0, WINDOW, pages, None, SamplingParams(0), sample=False, score=True)
        rows += [torch.tensor(row) for row in runner.logits([chunk])][FIRST_SCORED:]
    return torch.stack(rows).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--schemes", default="w8a8,w4a16,w4a8")
    parser.add_argument("--windows", type=int, default=8)
    args = parser.parse_args()
    text = args.text.read_text()[: 16 * WINDOW * args.windows]
    ids = AutoTokenizer.from_pretrained(args.model)(text, add_special_tokens=False).input_ids
    windows = torch.tensor(ids[: WINDOW * args.windows]).view(args.windows, WINDOW)
    targets = windows[:, FIRST_SCORED + 1 :].reshape(-1, 1)
    exact = float_logprobs(args.model, windows)

    def report(name: str, logprobs: torch.Tensor) -> None:
        perplexity = (-logprobs.gather(1, targets).mean()).exp()
        divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
        print(f"{name:6} perplexity {perplexity:6.3f}   divergence {divergence:.4f}", flush=True)

    report("float", exact)
    for scheme in args.schemes.split(","):
        report(scheme, served_logprobs(Settings(model=args.model, quantization=scheme), windows))


if __name__ == "__main__":
    main()
