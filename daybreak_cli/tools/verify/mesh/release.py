"""Runs the end-to-end tests of `daybreak verify --release` on real server processes.

The stages are: a single worker, a worker with several ranks, disaggregated prefill and decode, a load test,
and fault injection.
"""

import asyncio
import contextlib
import random
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from daybreak_cli.tools.bench.load import BenchClient
from daybreak_cli.tools.bench.report import TITLES, summarize
from daybreak_cli.tools.bench.workload import BenchWorkload, generate_round
from daybreak_cli.tools.verify.mesh.admin_client import MeshClient, ScoredReply
from daybreak_cli.tools.verify.mesh.checks import check_against_golden, check_mesh
from daybreak_cli.tools.verify.mesh.child import serving
from daybreak_cli.tools.verify.mesh.fault_injection import inject_faults
from daybreak_cli.tools.verify.model.checks import AccuracyTarget, declare_network
from daybreak_cli.tools.verify.report import Table, VerifyReport, VerifyStage
from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import spare_port
from daybreak_core.settings import Settings
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.distributed.size_checks import check_parallel_sizes

STAGES = SINGLE, PARALLEL, SPLIT, LOAD, FAULTS = (
    "Single worker",
    "Parallel",
    "Split mesh",
    "Load",
    "Fault injection",
)
NUM_REQUESTS, MAX_CONCURRENCY, MAX_PART_LENGTH = 24, 12, 32

T = TypeVar("T")


class ReleaseGate:
    """Starts servers in several configurations, and tests each end to end for `daybreak verify --release`.

    The `settings` passed to the constructor must describe a single rank.
    """

    def __init__(
        self, report: VerifyReport, settings: Settings, model: Model, target: AccuracyTarget
    ) -> None:
        self._report, self._model, self._target = report, model, target
        self._settings = replace(settings, prefill=0, api_key=secrets.token_hex())
        self._url = ""

    def run(self, ranks: Settings) -> None:
        """Test a single worker, several ranks, disaggregated serving, load and faults, until a stage fails.

        `ranks` holds the settings for the multi-rank stage, with any parallel sizes that the user asked for.
        """
        report, alone = self._report, []
        with report.stage(SINGLE) as stage, self._serving(self._settings):
            alone = self._check(stage)
        if report.failed:
            return
        with report.stage(PARALLEL) as stage:
            if parallel := self._parallel_settings(stage, ranks):
                with self._serving(parallel):
                    self._check(stage)
        if report.failed:
            return
        with contextlib.ExitStack() as split:
            with report.stage(SPLIT) as stage:
                split.enter_context(
                    self._serving(replace(self._settings, prefill=2, decode=2, route="split"))
                )
                self._check(stage, alone)
            if not report.failed:
                with report.stage(LOAD) as stage:
                    asyncio.run(self._load(stage))
            if not report.failed:
                with report.stage(FAULTS) as stage:
                    self._with_client(lambda mesh: inject_faults(stage, mesh))

    @contextlib.contextmanager
    def _serving(self, settings: Settings) -> Iterator[None]:
        port = spare_port(settings.host, "--port")
        self._url = f"http://{settings.host}:{port}"
        with serving(replace(settings, port=port, grpc_port=0, api_key=self._settings.api_key)):
            yield

    def _with_client(self, work: Callable[[MeshClient], Awaitable[T]]) -> T:
        async def run() -> T:
            async with MeshClient(self._url, self._settings.api_key, None) as mesh:
                with mesh.explain_errors("answer", "Run `daybreak serve` with the same flags to see its log"):
                    return await work(mesh)

        return asyncio.run(run())

    def _check(self, stage: VerifyStage, alone: Sequence[ScoredReply] = ()) -> list[ScoredReply]:
        """Check the running server's accuracy and consistency, and record the results in `stage`.

        Prompt logprobs are compared with the reference implementation's. Replies from a cold prefix cache are
        compared with cached and batched replies, and with `alone`, the single-worker stage's replies, if
        given. Return the cold-cache replies.
        """
        golden, limit = self._target.golden, self._target.logit_limit
        self._with_client(lambda mesh: check_against_golden(stage, mesh, golden, limit))
        return self._with_client(lambda mesh: check_mesh(stage, mesh, 0, alone, is_release=True))

    def _parallel_settings(self, stage: VerifyStage, asked: Settings) -> Settings | None:
        """Return the settings for the multi-rank stage, and record its parallel sizes in the report.

        The parallel sizes in `asked` are used if they give several ranks. The default is two ranks: tensor
        parallel if the model can be sharded in two, and otherwise pipeline parallel. If the default needs a
        second accelerator that this host lacks, a skip is recorded in `stage` and the result is None.
        """
        if ParallelConfig.of(asked).world_size == 1:
            if asked.device in ("cuda", "npu") and torch.accelerator.device_count() < 2:
                stage.skip("several ranks", "this host has one accelerator")
                return None
            scope, network = declare_network(self._model)
            asked = replace(asked, tensor_parallel_size=2)
            try:
                check_parallel_sizes(ParallelConfig.of(asked), scope.divisions, network.num_layers)
            except SetupError:
                asked = replace(asked, tensor_parallel_size=1, pipeline_parallel_size=2)
        config = ParallelConfig.of(asked)
        kinds = {
            "tensor": config.tp_size,
            "pipeline": config.pp_size,
            "data": config.dp_size,
            "context": config.dcp_size,
        }
        words = [f"{kind} {size}" for kind, size in kinds.items() if size > 1]
        self._report.facts["parallel"] = ", ".join(words + ["experts"] * config.expert_parallel)
        return replace(asked, prefill=0)

    async def _load(self, stage: VerifyStage) -> None:
        """Send concurrent requests, check that all give replies of the full length, and report the speed."""
        part = max(1, min(MAX_PART_LENGTH, self._model.max_model_len // 16))  # A word may be several tokens.
        workload = BenchWorkload(
            NUM_REQUESTS, part, part, part, MAX_CONCURRENCY, None, chat=False, ignore_eos=True
        )
        async with BenchClient(self._url, self._settings.api_key, None) as server:
            await server.warm_up(workload)
            timed = await server.run(generate_round(workload, None, random.Random(0)), workload)
        result = summarize(server.url, server.model, [timed], {})
        errors = "".join(f"; {count} failed with {reason}" for reason, count in result.errors.items())
        finding = f"{result.completed} of {NUM_REQUESTS}, {MAX_CONCURRENCY} at once, "
        finding += f"gave {result.output_tokens} tokens"
        stage.check("requests", result.output_tokens == NUM_REQUESTS * part, finding + errors)
        rows = [(title, result.figures[name]) for name, title in TITLES.items() if name != "goodput"]
        stage.tables.append(Table("Speed, which is not judged", ("Figure", "Value"), rows))
