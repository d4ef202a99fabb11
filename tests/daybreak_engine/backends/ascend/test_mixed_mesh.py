"""Tests KV transfer in both directions between worker processes on the simulated NPU and on the CPU."""

import socket
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.engine import EngineCore
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import make_runner, random_tokens
from testkit.mesh.processes import Server, eventually
from tests.daybreak_engine.backends.ascend.helpers import LIMITS, with_checked_npu

pytestmark = pytest.mark.accelerator

# The prompt fills one page of 128 tokens, one more block, and a partial block that ends inside a key pool.
PROMPT, NEW_TOKENS = random_tokens(128 + 32 + 11), 12


@pytest.mark.parametrize("npu_role", ["prefill", "decode"])
@pytest.mark.parametrize(
    "family",
    [
        "kimi_k3",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("granitemoe", "kimi_k31", "glm5_next")),
    ],
)
def test_a_kv_transfer_recomputes_nothing(real_heads, redis_url, family, npu_role):
    folder = real_heads(family)
    common = [folder, "--redis", redis_url, "--max-model-len", LIMITS["max_model_len"]]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    servers = [Server(*common, "--role", "gateway", "--port", port, "--grpc-port", 0)]
    for role in ("prefill", "decode"):
        flags = ["--role", role, "--quantization", "w4a16", "--cache-dir", folder.parent / "cache"]
        flags += ["--max-num-batched-tokens", 100, "--device", "npu" if role == npu_role else "cpu"]
        servers.append(Server(*common, *flags, PYTHONPATH=with_checked_npu()))
    with ExitStack() as stack:
        for server in [stack.enter_context(server) for server in servers]:
            server.wait_for("is ready", seconds=120)
        http = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        )

        def workers():
            services = http.get("/admin/status").json()["services"]
            return {s["role"]: s for s in services if s["role"] != "gateway" and s["state"] == "ready"}

        eventually(lambda: len(workers()) == 2)
        body = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 1, "seed": 0, "logprobs": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        [choice] = http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        prefill, decode = (status := workers())["prefill"], status["decode"]

    assert {role: s["backend"] for role, s in status.items()} == {"prefill": "cpu", "decode": "cpu"} | {
        npu_role: "ascend"
    }
    assert not any("probe" in entry for entry in status[npu_role]["fallbacks"])
    assert (prefill["prefilled_tokens"], decode["prefilled_tokens"]) == (len(PROMPT), 0)
    assert decode["decoded_tokens"] == NEW_TOKENS - 1
    assert decode["kv_bytes_received"] == prefill["kv_bytes_sent"] > 0

    alone = EngineCore(make_runner(folder, quantization="w4a16", **LIMITS), **LIMITS)
    [reference] = alone.generate(
        [EngineCoreRequest(PROMPT + choice["token_ids"], SamplingParams(1, prompt_logprobs=0))]
    )
    expected = [entry.logprob for entry in reference.prompt_logprobs[-NEW_TOKENS:]]
    differences = np.abs(np.subtract(choice["logprobs"]["token_logprobs"], expected))
    print(f"Log-probabilities differ by {np.median(differences):.3f}, and at most {differences.max():.3f}")
    assert np.median(differences) < 0.05
