"""How nearly two different choices of experts or of keys tie. A margin is a share of the scores' size."""

import math

import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.hooks import Routed
from daybreak_engine.backends import attention
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import Backend, IndexerInputs

NUDGES = [10 ** (power / 4) for power in range(-32, 1)]


def routing_margin(routed: Routed, row: int, theirs: Tensor) -> float:
    """Return the smallest change of the router's scores with which `select_experts` makes either choice."""
    logits, oracle = routed.logits[row, None].cpu(), Backend(torch.device("cpu"))
    bias = torch.zeros(()) if routed.bias is None else routed.bias.cpu()
    size = 1.0 if routed.routing.sigmoid else float(logits.abs().max())

    def least_nudge(choice: Tensor) -> float:
        signs = torch.isin(torch.arange(logits.shape[1]), choice) * 2.0 - 1
        for nudge in NUDGES:
            _, topk_ids = oracle.select_experts(logits, routed.routing, bias + signs * nudge * size)
            if set(topk_ids[0].tolist()) == set(choice.tolist()):
                return nudge
        return math.inf

    return max(least_nudge(theirs), least_nudge(routed.topk_ids[row].cpu()))


def selection_margins(
    index: IndexerInputs, batch: ForwardBatch, page_tokens: int, ours: Tensor, theirs: Tensor
) -> Tensor:
    """For each row, the spread of the scores in dispute. The choices are masks of [rows, positions]."""
    pool, length = page_tokens // index.keys.shape[2], ours.shape[1]
    _, scores = attention.indexer_topk(
        index.queries, index.head_weights, index.keys, batch, length // pool + 1, page_tokens
    )
    scores, disputed = scores.cpu()[:, torch.arange(length) // pool], ours != theirs
    spread = scores.where(disputed, -math.inf).amax(1) - scores.where(disputed, math.inf).amin(1)
    margins = (spread / scores.nan_to_num(0, 0, 0).abs().amax(1).clamp_min(1e-30)).nan_to_num(
        math.inf, math.inf
    )
    return margins.where(ours.sum(1) == theirs.sum(1), math.inf).where(disputed.any(1), 0)
