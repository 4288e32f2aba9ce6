"""The status page in a real browser."""

import http.server
import random
import re
import shutil
import threading

import pytest

import banditsim as bs
from banditsim.report.document import Document, State
from banditsim.report.live import LivePage
from tests.service.serving import Service

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HOSTILE = "<img src=x onerror=alert(1)> a rather long name for an action"
TOML = f"""
title = "Shop <b>front</b>"
actions = ["plain", "{HOSTILE}"]
bounds = [0, 1]
monitors.guardrails.returned = {{ above = 0.9 }}
"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("page"), TOML) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


def wait_for(tab, condition):
    """The page's own clock is hurried, so that its pauses take little time."""
    for _ in range(1200):
        if tab.evaluate(condition):
            return
        tab.clock.run_for(500)
        tab.wait_for_timeout(50)
    pytest.fail(f"{condition} never held. The page says: {tab.inner_text('body')[:500]}")


def feed(client, decisions):
    made = client.decide_batch([None] * decisions)
    rewards = [place % (2 if decision.action == "new" else 10) == 0 for place, decision in enumerate(made)]
    client.observe_batch([decision.id for decision in made], rewards)


def test_an_open_page_outlives_a_restart_and_keeps_the_readers_place(tmp_path, browser):
    with Service(tmp_path, 'actions = ["old", "new"]\nagent = "ab"\ncontrol = "old"\nseed = 0') as service:
        client = bs.connect(service.url)
        feed(client, 20)
        tab = browser.new_page(viewport={"width": 360, "height": 500})
        tab.clock.install()
        tab.goto(service.url)
        assert tab.title().startswith("… Continue")
        assert "Last decision" in tab.inner_text(".bs-contact")
        tab.evaluate("window.wasNeverReloaded = true; scrollTo(0, 300)")

        service.kill()
        wait_for(tab, "document.title.startsWith('⚠ No contact')")
        assert "No contact with the service since" in tab.inner_text(".bs-contact")
        assert "Continue" in tab.inner_text(".bs-verdict")

        service.start()
        feed(client, 1000)
        wait_for(tab, "document.title.startsWith('✓ Winner')")
        assert tab.inner_text(".bs-contact").startswith("Live.")
        assert tab.evaluate("[window.wasNeverReloaded, scrollY]") == [True, 300]
        table = tab.locator(".bs-scroll").first
        assert table.evaluate("table => table.scrollWidth <= table.clientWidth")


def test_a_page_on_disk_follows_its_file_and_says_when_watching_ended(tmp_path, browser):
    path = tmp_path / "status.html"
    page = LivePage(2, "the monitor")
    path.write_text(page.html(lambda: Document("Monitor", ["Continue."], state=State("continue", "Continue"))), "utf-8")
    tab = browser.new_page()
    tab.clock.install()
    tab.goto(path.as_uri())
    wait_for(tab, "document.title.startsWith('⚠ No contact')")
    last = Document("Monitor", ["Stop and choose new."], state=State("settled", "Winner"))
    path.write_text(page.html(lambda: last, ending="The monitor has its verdict."), "utf-8")
    wait_for(tab, "document.title == 'Ended · ✓ Winner · Monitor'")
    assert tab.inner_text(".bs-contact").startswith("Watching ended at")
    assert "Stop and choose new." in tab.inner_text(".bs-verdict")


def test_dark_mode_has_light_text_on_a_dark_page(service, browser):
    tab = browser.new_page(color_scheme="dark")
    tab.goto(service.url)
    styles = "[getComputedStyle(document.body).backgroundColor, getComputedStyle(document.querySelector('h1')).color]"
    paper, ink = ([int(part) for part in re.findall(r"\d+", colour)] for colour in tab.evaluate(styles))
    assert max(paper) < 60 and min(ink) > 200


def test_the_page_refreshes_itself_fits_a_phone_and_loads_nothing(service, browser):
    tab, requested, complaints = browser.new_page(viewport={"width": 360, "height": 700}), [], []
    tab.on("request", lambda request: requested.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.goto(service.url)
    assert tab.inner_text("h1") == "Shop <b>front</b>"
    client, rng = bs.connect(service.url), random.Random(0)
    for _ in range(12):
        made = client.decide_batch([{"age": rng.randint(18, 80)} for _ in range(100)])
        rewards = [rng.random() < (0.3 if decision.action == "plain" else 0.5) for decision in made]
        client.observe_batch([decision.id for decision in made], rewards, {"returned": [0] * 99 + [1]})
    client.decide_batch([None] * 34)
    tab.get_by_text("1,234").first.wait_for(timeout=60_000)
    text = tab.inner_text("body")
    assert all(part in text for part in (HOSTILE, "returned", "34"))
    assert tab.locator("svg").count() >= 1 and tab.locator("img").count() == 0
    for width in (360, 1280):
        tab.set_viewport_size({"width": width, "height": 700})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert {url.partition("?")[0] for url in requested} == {service.url + "/"} and not complaints


def test_a_page_on_another_site_cannot_drive_it(service, browser):
    class OtherSite(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<title>Another site</title>")

    attempts = """url => Promise.allSettled([
        {headers: {"Content-Type": "application/json"}},
        {mode: "no-cors"},
        {mode: "no-cors", body: new Blob(["{}"])},
    ].map(options => fetch(url + "/decide", {method: "POST", body: "{}", ...options})))
        .then(results => results.map(result => result.status))"""
    before = bs.connect(service.url).status()["steps"]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        tab = browser.new_page()
        tab.goto(f"http://127.0.0.1:{site.server_port}")
        assert tab.evaluate(attempts, service.url) == ["rejected", "fulfilled", "fulfilled"]  # the last two arrived
        site.shutdown()
    assert bs.connect(service.url).status()["steps"] == before
