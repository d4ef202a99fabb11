"""The whole model's results, with its own errors left to add up."""

import math

import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.compare import Comparison
from daybreak_cli.tools.verify.model.golden import Golden
from daybreak_cli.tools.verify.model.model_under_test import DECODE, DECODE_STEPS, PREFILL, ModelUnderTest
from daybreak_cli.tools.verify.model.sample import text_sample
from daybreak_cli.tools.verify.model.tolerances import LOGIT_TOLERANCES, fewest_bits
from daybreak_cli.tools.verify.report import VerifyStage
from daybreak_engine.calibration.layerwise import divergences

PASSAGE_TOKENS = 128
USUAL_PERPLEXITY_LIMIT = 50.0
# No trained model has so few tokens. Random test checkpoints do.
SMALLEST_TRAINED_VOCABULARY = 1024


def check_logits(stage: VerifyStage, under_test: ModelUnderTest, golden: Golden) -> float:
    """Returns the limit for this arithmetic."""
    bits = min(*map(fewest_bits, under_test.parts.values()), 8 * golden.points["logits"].dtype.itemsize)
    expected, logits, limit = golden.logits, under_test.run(golden.sample), LOGIT_TOLERANCES[min(bits, 32)]
    errors = _errors(logits, expected)
    if bits >= 32 and errors.max() > limit:
        first = int((errors > limit).nonzero()[0])
        followed = _errors(under_test.run(golden.sample, choices := Comparison(golden, True)), expected)
        earlier = [tie for tie in choices.ties if tie.position <= first]
        if earlier and not choices.divergences:
            stage.note(
                "near-tie",
                f"logits part from position {first} on, after a tie in {earlier[-1]}. "
                "Those below follow the reference's choice",
            )
            errors = followed
    for phase, rows in ((PREFILL, slice(-DECODE_STEPS)), (DECODE, slice(-DECODE_STEPS, None))):
        # Rounding flips a few choices of experts, each of which moves its row a long way.
        kind, error = ("worst", errors[rows].max()) if bits >= 32 else ("median", errors[rows].median())
        same = float((logits[rows].argmax(1) == expected[rows].argmax(1)).float().mean())
        divergence = float(divergences(expected[rows], logits[rows]).mean().clamp_min(0))
        stage.check(
            phase,
            bool(error <= limit and errors[rows].isfinite().all()),
            f"the {kind} row is off by {error:.1e} (limit {limit:.0e}); divergence {divergence:.1e} nats; "
            f"the likeliest token agrees at {same:.0%} of {len(logits[rows])} positions",
        )
    return limit


def check_perplexity(stage: VerifyStage, under_test: ModelUnderTest, limit: float | None) -> None:
    """It needs no reference, so it can tell of weights that the reference has read too."""
    sample = text_sample(under_test.model, min(PASSAGE_TOKENS, under_test.model.architecture.max_positions))
    logits = under_test.run(sample)[:-1]
    perplexity = float(torch.nn.functional.cross_entropy(logits, torch.tensor(sample.tokens[1:])).exp())
    finding = f"{perplexity:,.1f} on plain English"
    if limit is None and logits.shape[1] < SMALLEST_TRAINED_VOCABULARY:
        stage.skip(
            "perplexity",
            f"{finding}, not judged: so small a vocabulary is a test checkpoint's",
            required=False,
        )
    else:
        limit = limit or USUAL_PERPLEXITY_LIMIT
        stage.check("perplexity", perplexity <= limit, f"{finding} (--max-perplexity is {limit:g})")


def _errors(logits: Tensor, expected: Tensor) -> Tensor:
    """A row's mean is left out, as it changes no probability."""
    logits, expected = (x - x.mean(1, keepdim=True) for x in (logits, expected))
    errors: Tensor = (logits - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    return errors.nan_to_num(math.inf, math.inf)
