"""Tests rollouts on real processes under steady load, during which no request may fail."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from daybreak_core.hub.source import fetch_weights
from testkit.mesh.processes import COMMAND, SMOLLM, Server, daybreak, environment, eventually
from testkit.mesh.rollouts import KEY, NAME, WORKERS, Load, arguments, damaged, roll_out, scrambled
from tests.gateway.conftest import image_part, png, user

# The slowdown limit is out of reach, since a loaded test machine can make any revision look slow.
QUICK = ("--stage-seconds", 0.5, "--min-requests", 5, "--shares", "30,60", "--max-slowdown", 1000)


@contextlib.contextmanager
def serving(start_mesh, cache, folder, revisions):
    """Run a whole mesh, and a `serve --join` for each of `revisions`, which maps names to arguments."""
    with contextlib.ExitStack() as stack:
        mesh = stack.enter_context(start_mesh(folder, *WORKERS, api_key=KEY))
        joining = (*WORKERS, *cache, "--join", mesh.url, "--api-key", KEY)
        joined = [
            stack.enter_context(Server(*flags, *joining, "--revision-name", name))
            for name, flags in revisions.items()
        ]
        for server in joined:
            server.wait_for("no traffic until `daybreak rollout")
        yield mesh


@contextlib.contextmanager
def under_way(mesh, revision, *options):
    """Start a rollout, and yield its process once it is in a first stage that lasts until interrupted."""
    options = ("--shares", 50, "--stage-seconds", 600, "--json", *options)
    line = map(str, (*COMMAND, *arguments(mesh, revision, *options)))
    with subprocess.Popen([*line], env=environment(), stdout=subprocess.PIPE) as process:
        try:
            eventually(lambda: share_of(mesh, revision) == 0.5, 120)
            yield process
        finally:
            process.kill()


def share_of(mesh, revision):
    [model] = mesh.http.get("/admin/status").json()["models"]
    return next(each["share"] for each in model["revisions"] if each["name"] == revision)


def service_of(mesh, revision, role="decode"):
    return next(
        each for each in mesh.services(role) if (each["revision"], each["state"]) == (revision, "ready")
    )


def is_ready(mesh, revision):
    return any((each["revision"], each["state"]) == (revision, "ready") for each in mesh.services("decode"))


def test_damaged_weights_are_rolled_back_and_another_scheme_is_promoted(
    start_mesh, cache, checkpoint, tmp_path
):
    folder = checkpoint("llama")
    revisions = {
        "good": (folder, "--quantization", "none"),
        "bad": (damaged(folder, tmp_path / "bad", scrambled("layers.0.")),),
    }
    with serving(start_mesh, cache, folder, revisions) as mesh, Load(mesh) as load:
        status, report = roll_out(mesh, "bad", *QUICK)
        assert (status, report["outcome"], report["stable"]) == (3, "rolled_back", "default")
        assert [(check["name"], check["verdict"]) for check in report["checks"]] == [("answers", "fail")]
        assert set(load.turns) == {"default"}

        result = daybreak(*arguments(mesh, "good", *QUICK))
        print(result.stdout, result.stderr)
        assert result.returncode == 0 and "good is promoted" in result.stdout
        assert "time to first token" in result.stdout
        promoted_at = len(load.chats)
        eventually(lambda: len(load.chats) > promoted_at + 4)
    assert all(len(set(chat)) == 1 for chat in load.chats)
    assert load.chats[0][0] == "default"
    assert {chat[0] for chat in load.chats[promoted_at:]} == {"good"}


@pytest.mark.long
def test_canaries_that_crash_or_give_nan_and_commands_that_are_killed(
    start_mesh, cache, checkpoint, tmp_path
):
    folder = checkpoint("llama")
    overflow = damaged(folder, tmp_path / "nan", lambda name, v: v.sign() * 3e38 if "norm" in name else v)
    revisions = {"good": (folder,), "nan": (overflow, "--quantization", "none", "--dtype", "float32")}
    with serving(start_mesh, cache, folder, revisions) as mesh:
        with Load(mesh) as load:
            status, report = roll_out(mesh, "nan", *QUICK)
            assert status == 3 and "not finite" in report["reason"]

            with under_way(mesh, "good") as process:
                eventually(lambda: load.turns["good"] > 3)
                assert "is under way" in daybreak(*arguments(mesh, "nan")).stderr
                os.kill(service_of(mesh, "good")["pid"], signal.SIGKILL)
                report = json.loads(process.communicate(timeout=120)[0])
                assert (process.returncode, report["stable"]) == (3, "default")

            eventually(lambda: is_ready(mesh, "good"), 120)
            for interruption in (signal.SIGINT, signal.SIGTERM):
                with under_way(mesh, "good") as process:
                    process.send_signal(interruption)
                    assert (process.wait(60), share_of(mesh, "good")) == (3, 0)
            with under_way(mesh, "good") as process:
                process.kill()
                eventually(lambda: share_of(mesh, "good") == 0, 60)

        # With no clients, the command makes its own traffic. The gateway and Redis die under it.
        with under_way(mesh, "good", "--stage-seconds", 8, "--max-slowdown", 1000) as process:
            [redis] = [each for each in mesh.descendants() if each.name().endswith("-server")]
            os.kill(mesh.services("gateway")[0]["pid"], signal.SIGKILL)
            redis.kill()
            report = json.loads(process.communicate(timeout=180)[0])
            assert report["outcome"] == "promoted", report

        assert daybreak("drain", service_of(mesh, "default")["id"], *arguments(mesh, "")[2:]).returncode == 0
        mesh.wait_for("no longer in use, so it is not restarted", 30)
        assert mesh.complete("Hi")["system_fingerprint"] == "good"


@pytest.mark.long
def test_revisions_share_no_blocks_or_embeddings_and_a_damaged_encoder_is_found(
    start_mesh, cache, checkpoint, tmp_path
):
    """The twin revision has identical weights, and a store node offers every block and embedding to all."""
    folder = checkpoint("idefics3")
    blind = damaged(folder, tmp_path / "blind", scrambled("connector"))
    revisions = {"twin": (folder, "--kv-dir", tmp_path / "kv"), "blind": (blind,)}
    with serving(start_mesh, cache, folder, revisions) as mesh:

        def ask(revision):
            body = {
                "messages": user([image_part(png()), {"type": "text", "text": "x" * 100}]),
                "max_tokens": 4,
            }
            headers = {"x-daybreak-revision": revision}
            reply = mesh.http.post("/v1/chat/completions", json=body | {"seed": 1}, headers=headers).json()
            return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        answer, cached = ask("default")
        assert cached == 0 and ask("default")[1] > 0
        eventually(lambda: mesh.total("kv_entries", "kvstore") and not mesh.total("kv_saves_pending"))
        assert ask("twin") == (answer, 0)
        assert mesh.total("kv_hits_memory", "kvstore") + mesh.total("kv_hits_disk", "kvstore") == 0

        # Random weights take little notice of an image, so the default limit would let this through.
        status, report = roll_out(mesh, "blind", *QUICK, "--min-similarity", 0.9)
        verdicts = {check["name"]: check["verdict"] for check in report["checks"]}
        assert (status, verdicts) == (3, {"answers": "pass", "answers on images": "fail"})


@pytest.mark.long
def test_a_model_of_another_family_joins_under_load(start_mesh, cache, checkpoint):
    folder, other = checkpoint("llama"), checkpoint("idefics3")
    body = {"messages": user([image_part(png())]), "max_tokens": 8, "temperature": 0}
    with start_mesh(other, "--threads", 1) as alone:
        expected = alone.http.post("/v1/chat/completions", json=body).json()["choices"]
    with serving(start_mesh, cache, folder, {}) as mesh, Load(mesh):
        joining = (*cache, "--join", mesh.url, "--api-key", KEY)
        refused = daybreak("serve", folder, *WORKERS, *joining, "--quantization", "none")
        assert refused.returncode == 1 and "Give --revision-name" in refused.stderr
        with Server(other, *joining, "--threads", 1, "--served-model-name", "eyes") as server:
            server.wait_for("has joined")
            reply = mesh.http.post("/v1/chat/completions", json=body | {"model": "eyes"}).json()
            assert (reply["model"], reply["choices"]) == ("eyes", expected)
            assert mesh.complete("Hi")["model"] == NAME
            access = ("--url", mesh.url, "--api-key", KEY)
            before = mesh.total("prefilled_tokens", "prefill")  # Only the other model has such a worker.
            result = daybreak("bench", *access, "--model", "eyes", "--num-prompts", 2, "--input-len", 40)
            assert result.returncode == 0 and mesh.total("prefilled_tokens", "prefill") > before
            assert f"The models are: {NAME}, eyes" in daybreak("bench", *access, "--model", "x").stderr


@pytest.mark.long
def test_a_real_model(start_mesh, cache, tmp_path):
    folder = fetch_weights(SMOLLM)[0].parent
    revisions = {
        "w4a16": (SMOLLM, "--quantization", "w4a16"),
        "bad": (damaged(folder, tmp_path / "bad", scrambled("layers.11.mlp.down_proj")),),
    }
    with serving(start_mesh, cache, SMOLLM, revisions) as mesh, Load(mesh, clients=1) as load:
        assert roll_out(mesh, "bad", *QUICK)[0] == 3
        assert roll_out(mesh, "w4a16", *QUICK)[0] == 0
        eventually(lambda: load.turns["w4a16"] > 3)
    assert "bad" not in load.turns and all(len(set(chat)) == 1 for chat in load.chats)
