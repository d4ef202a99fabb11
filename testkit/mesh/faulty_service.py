"""Runs a real service whose model pauses at a chosen stage, so that a test can inject a fault there.

    python -m testkit.mesh.faulty_service ROLE real|toy STEP_SECONDS FOLDER < settings

The first service to reach a stage renames FOLDER/STAGE to FOLDER/tripped-PID, and waits until that is gone. A
worker that starts while FOLDER/broken says "crash" or "raise" does that in every step.
"""

import ctypes
import importlib
import os
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

from daybreak_cli.launcher import service as process
from daybreak_core.architectures.registry import load_image_processor, open_model
from daybreak_core.settings.serialization import decode_settings
from daybreak_core.telemetry.logs import configure_logging
from daybreak_engine.scheduler.step_builder import StepBuilder
from daybreak_engine.worker.serving import load_model
from testkit.toy_runner import ToyRunner
from vision_svc import service as vision

REPLY_TOKENS_BEFORE_A_FAULT = 20
# A worker dies when it computes a prompt that begins with these.
POISON = [1, 3, 3, 7]
# With LATE_POISON, a worker dies in each decode step from the tenth output token on, though it can recompute
# those tokens as a prefill. With HANGING_POISON, it hangs.
LATE_POISON, HANGING_POISON = [1, 3, 3, 6], [1, 3, 3, 5]
HOLD_THE_GIL = "hold the GIL"


class ToyEncoder:
    """Stands in for a vision encoder. A tile's embeddings are filled with its brightness."""

    fingerprint, device, backend, fallbacks, peak_device_bytes = b"toy", "cpu", "toy", (), None

    def __init__(self, shape):
        self._shape = shape

    def encode(self, tiles):
        yield [np.full(self._shape, int(100 + 100 * tile.mean()), np.float32) for tile in tiles]


def pass_stage(folder, stage):
    """Pause here if the test has armed `stage`, until the test removes this process's `tripped` file."""
    tripped = folder / f"tripped-{os.getpid()}"
    try:
        how = (folder / stage).read_text()
        (folder / stage).rename(tripped)
    except FileNotFoundError:
        return
    if how == HOLD_THE_GIL:
        ctypes.PyDLL(None).pause()
    while tripped.exists():
        time.sleep(0.001)


def load_vision_model(is_toy, folder, settings):
    if is_toy:
        model = open_model(settings)
        layout = load_image_processor(model)
        encoder = ToyEncoder((layout.tokens_per_tile, model.architecture.hidden_size))
    else:
        model, layout, encoder = vision.load_vision_model(settings)
    encode = encoder.encode

    def watched_encode(pixels):
        pass_stage(folder, "encode")
        return encode(pixels)

    encoder.encode = watched_encode
    return model, layout, encoder


def load_runner(role, is_toy, step_seconds, folder, settings):
    if is_toy:
        model, runner = open_model(settings), ToyRunner(pool_tokens=1 << 16, num_slots=64)
    else:
        model, runner = load_model(settings)
    start, read = runner.start, runner.kv.read

    fault = (folder / "broken").read_text() if (folder / "broken").exists() else ""

    build, positions = StepBuilder.build, {}

    def watched_build(builder, schedule, freed_rows):
        """Note where each request of the step starts. The runner itself is not told of earlier tokens."""
        positions.clear()
        positions.update({r: r.next_position for r in (*schedule.decoding, *schedule.prefilling)})
        return build(builder, schedule, freed_rows)

    def watched_start(step):
        if fault == "crash":
            os._exit(1)
        if fault == "raise":
            raise RuntimeError("an illegal memory access")
        for request, position in positions.items():
            head = request.tokens[: len(POISON)].tolist()
            if head == POISON or (head == LATE_POISON and position >= request.prompt_length + 10):
                os._exit(1)
            if head == HANGING_POISON:
                threading.Event().wait()
        if any(0 < position < request.prompt_length for request, position in positions.items()):
            pass_stage(folder, "prefill")
        if any(
            at >= request.prompt_length + REPLY_TOKENS_BEFORE_A_FAULT for request, at in positions.items()
        ):
            pass_stage(folder, "decode")
        time.sleep(step_seconds)
        return start(step)

    def watched_read(places):
        if role == "prefill":
            pass_stage(folder, "kv-transfer")
        return read(places)

    StepBuilder.build = watched_build
    runner.start, runner.kv.read = watched_start, watched_read
    return model, runner


def main():
    role, is_toy, step_seconds, folder = (
        sys.argv[1],
        sys.argv[2] == "toy",
        float(sys.argv[3]),
        Path(sys.argv[4]),
    )
    settings = decode_settings(sys.stdin.buffer.readline())
    threading.Thread(target=process._stop_with_launcher, daemon=True).start()
    configure_logging(role, settings.log_format)
    package = importlib.import_module(f"{process.PACKAGES[role]}.service")
    if role == "vision":
        package.serve = partial(package.serve, load=partial(load_vision_model, is_toy, folder))
    elif role != "gateway":
        package.serve = partial(package.serve, load=partial(load_runner, role, is_toy, step_seconds, folder))
    process.run_service(role, settings, print)


if __name__ == "__main__":
    main()
