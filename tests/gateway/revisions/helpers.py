"""Provides scripted workers of other models and revisions, and the steps that `daybreak rollout` takes."""

import json
import secrets
import shutil
from types import SimpleNamespace

from tests.gateway.scripted import EOS, NAME, Script, until


def variant(folder, target, *, template=None, swapped=None):
    """Return a copy of a model with another chat template, or with two tokens' ids exchanged."""
    shutil.copytree(folder, target)
    if template:
        (target / "chat_template.jinja").write_text(template)
    if swapped:
        tokenizer = json.loads((target / "tokenizer.json").read_text())
        vocabulary, (one, other) = tokenizer["model"]["vocab"], swapped
        vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]
        (target / "tokenizer.json").write_text(json.dumps(tokenizer))
    return target


def add(mesh, text, *, model=NAME, revision=None, max_model_len=0, **settings):
    """Add a decode worker with a script of its own, and return it once the gateway has read its files."""
    settings |= {"revision_name": revision}
    if "folder" in settings:
        settings["model"] = str(settings.pop("folder"))
    worker = mesh.add("decode", model, text.encode(), settings=settings, max_model_len=max_model_len)
    worker.mesh = SimpleNamespace(script=Script([*text.encode(), EOS]))
    until(lambda: knows(mesh, model, revision or "default"))
    return worker


def knows(mesh, model, revision):
    """Return whether the gateway has loaded the revision."""
    body, headers = {"model": model, "prompt": "a"}, {"x-daybreak-revision": revision}
    return mesh.http.post("/tokenize", json=body, headers=headers).status_code == 200


def states(mesh, model=NAME):
    """Return the rollout state and the traffic share of each of the model's revisions, by name."""
    [found] = [each for each in mesh.http.get("/admin/status").json()["models"] if each["name"] == model]
    return {each["name"]: (each["state"], each["share"]) for each in found["revisions"]}


class Steps:
    """Sends one rollout's steps to `/admin/rollout`. A call requires a 200, and `attempt` does not."""

    def __init__(self, mesh, revision="v2"):
        self._mesh, self._subject = mesh, {"revision": revision, "id": secrets.token_hex(8)}

    def attempt(self, step, share=0, through=None):
        body = {**self._subject, "step": step, "share": share}
        return (through or self._mesh).http.post("/admin/rollout", json=body)

    def __call__(self, step, share=0, through=None):
        response = self.attempt(step, share, through)
        assert response.status_code == 200, response.text
        return response.json()

    def totals(self, share, revision):
        """Return how many conversations all gateways have counted, and how many of them failed."""
        parts = [part for parts in self("hold", share)["canary_stats"].values() for part in parts]
        parts = [part for part in parts if (part["revision"], part["share"]) == (revision, share)]
        return sum(int(part["num_conversations"]) for part in parts), sum(
            len(part["failed_ids"]) for part in parts
        )
