"""The steps that a worker tries before it sizes its pool. They follow from the settings, so ranks agree."""


def trial_steps(max_rows: int, max_sequences: int, longest: int, page_tokens: int) -> list[list[range]]:
    """The longest chunk, the most rows over the most sequences, the widest decode step, and the smallest.

    A sequence's range is its rows' places among the pool's tokens, and its context starts with their
    first page. Sequences share pages, as a page for each could take more memory than the step itself.
    """
    sequences = min(max_sequences, max_rows)
    rows = min(max_rows, sequences * longest)
    spread = [(rows + number) // sequences for number in range(sequences)]
    steps = []
    for counts in dict.fromkeys(map(tuple, ([min(max_rows, longest)], spread, [1] * sequences, [1]))):
        spans, start = [], 0
        for count in counts:
            if start % page_tokens + count > longest:
                start += -start % page_tokens
            spans.append(range(start, start := start + count))
        steps.append(spans)
    return steps
