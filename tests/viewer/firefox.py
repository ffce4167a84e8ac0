"""Debian's Firefox, over its own Marionette protocol. Playwright drives only a build of Firefox that it has patched."""

import contextlib
import itertools
import json
import socket
import subprocess

from tests.program import eventually
from tests.viewer.browser import SETTLED

ENTER, ESCAPE = "\ue007", "\ue00c"
_PREFERENCES = {
    "marionette.port": 0,  # a free one, which it then writes to a file
    "browser.download.folderList": 2,  # the next
    "browser.download.alwaysOpenPanel": False,
    # Its own services' requests stay on this machine, where names do not resolve.
    "network.dns.disabled": True,
}
_ELEMENT = "element-6066-11e4-a52e-4f735466cecf"  # WebDriver's name for a reference to one


class Firefox:
    """Each message is a length, a colon and JSON. The commands are WebDriver's."""

    def __init__(self, stream):
        self._stream, self._numbers = stream, itertools.count()
        self._receive()  # its greeting
        self.command("WebDriver:NewSession")
        self.command("WebDriver:SetTimeouts", implicit=60_000, script=60_000)  # only ends a test that would hang
        self.command("WebDriver:SetWindowRect", width=1280, height=900)

    def _receive(self):
        length = int(b"".join(itertools.takewhile(bytes.isdigit, iter(lambda: self._stream.read(1), b""))))
        return json.loads(self._stream.read(length))

    def command(self, name, **parameters):
        message = json.dumps([0, next(self._numbers), name, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error["message"]
        return result.get("value") if isinstance(result, dict) else result

    def evaluate(self, function, *arguments):
        return self.command("WebDriver:ExecuteScript", script=f"return ({function})(...arguments)", args=arguments)

    def visit(self, url):
        for each in "about:blank", url:
            self.command("WebDriver:Navigate", url=each)
        self.evaluate(SETTLED)

    def click(self, selector):
        found = self.command("WebDriver:FindElement", using="css selector", value=selector)
        self.command("WebDriver:ElementClick", id=found[_ELEMENT])
        self.evaluate(SETTLED)

    def press(self, keys):
        for key in keys:
            actions = [{"type": kind, "value": key} for kind in ("keyDown", "keyUp")]
            self.command("WebDriver:PerformActions", actions=[{"type": "key", "id": "keys", "actions": actions}])
            self.evaluate(SETTLED)

    def texts(self, selector):
        return self.evaluate("(s) => [...document.querySelectorAll(s)].map((each) => each.textContent)", selector)

    def script_errors(self):
        """What pages have thrown or been refused, from the browser's console."""
        self.command("Marionette:SetContext", value="chrome")
        errors = self.evaluate("""() => Services.console.getMessageArray()
            .filter((each) => each instanceof Ci.nsIScriptError && !each.flags)
            .filter((each) => /^(http|file|data|blob):/.test(each.sourceName))
            .map((each) => each.errorMessage)""")
        self.command("Marionette:SetContext", value="content")
        return errors


@contextlib.contextmanager
def firefox(program, folder):
    """Its profile and its downloads are in `folder`."""
    preferences = _PREFERENCES | {"browser.download.dir": str(folder)}
    (profile := folder / "profile").mkdir()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
    (profile / "user.js").write_text("".join(lines))
    flags = "--headless", "--no-remote", "--marionette", "--remote-allow-system-access", "--profile", profile
    with subprocess.Popen([program, *flags], env={"HOME": str(folder), "PATH": "/usr/bin:/bin"}) as process:
        try:
            port = profile / "MarionetteActivePort"
            eventually(lambda: process.poll() is not None or (port.exists() and port.read_text()))
            with socket.create_connection(("127.0.0.1", int(port.read_text()))) as sock, sock.makefile("rwb") as stream:
                yield Firefox(stream)
        finally:
            process.terminate()
