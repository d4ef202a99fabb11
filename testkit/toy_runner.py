"""A runner whose arithmetic can be done by hand, and which really goes through its pages and slots.

Position p stores (p + 1) * x in its page, where x is the token, or the first number of its image
row. A slot holds s <- (3 s + x) mod 65521. The next token is (sum of the pages + s + seed) mod 251.
"""

import numpy as np

from daybreak_engine.scheduler.step import ChunkResult, Logprobs, Usage
from kvstore.keys import BLOCK_TOKENS

VOCAB = 251
MODULUS = 65521
POISON = 1_000_003  # What unwritten state holds.


def expected_reply(inputs, count, *, slots, seed=0):
    """The same arithmetic with no pages, slots or chunks."""
    inputs, total, state = [int(x) for x in inputs], 0, 0
    prompt_length = len(inputs)
    for position in range(prompt_length + count - 1):
        total += (position + 1) * inputs[position]
        state = (3 * state + inputs[position]) % MODULUS if slots else 0
        if position >= prompt_length - 1:
            inputs.append((total + state + seed) % VOCAB)
    return inputs[prompt_length:]


def expected_scores(prompt):
    return [-float(total % VOCAB) for total in np.cumsum(np.arange(1, len(prompt) + 1) * prompt)[:-1]]


class ToyRunner:
    device = "cpu"
    backend = "toy"
    fallbacks = ()
    ranks, depth, communication_seconds = 1, 1, 0.0
    usage = Usage

    def __init__(self, *, page_tokens=32, pool_tokens=4096, num_slots=0, fingerprint=b"toy", width=1):
        self.fingerprint = fingerprint
        self.page_tokens = page_tokens
        self.num_pages = pool_tokens // page_tokens
        self.num_slots = num_slots
        # `width` only makes blocks and snapshots larger.
        self.pool = np.full((self.num_pages, page_tokens, width), POISON, np.int64)
        self.slots = np.full((num_slots, width), POISON, np.int64)
        self.block_bytes = BLOCK_TOKENS * width * 8
        self.snapshot_bytes = width * 8 if num_slots else 0
        self.steps = []
        self.before_step = lambda chunks: None

    def start(self, chunks):
        return self.run(chunks).copy

    def run(self, chunks):
        self.before_step(chunks)
        self.steps.append([(chunk.start, chunk.end) for chunk in chunks])
        return [self._run(chunk) for chunk in chunks]

    def _run(self, chunk):
        assert 0 <= chunk.start < chunk.end <= len(chunk.tokens)
        positions = np.arange(chunk.start, chunk.end)
        inputs = chunk.tokens[chunk.start : chunk.end].astype(np.int64)
        for image in chunk.images:
            inside = (image.positions >= chunk.start) & (image.positions < chunk.end)
            inputs[image.positions[inside] - chunk.start] = image.rows[inside, 0]
        pages, offsets = chunk.pages[positions // self.page_tokens], positions % self.page_tokens
        self.pool[pages, offsets] = ((positions + 1) * inputs)[:, None]
        states = [0] * len(inputs)
        if self.num_slots:
            state = int(self.slots[chunk.slot, 0])
            states = [state := (3 * state + x) % MODULUS for x in inputs.tolist()]
            self.slots[chunk.slot] = state
        if not chunk.sample and not chunk.score:
            return ChunkResult()
        totals = np.cumsum(self.pool[chunk.pages, :, -1].ravel()[: chunk.end])
        scored = range(chunk.start, min(chunk.end, chunk.prompt_length - 1)) if chunk.score else ()
        scores = [Logprobs(int(chunk.tokens[p + 1]), -float(totals[p] % VOCAB)) for p in scored]
        if not chunk.sample:
            return ChunkResult(prompt_logprobs=scores)
        tokens = []
        for back in range(-1 - chunk.guesses, 0):
            tokens.append(int(totals[back] + states[back] + chunk.sampling.seed) % VOCAB)
            if back < -1 and tokens[-1] != chunk.tokens[back + 1]:
                break
        logprobs = [Logprobs(t, -t, (t,), (-t,)) for t in tokens if chunk.sampling.logprobs is not None]
        return ChunkResult(tokens, logprobs, scores)

    def read_block(self, page, block, tokens):
        return self.pool[page, block * BLOCK_TOKENS :][:tokens].tobytes()

    def write_block(self, page, block, data):
        rows = np.frombuffer(data, np.int64).reshape(-1, self.pool.shape[2])
        self.pool[page, block * BLOCK_TOKENS :][: len(rows)] = rows

    def read_slot(self, slot):
        return self.slots[slot].tobytes()

    def write_slot(self, slot, data):
        self.slots[slot] = np.frombuffer(data, np.int64)

    def copy_slot(self, source, target):
        self.slots[target] = self.slots[source]

    def clear_slot(self, slot):
        self.slots[slot] = 0
