"""Comparing each point with the reference, and going on from the reference's values.

An error therefore never reaches the next point, and each point's limit is that of a few operators.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.golden import Golden, layer_of
from daybreak_cli.tools.verify.model.hooks import VISION, ForwardHook, Point, Routed, Trail
from daybreak_cli.tools.verify.model.ties import routing_margin, selection_margins
from daybreak_cli.tools.verify.model.tolerances import MEANINGLESS
from daybreak_cli.tools.verify.report import Divergence
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import IndexerInputs
from daybreak_engine.probe.compare import FLOAT32_TOLERANCE, HALF_TOLERANCE


@dataclass
class PointErrors:
    """One point over all steps. It keeps the row that is worst against its limit."""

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
    def share(self) -> float:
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
class Tie:
    name: str
    position: int
    margin: float

    def __str__(self) -> str:
        return f"{self.name} at position {self.position}, by {self.margin:.0e}"


class Comparison(ForwardHook):
    def __init__(self, golden: Golden, only_choices: bool = False) -> None:
        """With `only_choices`, the model keeps its own values, and follows only the reference's choices."""
        super().__init__()
        self._points = golden.points
        self._length = len(golden.sample.tokens)
        self._only_choices = only_choices
        self.point_errors: dict[str, PointErrors] = {}  # In the order of the forward pass.
        self.ties: list[Tie] = []
        self.choices: Counter[str] = Counter()  # How many of each kind had anything to decide.
        self._patch_orders: dict[int, Tensor] = {}

    @property
    def divergences(self) -> list[Divergence]:
        return [errors.divergence() for errors in self.point_errors.values() if errors.failed_in]

    @property
    def unmatched(self) -> list[str]:
        """The reference's points that were not compared: misnamed, or within one of the model's operators."""
        return [name for name in self._points if name not in self.point_errors]

    def on_point(self, point: Point) -> bool:
        stored, x = self._points.get(point.name), point.values
        if stored is None or self._only_choices:
            return False
        whole = self._by_row(point, stored)
        if whole is None:
            self._count(point.name, torch.tensor([math.inf]), 1.0, ["another shape"])
            return False
        expected, limit = whole[self.rows], point.trail.tolerance
        if stored.dtype.itemsize < 4:
            limit = math.hypot(limit, HALF_TOLERANCE)
        # A very short row is measured against a tenth of the usual one.
        lengths = expected.norm(dim=1).clamp_min(0.1 * float(whole.norm(dim=1).median()) + 1e-30)
        if point.usual_lengths is not None:
            lengths = lengths.maximum(point.usual_lengths.cpu())
        if limit < MEANINGLESS:
            errors = (x.cpu().flatten(1) - expected).norm(dim=1) / lengths
            self._count(point.name, errors, limit or FLOAT32_TOLERANCE, point.trail.operators or ["wiring"])
        x.copy_(expected.reshape(x.shape))
        return True

    def on_epsilon(self, name: str, epsilon: float, operator: str) -> None:
        if (stored := self._points.get(name)) is not None:
            ours, theirs = float(stored.new_tensor(epsilon)), float(stored)
            error = abs(ours - theirs) / max(ours, theirs, 1e-30)
            self._count(name, torch.tensor([error]), FLOAT32_TOLERANCE, [operator])
            self.point_errors[name].values = epsilon, theirs

    def on_routing(self, name: str, routed: Routed) -> bool:
        theirs, topk_weights = (self._choices(f"{name}.{part}") for part in ("chosen", "shares"))
        if theirs is None:
            return False
        ours, experts = routed.topk_ids.cpu(), routed.logits.shape[1]
        if theirs.shape != ours.shape or theirs.min() < 0 or theirs.max() >= experts:
            self._count(f"{name}.chosen", torch.tensor([math.inf]), 1.0, ["select_experts"])
            return False
        theirs, margins = theirs.long(), torch.zeros(len(ours))
        differs = (ours.sort().values != theirs.sort().values).any(1)
        for row in differs.nonzero().flatten().tolist():
            margins[row] = routing_margin(routed, row, theirs[row])
        self.choices["experts"] += len(ours)
        self._count_choices(f"{name}.chosen", differs, margins, routed.trail)
        if topk_weights is None or topk_weights.shape != ours.shape:
            return False
        own = (
            torch.zeros(len(ours), experts)
            .scatter(1, ours.long(), routed.topk_weights.cpu())
            .gather(1, theirs)
        )
        own[differs] = topk_weights[differs].float()
        self.on_point(Point(f"{name}.shares", own, routed.trail))
        routed.topk_ids.copy_(theirs)
        routed.topk_weights.copy_(own)
        return not self._only_choices

    def on_topk_indices(
        self, name: str, index: IndexerInputs, batch: ForwardBatch, topk_indices: Tensor, trail: Trail
    ) -> bool:
        if (listed := self._choices(name)) is None:
            return False
        length = self.rows.stop
        seen = torch.arange(length) <= torch.arange(self.rows.start, length)[:, None]
        ours, theirs = (_as_mask(each, length) & seen for each in (topk_indices.cpu(), listed))
        self.choices["keys"] += int((ours != seen).any(1).sum())
        differs, margins = (ours != theirs).any(1), torch.zeros(len(ours))
        if differs.any():
            margins = selection_margins(index, batch, self.ops.page_tokens, ours, theirs)
        self._count_choices(name, differs, margins, trail)
        if not differs.any() or (theirs.sum(1) != ours.sum(1)).any():
            return False
        ascending = torch.arange(length).where(theirs, length).sort().values[:, : topk_indices.shape[1]]
        topk_indices.fill_(-1)[:, : ascending.shape[1]] = ascending.where(ascending < length, -1).to(
            topk_indices
        )
        return True

    def _choices(self, name: str) -> Tensor | None:
        stored = self._points.get(name)
        if stored is not None and (not stored.numel() or stored.numel() % self._length):
            self._count(name, torch.tensor([math.inf]), 1.0, ["another shape"])
            return None
        return None if stored is None else stored.reshape(self._length, -1)[self.rows]

    def _by_row(self, point: Point, stored: Tensor) -> Tensor | None:
        """The reference's values as [all rows, width], if that fits."""
        x = point.values.flatten(1)
        rows = len(x) if self.phase == VISION else self._length
        if not stored.numel() or stored.numel() % rows:
            return None
        whole = stored.reshape(rows, -1).float()
        if point.columns:
            whole = whole[:, point.columns.start : point.columns.stop]
        if whole.shape[1] != x.shape[1]:
            return None
        if self.phase != VISION or not self._is_in_blocks(point):
            return whole
        if rows not in self._patch_orders:  # Implementations list an image's patches in different orders.
            nearest, plain = torch.cdist(x.cpu(), whole).argmin(1), torch.arange(rows)
            self._patch_orders[rows] = nearest if nearest.sort().values.equal(plain) else plain
        return whole[self._patch_orders[rows]]

    def _is_in_blocks(self, point: Point) -> bool:
        return layer_of(point.name) is not None or len(point.values) in self._patch_orders

    def _count_choices(self, name: str, differs: Tensor, margins: Tensor, trail: Trail) -> None:
        for row in (differs & (margins <= trail.tolerance)).nonzero().flatten().tolist():
            self.ties.append(Tie(name, self.rows.start + row, float(margins[row])))
        self._count(name, margins, trail.tolerance, trail.operators)

    def _count(self, name: str, errors: Tensor, limit: float, operators: list[str]) -> None:
        part = "vision" if self.phase == VISION else "text"
        point = self.point_errors.setdefault(name, PointErrors(name, part, layer_of(name), operators))
        error, row = errors.nan_to_num(math.inf, math.inf).max(0)
        if error / limit >= point.share:
            point.error, point.limit, point.row = float(error), limit, (self.rows.start or 0) + int(row)
        if error > limit and self.phase not in point.failed_in:
            point.failed_in.append(self.phase)


def _as_mask(positions: Tensor, length: int) -> Tensor:
    """Padding, and positions that are still to come, land in a spare last column."""
    places = positions.long().where((positions >= 0) & (positions < length), length)
    return torch.zeros(len(places), length + 1, dtype=torch.bool).scatter_(1, places, True)[:, :length]
