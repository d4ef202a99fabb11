"""Fuzzes a real mesh with requests that Schemathesis generates from the OpenAPI document.

The mesh allows no image hosts, so it fetches no generated URL.
"""

import os

import pytest

from tests.e2e.third_party import programs_of, run

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,"
    "unsupported_method"
)
# A random `model` would make most requests fail early, and with no token limit the rest would take minutes.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, **_):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "tiny"
    limit = "max_output_tokens" if case.path == "/v1/responses" else "max_tokens"
    if isinstance(case.body, dict) and case.body.get(limit) is None:
        case.body[limit] = 8
"""


def test_no_request_fails_the_server_or_gets_an_undocumented_reply(start_mesh, checkpoint, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    flags = (
        "--served-model-name",
        "tiny",
        "--max-model-len",
        512,
        "--prefill",
        0,
        "--tool-call-parser",
        "hermes",
    )
    with start_mesh(checkpoint("idefics3"), *flags, api_key="key") as mesh:
        report = run(
            programs_of("agents") / "st", "run", f"{mesh.url}/openapi.json",
            "--header", "Authorization: Bearer key",
            "--checks", CHECKS, "--seed", os.environ.get("FUZZ_SEED", 0), "--max-examples", 100,
            "--suppress-health-check", "all", "--request-timeout", 120, "--continue-on-failure",
            cwd=tmp_path, env={"SCHEMATHESIS_HOOKS": str(tmp_path / "hooks.py")},
        )  # fmt: skip
        print(report)
        assert "Traceback" not in mesh.output
        assert mesh.total("decoded_tokens") > 1000
        mesh.wait_until_idle()
