"""Provides a model runner whose outputs can be worked out by hand, and which really uses its pages and slots.

Position p stores (p + 1) * x in its page, where x is the token, or the first number of its image embedding. A
state slot holds s <- (3 s + x) mod 65521. The next token is (sum of the pages + s + seed) mod 251, or
under a grammar the first allowed token from there on.
"""

from dataclasses import dataclass, field

import numpy as np

from daybreak_engine.scheduler.step import PLACEHOLDER, Chunk, LogprobsColumns, RunnerOutput, RunnerUsage
from kvstore.keys import BLOCK_TOKENS
from testkit.toy_kv import ToyKV

VOCAB = 251
MODULUS = 65521
POISON = 1_000_003  # Fills unwritten state, so that reading it changes the output.


def expected_reply(inputs, count, *, slots, seed=0, allows=None):
    """Return the `count` tokens that `ToyRunner` should generate, computed without pages, slots or chunks.

    `slots` says whether the runner has recurrent state. `allows(output, token)` defines a grammar.
    """
    inputs, total, state = [int(x) for x in inputs], 0, 0
    prompt_length = len(inputs)
    for position in range(prompt_length + count - 1):
        total += (position + 1) * inputs[position]
        state = (3 * state + inputs[position]) % MODULUS if slots else 0
        if position >= prompt_length - 1:
            token = (total + state + seed) % VOCAB
            while allows and not allows(inputs[prompt_length:], token):
                token = (token + 1) % VOCAB
            inputs.append(token)
    return inputs[prompt_length:]


def expected_prompt_logprobs(prompt):
    """Return the prompt logprobs that `ToyRunner` should report."""
    return [-float(total % VOCAB) for total in np.cumsum(np.arange(1, len(prompt) + 1) * prompt)[:-1]]


@dataclass
class _Row:
    sampling: object
    pages: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    last_token: int | None = None


def _logprobs(token_ids, values):
    """Return logprobs in which each token is its own only alternative."""
    values = -np.array(values, np.float32)
    return LogprobsColumns(values, np.array(token_ids, np.int32)[:, None], values[:, None])


class ToyRunner:
    """Implements `Runner` with the toy arithmetic.

    `steps` records each step's (start, end) ranges, and `num_placeholders` counts the tokens that ran ahead.
    Tests may set `before_step`, which gets the `SchedulerOutput`, to block or fail a step.
    """

    device = "cpu"
    backend = "toy"
    fallbacks = ()
    ranks, depth, communication_seconds = 1, 1, 0.0
    is_asynchronous = False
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
        self.num_placeholders = 0
        self.before_step = lambda step: None
        self._rows = {}
        self._unsampled = None

    def start(self, step):
        assert self._unsampled is None, "The previous step has not got its bitmask"
        self.before_step(step)
        self._update_rows(step)
        chunks = [
            Chunk(row, slot, position, np.array([token]), 1)
            for row, slot, position, token in step.decoding.T.tolist()
        ]
        chunks += step.chunks
        self.steps.append([(chunk.start, chunk.end) for chunk in chunks])
        output, scored_ids, scores, proposals = RunnerOutput(), [], [], []
        for chunk in chunks:
            totals, states = self._forward(chunk)
            scored_ids += chunk.scored_token_ids.tolist()
            scores += (totals[chunk.first_scored :][: len(chunk.scored_token_ids)] % VOCAB).tolist()
            proposals.append([int(totals[back] + states[back]) for back in range(-chunk.num_samples, 0)])
        output.prompt_logprobs = _logprobs(scored_ids, scores)
        self._unsampled = step.masked_samples, chunks, proposals, output
        if not step.masked_samples:
            self.sample([])
        return lambda: output

    def sample(self, bitmask):
        (masked_samples, chunks, proposals, output), self._unsampled = self._unsampled, None
        masks, tokens = dict(zip(masked_samples, bitmask, strict=True)), []
        for chunk, sums in zip(chunks, proposals, strict=True):
            row, is_reached = self._rows[chunk.row], True
            for total, draft in zip(sums, [*chunk.draft_token_ids, None], strict=False):
                token = (total + row.sampling.seed) % VOCAB
                if (mask := masks.get(len(tokens))) is not None:
                    allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")[:VOCAB]).tolist()
                    token = min(allowed, key=lambda each: (each - token) % VOCAB, default=-1)
                tokens.append(token if is_reached else -1)
                row.last_token = max(token, 0) if chunk.num_samples == 1 else None
                is_reached &= token == draft
        output.token_ids, output.logprobs = np.array(tokens, np.int32), _logprobs(tokens, tokens)

    def _update_rows(self, step):
        for row in step.freed_rows:
            self._rows.pop(row, None)
        for new in step.new_rows:
            self._rows[new.row] = _Row(new.sampling)
        rows, indices, pages = step.new_pages
        for number in set(rows.tolist()):
            row = self._rows[number]
            assert indices[rows == number][0] == len(row.pages)
            row.pages = np.append(row.pages, pages[rows == number])

    def _forward(self, chunk):
        """Write the chunk's state. Return the running sums of the pages, and the slot after each token."""
        row, positions = self._rows[chunk.row], np.arange(chunk.start, chunk.end)
        inputs = chunk.token_ids.astype(np.int64)
        if inputs[0] == PLACEHOLDER:
            inputs[0] = row.last_token
            self.num_placeholders += 1
        for image in chunk.images:
            inputs[image.positions - chunk.start] = image.rows[:, 0]
        pages, offsets = row.pages[positions // self.page_tokens], positions % self.page_tokens
        self.pool[pages, offsets] = ((positions + 1) * inputs)[:, None]
        states = [0] * len(inputs)
        if self.num_slots:
            state = int(self.slots[chunk.slot, 0])
            states = [state := (3 * state + x) % MODULUS for x in inputs.tolist()]
            self.slots[chunk.slot] = state
        if not chunk.num_samples and not len(chunk.scored_token_ids):
            return np.zeros(0), states
        return np.cumsum(self.pool[row.pages, :, -1].ravel()[: chunk.end]), states
