"""Provides a model runner whose outputs can be worked out by hand, and which really uses its pages and slots.

Position p stores (p + 1) * x in its page, where x is the token, or the first number of its image embedding. A
state slot holds s <- (3 s + x) mod 65521. The next token is (sum of the pages + s + seed) mod 251.
"""

import numpy as np

from daybreak_engine.scheduler.step import Logprobs, RunnerOutput, RunnerUsage, ScheduledRequest
from kvstore.keys import BLOCK_TOKENS
from testkit.toy_kv import ToyKV

VOCAB = 251
MODULUS = 65521
POISON = 1_000_003  # Fills unwritten state, so that reading it changes the output.


def expected_reply(inputs, count, *, slots, seed=0):
    """Return the `count` tokens that `ToyRunner` should generate, computed without pages, slots or chunks.

    `slots` says whether the runner has recurrent state.
    """
    inputs, total, state = [int(x) for x in inputs], 0, 0
    prompt_length = len(inputs)
    for position in range(prompt_length + count - 1):
        total += (position + 1) * inputs[position]
        state = (3 * state + inputs[position]) % MODULUS if slots else 0
        if position >= prompt_length - 1:
            inputs.append((total + state + seed) % VOCAB)
    return inputs[prompt_length:]


def expected_prompt_logprobs(prompt):
    """Return the prompt logprobs that `ToyRunner` should report."""
    return [-float(total % VOCAB) for total in np.cumsum(np.arange(1, len(prompt) + 1) * prompt)[:-1]]


class ToyRunner:
    """Implements `Runner` with the toy arithmetic.

    `steps` records each step's (start, end) ranges, and tests may set `before_step` to block or fail a step.
    """

    device = "cpu"
    backend = "toy"
    fallbacks = ()
    ranks, depth, communication_seconds = 1, 1, 0.0
    usage = RunnerUsage

    def __init__(self, *, page_tokens=32, pool_tokens=4096, num_slots=0, fingerprint=b"toy", width=1):
        self.fingerprint = fingerprint
        self.page_tokens = page_tokens
        self.num_pages = pool_tokens // page_tokens
        self.num_slots = num_slots
        # `width` only makes blocks and state checkpoints larger.
        self.pool = np.full((self.num_pages, page_tokens, width), POISON, np.int64)
        self.slots = np.full((num_slots, width), POISON, np.int64)
        self.block_bytes = BLOCK_TOKENS * width * 8
        self.state_checkpoint_bytes = width * 8 if num_slots else 0
        self.kv = ToyKV(self.pool, self.slots)
        self.steps = []
        self.before_step = lambda scheduled_requests: None

    def start(self, scheduled_requests):
        return self.run(scheduled_requests).copy

    def run(self, scheduled_requests):
        self.before_step(scheduled_requests)
        self.steps.append([(scheduled.start, scheduled.end) for scheduled in scheduled_requests])
        return [self._run(scheduled) for scheduled in scheduled_requests]

    def _run(self, scheduled: ScheduledRequest):
        assert 0 <= scheduled.start < scheduled.end <= len(scheduled.tokens)
        positions = np.arange(scheduled.start, scheduled.end)
        inputs = scheduled.tokens[scheduled.start : scheduled.end].astype(np.int64)
        for image in scheduled.images:
            inside = (image.positions >= scheduled.start) & (image.positions < scheduled.end)
            inputs[image.positions[inside] - scheduled.start] = image.rows[inside, 0]
        pages, offsets = scheduled.pages[positions // self.page_tokens], positions % self.page_tokens
        self.pool[pages, offsets] = ((positions + 1) * inputs)[:, None]
        states = [0] * len(inputs)
        if self.num_slots:
            state = int(self.slots[scheduled.slot, 0])
            states = [state := (3 * state + x) % MODULUS for x in inputs.tolist()]
            self.slots[scheduled.slot] = state
        if not scheduled.sample and not scheduled.needs_prompt_logprobs:
            return RunnerOutput()
        totals = np.cumsum(self.pool[scheduled.pages, :, -1].ravel()[: scheduled.end])
        prompt_positions = (
            range(scheduled.start, min(scheduled.end, scheduled.prompt_length - 1))
            if scheduled.needs_prompt_logprobs
            else ()
        )
        prompt_logprobs = [
            Logprobs(int(scheduled.tokens[p + 1]), -float(totals[p] % VOCAB)) for p in prompt_positions
        ]
        if not scheduled.sample:
            return RunnerOutput(prompt_logprobs=prompt_logprobs)
        tokens = []
        for back in range(-1 - scheduled.num_draft_tokens, 0):
            tokens.append(int(totals[back] + states[back] + scheduled.sampling.seed) % VOCAB)
            if back < -1 and tokens[-1] != scheduled.tokens[back + 1]:
                break
        logprobs = [Logprobs(t, -t, (t,), (-t,)) for t in tokens if scheduled.sampling.logprobs is not None]
        return RunnerOutput(tokens, logprobs, prompt_logprobs)
