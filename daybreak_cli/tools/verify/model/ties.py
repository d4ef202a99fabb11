"""Measures how close two different top-k selections, of experts or of sparse-attention keys, are to a tie.

Rounding can flip a selection whose scores nearly tie. The margin tells such a flip from a fault: it is the
change in the scores that would explain the difference, as a fraction of the scores' magnitude.
"""

import math

import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.hooks import RoutingDecision
from daybreak_engine.backends import attention
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import Backend, IndexerInputs

PERTURBATIONS = [10 ** (power / 4) for power in range(-32, 1)]


def routing_margin(decision: RoutingDecision, row: int, theirs: Tensor) -> float:
    """Return how large a change in router scores would explain a token's different choice of experts.

    `row` is the token's index in `decision`, and `theirs` holds the expert ids that the reference chose. A
    small result means a near-tie that rounding could have flipped.

    For Daybreak's and for the reference's experts, find the smallest relative change to the router's bias
    that makes `select_experts` return them. The result is the larger of the two changes, or infinity if none
    of `PERTURBATIONS` is enough.
    """
    logits, reference = decision.logits[row, None].cpu(), Backend(torch.device("cpu"))
    bias = torch.zeros(()) if decision.bias is None else decision.bias.cpu()
    size = 1.0 if decision.routing.sigmoid else float(logits.abs().max())

    def min_perturbation(experts: Tensor) -> float:
        signs = torch.isin(torch.arange(logits.shape[1]), experts) * 2.0 - 1
        for perturbation in PERTURBATIONS:
            _, topk_ids = reference.select_experts(
                logits, decision.routing, bias + signs * perturbation * size
            )
            if set(topk_ids[0].tolist()) == set(experts.tolist()):
                return perturbation
        return math.inf

    return max(min_perturbation(theirs), min_perturbation(decision.topk_ids[row].cpu()))


def selection_margins(
    index: IndexerInputs, batch: ForwardBatch, page_tokens: int, ours: Tensor, theirs: Tensor
) -> Tensor:
    """Return, for each token, how far from a tie two different selections of sparse-attention keys are.

    `ours` and `theirs` are Daybreak's and the reference's selections, as boolean [tokens, key positions]
    masks. The result is the range of the indexer scores of the keys that only one side selected, divided by
    the token's largest absolute score. It is 0 if the selections agree, and infinite if their sizes differ.
    """
    pool, length = page_tokens // index.keys.shape[2], ours.shape[1]
    _, scores = attention.indexer_topk(
        index.queries, index.head_weights, index.keys, batch, length // pool + 1, page_tokens
    )
    scores, disputed = scores.cpu()[:, torch.arange(length) // pool], ours != theirs
    score_range = scores.where(disputed, -math.inf).amax(1) - scores.where(disputed, math.inf).amin(1)
    margins = (score_range / scores.nan_to_num(0, 0, 0).abs().amax(1).clamp_min(1e-30)).nan_to_num(
        math.inf, math.inf
    )
    return margins.where(ours.sum(1) == theirs.sum(1), math.inf).where(disputed.any(1), 0)
