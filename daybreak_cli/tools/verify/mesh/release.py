"""The gate's stages on real processes: one worker, several ranks, the split mesh, load and faults."""

import asyncio
import contextlib
import random
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from daybreak_cli.tools.bench.load import Server
from daybreak_cli.tools.bench.report import TITLES, summarize
from daybreak_cli.tools.bench.workload import Workload, plan_round
from daybreak_cli.tools.verify.mesh.admin_client import Mesh, Reply
from daybreak_cli.tools.verify.mesh.checks import check_against, check_mesh
from daybreak_cli.tools.verify.mesh.child import serving
from daybreak_cli.tools.verify.mesh.fault_injection import run_drill
from daybreak_cli.tools.verify.model.checks import Standard, declare
from daybreak_cli.tools.verify.report import Report, Stage, Table
from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import spare_port
from daybreak_core.settings import Settings
from daybreak_engine.distributed.parallel_config import Grid
from daybreak_engine.distributed.size_checks import check_widths

STAGES = SINGLE, PARALLEL, SPLIT, LOAD, DRILL = (
    "Single worker",
    "Parallel",
    "Split mesh",
    "Load",
    "Fault drill",
)
REQUESTS, AT_ONCE, LONGEST_PART = 24, 12, 32

T = TypeVar("T")


class Gate:
    def __init__(self, report: Report, settings: Settings, model: Model, standard: Standard) -> None:
        """`settings` are for one rank."""
        self._report, self._model, self._standard = report, model, standard
        self._settings = replace(settings, prefill=0, api_key=secrets.token_hex())
        self._url = ""

    def run(self, ranks: Settings) -> None:
        """A stage that fails is the last. `ranks` has the parallel widths, if any were asked for."""
        report, alone = self._report, []
        with report.stage(SINGLE) as stage, self._serving(self._settings):
            alone = self._check(stage)
        if report.failed:
            return
        with report.stage(PARALLEL) as stage:
            if widths := self._widths(stage, ranks):
                with self._serving(widths):
                    self._check(stage)
        if report.failed:
            return
        with contextlib.ExitStack() as split:
            with report.stage(SPLIT) as stage:
                split.enter_context(self._serving(replace(self._settings, prefill=2, decode=2)))
                self._check(stage, alone)
            if not report.failed:
                with report.stage(LOAD) as stage:
                    asyncio.run(self._load(stage))
            if not report.failed:
                with report.stage(DRILL) as stage:
                    self._ask(lambda mesh: run_drill(stage, mesh))

    @contextlib.contextmanager
    def _serving(self, settings: Settings) -> Iterator[None]:
        port = spare_port(settings.host, "--port")
        self._url = f"http://{settings.host}:{port}"
        with serving(replace(settings, port=port, grpc_port=0, api_key=self._settings.api_key)):
            yield

    def _ask(self, work: Callable[[Mesh], Awaitable[T]]) -> T:
        async def run() -> T:
            async with Mesh(self._url, self._settings.api_key, None) as mesh:
                with mesh.explained("answer", "Run `daybreak serve` with the same flags to see its log"):
                    return await work(mesh)

        return asyncio.run(run())

    def _check(self, stage: Stage, alone: Sequence[Reply] = ()) -> list[Reply]:
        golden, limit = self._standard.golden, self._standard.logit_limit
        self._ask(lambda mesh: check_against(stage, mesh, golden, limit))
        return self._ask(lambda mesh: check_mesh(stage, mesh, 0, alone, is_gate=True))

    def _widths(self, stage: Stage, asked: Settings) -> Settings | None:
        """By default two ranks, of the first kind that divides the model."""
        if Grid.of(asked).size == 1:
            if asked.device in ("cuda", "npu") and torch.accelerator.device_count() < 2:
                stage.skip("several ranks", "this host has one accelerator")
                return None
            scope, network = declare(self._model)
            asked = replace(asked, tensor_parallel_size=2)
            try:
                check_widths(Grid.of(asked), scope.divisions, network.depth)
            except SetupError:
                asked = replace(asked, tensor_parallel_size=1, pipeline_parallel_size=2)
        grid = Grid.of(asked)
        kinds = {
            "tensor": grid.tensor,
            "pipeline": grid.stages,
            "data": grid.replicas,
            "context": grid.context,
        }
        words = [f"{kind} {width}" for kind, width in kinds.items() if width > 1]
        self._report.facts["parallel"] = ", ".join(words + ["experts"] * grid.spreads_experts)
        return replace(asked, prefill=0)

    async def _load(self, stage: Stage) -> None:
        part = max(1, min(LONGEST_PART, self._model.max_model_len // 16))  # A word may be several tokens.
        workload = Workload(REQUESTS, part, part, part, AT_ONCE, None, chat=False, ignore_eos=True)
        async with Server(self._url, self._settings.api_key, None) as server:
            await server.warm_up(workload)
            timed = await server.run(plan_round(workload, None, random.Random(0)), workload)
        result = summarize(server.url, server.model, [timed], {})
        errors = "".join(f"; {count} failed with {reason}" for reason, count in result.errors.items())
        finding = f"{result.completed} of {REQUESTS}, {AT_ONCE} at once, gave {result.output_tokens} tokens"
        stage.check("requests", result.output_tokens == REQUESTS * part, finding + errors)
        rows = [(title, result.figures[name]) for name, title in TITLES.items() if name != "goodput"]
        stage.tables.append(Table("Speed, which is not judged", ("Figure", "Value"), rows))
