"""Kills and drains workers in mid-request, and checks that replies do not change.

Workers are signalled by pid, so this is only for servers that this process has started.
"""

import asyncio
import contextlib
import os
import random
import signal
import time
from collections.abc import Awaitable, Callable

from daybreak_cli.http import Json
from daybreak_cli.tools.verify.mesh.admin_client import COMPLETIONS, MeshClient, ScoredReply, worker_header
from daybreak_cli.tools.verify.mesh.checks import ReplyComparer
from daybreak_cli.tools.verify.report import VerifyStage
from daybreak_core.errors import SetupError

PROMPT_TOKENS, PROBE_TOKENS = 70, 16
# A reply is sized to take about this long, so that the fault arrives before it ends.
REPLY_SECONDS, MAX_REPLY_TOKENS = 2.0, 4096
MAX_ATTEMPTS = 3
RECOVERY_SECONDS, IDLE_SECONDS = 900, 60

Fault = Callable[[MeshClient, Json], Awaitable[object]]


async def inject_faults(stage: VerifyStage, mesh: MeshClient) -> None:
    """Check that a reply is unchanged when a worker is lost in mid-request.

    Three faults are tried: a killed prefill worker, a killed decode worker and a drained decode worker.
    Workers are signalled by pid, so `mesh` must run on this host, with a prefill worker and two decode
    workers. Afterwards, all workers must be ready again, and none may still hold KV blocks.
    """
    context, workers = (await mesh.find_model())["max_model_len"], await mesh.services("prefill", "decode")
    prompt, comparer = (
        await mesh.new_prompt(random.Random(1), min(PROMPT_TOKENS, context // 2)),
        ReplyComparer(workers),
    )
    await mesh.ask(probe := mesh.completion(prompt, min(PROBE_TOKENS, context // 2)))
    start = time.monotonic()
    await mesh.ask(probe)
    length = max(2 * PROBE_TOKENS, int(PROBE_TOKENS * REPLY_SECONDS / (time.monotonic() - start)))
    body = mesh.completion(prompt, min(length, MAX_REPLY_TOKENS, context - len(prompt)))
    expected = await mesh.ask(body)

    comparer.check(stage, "prefill killed", [await _without_prefill(mesh, body)], [expected])
    for name, fault in (("decode killed", _kill), ("decode drained", _drain)):
        for _ in range(MAX_ATTEMPTS):
            if reply := await _without_decode(mesh, body, fault, len(expected.tokens)):
                comparer.check(stage, name, [reply], [expected])
                break
        else:
            stage.skip(name, f"{MAX_ATTEMPTS} replies ended before the fault. Raise --max-model-len")

    async def is_whole() -> bool:
        return len(await mesh.services("prefill", "decode")) == len(workers)

    async def is_idle() -> bool:
        return not any((await mesh.counters("kv_blocks_held")).values())

    is_back = await _wait_until(is_whole, RECOVERY_SECONDS)
    stage.check(
        "recovery", is_back, f"{'all' if is_back else 'not all'} {len(workers)} workers are ready again"
    )
    is_free = await _wait_until(is_idle, IDLE_SECONDS)
    stage.check(
        "leaks", is_free, "no KV block is held" if is_free else "an idle worker still holds KV blocks"
    )


async def _without_prefill(mesh: MeshClient, body: Json) -> ScoredReply:
    """Send the request `body` to a prefill worker, kill that worker, and return the reply that still arrives.

    The worker is paused with SIGSTOP first, so that it cannot finish the prefill before it is killed.
    """
    victim = (await mesh.services("prefill"))[0]
    os.kill(victim["pid"], signal.SIGSTOP)
    try:
        asking = asyncio.ensure_future(mesh.ask(body, victim["id"]))
        await asyncio.sleep(0.5)
    finally:
        await _kill(mesh, victim)
    return await asking


async def _without_decode(mesh: MeshClient, body: Json, fault: Fault, length: int) -> ScoredReply | None:
    """Stream the request `body`, disrupt its decode worker after the first token, and return the reply.

    This first waits until two decode workers are ready, and raises SetupError if they never are. `fault`
    kills or drains the worker. Return None if the fault came too late: all `length` expected tokens arrived,
    and no other worker had to take over.
    """

    async def has_migration_target() -> bool:
        return len(await mesh.services("decode")) > 1

    if not await _wait_until(has_migration_target, RECOVERY_SECONDS):
        raise SetupError(f"A decode worker did not come back in {RECOVERY_SECONDS} s.")
    victim, before = (await mesh.services("decode"))[0], await mesh.counters("decoded_tokens")
    tokens: list[int] = []
    logprobs: list[float] = []
    async for event in mesh.events(COMPLETIONS, body | {"stream": True}, worker_header(victim["id"])):
        had_begun = bool(tokens)
        for choice in event["choices"]:
            if choice.get("token_ids"):  # The chunk with the finish reason may have none.
                tokens += choice["token_ids"]
                logprobs += choice["logprobs"]["token_logprobs"]
        if tokens and not had_begun:
            await fault(mesh, victim)
    after = await mesh.counters("decoded_tokens")
    was_moved = any(count > before.get(name, 0) for name, count in after.items() if name != victim["id"])
    return ScoredReply(tokens, logprobs, [], 0) if was_moved or len(tokens) != length else None


async def _kill(_: MeshClient, worker: Json) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker["pid"], signal.SIGKILL)


async def _drain(mesh: MeshClient, worker: Json) -> None:
    await mesh.call("/admin/drain", {"id": worker["id"]})


async def _wait_until(condition: Callable[[], Awaitable[bool]], seconds: float) -> bool:
    """Poll `condition` for up to `seconds`, and return whether it became true."""
    deadline = time.monotonic() + seconds
    while not (is_true := await condition()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.25)
    return is_true
