"""Compares each intermediate tensor of a forward pass with a reference implementation's.

After the comparison, the tensor is overwritten with the reference's values, so its error does not propagate.
Each tolerance therefore covers only the operators since the previous compared tensor, and a fault shows up at
the first compared tensor after it. A compared tensor is called a "point".
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.golden import Golden, layer_of
from daybreak_cli.tools.verify.model.hooks import VISION, ForwardHook, OperatorHistory, Point, RoutingDecision
from daybreak_cli.tools.verify.model.ties import routing_margin, selection_margins
from daybreak_cli.tools.verify.model.tolerances import MAX_USEFUL_TOLERANCE
from daybreak_cli.tools.verify.report import Divergence
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import IndexerInputs
from daybreak_engine.probe.compare import FLOAT32_TOLERANCE, HALF_TOLERANCE


@dataclass
class PointErrors:
    """Tracks how far one intermediate tensor is from the reference, over all prefill and decode steps.

    It keeps the row (a token or an image patch) whose error is largest relative to the tolerance, and the
    phases in which the tolerance was exceeded.
    """

    name: str
    part: str
    layer: int | None
    operators: list[str]
    error: float = 0.0
    limit: float = 1.0
    row: int = 0
    failed_in: list[str] = field(default_factory=list)
    values: tuple[float, float] | None = None

    @property
    def fraction_of_limit(self) -> float:
        return self.error / self.limit

    def divergence(self) -> Divergence:
        return Divergence(
            self.part,
            self.layer,
            self.name,
            self.operators,
            self.failed_in,
            self.row,
            self.error,
            self.limit,
            self.values,
        )


@dataclass(frozen=True)
class NearTie:
    """Describes a top-k selection that differs from the reference's only because scores nearly tie."""

    name: str
    position: int
    margin: float

    def __str__(self) -> str:
        return f"{self.name} at position {self.position}, by {self.margin:.0e}"


class Comparison(ForwardHook):
    """Compares each intermediate tensor of a forward pass with the reference's, and collects the mismatches.

    The error of a token is the L2 norm of its difference from the reference, divided by the reference's norm,
    which has a floor so that tiny rows do not inflate it. The tensor is then overwritten with the reference's
    values. A tensor that the reference lacks is left alone, and one whose tolerance reaches
    `MAX_USEFUL_TOLERANCE` is overwritten without being judged.

    If the model selects other experts or sparse-attention keys than the reference, that is a harmless
    near-tie when the scores differ by no more than the tolerance of the operators that computed them, and
    otherwise a divergence. In both cases, the model continues with the reference's selection, unless that is
    incomplete or has another size.
    """

    def __init__(self, golden: Golden, only_selections: bool = False) -> None:
        """Prepare to compare one run of the model with the reference activations in `golden`.

        With `only_selections`, activations are neither compared nor overwritten, and the model follows only
        the reference's selections of experts and keys.
        """
        super().__init__()
        self._points = golden.points
        self._length = len(golden.sample.tokens)
        self._only_selections = only_selections
        self.point_errors: dict[str, PointErrors] = {}  # In the order of the forward pass.
        self.ties: list[NearTie] = []
        # For "experts" and "keys", the number of rows in which there was a selection to make.
        self.num_selections: Counter[str] = Counter()
        self._patch_orders: dict[int, Tensor] = {}

    @property
    def divergences(self) -> list[Divergence]:
        """The intermediate tensors whose error exceeded the tolerance, in the order of the forward pass."""
        return [errors.divergence() for errors in self.point_errors.values() if errors.failed_in]

    @property
    def unmatched(self) -> list[str]:
        """The names of the reference's tensors that were never compared.

        Such a tensor is misnamed, exists only inside one of Daybreak's operators, or had too wide a tolerance
        to be judged.
        """
        return [name for name in self._points if name not in self.point_errors]

    def on_point(self, point: Point) -> bool:
        stored, x = self._points.get(point.name), point.values
        if stored is None or self._only_selections:
            return False
        all_rows = self._golden_rows(point, stored)
        if all_rows is None:
            self._record_errors(point.name, torch.tensor([math.inf]), 1.0, ["shape mismatch"])
            return False
        expected, limit = all_rows[self.rows], point.history.tolerance
        if stored.dtype.itemsize < 4:
            limit = math.hypot(limit, HALF_TOLERANCE)
        # A tiny row would inflate the relative error, so norms are clamped to a tenth of the median.
        norms = expected.norm(dim=1).clamp_min(0.1 * float(all_rows.norm(dim=1).median()) + 1e-30)
        if point.typical_norms is not None:
            norms = norms.maximum(point.typical_norms.cpu())
        if limit < MAX_USEFUL_TOLERANCE:
            errors = (x.cpu().flatten(1) - expected).norm(dim=1) / norms
            self._record_errors(
                point.name, errors, limit or FLOAT32_TOLERANCE, point.history.operators or ["wiring"]
            )
        x.copy_(expected.reshape(x.shape))
        return True

    def on_epsilon(self, name: str, epsilon: float, operator: str) -> None:
        if (stored := self._points.get(name)) is not None:
            ours, theirs = float(stored.new_tensor(epsilon)), float(stored)
            error = abs(ours - theirs) / max(ours, theirs, 1e-30)
            self._record_errors(name, torch.tensor([error]), FLOAT32_TOLERANCE, [operator])
            self.point_errors[name].values = epsilon, theirs

    def on_routing(self, name: str, decision: RoutingDecision) -> bool:
        theirs, topk_weights = (self._golden_selection(f"{name}.{part}") for part in ("chosen", "shares"))
        if theirs is None:
            return False
        ours, experts = decision.topk_ids.cpu(), decision.logits.shape[1]
        if theirs.shape != ours.shape or theirs.min() < 0 or theirs.max() >= experts:
            self._record_errors(f"{name}.chosen", torch.tensor([math.inf]), 1.0, ["select_experts"])
            return False
        theirs, margins = theirs.long(), torch.zeros(len(ours))
        differs = (ours.sort().values != theirs.sort().values).any(1)
        for row in differs.nonzero().flatten().tolist():
            margins[row] = routing_margin(decision, row, theirs[row])
        self.num_selections["experts"] += len(ours)
        self._record_margins(f"{name}.chosen", differs, margins, decision.history)
        if topk_weights is None or topk_weights.shape != ours.shape:
            return False
        own = (
            torch.zeros(len(ours), experts)
            .scatter(1, ours.long(), decision.topk_weights.cpu())
            .gather(1, theirs)
        )
        own[differs] = topk_weights[differs].float()
        self.on_point(Point(f"{name}.shares", own, decision.history))
        decision.topk_ids.copy_(theirs)
        decision.topk_weights.copy_(own)
        return not self._only_selections

    def on_topk_indices(
        self,
        name: str,
        index: IndexerInputs,
        batch: ForwardBatch,
        topk_indices: Tensor,
        history: OperatorHistory,
    ) -> bool:
        if (listed := self._golden_selection(name)) is None:
            return False
        length = self.rows.stop
        visible = torch.arange(length) <= torch.arange(self.rows.start, length)[:, None]
        ours, theirs = (_as_mask(each, length) & visible for each in (topk_indices.cpu(), listed))
        self.num_selections["keys"] += int((ours != visible).any(1).sum())
        differs, margins = (ours != theirs).any(1), torch.zeros(len(ours))
        if differs.any():
            margins = selection_margins(index, batch, self.ops.page_tokens, ours, theirs)
        self._record_margins(name, differs, margins, history)
        if not differs.any() or (theirs.sum(1) != ours.sum(1)).any():
            return False
        ascending = torch.arange(length).where(theirs, length).sort().values[:, : topk_indices.shape[1]]
        topk_indices.fill_(-1)[:, : ascending.shape[1]] = ascending.where(ascending < length, -1).to(
            topk_indices
        )
        return True

    def _golden_selection(self, name: str) -> Tensor | None:
        """Return the reference's expert ids, routing weights or selected keys for this step's tokens.

        `name` is the tensor's name in the reference. The result is None if the tensor is missing, or if it
        has the wrong size, which is also recorded as a divergence.
        """
        stored = self._points.get(name)
        if stored is not None and (not stored.numel() or stored.numel() % self._length):
            self._record_errors(name, torch.tensor([math.inf]), 1.0, ["shape mismatch"])
            return None
        return None if stored is None else stored.reshape(self._length, -1)[self.rows]

    def _golden_rows(self, point: Point, stored: Tensor) -> Tensor | None:
        """Reshape the reference tensor `stored` to [all tokens or patches, width], to compare with `point`.

        Image patches are reordered to match Daybreak's order, where a one-to-one match can be found. Return
        None if the shapes do not fit.
        """
        x = point.values.flatten(1)
        rows = len(x) if self.phase == VISION else self._length
        if not stored.numel() or stored.numel() % rows:
            return None
        all_rows = stored.reshape(rows, -1).float()
        if point.columns:
            all_rows = all_rows[:, point.columns.start : point.columns.stop]
        if all_rows.shape[1] != x.shape[1]:
            return None
        if self.phase != VISION or not self._has_patch_order(point):
            return all_rows
        if rows not in self._patch_orders:  # Implementations list an image's patches in different orders.
            nearest, identity = torch.cdist(x.cpu(), all_rows).argmin(1), torch.arange(rows)
            self._patch_orders[rows] = nearest if nearest.sort().values.equal(identity) else identity
        return all_rows[self._patch_orders[rows]]

    def _has_patch_order(self, point: Point) -> bool:
        """Return whether the reference may list this vision tensor's patches in another order than Daybreak.

        That is so inside the encoder's layers, and for a tensor with as many rows as one already reordered.
        """
        return layer_of(point.name) is not None or len(point.values) in self._patch_orders

    def _record_margins(self, name: str, differs: Tensor, margins: Tensor, history: OperatorHistory) -> None:
        """Record how far one step's top-k selections, of experts or of keys, are from the reference's.

        For each token, `differs` says whether the selection differs, and `margins` gives the relative change
        in scores that would explain the difference. A difference within `history.tolerance` is a near-tie,
        and a larger one is a divergence.
        """
        for row in (differs & (margins <= history.tolerance)).nonzero().flatten().tolist():
            self.ties.append(NearTie(name, self.rows.start + row, float(margins[row])))
        self._record_errors(name, margins, history.tolerance, history.operators)

    def _record_errors(self, name: str, errors: Tensor, limit: float, operators: list[str]) -> None:
        """Add one step's per-token `errors` to the record of the intermediate tensor `name`.

        The record keeps the token with the largest ratio of error to limit so far, and notes the current
        phase if an error exceeds `limit`. `operators` names the operators that produced the tensor, for the
        report.
        """
        part = "vision" if self.phase == VISION else "text"
        point = self.point_errors.setdefault(name, PointErrors(name, part, layer_of(name), operators))
        error, row = errors.nan_to_num(math.inf, math.inf).max(0)
        if error / limit >= point.fraction_of_limit:
            point.error, point.limit, point.row = float(error), limit, (self.rows.start or 0) + int(row)
        if error > limit and self.phase not in point.failed_in:
            point.failed_in.append(self.phase)


def _as_mask(positions: Tensor, length: int) -> Tensor:
    """Convert [rows, k] positions to a boolean [rows, length] mask.

    Padding and positions from `length` on are scattered into an extra column, which is dropped.
    """
    columns = positions.long().where((positions >= 0) & (positions < length), length)
    return torch.zeros(len(columns), length + 1, dtype=torch.bool).scatter_(1, columns, True)[:, :length]
