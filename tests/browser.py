"""Headless Chromium, driven through its DevTools pipe."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
    # As root it starts only without its sandbox.
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]


@dataclass
class Visit:
    requests: list[str]
    errors: list[dict]


class Tab:
    def __init__(self, process):
        self._process, self._numbers, self._events, self._session = process, count(1), [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._read()).get("id") != number:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, page, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Emulation.setScrollbarsHidden", hidden=True)
        self._events.clear()
        self.call("Page.navigate", url=page.absolute().as_uri())
        while not self._seen("Page.loadEventFired"):
            self._read()
        self.evaluate("0")  # Whatever came with the load has now arrived.
        complaints = ("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")
        requests = [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]
        return Visit(requests, self._seen(*complaints, "Network.loadingFailed"))

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def _seen(self, *methods):
        return [event["params"] for event in self._events if event.get("method") in methods]

    def _read(self):
        pipe, message = self._process.stdout, bytearray()
        while not message.endswith(b"\0"):
            waiting = pipe.peek()
            assert waiting, "Chromium ended."
            message += pipe.read(waiting.find(b"\0") + 1 or len(waiting))
        self._events.append(json.loads(message[:-1]))
        return self._events[-1]


@contextmanager
def chromium(profile):
    # It reads from descriptor 3 and writes to 4, and ends when they close.
    shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    command = [*shell, CHROMIUM, *_FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
