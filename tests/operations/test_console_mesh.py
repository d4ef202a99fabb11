"""Drives the console in a browser, against real worker processes."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from testkit.browser import Console, chromium
from testkit.mesh.processes import Mesh, eventually
from tests.gateway.conftest import image_part, png, user

pytestmark = pytest.mark.operations

MOVING = "document.getAnimations().filter((each) => each.playState === 'running').length"


@pytest.fixture(scope="module")
def mesh(checkpoint, tmp_path_factory):
    flags = ("--cache-dir", tmp_path_factory.mktemp("packed"), "--decode", 2)
    with Mesh(checkpoint("idefics3"), *flags) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_a_chat_with_an_image_moves_kv_in_the_diagram(browser, mesh):
    def greedily(route):
        route.continue_(post_data=route.request.post_data_json | greedy)

    greedy = {"temperature": 0, "max_tokens": 24}  # The page's reply must then equal the API's.
    with Console(browser, mesh.url) as console:
        console.page.route("**/v1/chat/completions", greedily)
        expect(console(".dial[data-state=ready]")).to_have_count(5)
        console("#files").set_input_files({"name": "red.png", "mimeType": "image/png", "buffer": png()})
        expect(console("#attachments img")).to_have_count(1)
        shown = console.chat("What is this?").locator("> p").text_content()

        [prefill] = mesh.services("prefill")
        [decode] = [service for service in mesh.services("decode") if service["kv_bytes_received"]]
        expect(console(".flow")).to_have_attribute("data-id", f"{prefill['id']} > {decode['id']}")
        console(".request summary").click()
        expect(console(".lane code", has_text="-")).to_have_text(
            [mesh.services("vision")[0]["id"], prefill["id"], decode["id"]]
        )
        messages = user([image_part(png()), {"type": "text", "text": "What is this?"}])
        reply = mesh.http.post("/v1/chat/completions", json={"messages": messages} | greedy).json()
        assert shown == reply["choices"][0]["message"]["content"].lstrip() != ""


@pytest.mark.parametrize("motion", ["no-preference", "reduce"])
def test_kv_flow_moves_unless_motion_is_unwanted(browser, mesh, motion):
    def flow():
        mesh.complete(os.urandom(40).hex())
        return console.page.evaluate(f"document.querySelector('.flow[data-busy] text') && [{MOVING}]")

    with Console(browser, mesh.url, reduced_motion=motion) as console:
        [moving] = eventually(flow)
        assert bool(moving) == (motion == "no-preference")
        assert re.search(r"\d .?B/s", " ".join(console(".flow text").all_text_contents()))


def test_links_that_come_and_go_are_freed(browser, mesh):
    def nodes():
        console("#health").screenshot()  # Rendering a frame lets the browser free removed elements.
        browser_tools.send("HeapProfiler.collectGarbage")
        return browser_tools.send("Memory.getDOMCounters")["nodes"]

    with Console(browser, mesh.url) as console:
        browser_tools = console.page.context.new_cdp_session(console.page)
        eventually(lambda: mesh.complete(os.urandom(40).hex()) and console(".flow[data-busy]").count())
        before = nodes()
        # Selecting the gateway removes the links between workers, and a second click restores them.
        console(".dial[data-role=gateway]").evaluate(
            "(dial) => { for (let i = 0; i < 400; i++) dial.click() }"
        )
        eventually(lambda: nodes() < before + 500, seconds=10)


def test_a_killed_worker_disappears(browser, mesh):
    victim, survivor = mesh.services("decode")
    with Console(browser, mesh.url) as console:
        expect(console.dial(victim["id"])).to_have_attribute("data-state", "ready")
        os.kill(victim["pid"], signal.SIGKILL)
        expect(console.dial(victim["id"])).to_have_count(0)
        expect(console(f'.flow[data-id*="{victim["id"]}"]')).to_have_count(0)
        expect(console.dial(survivor["id"])).to_be_visible()
        # The launcher starts a replacement.
        expect(console(".dial[data-role=decode][data-state=ready]")).to_have_count(2)
