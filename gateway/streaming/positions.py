"""Tracks how much of a stream its client has received, so that a resumed stream leaves that part out."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.errors import RequestError
from gateway.errors import quoted
from gateway.streaming.output_processor import Choice, Delta


@dataclass
class StreamPosition:
    """Records how much of each of a request's outputs (choices) the client has received, for resuming.

    `offsets` has the number of received tokens of each choice. Tokens are counted, and not events, since a
    reply is cut into deltas differently in each run. `finished` has the indexes of the choices whose finish
    reason the client has received.
    """

    offsets: list[int]
    finished: set[int]
    # REST streams send a choice's role and its finish reason in chunks of their own, which have no tokens.
    # These are the choices of which the client has only the role, and those where it lacks only the reason.
    role_only: set[int] = field(default_factory=set)
    reason_missing: set[int] = field(default_factory=set)

    @classmethod
    def from_event_id(cls, text: str) -> Self:
        """Parse the id of a server-sent event, such as "12.7f", into the position that it stands for.

        The id has each choice's number of received tokens, separated by dots. A letter may follow a number:
        `r` if the client has only the chunk with the role, `t` if it has all the text but no finish reason,
        and `f` if it has the finish reason too.

        An empty `text` means that the client has nothing. Raises RequestError if the id is malformed.
        """
        parts = text.split(".") if text else []
        if not all(re.fullmatch("[0-9]{1,10}[tf]?|0r", part) for part in parts):
            raise RequestError(f"Last-Event-ID is {quoted(text)}. Give the `id` of the last event that came.")
        marked = ({i for i, part in enumerate(parts) if part.endswith(letter)} for letter in "frt")
        return cls([int(part.rstrip("frt")) for part in parts], *marked)

    def event_id(self) -> str:
        """Encode this position as the id of a server-sent event, such as "12.7f". See `from_event_id`."""
        letters = (
            dict.fromkeys(self.role_only, "r")
            | dict.fromkeys(self.reason_missing, "t")
            | dict.fromkeys(self.finished, "f")
        )
        return ".".join(f"{offset}{letters.get(index, '')}" for index, offset in enumerate(self.offsets))

    def checked_against(self, choices: Sequence[Choice]) -> "StreamPosition":
        """Validate this position against a request's choices, and return a copy with an offset for each.

        Empty offsets become zeros. Raises RequestError if the number of offsets is wrong, or if an offset
        exceeds its choice's `max_tokens`.
        """
        if not (self.offsets or self.finished):
            return StreamPosition([0] * len(choices), set())
        offsets = self.offsets or [0] * len(choices)
        if len(offsets) != len(choices) or not self.finished <= set(range(len(choices))):
            raise RequestError(f"The stream has {len(choices)} choices. Give one offset for each, or none.")
        for offset, choice in zip(offsets, choices, strict=True):
            if not 0 <= offset <= choice.sampling.max_tokens:
                raise RequestError(
                    f"The offset {offset} is outside a reply of at most {choice.sampling.max_tokens} tokens. "
                    "Give the number of tokens that came."
                )
        return replace(self, offsets=offsets).copy()

    def copy(self) -> "StreamPosition":
        return StreamPosition(
            list(self.offsets), set(self.finished), set(self.role_only), set(self.reason_missing)
        )

    def split(self, choice: Choice, update: SequenceUpdate) -> Iterable[SequenceUpdate]:
        """Return the updates to apply in place of `update`, so that no delta mixes received and new tokens.

        If the update brings the choice up to or past the last token that the client has, the result is a copy
        that ends at that token and has no finish reason, and then the whole update, whose repeated tokens
        `Choice.absorb` skips. Otherwise it is the update alone.
        """
        offset = self.offsets[choice.index]
        if not len(choice.token_ids) < offset <= update.offset + len(update.token_ids):
            return (update,)
        known = SequenceUpdate()
        known.CopyFrom(update)
        known.ClearField("finish_reason")
        del known.token_ids[offset - update.offset :]
        return known, update

    def unseen(self, delta: Delta) -> Delta | None:
        """Return the part of a delta that the client lacks: all of it, only its finish reason, or None.

        The delta must not mix received and new tokens, which `split` ensures.
        """
        if delta.index in self.finished:
            return None
        if delta.offset >= self.offsets[delta.index]:
            return delta
        if not delta.finish_reason:
            return None
        end = delta.offset + len(delta.token_ids)
        return Delta(delta.index, end, "", (), (), (), delta.finish_reason, stop_string=delta.stop_string)
