"""Tracks how far the workers are through a request's prompts, for the progress reports of a long prefill."""

from collections.abc import Sequence

from daybreak.v1.inference_pb2 import Progress
from gateway.streaming.output_processor import Choice


class PrefillProgress:
    """Holds the number of computed prompt tokens of each choice that is in prefill."""

    def __init__(self, choices: Sequence[Choice], choices_per_prompt: int) -> None:
        self._choices, self._n = choices, choices_per_prompt
        self.num_computed_tokens: dict[int, int] = {}  # By choice index. A choice leaves at its next delta.

    def report(self) -> Progress:
        """Return how many prompt tokens have been computed, and the total, summed over the request's prompts.

        A prompt with several choices counts once, with the progress of the choice that is furthest along.
        """
        progress = Progress()
        for first in range(0, len(self._choices), self._n):
            length = len(self._choices[first].prompt.token_ids)
            counts = (
                self.num_computed_tokens.get(choice.index, length if choice.has_begun else 0)
                for choice in self._choices[first : first + self._n]
            )
            progress.computed_tokens += min(max(counts), length)
            progress.prompt_tokens += length
        return progress
