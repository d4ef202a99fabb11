"""Checks that a running deployment gives the same reply regardless of caching, batching and routing."""

import asyncio
import itertools
import random
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from daybreak_cli.http import Json
from daybreak_cli.tools.verify.mesh.admin_client import ROLES, MeshClient, ScoredReply
from daybreak_cli.tools.verify.report import Table, VerifyStage
from daybreak_core.errors import SetupError

if TYPE_CHECKING:  # Importing it loads torch, which `--url` needs only with `--golden`.
    from daybreak_cli.tools.verify.model.golden import Golden

# These end within one KV block, span several blocks, and span several pages of any backend.
PROMPT_LENGTHS = (5, 70, 300)
REPLY_TOKENS = 16
# Tolerances in nats for workers that round differently: the median difference of a reply's log-probabilities,
# and the margin below which the likeliest token may change.
MAX_DRIFT, NEAR_TIE = 0.15, 0.5
UNUSED = "the gateway did not use {}; its log says why"


class ReplyComparer:
    """Decides whether two replies to the same request agree in their tokens and logprobs.

    Replies must be bit-identical if all the workers passed to the constructor use the `cpu` backend, on one
    host, with the same number of ranks. Otherwise the logprobs may differ by a median of `MAX_DRIFT`, and the
    tokens may diverge where the two likeliest nearly tie. Nothing after such a divergence is compared.
    """

    def __init__(self, workers: Sequence[Json]) -> None:
        kinds = {(w.get("backend"), w.get("ranks", 1), w["address"].rpartition(":")[0]) for w in workers}
        self.is_exact = len(kinds) == 1 and workers[0].get("backend") == "cpu"

    def difference(self, reply: ScoredReply, expected: ScoredReply) -> str | None:
        """Describe how `reply` differs from `expected`, or return None if they agree closely enough."""
        if reply == expected:
            return None
        pairs = enumerate(itertools.zip_longest(reply.tokens, expected.tokens))
        divergence = next((index for index, (ours, theirs) in pairs if ours != theirs), None)
        drifts = [abs(a - b) for a, b in zip(reply.logprobs[:divergence], expected.logprobs, strict=False)]
        if divergence is not None and (
            self.is_exact
            or len(reply.tokens) != len(expected.tokens)
            or expected.margins[divergence] > NEAR_TIE
        ):
            return f"the tokens diverge at {divergence}"
        if drifts and (self.is_exact or statistics.median(drifts) > MAX_DRIFT):
            return f"log-probabilities differ by up to {max(drifts):.1e}"
        return None

    def check(
        self, stage: VerifyStage, name: str, replies: Sequence[ScoredReply], expected: Sequence[ScoredReply]
    ) -> None:
        """Compare the replies with the expected ones pairwise, and record the result as one check."""
        pairs = list(zip(replies, expected, strict=True))
        if faults := [
            f"in reply {n}, {fault}" for n, pair in enumerate(pairs) if (fault := self.difference(*pair))
        ]:
            stage.check(name, False, "; ".join(faults[:4]))
        elif ties := sum(ours.tokens != theirs.tokens for ours, theirs in pairs):
            stage.note(name, f"{ties} of {len(pairs)} replies diverge where two tokens nearly tie")
        else:
            count = f"{len(pairs)} replies have" if pairs[1:] else "the reply has"
            closeness = "bit for bit" if all(a == b for a, b in pairs) else "within rounding"
            stage.check(name, True, f"{count} the same tokens, and log-probabilities {closeness}")


async def check_mesh(
    stage: VerifyStage,
    mesh: MeshClient,
    seed: int,
    alone: Sequence[ScoredReply] = (),
    *,
    is_release: bool = False,
) -> list[ScoredReply]:
    """Check that a running deployment gives the same replies however the requests are executed.

    Random prompts from `seed` are sent once with a cold prefix cache, and those first replies are returned.
    They are compared with the replies from a warm cache, in a batch, and as prompt logprobs. Each reachable
    prefill-decode pair is then compared with one decode worker alone, and each vision worker with the first
    one. The results are recorded in `stage`.

    If `alone` is not empty, it holds what this function returned for a single-worker server and the same
    seed, and the first replies must match those too. With `is_release`, a check that has to be skipped makes
    the report incomplete. So does having no reachable decode worker, and having no ready one raises
    SetupError.
    """
    room = (await mesh.find_model())["max_model_len"] - REPLY_TOKENS - 1
    workers, rng = await mesh.services("prefill", "decode"), random.Random(seed)
    if not any(worker["role"] == "decode" for worker in workers):
        raise SetupError(f"{mesh.url} has no decode worker that is ready. See `daybreak status`.")
    if room < 1:
        raise SetupError(f"The context is too short for {REPLY_TOKENS} tokens. Raise --max-model-len.")
    comparer, prompts = (
        ReplyComparer(workers),
        [await mesh.new_prompt(rng, min(n, room)) for n in PROMPT_LENGTHS],
    )
    bodies = [mesh.completion(prompt, REPLY_TOKENS) for prompt in prompts]
    if comparer.is_exact:
        bodies.append(mesh.completion(prompts[0], REPLY_TOKENS, temperature=1, seed=seed))
    if encoders := await mesh.services("vision"):
        bodies.append(mesh.image_chat(seed, REPLY_TOKENS))

    cold = [await mesh.ask(body) for body in bodies]
    if alone:
        comparer.check(stage, "as one worker", cold, alone)
    warm = [await mesh.ask(body) for body in bodies]
    comparer.check(stage, "warm", warm, cold)
    if sum(reply.cached_tokens for reply in warm) <= sum(reply.cached_tokens for reply in cold):
        stage.skip("cache", "no more tokens came from a cache than before", required=is_release)
    together = [
        mesh.ask(body, bypass_cache=bypass_cache) for bypass_cache in (True, False) for body in bodies
    ]
    comparer.check(stage, "batched", await asyncio.gather(*together), cold * 2)
    generated = cold[len(prompts) - 1]
    scores = (await mesh.prompt_logprobs([*prompts[-1], *generated.tokens]))[-REPLY_TOKENS:]
    comparer.check(stage, "read as a prompt", [ScoredReply(generated.tokens, scores, [], 0)], [generated])

    # Workers that this gateway cannot reach, such as those of another edge site, report no counters.
    reached = [worker for worker in workers if "decoded_tokens" in worker]
    encoders, others = [encoder for encoder in encoders if "busy_seconds" in encoder], [*workers, *encoders]
    if decodes := [worker for worker in reached if worker["role"] == "decode"]:
        await _check_pairs(stage, mesh, comparer, reached, rng, min(PROMPT_LENGTHS[1], room))
        await _check_vision_workers(stage, mesh, encoders, decodes[0], rng)
        others = [worker for worker in others if worker not in (*reached, *encoders)]
    if left := [worker["id"] for worker in (*others, *await mesh.services(*ROLES, ready=False))]:
        reason = f"not ready, or out of this gateway's reach: {', '.join(left)}"
        stage.skip("some workers", reason, required=is_release or not decodes)
    return cold


async def _check_pairs(
    stage: VerifyStage,
    mesh: MeshClient,
    comparer: ReplyComparer,
    workers: Sequence[Json],
    rng: random.Random,
    length: int,
) -> None:
    """Check that a reply does not depend on which prefill and decode workers serve the request.

    Every prefill-decode pair is tried, and so is every further decode worker doing its own prefill. The
    baseline is the first decode worker doing its own prefill. Each try gets a new prompt of `length` tokens,
    so that a pair cannot serve it from a cache. A try also fails if the counters show that a named worker did
    no work.
    """
    prefills, decodes = ([w["id"] for w in workers if w["role"] == role] for role in ("prefill", "decode"))
    routes = [*itertools.product(prefills, decodes), *((decode,) for decode in decodes[1:])]
    rows = []
    for route in routes:
        body = mesh.completion(await mesh.new_prompt(rng, length), REPLY_TOKENS)
        work = {"prefilled_tokens": route[0], "decoded_tokens": route[-1]}
        before = {name: await mesh.counters(name) for name in work}
        reply = await mesh.ask(body, *route)
        idle = [w for name, w in work.items() if (await mesh.counters(name)).get(w) == before[name].get(w)]
        fault = comparer.difference(reply, await mesh.ask(body, decodes[0], bypass_cache=True))
        if idle:
            fault = UNUSED.format(idle[0])
        if fault:
            stage.check(" > ".join(route), False, fault)
        rows.append((route[0], route[-1], fault or "ok"))
    if rows:
        stage.tables.append(Table("By pair of workers", ("Prompt", "Reply", ""), rows))
        if all(row[-1] == "ok" for row in rows):
            stage.check("pairs", True, f"each of {len(rows)} gives what {decodes[0]} gives alone")


async def _check_vision_workers(
    stage: VerifyStage, mesh: MeshClient, encoders: Sequence[Json], decode: Json, rng: random.Random
) -> None:
    """Check that a reply about an image does not depend on which vision worker encodes the image.

    Each of `encoders` is compared with the first one. The worker `decode` generates all the replies.
    """
    comparer, is_sound = ReplyComparer([decode, *encoders]), True
    for encoder in encoders[1:]:
        seed, replies, idle = rng.getrandbits(32), [], []
        for name, mode in ((encoder["id"], "RGB"), (encoders[0]["id"], "RGBA")):
            before = await mesh.counters("busy_seconds")
            replies.append(await mesh.ask(mesh.image_chat(seed, REPLY_TOKENS, mode), name, decode["id"]))
            idle += [name] * ((await mesh.counters("busy_seconds")).get(name) == before.get(name))
        if fault := UNUSED.format(idle[0]) if idle else comparer.difference(*replies):
            is_sound = stage.check(f"{encoder['id']} against {encoders[0]['id']}", False, fault)
    if encoders[1:] and is_sound:
        stage.check("vision", True, f"all {len(encoders)} workers give the same replies about an image")


async def check_against_golden(stage: VerifyStage, mesh: MeshClient, golden: "Golden", limit: float) -> None:
    """Check that a running server's prompt logprobs match those of a reference implementation.

    `golden` holds the prompt and the reference's logits. Only the text before any image is sent, cut to the
    server's context length. Each token's error is divided by the standard deviation of the logits at its
    position, and the median error must be at most `limit`.
    """
    tokens = golden.sample.text[: (await mesh.find_model())["max_model_len"]]
    logits = golden.logits[: len(tokens) - 1]
    if len(tokens) < 2:
        stage.skip("reference", "the sample has no text before its image")
        return
    expected = logits.log_softmax(1)[range(len(logits)), tokens[1:]]
    error = float(
        ((logits.new_tensor(await mesh.prompt_logprobs(tokens)) - expected).abs() / logits.std(1)).median()
    )
    finding = f"the median of {len(logits)} log-probabilities is off by {error:.1e} (limit {limit:.0e})"
    stage.check("reference", error <= limit, finding)
