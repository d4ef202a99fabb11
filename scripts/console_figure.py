"""Regenerates docs/figures/console.png, from a real mesh in two zones that has just lost a worker.

    python -m scripts.console_figure

It needs Chromium, and uses the Inter typeface if that is installed.
"""

import contextlib
import io
import itertools
import os
import random
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from playwright.sync_api import expect

import daybreak
from daybreak_cli.launcher.private_redis import PrivateRedis
from daybreak_core.chat.messages import Json
from daybreak_core.mesh.addresses import spare_port
from scripts.demo import draw_image
from testkit.browser import Console, chromium
from testkit.mesh.processes import SMOLVLM, Server, eventually

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "console.png"
CLIENTS, TRAFFIC_SECONDS = 3, 65
MIXED_COLOURS = 176
PREAMBLE = "You are a guide at a mountain observatory. Visitors come before dawn, and ask about the sky. " * 6
TOPICS = ("the sunrise", "Venus", "the Moon", "clouds", "telescopes", "comets", "the tides", "rainbows")


@contextlib.contextmanager
def edge_and_cloud(port: int, grpc_port: int) -> Iterator[None]:
    worker = (SMOLVLM, "--threads", 1)
    services = (
        ("edge", "gateway", SMOLVLM, "--route", "split", "--port", port, "--grpc-port", grpc_port),
        *[("edge", "decode", *worker, "--max-num-seqs", 4)] * 2,
        ("cloud", "vision", *worker),
        ("cloud", "prefill", *worker, "--max-num-seqs", 4),
        ("cloud", "kvstore"),
    )
    with PrivateRedis() as redis, contextlib.ExitStack() as stack:
        shared = ("--redis", redis.url, "--insecure")  # Both zones are on loopback, so they need no TLS.
        servers = [
            stack.enter_context(Server(*shared, "--zone", zone, "--role", *rest, echo=False))
            for zone, *rest in services
        ]
        for server in servers:
            server.wait_for("is ready")
        yield


def send_traffic(address: str, seed: int, enough: threading.Event) -> None:
    rng = random.Random(seed)
    with daybreak.Client(address) as client:
        for turn in itertools.takewhile(lambda _: not enough.is_set(), itertools.count()):
            topics = ", then ".join(rng.choices(TOPICS, k=rng.randint(4, 30)))
            images = []
            if turn % 10 == 3 * seed:
                Image.new("RGB", (64, 64), tuple(rng.randbytes(3))).save(file := io.BytesIO(), "PNG")
                images = [daybreak.Image(file.getvalue(), "low")]
            length = rng.randint(70, 180)
            client.chat(f"{PREAMBLE}Explain {topics}.", images=images, max_tokens=length, ignore_eos=True)


def chat(console: Console) -> None:
    console("#files").set_input_files({"name": "house.png", "mimeType": "image/png", "buffer": draw_image()})
    console.page.get_by_label("Low detail").check()
    for question in ("What is in this picture?", "What is the weather like?", "What colour is the grass?"):
        console.chat(question)
    console("#prompt").blur()


def lose_a_worker(url: str, console: Console) -> None:
    def in_mid_reply() -> list[Json]:
        state = httpx.get(f"{url}/admin/console", trust_env=False).json()
        steps = (request["steps"][-1] for request in state["requests"] if request["outcome"] == "running")
        names = [s["worker"] for s in steps if s["kind"] == "decode" and 0.3 < s["seconds"] - s["wait"] < 1]
        return [service for service in state["services"] if service["id"] in names]

    victim = eventually(in_mid_reply)[0]
    os.kill(victim["pid"], signal.SIGKILL)
    expect(console.dial(victim["id"])).to_have_count(0)
    expect(console('.flow[data-busy][data-id*="> decode"]').first).to_be_attached()


def with_palette(shot: Image.Image) -> Image.Image:
    """Reduce a screenshot to 256 colours.

    The commonest colours stay exact. The others are clustered with weights of the square root of their area,
    which favours small marks.
    """
    pixels = np.asarray(shot).reshape(-1, 3)
    colours, places, areas = np.unique(pixels, axis=0, return_inverse=True, return_counts=True)
    weights = np.sqrt(areas).astype(int)
    sample = Image.fromarray(colours.repeat(weights, axis=0)[None]).quantize(MIXED_COLOURS, kmeans=100)
    indices = np.asarray(sample)[0, weights.cumsum() - 1]
    commonest = areas.argsort()[MIXED_COLOURS - 256 :]
    indices[commonest] = range(MIXED_COLOURS, 256)
    figure = Image.fromarray(indices[places].reshape(shot.height, shot.width))
    figure.putpalette([*(sample.getpalette() or ()), *colours[commonest].tobytes()])
    return figure


def main() -> None:
    enough = threading.Event()
    view = {"viewport": {"width": 1440, "height": 1010}, "color_scheme": "dark", "device_scale_factor": 1.5}
    port, grpc_port = (spare_port("127.0.0.1", "--port") for _ in range(2))
    url, address = f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
    with edge_and_cloud(port, grpc_port), chromium() as browser, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(send_traffic, address, seed, enough) for seed in range(CLIENTS)]
        try:
            time.sleep(TRAFFIC_SECONDS)
            with Console(browser, url, **view) as console:
                chat(console)
                lose_a_worker(url, console)
                shot = Image.open(io.BytesIO(console.page.screenshot())).convert("RGB")
        finally:
            enough.set()
        for client in clients:
            client.result()
    with_palette(shot).save(FIGURE, optimize=True)
    print(f"{FIGURE}: {FIGURE.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
