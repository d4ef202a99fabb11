"""Implements `make run`: starts the mesh, streams one reply through its services, and keeps serving.

The arguments are those of `daybreak serve`.
"""

import argparse
import io
import os
import re
import signal
import subprocess
import sys

from PIL import Image, ImageDraw

import daybreak
from daybreak_cli.http import fetch_status, resolve_api_key
from daybreak_cli.launcher.configuration import resolve
from daybreak_core.errors import SetupError

READY = re.compile(r"Daybreak is ready.*\n +REST +(\S+)\n +gRPC +(\S+)\n.*\n")


def draw_image() -> bytes:
    image = Image.new("RGB", (512, 512), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.circle((420, 90), 55, "gold")
    draw.rectangle((0, 380, 512, 512), "forestgreen")
    draw.rectangle((110, 250, 330, 420), "firebrick")
    draw.polygon([(85, 250), (220, 130), (355, 250)], "saddlebrown")
    draw.rectangle((195, 330, 245, 420), "saddlebrown")
    for left in (130, 265):
        draw.rectangle((left, 280, left + 45, 325), "white", "black", 3)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def api_key(arguments: list[str]) -> str | None:
    """Return the server's API key, whether it came from a flag, a config file or the environment."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--api-key", "--config"):
        parser.add_argument(flag)
    known, _ = parser.parse_known_args(arguments)
    return resolve({"api_key": known.api_key}, known.config, os.environ).api_key


def ask(url: str, grpc_address: str, key: str | None) -> None:
    if any(service["role"] == "vision" for service in fetch_status(url, key)["services"]):
        print("\nThe picture: a red house on green grass, under a blue sky with the sun.")
        question, images = "Describe this picture in one sentence.", [daybreak.Image(draw_image(), "low")]
    else:
        question, images = "In one sentence, why is the sky red at daybreak?", []
    print(f"\n> {question}\n", flush=True)
    with daybreak.Client(grpc_address, api_key=key) as client:
        for delta in client.chat_stream(question, images=images, max_tokens=80, temperature=0):
            print(delta.text, end="", flush=True)
    print("\n")


def main() -> int:
    command = [sys.executable, "-P", "-m", "daybreak_cli", "serve", *sys.argv[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.terminate())
        held = ""  # The addresses are shown last, where they are easy to find.
        for line in server.stdout:
            held += line
            if ready := READY.search(held):
                try:
                    ask(ready[1], ready[2], resolve_api_key(ready[1], api_key(sys.argv[1:])))
                except (daybreak.DaybreakError, SetupError) as error:
                    print(f"\nThe sample request failed: {error}\n", file=sys.stderr)
            if ready or not held.startswith("Daybreak is ready"):
                print(held, end="", flush=True)
                held = ""
    return server.returncode


if __name__ == "__main__":
    sys.exit(main())
