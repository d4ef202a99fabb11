"""Checks the model's logits and perplexity end to end.

Unlike in the layer-by-layer check, no activation is replaced by the reference's, so errors accumulate.
"""

import math

import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.compare import Comparison
from daybreak_cli.tools.verify.model.golden import Golden
from daybreak_cli.tools.verify.model.model_under_test import DECODE, DECODE_STEPS, PREFILL, ModelUnderTest
from daybreak_cli.tools.verify.model.sample import text_sample
from daybreak_cli.tools.verify.model.tolerances import LOGIT_TOLERANCES, min_bits
from daybreak_cli.tools.verify.report import VerifyStage
from daybreak_engine.calibration.layerwise import divergences

PASSAGE_TOKENS = 128
DEFAULT_MAX_PERPLEXITY = 50.0
# A smaller vocabulary indicates a random test checkpoint, whose perplexity means nothing.
MIN_TRAINED_VOCABULARY = 1024


def check_logits(stage: VerifyStage, under_test: ModelUnderTest, golden: Golden) -> float:
    """Compare the prefill and decode logits with the reference's, and return the error limit that was used.

    The limit depends on the lowest precision in the model or in the reference's logits. In float32 it applies
    to the worst token, and otherwise to the median token. After a float32 failure, the model runs again with
    the reference's selections of experts and keys, and that run is judged instead if a near-tie in a
    selection explains the failure. The first run has no hook attached, so its decode steps use graph replay
    as a worker's do.
    """
    bits = min(*map(min_bits, under_test.parts.values()), 8 * golden.points["logits"].dtype.itemsize)
    expected, logits, limit = golden.logits, under_test.run(golden.sample), LOGIT_TOLERANCES[min(bits, 32)]
    errors = _errors(logits, expected)
    if bits >= 32 and errors.max() > limit:
        first = int((errors > limit).nonzero()[0])
        followed = _errors(under_test.run(golden.sample, comparison := Comparison(golden, True)), expected)
        earlier = [tie for tie in comparison.ties if tie.position <= first]
        if earlier and not comparison.divergences:
            stage.note(
                "near-tie",
                f"logits diverge from position {first} on, after a tie in {earlier[-1]}. "
                "The checks below follow the reference's selection",
            )
            errors = followed
    for phase, rows in ((PREFILL, slice(-DECODE_STEPS)), (DECODE, slice(-DECODE_STEPS, None))):
        # Below float32, rounding flips a few expert selections, and each flip gives its row a large error.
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
    """Check that the model's perplexity on a plain English passage is at most `limit`.

    A `limit` of None means `DEFAULT_MAX_PERPLEXITY`, or skips the check if the vocabulary is as small as a
    test checkpoint's. The check needs no reference, so it can reveal damaged weights that the reference has
    read too.
    """
    sample = text_sample(under_test.model, min(PASSAGE_TOKENS, under_test.model.architecture.max_positions))
    logits = under_test.run(sample)[:-1]
    perplexity = float(torch.nn.functional.cross_entropy(logits, torch.tensor(sample.tokens[1:])).exp())
    finding = f"{perplexity:,.1f} on plain English"
    if limit is None and logits.shape[1] < MIN_TRAINED_VOCABULARY:
        stage.skip(
            "perplexity",
            f"{finding}, not judged: such a small vocabulary indicates a test checkpoint",
            required=False,
        )
    else:
        limit = limit or DEFAULT_MAX_PERPLEXITY
        stage.check("perplexity", perplexity <= limit, f"{finding} (--max-perplexity is {limit:g})")


def _errors(logits: Tensor, expected: Tensor) -> Tensor:
    """Return the relative L2 error of each token's logits.

    Each token's mean logit is subtracted first, since a constant shift changes no probability.
    """
    logits, expected = (x - x.mean(1, keepdim=True) for x in (logits, expected))
    errors: Tensor = (logits - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    return errors.nan_to_num(math.inf, math.inf)
