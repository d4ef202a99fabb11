"""Losing workers in the middle of a reply. It is only for a mesh that this process has started."""

import asyncio
import contextlib
import os
import random
import signal
import time
from collections.abc import Awaitable, Callable

from daybreak_cli.endpoint import Json
from daybreak_cli.tools.verify.mesh.admin_client import COMPLETIONS, Mesh, Reply, pinned
from daybreak_cli.tools.verify.mesh.checks import Judge
from daybreak_cli.tools.verify.report import Stage
from daybreak_core.errors import SetupError

PROMPT_TOKENS, TRIAL_TOKENS = 70, 16
# A reply is made about this long, so that the fault comes before its end.
REPLY_SECONDS, MOST_TOKENS = 2.0, 4096
TRIES = 3
RECOVERY_SECONDS, IDLE_SECONDS = 900, 60

Fault = Callable[[Mesh, Json], Awaitable[object]]


async def run_drill(stage: Stage, mesh: Mesh) -> None:
    context, workers = (await mesh.find_model())["max_model_len"], await mesh.services("prefill", "decode")
    prompt, judge = await mesh.new_prompt(random.Random(1), min(PROMPT_TOKENS, context // 2)), Judge(workers)
    await mesh.ask(trial := mesh.completion(prompt, min(TRIAL_TOKENS, context // 2)))
    start = time.monotonic()
    await mesh.ask(trial)
    length = max(2 * TRIAL_TOKENS, int(TRIAL_TOKENS * REPLY_SECONDS / (time.monotonic() - start)))
    body = mesh.completion(prompt, min(length, MOST_TOKENS, context - len(prompt)))
    expected = await mesh.ask(body)

    judge.check(stage, "prefill killed", [await _without_prefill(mesh, body)], [expected])
    for name, fault in (("decode killed", _kill), ("decode drained", _drain)):
        for _ in range(TRIES):
            if reply := await _without_decode(mesh, body, fault, len(expected.tokens)):
                judge.check(stage, name, [reply], [expected])
                break
        else:
            stage.skip(name, f"{TRIES} replies ended before the fault. Raise --max-model-len")

    async def is_whole() -> bool:
        return len(await mesh.services("prefill", "decode")) == len(workers)

    async def is_idle() -> bool:
        return not any((await mesh.counters("kv_blocks_held")).values())

    is_back = await _comes_true(is_whole, RECOVERY_SECONDS)
    stage.check(
        "recovery", is_back, f"{'all' if is_back else 'not all'} {len(workers)} workers are ready again"
    )
    is_free = await _comes_true(is_idle, IDLE_SECONDS)
    stage.check(
        "leaks", is_free, "no KV block is held" if is_free else "an idle worker still holds KV blocks"
    )


async def _without_prefill(mesh: Mesh, body: Json) -> Reply:
    """It is frozen first, so that it is sure to die with the prompt in hand."""
    victim = (await mesh.services("prefill"))[0]
    os.kill(victim["pid"], signal.SIGSTOP)
    try:
        asking = asyncio.ensure_future(mesh.ask(body, victim["id"]))
        await asyncio.sleep(0.5)
    finally:
        await _kill(mesh, victim)
    return await asking


async def _without_decode(mesh: Mesh, body: Json, fault: Fault, length: int) -> Reply | None:
    """None if all `length` tokens came, and no other worker had to finish the reply."""

    async def has_heir() -> bool:
        return len(await mesh.services("decode")) > 1

    if not await _comes_true(has_heir, RECOVERY_SECONDS):
        raise SetupError(f"A decode worker did not come back in {RECOVERY_SECONDS} s.")
    victim, before = (await mesh.services("decode"))[0], await mesh.counters("decoded_tokens")
    tokens: list[int] = []
    logprobs: list[float] = []
    async for event in mesh.events(COMPLETIONS, body | {"stream": True}, pinned(victim["id"])):
        had_begun = bool(tokens)
        for choice in event["choices"]:
            if choice.get("token_ids"):  # The chunk with the finish reason may have none.
                tokens += choice["token_ids"]
                logprobs += choice["logprobs"]["token_logprobs"]
        if tokens and not had_begun:
            await fault(mesh, victim)
    after = await mesh.counters("decoded_tokens")
    was_moved = any(count > before.get(name, 0) for name, count in after.items() if name != victim["id"])
    return Reply(tokens, logprobs, [], 0) if was_moved or len(tokens) != length else None


async def _kill(_: Mesh, worker: Json) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker["pid"], signal.SIGKILL)


async def _drain(mesh: Mesh, worker: Json) -> None:
    await mesh.call("/admin/drain", {"id": worker["id"]})


async def _comes_true(condition: Callable[[], Awaitable[bool]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_true := await condition()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.25)
    return is_true
