"""The protocol from Node.js, and the docs page in a real browser."""

import re
import shutil
import subprocess

import pytest

from gateways import nginx, program
from servers import ROOT


def test_the_node_example(server, tmp_path):
    subprocess.run(
        [program("npm"), "install", "--prefix", tmp_path, "@msgpack/msgpack@3"], check=True
    )
    script = shutil.copy(ROOT / "examples/no_sdk.mjs", tmp_path)
    assert subprocess.check_output([program("node"), script, server.url]) == b"1 171 0 0\n"


def test_the_docs_page_runs_its_examples_under_a_prefix_with_no_internet(server, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    nowhere_else = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with nginx(tmp_path, server.url) as url, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program("chromium"), args=[nowhere_else])
        page, asked = browser.new_page(), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{url}/docs")
        page.wait_for_selector(".opblock-post")
        answers = {}
        for block in page.locator(".opblock-post").all():
            block.locator(".opblock-summary-control").click()
            if block.get_attribute("id") == "operations-programs-call_program":
                prepared = answers["operations-programs-prepare_program"]
                block.get_by_placeholder("program").fill(re.search("[0-9a-f]{64}", prepared)[0])
            block.get_by_role("button", name="Execute").click()
            shown = block.locator(".live-responses-table .response")
            assert shown.locator(".response-col_status").inner_text() == "200"
            answers[block.get_attribute("id")] = shown.inner_text()
            block.locator(".opblock-summary-control").click()
    assert len(answers) == 23
    assert "48" in answers["operations-gradients-cumprod_grad"]
    assert all(each.startswith((url, "data:", "blob:")) for each in asked)
