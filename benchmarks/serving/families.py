"""Compares the hybrid families' prefill and decode speed with that of transformers.

    python -m benchmarks.serving.families [FAMILY ...] [--tokens 2048] [--rounds 3]

The checkpoints are random, with about 150 M parameters. Daybreak runs in w8a8 with disaggregated prefill and
decode, and transformers in float32 on its plain torch paths. The two take turns on the same random prompts,
after one warm-up. Decode is timed over 32 tokens after the prompt, and figures are medians over the rounds.
"""

import argparse
import random
import statistics
import tempfile
import time

import torch
import transformers

from benchmarks.servers import Timing, timed
from testkit.checkpoints import write_checkpoint
from testkit.mesh.processes import Mesh

NEW_TOKENS = 33


@torch.inference_mode()
def timed_in_transformers(network: transformers.PreTrainedModel, prompt: list[int]) -> Timing:
    start, times = time.perf_counter(), []

    def record_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter() - start)
        return scores

    network.generate(
        torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False, logits_processor=[record_time]
    )
    return Timing(times[0], times[-1], len(times), "")


def compare(family: str, tokens: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        folder = write_checkpoint(family, f"{root}/model", size="small")
        kind = (
            transformers.AutoModelForImageTextToText
            if family == "glm5_next"
            else transformers.AutoModelForCausalLM
        )
        network = kind.from_pretrained(folder, dtype=torch.float32)
        network.generation_config.eos_token_id = None
        with Mesh(folder, "--cache-dir", f"{root}/cache", echo=False) as mesh:
            prompts = [random.choices(range(256), k=length) for length in (64, *[tokens] * rounds)]
            _warm_up, *pairs = [
                (
                    timed(mesh.http, prompt=prompt, max_tokens=NEW_TOKENS, ignore_eos=True),
                    timed_in_transformers(network, prompt),
                )
                for prompt in prompts
            ]
    for name, rate in (("prefill", lambda t: tokens / t.first_token), ("decode", lambda t: t.decode_rate)):
        ours, theirs = (statistics.median(map(rate, side)) for side in zip(*pairs, strict=True))
        ratio = statistics.median(rate(a) / rate(b) for a, b in pairs)
        print(
            f"{family:13} {name:8} ours {ours:7.1f}   transformers {theirs:7.1f}   ratio {ratio:.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=["kimi_linear", "deepseek_v32", "glm5_next"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for family in args.families:
        compare(family, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
