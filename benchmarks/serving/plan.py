"""Compares the predictions of `daybreak plan` for this machine with `daybreak serve --prefill 0`.

    python -m benchmarks.serving.plan [MODEL ...] [--quantization w8a8] [--rounds 3] [--image]

Speed is measured through REST: for one client with 512 tokens in and 64 out, and for a full batch of short
prompts. A shared machine's speed drifts, so each round measures a new hardware profile. The round with the
median error is shown, with the range of all rounds' errors. An image's time to first token is measured once.

The worker's memory is its resident size after those rounds, with a full KV pool of 128 MiB and its weights
from the cache. The exit status is 1 if a speed is off by over 30%, or a size by over 5%.
"""

import argparse
import base64
import io
import json
import random
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
from PIL import Image

from benchmarks.servers import Timing, timed
from daybreak_cli.tools.plan.microbenchmark import measure
from daybreak_cli.tools.plan.plan import make_plan
from daybreak_cli.tools.plan.traffic import Traffic
from daybreak_cli.tools.plan.workers import CapacityPlanner
from daybreak_core.architectures.registry import open_model
from daybreak_core.settings import Settings
from testkit.mesh.processes import GRANITE, SMOLLM, SMOLVLM, Mesh, daybreak

PROMPT, REPLY, SHORT_PROMPT, SHORT_REPLY, POOL = 512, 64, 4, 28, 128 << 20
IMAGE_TRAFFIC = Traffic(input_len=64, output_len=1, images=1)  # The 64 text tokens are the chat's markup.
MEMORY_TOLERANCE, SPEED_TOLERANCE = 0.05, 0.3


class Row(NamedTuple):
    name: str
    predicted: float
    measured: float
    tolerance: float = SPEED_TOLERANCE
    span: str = ""  # The range of all rounds' errors.

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def ask(mesh: Mesh, tokens: int, reply: int) -> Timing:
    return timed(
        mesh.http, prompt=random.choices(range(100, 1000), k=tokens), max_tokens=reply, ignore_eos=True
    )


def compare(settings: Settings, rounds: int, with_image: bool) -> Iterator[Row]:
    flags = settings.model, "--quantization", settings.quantization, "--kv-cache-memory-bytes", POOL
    # Pack the weights first, since a plan does not count the memory that packing takes.
    daybreak("serve", *flags, "--prepare-only").check_returncode()
    (result := daybreak("plan", *flags, "--json")).check_returncode()
    predicted = json.loads(result.stdout)
    memory, weights = predicted["alone"]["memory"], predicted["footprint"]["weight_bytes"]
    with Mesh(*flags, "--prefill", 0, echo=False) as mesh:
        for _ in range(max(1, memory["tokens"] // PROMPT + 1 - rounds)):
            ask(mesh, PROMPT, 2)
        for rows in zip(*(list(speeds(mesh, settings)) for _ in range(rounds)), strict=True):
            ranked = sorted(rows, key=lambda row: row.error)
            yield ranked[rounds // 2]._replace(span=f"  {ranked[0].error:+.0%} to {ranked[-1].error:+.0%}")

        (worker,) = (psutil.Process(each["pid"]) for each in mesh.services("decode"))
        yield size("weights", memory["weights"], mapped_weights(worker))
        yield size("whole worker", memory["total"], worker.memory_info().rss)
        for service in mesh.services("vision"):
            encoder_bytes = mapped_weights(psutil.Process(service["pid"]))
            yield size("vision encoder's weights", weights[settings.quantization]["vision"], encoder_bytes)
            if with_image:
                yield first_token_of_image(mesh, settings)


def size(name: str, predicted: int, measured: int) -> Row:
    return Row(f"{name}, MB", predicted / 1e6, measured / 1e6, MEMORY_TOLERANCE)


def mapped_weights(process: psutil.Process) -> int:
    return sum(area.size for area in process.memory_maps() if area.path.endswith(".pack"))


def speeds(mesh: Mesh, settings: Settings) -> Iterator[Row]:
    model, hardware, batch = open_model(settings), measure(None), settings.batch_limits.max_num_seqs
    timing = ask(mesh, PROMPT, REPLY)
    # All the prompts fit in one step, so nearly every later step decodes the full batch.
    with ThreadPoolExecutor(batch) as clients:
        together = list(clients.map(lambda _: ask(mesh, SHORT_PROMPT, SHORT_REPLY), range(batch)))

    phases = make_plan(settings, model, hardware, Traffic(PROMPT, REPLY)).alone.phases
    yield Row("prefill, tokens per second", phases["prefill"].tokens_per_second, PROMPT / timing.first_token)
    yield Row("decode, tokens per second", phases["decode"].tokens_per_second, timing.decode_rate)
    step = next(CapacityPlanner(settings, model, hardware).workers(1)).decode(
        batch, SHORT_PROMPT + SHORT_REPLY / 2
    )
    rate = batch * statistics.median(each.decode_rate for each in together)
    yield Row(f"decode of {batch} at once, tokens per second", batch / step.seconds, rate)


def first_token_of_image(mesh: Mesh, settings: Settings) -> Row:
    Image.effect_noise(IMAGE_TRAFFIC.image_size, 64).save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    phases = make_plan(settings, open_model(settings), measure(None), IMAGE_TRAFFIC).alone.phases
    measured = timed(mesh.http, messages=[message], max_tokens=1).total
    return Row("an image's first token, s", phases["vision"].seconds + phases["prefill"].seconds, measured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=[GRANITE, SMOLLM, SMOLVLM])
    parser.add_argument("--quantization", default="w8a8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--image", action="store_true", help="Also time an image, if the model takes them.")
    args = parser.parse_args()
    misses = 0
    for model in args.models:
        print(f"{model:52}{'predicted':>10}{'measured':>10}{'error':>8}  all rounds")
        for row in compare(Settings(model=model, quantization=args.quantization), args.rounds, args.image):
            misses += (is_miss := abs(row.error) > row.tolerance)
            figures = f"{row.predicted:10.1f}{row.measured:10.1f}{row.error:+8.1%}{row.span}"
            print(f"  {row.name:50}{figures}{'  OUTSIDE' * is_miss}", flush=True)
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
