"""Measures each quantization scheme's perplexity, and its KL divergence from the float model.

    python -m benchmarks.quality.divergence MODEL TEXT_FILE [--schemes w8a8,w4a16,w4a8] [--windows 8]
        [--kv-cache-dtypes auto,int8] [--ranks 'tp2 ep']

The text is cut from its start into windows of 512 tokens, and the second half of each is scored. The
published figures use WikiText-2's test text. The divergence is the mean KL, in nats, from the next-token
distribution of transformers in float32. Daybreak runs as it serves, with a quantized output head and a 16-bit
or int8 KV cache.

A scheme's name quantizes MODEL by round-to-nearest. In its place, --schemes may list a folder that holds a
quantized MODEL. With --ranks, each rank is a process, and also reports its weights' size and its KV bytes per
token. The kinds of parallelism are tp, pp, dp, cp and ep.
"""

import argparse
import hashlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch
from tokenizers import Tokenizer

from daybreak_cli.tools.eval.perplexity import cut_windows, first_scored
from daybreak_core.architectures.registry import open_model
from daybreak_core.host.private_files import make_private_folder
from daybreak_core.settings import Settings
from daybreak_core.settings.serialization import decode_settings, encode_settings
from daybreak_core.text import read_text
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.executor.shard import Shard
from daybreak_engine.runner.model_runner import ModelRunner, load_runner
from daybreak_engine.runner.persistent_batch import SequenceSpan
from kvstore.keys import BLOCK_TOKENS
from quant.pack_file import map_pack, write_pack
from testkit.parallel import parallel_sizes

WINDOW = 512
FIRST_SCORED = first_scored(WINDOW) - 1  # The row of logits that predicts the first scored token.


def float_logprobs(model: str, windows: torch.Tensor) -> torch.Tensor:
    from transformers import AutoModelForCausalLM  # Imported here, so that rank processes skip it.

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        return torch.cat([network(w[None]).logits[0, FIRST_SCORED:-1].log_softmax(-1) for w in windows])


def cached_float_logprobs(model: str, windows: torch.Tensor, folder: Path | None) -> torch.Tensor:
    if folder is None:
        return float_logprobs(model, windows)
    path = folder / f"{hashlib.sha256(repr((model, windows.tolist())).encode()).hexdigest()[:32]}.pack"
    if (kept := map_pack(path)) is None:
        make_private_folder(folder)
        write_pack(path, (kept := {"logprobs": float_logprobs(model, windows)}).items())
    return kept["logprobs"]


def served_logprobs(runner: ModelRunner, windows: torch.Tensor) -> torch.Tensor:
    pages, rows = np.arange(WINDOW // runner.page_tokens, dtype=np.int32), []
    for window in windows.int().numpy():
        if runner.num_slots:
            runner.kv.clear_slot(0)
        rows += runner.logits([SequenceSpan(window, 0, pages)])[FIRST_SCORED:-1]
    return torch.stack(rows).log_softmax(-1) if rows else torch.empty(0)


def be_rank(folder: str, rank: str, port: str, descriptor: str) -> None:
    """Run one rank. The first replica scores the windows, and any other only serves its experts."""
    settings = decode_settings(Path(folder, "settings").read_bytes())
    listener = socket.socket(fileno=int(descriptor)) if rank == "0" else None
    shard, parallel = (
        Shard(settings, int(rank), "127.0.0.1", int(port), listener),
        ParallelConfig.of(settings),
    )
    if (coordinates := parallel.coordinates(int(rank))).replica == 0:
        logprobs = served_logprobs(shard.runner, torch.from_numpy(np.load(f"{folder}/windows.npy")))
        if coordinates == (0, parallel.pp_size - 1, 0):
            np.save(f"{folder}/logprobs.npy", logprobs.numpy())
    shard.assist()
    weights = sum(area.rss for area in psutil.Process().memory_maps() if area.path.endswith(".pack"))
    per_token = shard.runner.block_bytes / BLOCK_TOKENS / parallel.dcp_size
    print(
        f"  rank {rank}: {weights / 1e6:.0f} MB of weights, {per_token:.0f} bytes of KV a token", flush=True
    )
    torch.distributed.barrier()
    os._exit(0)


def logprobs_on_ranks(settings: Settings, windows: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        Path(folder, "settings").write_bytes(encode_settings(settings))
        np.save(f"{folder}/windows.npy", windows.numpy())
        command = [
            sys.executable,
            "-c",
            "import sys, benchmarks.quality.divergence as q; q.be_rank(*sys.argv[1:])",
            folder,
        ]
        ranks = [
            subprocess.Popen(
                [*command, *map(str, (rank, listener.getsockname()[1], listener.fileno()))],
                pass_fds=[listener.fileno()],
            )
            for rank in range(ParallelConfig.of(settings).world_size)
        ]
        assert not any([rank.wait() for rank in ranks])  # noqa: C419 (it waits for all)
        return torch.from_numpy(np.load(f"{folder}/logprobs.npy"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--schemes", default="w8a8,w4a16,w4a8")
    parser.add_argument("--kv-cache-dtypes", default="auto")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--ranks", action="append", help="may be repeated; empty for a single worker")
    parser.add_argument("--float-cache", type=Path, help="a folder to keep the float model's results in")
    args = parser.parse_args()
    text = read_text(args.text, "the text")[: 16 * WINDOW * args.windows]
    ids = (
        Tokenizer.from_file(str(open_model(Settings(model=args.model)).folder / "tokenizer.json"))
        .encode(text, add_special_tokens=False)
        .ids
    )
    windows = torch.tensor(cut_windows(ids, WINDOW, args.windows))
    targets = windows[:, FIRST_SCORED + 1 :].reshape(-1, 1)
    exact = cached_float_logprobs(args.model, windows, args.float_cache)

    def report(name: str, logprobs: torch.Tensor) -> None:
        perplexity = (-logprobs.gather(1, targets).mean()).exp()
        divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
        print(f"{name:6} perplexity {perplexity:6.3f}   divergence {divergence:.4f}", flush=True)

    report("float", exact)
    for scheme, kv in itertools.product(args.schemes.split(","), args.kv_cache_dtypes.split(",")):
        name = scheme if kv == "auto" else f"{scheme}, {kv} KV"
        for kinds in args.ranks or [""]:
            what = (
                {"model": scheme} if os.path.isdir(scheme) else {"model": args.model, "quantization": scheme}
            )
            settings = Settings(
                **what, device="cpu", kv_cache_dtype=kv, threads=1 if kinds else None, **parallel_sizes(kinds)
            )
            if kinds:
                report(f"{name} {kinds}", logprobs_on_ranks(settings, windows))
            else:
                report(name, served_logprobs(load_runner(settings, open_model(settings)), windows))


if __name__ == "__main__":
    main()
