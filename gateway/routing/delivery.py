"""Passes one attempt's output on to the reply, and reports its progress to the quarantine."""

from collections.abc import Callable
from dataclasses import dataclass

from daybreak.v1.sequence_pb2 import SequenceUpdate
from gateway.routing.quarantine import Quarantine
from gateway.routing.retry_state import RetryState
from gateway.streaming.output_processor import Choice


@dataclass(slots=True)
class TokenSink:
    """Holds the two functions that apply a worker's output to a choice. Neither may block.

    `add_token` takes the common case: the choice's next token, if that has no logprobs and is not the first.
    """

    add: Callable[[Choice, SequenceUpdate], None]
    add_token: Callable[[Choice, int], None]


class Delivery:
    """Passes the updates of one attempt at a choice to a `TokenSink`.

    If the choice is suspected of crashing workers, its tokens are held back until it is several tokens past
    the point of its last failure, finishes or migrates. Progress is reported to the quarantine, which may
    then clear the suspicion.
    """

    def __init__(self, choice: Choice, sink: TokenSink, state: RetryState, quarantine: Quarantine) -> None:
        self.choice, self.sink = choice, sink
        self._state, self._quarantine = state, quarantine
        self._withheld: list[SequenceUpdate] = []

    @property
    def is_watching(self) -> bool:
        """Whether the choice has yet to get past a failure. If not, plain tokens may skip this class.

        Once this is False, it stays False for the rest of the attempt.
        """
        return bool(self._state.failures or self._state.suspicion.losses)

    def add(self, update: SequenceUpdate) -> None:
        """Pass an update on, after any that were held back, or else hold it back too."""
        state = self._state
        state.record_update(update)
        self._withheld.append(update)
        if not (state.suspicion.losses and state.must_withhold(update)):
            self.flush()

    def flush(self) -> None:
        """Pass on all the updates that were held back."""
        choice = self.choice
        while self._withheld:
            self.sink.add(choice, self._withheld.pop(0))
        if self.is_watching:
            is_finished = bool(choice.finish_reason)
            self._quarantine.record_progress(self._state, len(choice.token_ids), is_finished=is_finished)

    def count_direct_tokens(self) -> None:
        """Record that the attempt has generated all the choice's tokens, some of which skipped this class."""
        self._state.record_reply_tokens(len(self.choice.token_ids))
