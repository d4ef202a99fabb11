"""Builds a grammar matcher for each request that has a grammar or a reasoning budget."""

import threading

from llguidance import LLMatcher

from daybreak.v1 import sequence_pb2
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.generation import read_generation_defaults
from daybreak_core.errors import RequestError
from daybreak_core.tokenizer.grammar_vocabulary import GrammarVocabulary, export_vocabulary
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from daybreak_engine.scheduler.structured_output import GrammarMatcher, ReasoningBudget
from daybreak_engine.worker.messages import reply_token_ids


class GrammarMatcherFactory:
    """Compiles grammars and builds matchers for one model.

    It loads the tokenizer on first use, so a worker that serves no structured output never reads it.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._loading = model, threading.Lock()
        self._vocabulary: GrammarVocabulary | None = None

    def compile(self, grammar: str) -> LLMatcher:
        """Compile a grammar once, for several matchers to copy.

        This blocks, so call it off the event loop.
        """
        return self._loaded().matcher(grammar)

    def build(self, message: sequence_pb2.Sequence, compiled: LLMatcher | None = None) -> GrammarMatcher:
        """Build a request's matcher, advanced past any output tokens in `message`.

        `compiled` is copied and used instead of the message's grammar. This may load the tokenizer or compile
        the grammar, so call it off the event loop. Raise RequestError if the reasoning budget is invalid, or
        if the grammar rejects those output tokens.
        """
        vocabulary, sampling, budget = self._loaded(), message.sampling, None
        if sampling.HasField("reasoning_budget"):
            given = sampling.reasoning_budget
            if not given.end_token_ids or not all(0 <= i < vocabulary.size for i in given.end_token_ids):
                raise RequestError("The model has no tokens with which to end its reasoning.")
            budget = ReasoningBudget(given.tokens, given.start, list(given.end_token_ids))
        return GrammarMatcher(vocabulary, compiled or sampling.grammar, budget, reply_token_ids(message))

    def _loaded(self) -> GrammarVocabulary:
        with self._loading:
            if self._vocabulary is None:
                tokenizer = load_tokenizer(self._model)
                ends = read_generation_defaults(self._model, tokenizer).end_token_ids
                tokens = export_vocabulary(tokenizer, self._model.architecture.vocab_size, ends)
                self._vocabulary = GrammarVocabulary(tokens, tokenizer)
            return self._vocabulary
