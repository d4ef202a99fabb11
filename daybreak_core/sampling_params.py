"""Declares the sampling parameters, each with its type, default, valid range and description.

The fields of `SamplingParams` are the only declaration in Python. The gateway derives its REST fields, range
checks and defaults from `PARAMETERS`, and both ends convert protos by these names.

To add a parameter, add a field here, give it the same name in `GenerateRequest` (inference.proto), `Sampling`
(sequence.proto) and the client's `Options`, and use it in the sampler. A test checks that all four agree.
"""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

INT32_MAX = 2**31 - 1
MAX_TOP_LOGPROBS = 20


class LogitBias(Mapping[int, float]):
    """Maps token ids to logit biases.

    The entries are kept as two arrays, so that the sampler can add them all in one operation. The choices of
    a request share one instance.
    """

    def __init__(self, token_ids: NDArray[np.int32], biases: NDArray[np.float64]) -> None:
        self.token_ids, self.biases = token_ids, biases

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "LogitBias":
        """Convert a mapping to a `LogitBias`, or return `biases` itself if it already is one."""
        if isinstance(biases, LogitBias):
            return biases
        return cls(np.fromiter(biases, np.int32), np.fromiter(biases.values(), np.float64))

    def __len__(self) -> int:
        return len(self.token_ids)

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_token)

    def __getitem__(self, token_id: int) -> float:
        return self._by_token[token_id]

    @cached_property
    def _by_token(self) -> dict[int, float]:
        return dict(zip(self.token_ids.tolist(), self.biases.tolist(), strict=True))


@dataclass(frozen=True)
class Parameter:
    """Describes one sampling parameter that a request may set."""

    type: Any
    # Shown in the OpenAPI document.
    description: str
    # The inclusive minimum and maximum, of the number itself or of each value in a mapping.
    valid_range: tuple[float, float] | None
    # The value for a request that leaves the parameter out. None if there is no fixed value.
    request_default: Any
    # Whether the model's generation_config.json overrides `request_default`.
    model_sets_default: bool


def _parameter(
    default: Any,
    description: str,
    valid_range: tuple[float, float] | None = None,
    *,
    request_default: Any = MISSING,
    model_sets_default: bool = False,
) -> Any:
    """Return a dataclass field whose metadata describes a `Parameter`.

    `default` is the field's default, or MISSING if the field is required. Requests have the same default,
    unless `request_default` is given. A `request_default` of None means that there is no fixed default.
    """
    metadata = {
        "description": description,
        "valid_range": valid_range,
        "request_default": default if request_default is MISSING else request_default,
        "model_sets_default": model_sets_default,
    }
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class SamplingParams:
    """Holds the sampling parameters of one of a request's `n` outputs (choices), as the engine uses them.

    The gateway has validated every value and filled in the request's defaults. Those are in `PARAMETERS`, and
    can differ from this class's own defaults, where `temperature` is 0 (greedy) and `seed` is 0. For
    `logprobs` and `prompt_logprobs`, None reports nothing, and 0 reports each token's own log-probability
    with no alternatives.
    """

    max_tokens: int = _parameter(
        MISSING,
        "The maximum number of tokens to generate for each choice. Defaults to the rest of the context.",
        (0, INT32_MAX),
        request_default=None,
    )
    min_tokens: int = _parameter(
        0, "The number of tokens to generate before a stop token may be sampled.", (0, INT32_MAX)
    )
    temperature: float = _parameter(
        0.0,
        "Divides the logits before sampling. 0 means greedy decoding.",
        (0, 100),
        request_default=1.0,
        model_sets_default=True,
    )
    top_p: float = _parameter(
        1.0,
        "Samples from the smallest set of most likely tokens whose probabilities add up to this value.",
        (0, 1),
        model_sets_default=True,
    )
    top_k: int = _parameter(
        0,
        "Samples from this many of the most likely tokens. 0 or -1 keeps every token.",
        (-1, INT32_MAX),
        model_sets_default=True,
    )
    min_p: float = _parameter(
        0.0,
        "Excludes tokens whose probability is below this fraction of the most likely token's.",
        (0, 1),
        model_sets_default=True,
    )
    presence_penalty: float = _parameter(
        0.0, "Subtracted from the logit of each token that has already been generated.", (-2, 2)
    )
    frequency_penalty: float = _parameter(
        0.0, "Subtracted from a token's logit once for each time that it has been generated.", (-2, 2)
    )
    repetition_penalty: float = _parameter(
        1.0,
        "Penalizes tokens that are in the prompt or the reply: it divides their positive logits and "
        "multiplies their negative ones.",
        (0.01, 100),
        model_sets_default=True,
    )
    logit_bias: Mapping[int, float] = _parameter({}, "Values to add to the logits, by token id.", (-100, 100))
    seed: int = _parameter(
        0,
        "The seed for sampling. Defaults to a random seed, which the reply reports.",
        (-(2**63), 2**63 - 1),
        request_default=None,
    )
    # The index of this choice in its request, which gives it its own random stream. The gateway assigns it.
    choice: int = 0
    stop_token_ids: frozenset[int] = _parameter(frozenset(), "Token ids that end the reply when generated.")
    logprobs: int | None = _parameter(
        None,
        "Reports each generated token's log-probability, with this many of the most likely alternatives.",
        (0, MAX_TOP_LOGPROBS),
    )
    prompt_logprobs: int | None = _parameter(
        None,
        "Reports each prompt token's log-probability, with this many of the most likely alternatives.",
        (0, MAX_TOP_LOGPROBS),
    )

    @property
    def has_penalties(self) -> bool:
        """Whether a penalty makes sampling depend on the tokens so far."""
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


# The parameters that a request may set, by name.
PARAMETERS = {
    each.name: Parameter(each.type, **each.metadata) for each in fields(SamplingParams) if each.metadata
}
