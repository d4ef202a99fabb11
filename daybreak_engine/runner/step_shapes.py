"""Chooses the batch shapes that a runner profiles, pads steps to, and captures as graphs."""

from daybreak_engine.runner.persistent_batch import StepShape

# A backend that pads steps has a graph for each of these numbers of decoding requests. Larger steps run
# eagerly, because the device then takes longer than the host does to launch the kernels.
PADDED_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32), *range(512, 1025, 64))
# A step with draft tokens is captured only up to these sizes. Such steps come in many shapes, and Python's
# overhead matters less as they grow.
MAX_CAPTURED_DRAFT_SEQUENCES = 4
MAX_CAPTURED_DRAFT_TOKENS = 64


def padded_sizes(largest: int) -> list[int]:
    """Return the ascending sizes to which decode steps of up to `largest` requests are padded."""
    return sorted({min(size, largest) for size in PADDED_SIZES})


def is_worth_a_graph(shape: StepShape) -> bool:
    """Return whether to capture a step of this shape, given that it samples after each of its tokens."""
    return shape.tokens == shape.sequences or (
        shape.sequences <= MAX_CAPTURED_DRAFT_SEQUENCES and shape.tokens <= MAX_CAPTURED_DRAFT_TOKENS
    )


def draft_shapes(max_tokens: int, max_sequences: int, max_drafts: int) -> list[StepShape]:
    """Return every shape that is worth a graph and has draft tokens, up to `max_drafts` for a request."""
    return [
        StepShape(tokens, sequences, tokens)
        for sequences in range(1, min(max_sequences, MAX_CAPTURED_DRAFT_SEQUENCES) + 1)
        for tokens in range(
            sequences + 1, min(max_tokens, sequences * (1 + max_drafts), MAX_CAPTURED_DRAFT_TOKENS) + 1
        )
    ]


def profile_run_steps(max_rows: int, max_sequences: int, longest: int, page_tokens: int) -> list[list[range]]:
    """Return the batch shapes of the profile run, which measures peak memory before the KV cache is sized.

    There are up to four steps: the longest prefill chunk, `max_rows` tokens spread over `max_sequences`
    requests, the largest decode batch, and a single token. The shapes depend only on the settings, so all
    ranks run the same steps. `longest` is the model's context length.

    Each step is a list with one range for each request, which gives the KV cache positions of the request's
    tokens. The requests are packed into shared pages, because a page for each could take more memory than the
    step itself. A request's context reaches back only to the start of its first token's page.
    """
    sequences = min(max_sequences, max_rows)
    rows = min(max_rows, sequences * longest)
    evenly_split = [(rows + number) // sequences for number in range(sequences)]
    steps = []
    for counts in dict.fromkeys(map(tuple, ([min(max_rows, longest)], evenly_split, [1] * sequences, [1]))):
        spans, start = [], 0
        for count in counts:
            if start % page_tokens + count > longest:
                start += -start % page_tokens
            spans.append(range(start, start := start + count))
        steps.append(spans)
    return steps
