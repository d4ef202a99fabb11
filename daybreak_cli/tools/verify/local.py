"""Implements `daybreak verify MODEL`: checks in this process and, with `--release`, on real servers."""

import importlib.metadata
import platform
from dataclasses import replace
from datetime import UTC, datetime

from daybreak_cli.launcher.flags import GROUPS
from daybreak_cli.tools.verify.mesh import release
from daybreak_cli.tools.verify.model import checks
from daybreak_cli.tools.verify.model.golden import check_replaceable, read_golden
from daybreak_cli.tools.verify.report import VerifyReport
from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.auto_device import resolve_device
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.distributed.size_checks import check_parallel_sizes


def verify_model(report: VerifyReport, given: Settings, options: checks.VerifyOptions) -> None:
    """Check a model against a reference implementation, and record the results in `report`.

    With `options.release`, servers are then started and tested too, unless a check has failed. Only the
    model, engine and parallelism settings are taken from `given`, so a deployment's config file can be used
    without touching that deployment's Redis or ports.
    """
    settings = _only(given, "Model", "Engine")
    model, golden = open_model(settings), read_golden(options.golden) if options.golden else None
    # Resolve the commit and the device once, so that the release gate's meshes use the ones checked here.
    given = replace(given, revision=model.commit, device=resolve_device(settings).device)
    settings = _only(given, "Model", "Engine")
    parallel_settings = _only(given, "Model", "Engine", "Parallelism") if options.release else settings
    if options.golden and golden:
        golden.check_fit(model, options.golden)
    if options.save_golden:
        check_replaceable(options.save_golden)
    if (options.tokens or 0) > (maximum := model.architecture.max_positions):
        raise SetupError(f"--tokens is {options.tokens}, but the model has {maximum} positions. Lower it.")
    if parallel_settings.nnodes > 1:
        raise SetupError("--release runs on one host. Leave out `nnodes`, and check the cluster with --url.")
    scope, network = checks.declare_network(model)
    check_parallel_sizes(ParallelConfig.of(parallel_settings), scope.divisions, network.num_layers)

    report.subject = model.name
    report.facts |= {
        "family": model.family,
        **({"commit": model.commit} if model.commit else {}),
        "time": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "software": f"Python {platform.python_version()} on {platform.machine()}, "
        f"torch {importlib.metadata.version('torch')}",
    }
    target = checks.verify_worker(report, settings, model, golden, options)
    if options.release and target and not report.failed:
        release.ReleaseGate(report, settings, model, target).run(parallel_settings)
    planned = [*checks.STAGES, *[checks.PROFILE] * options.profile, *release.STAGES * options.release]
    report.not_run = [name for name in planned if name not in [stage.name for stage in report.stages]]


def _only(settings: Settings, *groups: str) -> Settings:
    """Return a copy of `settings` in which every option outside `groups` is reset to its default.

    `groups` are titles of sections of `daybreak serve --help`, such as "Model" or "Engine". `prepare_only` is
    turned off in any case.
    """
    names = [flag.name for group in groups for flag in GROUPS[group] if hasattr(settings, flag.name)]
    return replace(Settings(**{name: getattr(settings, name) for name in names}), prepare_only=False)
