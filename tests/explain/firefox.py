"""A stock Firefox, driven over WebDriver BiDi. Playwright drives only builds of its own.

`Page` has the few methods of Playwright's that the tests need, so that they run in both browsers.
"""

import json
import re
import subprocess
from contextlib import contextmanager
from threading import Thread

from websockets.sync.client import connect

_PREFERENCES = {
    "network.dns.disabled": True,  # so that it makes no connections of its own
    "intl.accept_languages": "en-US",
}
_KEYS = {
    "Tab": "\ue004",
    "Enter": "\ue006",
    "End": "\ue010",
    "Home": "\ue011",
    "ArrowLeft": "\ue012",
    "ArrowUp": "\ue013",
    "ArrowRight": "\ue014",
    "ArrowDown": "\ue015",
}
_CENTRE = """selector => {
  const element = document.querySelector(selector);
  element.scrollIntoView({block: "center", inline: "center"});
  const {x, y, width, height} = element.getBoundingClientRect();
  return {x: Math.round(x + width / 2), y: Math.round(y + height / 2)};
}"""


@contextmanager
def launched(path, profile):
    lines = (f"user_pref({json.dumps(list(pair))[1:-1]});\n" for pair in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    command = [path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            address = next(
                found[0] for line in process.stdout if (found := re.search(r"ws://\S+", line))
            )
            Thread(target=process.stdout.read, daemon=True).start()  # a full pipe would stall it
            with connect(f"{address}/session", proxy=None, max_size=None) as socket:
                yield Page(socket)
        finally:
            process.terminate()


class Page:
    def __init__(self, socket):
        self._socket, self.keyboard = socket, self
        self.faults = []  # whatever reaches the console, and every uncaught error
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def set_viewport_size(self, size):
        self._send("browsingContext.setViewport", context=self._context, viewport=size)

    def evaluate(self, function, argument=None):
        call = f"JSON.stringify(({function})({json.dumps(argument)}) ?? null)"
        target = {"context": self._context}
        answer = self._send("script.evaluate", expression=call, target=target, awaitPromise=False)
        assert answer["type"] == "success", answer["exceptionDetails"]["text"]
        return json.loads(answer["result"]["value"])

    def press(self, key):
        strokes = [{"type": kind, "value": _KEYS.get(key, key)} for kind in ("keyDown", "keyUp")]
        self._perform({"type": "key", "id": "keyboard", "actions": strokes})

    def click(self, selector, pointer="mouse"):
        move = {"type": "pointerMove", **self.evaluate(_CENTRE, selector)}
        actions = [move, *({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))]
        parameters = {"pointerType": pointer}
        self._perform(
            {"type": "pointer", "id": pointer, "parameters": parameters, "actions": actions}
        )

    def tap(self, selector):
        self.click(selector, "touch")

    def _perform(self, source):
        self._send("input.performActions", context=self._context, actions=[source])

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": 0, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv()))["type"] == "event":
            self.faults.append(message["params"]["text"])
        assert message["type"] == "success", message["message"]
        return message["result"]
