from dataclasses import replace
from functools import cache

import pytest

from daybreak_cli.tools.verify.model.checks import Options, verify_worker
from daybreak_cli.tools.verify.model.model_under_test import ModelUnderTest
from daybreak_cli.tools.verify.report import VerifyReport
from daybreak_core.architectures.registry import open_model
from daybreak_core.settings import Settings
from testkit.references import SCHEMES, tiny_reference


def settings_for(folder, scheme="w8a8", **options):
    return Settings(str(folder), cache_dir=folder.parent / "cache", threads=1, **SCHEMES[scheme] | options)


def verify(folder, golden=None, scheme="w8a8", options=None, **settings):
    settings, report = settings_for(folder, scheme, **settings), VerifyReport("test")
    verify_worker(report, settings, open_model(settings), golden, options or Options())
    return report


def findings(report, verdict):
    return {c.name: c.finding for stage in report.stages for c in stage.checks if c.verdict == verdict}


def model_under_test_for(folder, golden, scheme):
    settings = settings_for(folder, scheme)
    return ModelUnderTest(settings, open_model(settings), len(golden.sample.tokens))


def with_points(golden, **points):
    return replace(golden, points=golden.points | points)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Gives a family's checkpoint, and its golden values from another implementation."""
    root = tmp_path_factory.mktemp("verify")
    return cache(lambda family, seed=0: tiny_reference(family, root, seed))
