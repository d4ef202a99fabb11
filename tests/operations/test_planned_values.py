"""Renders the chart with the values that `daybreak plan` writes, and checks the example in the docs."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from daybreak_cli.tools.plan.hardware import PROFILES
from tests.daybreak_cli.tools.plan.configs import write_kimi_k31
from tests.daybreak_cli.tools.plan.helpers import as_json, run
from tests.docs.pages import blocks, shell_commands
from tests.operations.chart import pod_templates, render

pytestmark = pytest.mark.operations

PAGE = "docs/planning.md"


def containers_of(objects, role):
    """Return the container of every pod that the role's workloads would create."""
    return [
        template["spec"]["containers"][0]
        for (_, name), each in objects.items()
        if role in name
        for template in pod_templates(each) * each.get("spec", {}).get("replicas", 1)
    ]


def test_the_ascend_cluster_of_the_docs(tmp_path, monkeypatch):
    (script,) = (code for _, code in blocks(PAGE) if "tests.daybreak_cli.tools.plan.configs" in code)
    (shown,) = (code for language, code in blocks(PAGE) if language == "text")
    writing, planning, _ = map(shlex.split, shell_commands(script))
    monkeypatch.chdir(tmp_path)
    write_kimi_k31(Path(writing[-1]))
    printed = [line.rstrip() for line in run(*planning[1:]).stdout.splitlines()]
    assert [line for line in shown.splitlines() if line not in printed] == []

    objects = render(values=yaml.safe_load(Path(planning[-1]).read_text()))
    rows = re.findall(r"^(vision|prefill|decode|kvstore) +(\d+) +(\d+) (?:.* on (\d+) hosts)?", shown, re.M)
    assert len(rows) == 4
    for role, nodes, devices, hosts in rows:
        limits = [each["resources"]["limits"] for each in containers_of(objects, role)]
        assert sum(int(each.get("huawei.com/Ascend910", 0)) for each in limits) == int(devices)
        assert len(limits) == int(nodes) * int(hosts or 1)


def test_the_variants_of_the_ascend_cluster_match_the_docs(tmp_path, monkeypatch):
    (script,) = (code for _, code in blocks(PAGE) if "tests.daybreak_cli.tools.plan.configs" in code)
    writing, planning, _ = map(shlex.split, shell_commands(script))
    monkeypatch.chdir(tmp_path)
    write_kimi_k31(Path(writing[-1]))
    Path("own.toml").write_text("transfer_gb_per_second = 10\n" + (PROFILES / "ascend-a3.toml").read_text())
    # A faster transfer saves no device, because memory sets the number of workers.
    assert as_json(*planning[1:], "--hardware", "own.toml")["cluster"]["devices"] == 257
    sizes = as_json(*planning[1:], "--max-model-len", "1M")["cluster"]["roles"]["decode"]["widths"]
    assert (sizes["tensor_parallel_size"], sizes["pipeline_parallel_size"]) == (16, 6)


def test_cpu_workers_get_their_memory_and_the_flags_that_were_planned_with(checkpoint, tmp_path):
    (own := tmp_path / "cpu.toml").write_text((PROFILES / "h100.toml").read_text().replace('"cuda"', '"cpu"'))
    flags = "--quantization", "w4a8", "--hf-overrides", '{"rms_norm_eps": 0.001}'
    flags += "--hardware", own, "--request-rate", 5, "--helm-values", (values := tmp_path / "values.yaml")
    cluster = as_json("plan", checkpoint("llama"), *flags)["cluster"]
    (decode,) = containers_of(render(values=yaml.safe_load(values.read_text())), "decode")
    memory = int(decode["resources"]["limits"]["memory"].removesuffix("Mi")) << 20
    assert memory > cluster["roles"]["decode"]["memory"]["total"]
    assert "w4a8" in str(decode) and "rms_norm_eps" in str(decode)
