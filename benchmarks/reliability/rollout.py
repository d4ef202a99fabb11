"""Rolls out other quantization schemes and damaged weights under load, and reports each outcome.

    python -m benchmarks.reliability.rollout [--only CANARY ...]

The stable revision is SmolLM2-135M-Instruct in w8a8. Each canary is rolled out with the default limits, in
stages of 25% and 50% that last at least 10 s and 10 requests. Meanwhile two clients stream chats of three
turns without a break. The canaries are w4a16, w4a8, the rows of one matrix out of order, the same in every
matrix of one layer, and noise on every layer's matrices. The run fails if any request does.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from daybreak_core.hub.source import fetch_weights
from testkit.mesh.processes import SMOLLM, Mesh, Server, eventually
from testkit.mesh.rollouts import KEY, WORKERS, Load, damaged, roll_out, scrambled

TERMS = ("--stage-seconds", 10, "--min-requests", 10, "--shares", "25,50")
SCHEMES = ("w4a16", "w4a8")
MATRIX = "layers.20.mlp.down_proj"


def noisy(name: str, values: torch.Tensor) -> torch.Tensor:
    """Add noise to a layer's matrix, with half of the matrix's own standard deviation."""
    noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)).to(values.dtype)
    return values + noise * values.std() / 2 if "layers." in name and values.ndim == 2 else values


DAMAGES: dict[str, Callable[[str, torch.Tensor], torch.Tensor]] = {
    "noise": noisy,
    "one-layer": scrambled("layers.20."),
    "one-matrix": scrambled(MATRIX),
}


def attempt(mesh: Mesh, name: str, folder: Path) -> None:
    canary: tuple[object, ...] = (SMOLLM, "--quantization", name)
    if name in DAMAGES:
        source = fetch_weights(SMOLLM)[0].parent
        canary = (damaged(source, folder / "model", DAMAGES[name]), "--cache-dir", folder / "packed")
    joining = (*WORKERS, "--join", mesh.url, "--api-key", KEY, "--revision-name", name)
    with Server(*canary, *joining, echo=False) as server:
        server.wait_for("has joined")
        with Load(mesh) as load:
            status, report = roll_out(mesh, name, *TERMS)
            begun = len(load.chats)
            eventually(lambda: len(load.chats) > begun + 4, 120)
        if status == 0:
            roll_out(mesh, "default", "--force")
    moved = sum(len(set(chat)) > 1 for chat in load.chats)
    print(
        f"{name:11} similarity {report['checks'][0]['canary']:.2f}, {report['outcome']}: {report['reason']} "
        f"{load.turns.total()} requests, {load.turns[name]} on the canary, {len(load.failures)} failed. "
        f"{moved} of {len(load.chats)} chats changed revision.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=(*SCHEMES, *DAMAGES), default=(*SCHEMES, *DAMAGES))
    names = parser.parse_args().only
    with Mesh(SMOLLM, *WORKERS, api_key=KEY, echo=False) as mesh:
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                attempt(mesh, name, Path(folder))


if __name__ == "__main__":
    main()
