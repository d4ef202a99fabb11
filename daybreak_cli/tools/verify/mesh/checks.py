"""Whether a live mesh gives one reply, whatever its caches, its batches and the workers that it picks."""

import asyncio
import itertools
import random
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from daybreak_cli.endpoint import Json
from daybreak_cli.tools.verify.mesh.admin_client import ROLES, Mesh, Reply
from daybreak_cli.tools.verify.report import Stage, Table
from daybreak_core.errors import SetupError

if TYPE_CHECKING:  # It needs torch.
    from daybreak_cli.tools.verify.model.golden import Golden

# Within a block, over several, and over several pages of any back end.
PROMPT_LENGTHS = (5, 70, 300)
REPLY_TOKENS = 16
# In nats, among workers that round differently: a reply's median log-probability, and a lead that may flip.
DRIFT, NEAR_TIE = 0.15, 0.5
UNUSED = "the gateway did not use {}; its log says why"


class Judge:
    def __init__(self, workers: Sequence[Json]) -> None:
        """Workers of one host's CPUs and of one width agree bit for bit."""
        kinds = {(w.get("backend"), w.get("ranks", 1), w["address"].rpartition(":")[0]) for w in workers}
        self.is_exact = len(kinds) == 1 and workers[0].get("backend") == "cpu"

    def fault(self, reply: Reply, expected: Reply) -> str | None:
        if reply == expected:
            return None
        pairs = enumerate(itertools.zip_longest(reply.tokens, expected.tokens))
        parting = next((place for place, (ours, theirs) in pairs if ours != theirs), None)
        drifts = [abs(a - b) for a, b in zip(reply.logprobs[:parting], expected.logprobs, strict=False)]
        if parting is not None and (
            self.is_exact or len(reply.tokens) != len(expected.tokens) or expected.leads[parting] > NEAR_TIE
        ):
            return f"the tokens part at {parting}"
        if drifts and (self.is_exact or statistics.median(drifts) > DRIFT):
            return f"log-probabilities differ by up to {max(drifts):.1e}"
        return None

    def check(self, stage: Stage, name: str, replies: Sequence[Reply], expected: Sequence[Reply]) -> None:
        pairs = list(zip(replies, expected, strict=True))
        if faults := [
            f"in reply {n}, {fault}" for n, pair in enumerate(pairs) if (fault := self.fault(*pair))
        ]:
            stage.check(name, False, "; ".join(faults[:4]))
        elif ties := sum(ours.tokens != theirs.tokens for ours, theirs in pairs):
            stage.note(name, f"{ties} of {len(pairs)} replies part where two tokens nearly tie")
        else:
            count = f"{len(pairs)} replies have" if pairs[1:] else "the reply has"
            closeness = "bit for bit" if all(a == b for a, b in pairs) else "within rounding"
            stage.check(name, True, f"{count} the same tokens, and log-probabilities {closeness}")


async def check_mesh(
    stage: Stage, mesh: Mesh, seed: int, alone: Sequence[Reply] = (), *, is_gate: bool = False
) -> list[Reply]:
    """Check that the mesh's replies agree with each other, and return the cold ones.

    `alone` are those that a single worker gave for the same seed. The release gate may skip no check.
    """
    room = (await mesh.find_model())["max_model_len"] - REPLY_TOKENS - 1
    workers, draw = await mesh.services("prefill", "decode"), random.Random(seed)
    if not any(worker["role"] == "decode" for worker in workers):
        raise SetupError(f"{mesh.url} has no decode worker that is ready. See `daybreak status`.")
    if room < 1:
        raise SetupError(f"The context is too short for {REPLY_TOKENS} tokens. Raise --max-model-len.")
    judge, prompts = Judge(workers), [await mesh.new_prompt(draw, min(n, room)) for n in PROMPT_LENGTHS]
    bodies = [mesh.completion(prompt, REPLY_TOKENS) for prompt in prompts]
    if judge.is_exact:
        bodies.append(mesh.completion(prompts[0], REPLY_TOKENS, temperature=1, seed=seed))
    if towers := await mesh.services("vision"):
        bodies.append(mesh.picture_chat(seed, REPLY_TOKENS))

    cold = [await mesh.ask(body) for body in bodies]
    if alone:
        judge.check(stage, "as one worker", cold, alone)
    warm = [await mesh.ask(body) for body in bodies]
    judge.check(stage, "warm", warm, cold)
    if sum(reply.cached_tokens for reply in warm) <= sum(reply.cached_tokens for reply in cold):
        stage.skip("cache", "no more tokens came from a cache than before", required=is_gate)
    together = [mesh.ask(body, afresh=afresh) for afresh in (True, False) for body in bodies]
    judge.check(stage, "batched", await asyncio.gather(*together), cold * 2)
    generated = cold[len(prompts) - 1]
    scores = (await mesh.score([*prompts[-1], *generated.tokens]))[-REPLY_TOKENS:]
    judge.check(stage, "read as a prompt", [Reply(generated.tokens, scores, [], 0)], [generated])

    # Another edge's workers have no counters.
    reached = [worker for worker in workers if "decoded_tokens" in worker]
    towers, others = [tower for tower in towers if "busy_seconds" in tower], [*workers, *towers]
    if decodes := [worker for worker in reached if worker["role"] == "decode"]:
        await _check_pairs(stage, mesh, judge, reached, draw, min(PROMPT_LENGTHS[1], room))
        await _check_towers(stage, mesh, towers, decodes[0], draw)
        others = [worker for worker in others if worker not in (*reached, *towers)]
    if left := [worker["id"] for worker in (*others, *await mesh.services(*ROLES, ready=False))]:
        reason = f"not ready, or out of this gateway's reach: {', '.join(left)}"
        stage.skip("some workers", reason, required=is_gate or not decodes)
    return cold


async def _check_pairs(
    stage: Stage, mesh: Mesh, judge: Judge, workers: Sequence[Json], draw: random.Random, length: int
) -> None:
    """Each pair gets a new prompt, so that every block must travel. One decode worker then does it alone."""
    prefills, decodes = ([w["id"] for w in workers if w["role"] == role] for role in ("prefill", "decode"))
    routes = [*itertools.product(prefills, decodes), *((decode,) for decode in decodes[1:])]
    rows = []
    for route in routes:
        body = mesh.completion(await mesh.new_prompt(draw, length), REPLY_TOKENS)
        work = {"prefilled_tokens": route[0], "decoded_tokens": route[-1]}
        before = {name: await mesh.counters(name) for name in work}
        reply = await mesh.ask(body, *route)
        idle = [w for name, w in work.items() if (await mesh.counters(name)).get(w) == before[name].get(w)]
        fault = judge.fault(reply, await mesh.ask(body, decodes[0], afresh=True))
        if idle:
            fault = UNUSED.format(idle[0])
        if fault:
            stage.check(" > ".join(route), False, fault)
        rows.append((route[0], route[-1], fault or "ok"))
    if rows:
        stage.tables.append(Table("By pair of workers", ("Prompt", "Reply", ""), rows))
        if all(row[-1] == "ok" for row in rows):
            stage.check("pairs", True, f"each of {len(rows)} gives what {decodes[0]} gives alone")


async def _check_towers(
    stage: Stage, mesh: Mesh, towers: Sequence[Json], decode: Json, draw: random.Random
) -> None:
    """Each vision worker encodes a new picture, and so does the first, for one decode worker."""
    judge, is_sound = Judge([decode, *towers]), True
    for tower in towers[1:]:
        seed, replies, idle = draw.getrandbits(32), [], []
        for name, mode in ((tower["id"], "RGB"), (towers[0]["id"], "RGBA")):
            before = await mesh.counters("busy_seconds")
            replies.append(await mesh.ask(mesh.picture_chat(seed, REPLY_TOKENS, mode), name, decode["id"]))
            idle += [name] * ((await mesh.counters("busy_seconds")).get(name) == before.get(name))
        if fault := UNUSED.format(idle[0]) if idle else judge.fault(*replies):
            is_sound = stage.check(f"{tower['id']} against {towers[0]['id']}", False, fault)
    if towers[1:] and is_sound:
        stage.check("vision", True, f"all {len(towers)} workers give the same replies about a picture")


async def check_against(stage: Stage, mesh: Mesh, golden: "Golden", limit: float) -> None:
    """The sample's text, as a prompt. An error counts in standard deviations of its position's logits."""
    tokens = golden.sample.text[: (await mesh.find_model())["max_model_len"]]
    logits = golden.logits[: len(tokens) - 1]
    if len(tokens) < 2:
        stage.skip("reference", "the sample has no text before its picture")
        return
    expected = logits.log_softmax(1)[range(len(logits)), tokens[1:]]
    error = float(((logits.new_tensor(await mesh.score(tokens)) - expected).abs() / logits.std(1)).median())
    finding = f"the median of {len(logits)} log-probabilities is off by {error:.1e} (limit {limit:.0e})"
    stage.check("reference", error <= limit, finding)
