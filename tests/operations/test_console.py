"""Drives the console in a browser, against a real gateway with scripted workers."""

import asyncio
import contextlib
import io
import itertools
import re
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

from daybreak_cli.launcher.private_redis import PrivateRedis
from daybreak_core.mesh.node import join
from gateway.service import serve
from testkit.browser import Console, chromium
from tests.gateway.admission.test_tenants import entry
from tests.gateway.conftest import png
from tests.gateway.scripted import EOS, Script, ScriptedMesh, until

pytestmark = pytest.mark.operations

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>&amp;</b> [a](//x)'
LOST = "ERR_CONNECTION|ERR_EMPTY|ERR_INCOMPLETE"
# A script that dispatches the event of a file being pasted or dropped.
DISPATCH_FILE = """(target, [kind, name, type, bytes]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], name, { type }));
    const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
    target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def new_mesh(checkpoint):
    with PrivateRedis() as redis:
        yield lambda **settings: ScriptedMesh(checkpoint("idefics3"), redis.url, **settings)


@pytest.fixture(scope="module")
def full_mesh(new_mesh):
    with new_mesh() as mesh:
        for role in ("vision", "prefill", "decode", "decode"):
            mesh.add(role)
        yield mesh


@pytest.fixture
def mesh(full_mesh):
    full_mesh.script = Script()
    return full_mesh


def test_images_are_picked_pasted_and_dropped(browser, mesh):
    with Console(browser, mesh.url) as console:
        with console.page.expect_file_chooser() as chooser:
            console.page.get_by_label("Attach an image").click()
        chooser.value.set_files({"name": "red.png", "mimeType": "image/png", "buffer": png("red")})
        for kind, target, colour in (("paste", "#prompt", "blue"), ("drop", "#mesh", "green")):
            console(target).evaluate(DISPATCH_FILE, [kind, f"{colour}.png", "image/png", [*png(colour)]])
        console("#chat").evaluate(DISPATCH_FILE, ["drop", "notes.txt", "text/plain", [1]])
        expect(console("#chat-error")).to_contain_text("notes.txt is not an image")
        expect(console("#attachments img")).to_have_count(3)
        console.page.get_by_label("Remove blue.png").click()

        expect(console.chat("What are these?").locator("> p")).to_have_text("Hello there")
        assert len(mesh.script.requests("vision")) == len(mesh.script.last_sequence.images) == 2
        console.chat("And then?")
        assert b"Hello there" in bytes(t for t in mesh.script.last_sequence.token_ids if t < 256)
        assert len(mesh.script.last_sequence.images) == 2
        console.page.get_by_role("button", name="New").click()
        console.chat("Afresh")
        assert not mesh.script.last_sequence.images


def test_markup_stays_text(browser, new_mesh):
    with new_mesh() as mesh, Console(browser, mesh.url, excuse="500") as console:
        worker = mesh.add("decode", model=MARKUP, zone=MARKUP, device=MARKUP)
        console("#model").select_option(MARKUP)
        mesh.script.details, mesh.script.faults = MARKUP, {"decode": [(0, grpc.StatusCode.INTERNAL)]}
        console.send("Hi")
        expect(console("#chat-error")).to_contain_text(MARKUP)
        console(".request summary").click()
        for place in ("#served", "#model", "#rollouts", ".request .facts"):
            expect(console(place)).to_contain_text(MARKUP)

        mesh.script.tokens = [*MARKUP.encode(), EOS]
        expect(console.chat(MARKUP).locator("> p")).to_have_text(MARKUP)
        expect(console(".question")).to_have_text(MARKUP)
        expect(console(".zone h3")).to_have_text(MARKUP)
        console.dial(worker.node.id).click()
        expect(console("#inspector")).to_contain_text(MARKUP)
        assert console("body :is(script, img[src=x]), main a, #turns b").count() == 0
        assert console.page.title().endswith("Daybreak")
        # Trusted Types would stop even a future bug from turning a string into markup.
        with pytest.raises(Exception, match="TrustedHTML"):
            console.page.evaluate("document.body.innerHTML = '<b>'")
        console.errors = [error for error in console.errors if "TrustedHTML" not in error]


def test_each_line_of_a_reply_has_its_own_direction(browser, mesh):
    mesh.script.tokens = [*"مرحبا\nf(x);".encode(), EOS]
    with Console(browser, mesh.url) as console:
        reply = console.chat("Hi").locator("> p")
        indents = reply.evaluate("""(p) => {
            const range = new Range();
            range.selectNodeContents(p);
            return [...range.getClientRects()].map((box) => box.left - p.getBoundingClientRect().left);
        }""")
        assert indents[0] > 100 > indents[-1]


def test_a_reply_streams_and_can_be_stopped(browser, mesh):
    mesh.script.hangs = {"decode": 5}
    with Console(browser, mesh.url) as console:
        console.send("Hi")
        expect(console(".answer > p")).to_have_text("Hello")
        newest = console(".request").first
        expect(newest.get_by_role("img", name="running")).to_be_visible()
        console.page.keyboard.press("Escape")
        expect(console(".answer footer")).to_have_text("stopped")
        expect(newest).to_contain_text("cancelled")
        until(lambda: not mesh.open_calls())


def test_a_rejected_message_goes_back_to_the_box(browser, mesh):
    with Console(browser, mesh.url, excuse="400") as console:
        console("#files").set_input_files({"name": "cut.png", "mimeType": "image/png", "buffer": png()[:20]})
        expect(console("#attachments img")).to_have_count(1)
        console.send("What is this?")
        expect(console("#chat-error")).to_contain_text("image")
        expect(console("#prompt")).to_have_value("What is this?")
        assert (console("#attachments img").count(), console("#turns > *").count()) == (1, 0)


def test_a_failover_is_on_its_timeline(browser, mesh):
    mesh.script.faults = {"decode": [(4, grpc.StatusCode.UNAVAILABLE)]}
    with Console(browser, mesh.url) as console:
        expect(console.chat("Hi").locator("> p")).to_have_text("Hello there")
        first, second = (worker.node.id for worker, _ in mesh.script.calls if worker.role == "decode")
        mesh.client.generate("One that goes well")
        console("#only-trouble").click()
        row = console(".request", has_text="failover")
        row.locator("summary").click()
        lanes = row.locator(".lane", has_text="decode-")
        expect(lanes).to_have_text([re.compile(f"{first}failed"), re.compile(rf"{second}\d")])
        expect(console(".chart b").first).to_have_text(re.compile(r"\d m?s"))
        for width in (340, 840, 1100, 1280, 1440):
            console.page.set_viewport_size({"width": width, "height": 800})
            assert console(".chart > p").evaluate_all(
                "all => all.every((e) => e.scrollWidth <= e.clientWidth)"
            )


def test_each_key_sees_only_what_it_is_allowed_to(browser, new_mesh, tmp_path):
    admin, keys = "admin-sésame", tmp_path / "keys.toml"
    keys.write_text("version = 1\n" + entry("ann-secret", "ann") + entry(admin, "ops") + "admin = true\n")
    with new_mesh(api_key="root", api_keys_file=keys) as mesh:
        workers = [mesh.add(role).node.id for role in ("vision", "decode")]
        with Console(browser, mesh.url, excuse="401|403") as console:

            def shows_the_mesh():
                return any(worker in console.page.content() for worker in workers)

            expect(console("#health")).to_have_text("Locked")
            assert "tiny" not in console.page.content() and not shows_the_mesh()
            console.unlock("wrong-secret")
            expect(console("#gate-error")).to_contain_text("That key is wrong")

            console.unlock("ann-secret")
            expect(console.chat("My plan").locator("> p")).to_have_text("Hello there")
            assert mesh.script.last_sequence.tenant == "ann"
            assert console("#mesh").is_hidden() and not shows_the_mesh()

            console.page.get_by_role("button", name="Forget key").click()
            console.unlock(admin)
            console(".request summary").click()
            expect(console(".request .facts")).to_contain_text("Tenantann")
            assert shows_the_mesh() and "My plan" not in console.page.content()
            console.page.reload()
            expect(console.dial(workers[0])).to_be_visible()
            assert console.page.evaluate("[localStorage.length, document.cookie]") == [0, ""]

            keys.write_text("version = 1\n")
            expect(console("#gate-error")).to_contain_text("has been removed")
            assert not shows_the_mesh()
        assert not [request.url for request in console.requests if re.search("secret|admin-", request.url)]


def test_a_tenant_whose_key_is_removed_leaves_nothing_to_the_next(browser, new_mesh, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text("version = 1\n" + entry("ann") + entry("bob"))
    with new_mesh(api_keys_file=keys) as mesh, Console(browser, mesh.url, excuse="401|403") as console:
        console.unlock("ann")
        console("#prompt").fill("My plan")
        console("#files").set_input_files({"name": "plan.png", "mimeType": "image/png", "buffer": png()})
        expect(console("#attachments img")).to_have_count(1)
        keys.write_text("version = 1\n" + entry("bob"))
        expect(console("#gate-error")).to_contain_text("has been removed")
        console.unlock("bob")
        expect(console("#health")).to_have_text("Chat only")
        assert (console("#prompt").input_value(), console("#attachments img").count()) == ("", 0)


def test_a_key_that_cannot_be_sent_is_asked_for_again(browser, new_mesh):
    with new_mesh(api_key="root") as mesh, Console(browser, mesh.url, excuse="401") as console:
        for pasted in ("ro\x1bot", "a whole page " * 20_000):
            console.unlock(pasted)
            expect(console("#gate-error")).to_contain_text("not a key")
            console.page.reload()
        console.unlock("root")
        expect(console("#forget-key")).to_be_visible()
        # This is what a page that the Back button restores sees after "Forget key".
        console.page.evaluate("sessionStorage.clear()")
        expect(console("#gate")).to_be_visible()


@contextlib.contextmanager
def proxy_to(gateways):
    """Run a proxy that serves each gateway under its name. Yield its URL and each (name, key) it forwards."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, path = self.path[1:].partition("/")
            if name not in gateways:
                self.send_error(404)
                return
            passed.add((name, self.headers.get("authorization")))
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = f"{gateways[name]}/{path}"
            reply = client.request(self.command, url, content=body, headers=dict(self.headers))
            self.send_response_only(reply.status_code)
            for header in reply.headers.keys() - {"transfer-encoding"}:
                self.send_header(header, reply.headers[header])
            self.end_headers()
            self.wfile.write(reply.content)

        do_POST = do_GET

    passed = set()
    with (
        httpx.Client(trust_env=False, timeout=60) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", passed
        finally:
            server.shutdown()


def test_gateways_under_paths_of_one_host_get_only_their_own_keys(browser, new_mesh):
    with (
        new_mesh(api_key="ours") as ours,
        new_mesh(api_key="theirs") as theirs,
        proxy_to({"a": ours.url, "b": theirs.url}) as (url, passed),
        Console(browser, url, excuse="401|404") as console,
    ):
        worker, hint = ours.add("decode"), console.page.get_by_text("must end in a slash")
        console.page.goto(f"{url}/a/")
        console.unlock("ours")
        expect(console.chat("Hi").locator("> p")).to_have_text("Hello there")
        assert hint.is_hidden()

        console.page.goto(f"{url}/b/")
        console.unlock("theirs")
        expect(console("#mesh")).to_be_visible()
        assert {pair for pair in passed if pair[1]} == {("a", "Bearer ours"), ("b", "Bearer theirs")}
        console.page.goto(f"{url}/a/")
        expect(console.dial(worker.node.id)).to_be_visible()

        console.page.goto(f"{url}/a")
        expect(hint).to_be_in_viewport()
        console.errors = [error for error in console.errors if "MIME type" not in error]


def test_starting_draining_and_a_lost_gateway(browser, new_mesh):
    async def start_for_ever():
        async with join(mesh.settings, "decode"):
            await asyncio.Event().wait()

    with new_mesh() as mesh, Console(browser, mesh.url, excuse=LOST) as console:
        mesh.add("vision")
        expect(console("#notice")).to_contain_text("No decode worker is ready")
        expect(console(".dial[data-state=missing]")).to_have_text(re.compile("no decode worker"))
        starting = mesh._start(start_for_ever())
        expect(console("#health")).to_have_text("Starting")
        expect(console(".dial[data-state=starting]")).to_be_visible()
        mesh.add("decode"), mesh.cancel(starting)
        expect(console("#health")).to_have_text("Ready")

        mesh.script.hangs = {"decode": 5}
        console.send("A reply that keeps the drain going")
        expect(console(".answer > p")).to_have_text("Hello")
        [name] = [name for name in mesh.states() if name.startswith("gateway")]
        mesh.http.post("/admin/drain", json={"id": name})
        expect(console("#health")).to_have_text("Draining")
        expect(console.dial(name)).to_contain_text("draining")

        mesh.cancel(mesh.gateway)
        expect(console("#health")).to_have_text("No connection")
        expect(console(".answer footer")).to_have_text("cut short")
        mesh.gateway = mesh._start(serve(mesh.settings))
        expect(console("#health")).to_have_text("Ready")
        expect(console.dial(name)).to_have_count(0)


def test_models_are_picked_and_a_rollout_is_shown(browser, new_mesh):
    def take(step, **fields):
        body = {"step": step, "id": "0" * 16, "model": "tiny", "revision": "v2", **fields}
        mesh.http.post("/admin/rollout", json=body).raise_for_status()

    with new_mesh() as mesh, Console(browser, mesh.url) as console:
        mesh.add("vision"), mesh.add("decode")
        other = mesh.add("decode", model="other", fingerprint=b"\x02")
        expect(console("#model option")).to_have_text(["tiny", "other"])
        expect(console("#model")).to_have_value("tiny")
        console("#model").select_option("other")
        console.chat("Hi")
        assert mesh.script.calls[-1][0] is other

        for role in ("vision", "decode"):
            canary = mesh.add(role, fingerprint=b"\x03", settings={"revision_name": "v2"})
        expect(console.dial(canary.node.id).locator(".version > *")).to_have_text(["C", "tiny · v2"])
        expect(console(".request .letter")).to_have_text("B")
        expect(console(".rollout", has_text="other").locator(".letter")).to_have_text("B")
        take("begin"), take("hold", share=0.25)
        rollout = console(".rollout", has_text="tiny")
        expect(rollout.locator("li > *")).to_have_text(
            ["A", "default · stable · 75%", "C", "v2 · canary · 25%"]
        )
        take("roll_back")
        expect(rollout).to_contain_text("Last rollout: rolled back")


def test_sixty_services_fit_small_and_large_screens(browser, new_mesh):
    async def stand_by(zone, role):
        async with join(replace(mesh.settings, zone=zone), role) as node:
            await node.start(model="tiny", fingerprint=b"\x01")
            await node.run()

    async def crowd():
        async with asyncio.TaskGroup() as services:
            for zone, role in itertools.product("abc", roles):
                services.create_task(stand_by(zone, role))

    roles = ["vision"] * 2 + ["prefill"] * 5 + ["decode"] * 11 + ["kvstore"] * 2
    with new_mesh(zone="a") as mesh, Console(browser, mesh.url) as console:
        task = mesh._start(crowd())
        try:
            expect(console(".dial[data-state=ready]")).to_have_count(61)
            expect(console(".zone h3")).to_have_text(["a", "b", "c"])
            for width, height in ((340, 700), (800, 600), (3840, 2160)):
                console.page.set_viewport_size({"width": width, "height": height})
                assert console.page.evaluate("document.documentElement.scrollWidth") <= width
                faces = console(".face").evaluate_all("all => all.map((e) => e.getBoundingClientRect())")
                assert not any(overlap(a, b) for a, b in itertools.combinations(faces, 2))
        finally:
            mesh.cancel(task)


def overlap(a, b):
    return all(a[low] < b[high] and b[low] < a[high] for low, high in (("left", "right"), ("top", "bottom")))


def test_the_keyboard_reaches_the_diagram_the_pause_and_the_theme(browser, mesh):
    def is_dark():
        return max(Image.open(io.BytesIO(console.page.screenshot())).getpixel((5, 800))[:3]) < 128

    with Console(browser, mesh.url, color_scheme="dark") as console:
        expect(console("#health")).to_have_text("Ready")
        keyboard = console.page.keyboard
        assert is_dark()
        for key in ("Tab", "Tab", "Tab", "Enter"):
            keyboard.press(key)
        assert not is_dark()
        for key in ("Tab", "ArrowRight", "Enter"):
            keyboard.press(key)
        expect(console("#inspector")).to_contain_text(mesh.workers[0].node.id)
        keyboard.press("Escape")
        expect(console("#inspector")).to_be_hidden()

        console("#pause").press("Enter")
        expect(console("#health")).to_have_text("Paused")
        asked = len(console.requests)
        console.page.wait_for_timeout(2500)
        assert len(console.requests) == asked
