"""The sampling settings that can be large, which all choices of a request share instead of copying."""

from typing import Final

from daybreak.v1.sequence_pb2 import Sampling

FIELDS: Final = ("logit_bias", "stop_token_ids", "grammar")


class Constraints:
    """A request's logit bias, stop tokens and grammar. A choice's own `sampling` leaves these out."""

    def __init__(self, settings: Sampling) -> None:
        """Copy those three fields of `settings`."""
        self.stop_token_ids = frozenset(settings.stop_token_ids)
        self.message = Sampling(**{name: getattr(settings, name) for name in FIELDS})
        self.has_grammar, self.size = bool(settings.grammar), self.message.ByteSize()
