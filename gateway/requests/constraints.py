"""Holds the sampling settings that can be large, so that all choices of a request share one copy."""

from typing import Final

from daybreak.v1.sequence_pb2 import Sampling

CONSTRAINT_FIELDS: Final = ("logit_bias", "stop_token_ids", "grammar")


class Constraints:
    """Holds the sampling settings that can be large: logit bias, stop token ids and grammar.

    All `n` outputs of a request share one instance, so each output's own `Sampling` message omits them.
    """

    def __init__(self, settings: Sampling) -> None:
        """Copy the logit bias, stop token ids and grammar from `settings`."""
        self.stop_token_ids = frozenset(settings.stop_token_ids)
        given = {name: value for name in CONSTRAINT_FIELDS if (value := getattr(settings, name))}
        self.message = Sampling(**given)
        self.has_grammar, self.size = bool(settings.grammar), self.message.ByteSize()
