from dataclasses import replace
from functools import cache

import pytest

from daybreak_cli.tools.verify.model.checks import VerifyOptions, verify_worker
from daybreak_cli.tools.verify.model.model_under_test import ModelUnderTest
from daybreak_cli.tools.verify.report import VerifyReport
from daybreak_core.architectures.registry import open_model
from daybreak_core.settings import Settings
from testkit.references import SCHEMES, tiny_reference


def settings_for(folder, scheme="w8a8", **options):
    return Settings(str(folder), cache_dir=folder.parent / "cache", threads=1, **SCHEMES[scheme] | options)


def verify(folder, golden=None, scheme="w8a8", options=None, **settings):
    """Run the in-process stages of `daybreak verify` on a checkpoint folder, and return the report."""
    settings, report = settings_for(folder, scheme, **settings), VerifyReport("test")
    verify_worker(report, settings, open_model(settings), golden, options or VerifyOptions())
    return report


def findings(report, verdict):
    """Return the findings of the report's checks that have this verdict, by check name."""
    return {c.name: c.finding for stage in report.stages for c in stage.checks if c.verdict == verdict}


def model_under_test_for(folder, golden, scheme):
    settings = settings_for(folder, scheme)
    return ModelUnderTest(settings, open_model(settings), len(golden.sample.tokens))


def with_points(golden, **points):
    """Return a copy of the golden values with these points added or replaced."""
    return replace(golden, points=golden.points | points)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Return a cached function that gives a family's checkpoint and its independent golden values."""
    root = tmp_path_factory.mktemp("verify")
    return cache(lambda family, seed=0: tiny_reference(family, root, seed))
