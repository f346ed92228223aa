"""The page in headless Chromium, driven through its DevTools pipe."""

import base64
import io
import json
import os
import shutil
import signal
import socket
import subprocess

import numpy as np
import pytest
from matplotlib.image import imread

import fmdscale as fs

MARKUP = '<img src=x onerror="window.injected=1"></script><b id=bold>$\\frac{1$ & 細胞 {{ 7*7 }}'
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


class Browser:
    def __init__(self, program, profile):
        self.pipe, theirs = socket.socketpair()
        self.pipe.settimeout(120)
        with theirs:  # Chromium reads descriptor 3 and writes to 4
            command = ["sh", "-c", 'exec "$@" 3<&0 4>&0 0</dev/null', "sh", program, *FLAGS]
            self.process = subprocess.Popen(
                [*command, f"--user-data-dir={profile}", "about:blank"],
                stdin=theirs,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.unread, self.events, self.session = b"", [], {}

    def receive(self):
        while b"\0" not in self.unread:
            more = self.pipe.recv(2**20)
            assert more, "Chromium has ended"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.pipe.sendall(json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode() + b"\0")
        while "id" not in (reply := self.receive()):
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, width=1200):
        if not self.session:
            tab = self.call("Target.createTarget", url="about:blank")
            self.session = self.call("Target.attachToTarget", flatten=True, **tab)
            for domain in ("Page", "Network", "Log", "Runtime"):
                self.call(f"{domain}.enable")
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.receive()

    def value(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def screenshot(self, **options):
        return base64.b64decode(self.call("Page.captureScreenshot", **options)["data"])

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.pipe.close()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    raw = fs.simulate("nuclei", shape=(96, 96), bleaching=0.04)["raw"].assign_coords(sample=[MARKUP]).compute()
    path = tmp_path_factory.mktemp("report") / "report.html"
    fs.report(raw, path, denoised=fs.denoise(raw), title=MARKUP)
    return path


def test_the_page_loads_nothing_else_and_every_picture_decodes(browser, page):
    browser.open(page)
    requests = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
    assert browser.seen("Log.entryAdded") + browser.seen("Runtime.exceptionThrown") == []
    assert browser.value("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 11
    assert browser.value("document.compatMode") == "CSS1Compat"


def test_markup_in_a_name_is_shown_as_text(browser, page):
    browser.open(page)
    assert browser.value("[window.injected, document.getElementById('bold')]") == [None, None]
    for place in ("title", "h1", "#attention .name", "tbody th", ".configuration h2", ".configuration .name"):
        assert MARKUP in browser.value(f"document.querySelector('{place}').textContent")


def test_dragging_the_slider_uncovers_the_denoised_frame(browser, page):
    browser.open(page)
    box = browser.value(
        "{ const box = document.querySelector('.compare'); box.scrollIntoView(); box.getBoundingClientRect().toJSON() }"
    )
    left, top, width, height = (round(box[name]) for name in ("left", "top", "width", "height"))

    def grain_of_halves():
        grey = imread(io.BytesIO(browser.screenshot()))[top + 50 : top + height - 10, left : left + width, 0]
        halves = grey[:, 30 : width // 2 - 30], grey[:, width // 2 + 30 : -30]
        return np.array([np.abs(np.diff(half, axis=0)).mean() for half in halves])

    def drag(start, end):
        for kind, share in (("mousePressed", start), ("mouseMoved", end), ("mouseReleased", end)):
            mouse = {"x": left + share * width, "y": top + height / 2, "button": "left", "buttons": 1, "clickCount": 1}
            browser.call("Input.dispatchMouseEvent", type=kind, **mouse)
        return grain_of_halves()

    split, raw, denoised = grain_of_halves(), drag(0.5, 0.99), drag(0.99, 0.01)
    assert (denoised < raw / 2).all()
    assert split == pytest.approx([raw[0], denoised[1]], rel=0.02)


def test_the_page_fits_a_narrow_window(browser, page):
    browser.open(page, width=380)
    assert browser.value("document.documentElement.scrollWidth") <= 380
