"""Declares the sampling parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class LogitBias(Mapping[int, float]):
    """Biases by token id, kept as two arrays that the sampler adds at once and that choices can share."""

    def __init__(self, token_ids: NDArray[np.int32], biases: NDArray[np.float64]) -> None:
        self.token_ids, self.biases = token_ids, biases

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "LogitBias":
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
class SamplingParams:
    """How one choice draws its tokens. The gateway has validated every field."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    choice: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    # How many alternatives to report with each log-probability. None reports nothing.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
