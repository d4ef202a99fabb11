"""Compares the time to first token for one 512 x 512 image with transformers and other servers.

    python -m benchmarks.serving.vision [PEER_URL ...] [--model MODEL] [--rounds 3]

Daybreak runs in its default w8a8, transformers in float32, and each peer is an OpenAI-compatible server. Each
round has a new image, which the model's image processor enlarges and cuts into tiles. Figures are medians
over the rounds.
"""

import argparse
import statistics
import time
from functools import partial

import httpx
import torch
import transformers
from PIL import Image

from benchmarks.servers import timed
from daybreak_cli.tools.sample_images import chat_about, draw_colours
from testkit.mesh.processes import SMOLVLM, Mesh

QUESTION = "Describe this picture."


def ask_server(http: httpx.Client, image: Image.Image) -> float:
    return timed(http, messages=chat_about(image, QUESTION, "auto"), max_tokens=1).total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", nargs="*", metavar="PEER_URL")
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    network = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    text = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}],
        add_generation_prompt=True,
    )

    def ask_transformers(image: Image.Image) -> float:
        start = time.perf_counter()
        network.generate(**processor(text=text, images=[image], return_tensors="pt"), max_new_tokens=1)
        return time.perf_counter() - start

    with Mesh(args.model, echo=False) as mesh:
        runners = {"daybreak": partial(ask_server, mesh.http), "transformers": ask_transformers}
        runners |= {
            url: partial(ask_server, httpx.Client(base_url=url, trust_env=False)) for url in args.peers
        }
        rounds = []
        for _ in range(args.rounds):
            image = draw_colours(time.time_ns(), (512, 512))  # New, so that no peer has it cached.
            rounds.append({name: ask(image) for name, ask in runners.items()})
    for name in runners:
        seconds = statistics.median(each[name] for each in rounds)
        share = statistics.median(each["daybreak"] / each[name] for each in rounds)
        print(f"{name:24} {seconds:6.2f} s   Daybreak takes {share:.0%} of it")


if __name__ == "__main__":
    main()
