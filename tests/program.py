"""Runs the installed `layerscope` program, and the real Arm NN."""

import collections
import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

LAYERSCOPE = str(Path(sys.executable).with_name("layerscope"))
ROOT = Path(__file__).parents[1]


def run(*arguments, status=0, env=None, **options):
    command, env = [LAYERSCOPE, *map(str, arguments)], os.environ | (env or {})
    done = subprocess.run(command, capture_output=True, env=env, **{"text": True} | options)
    assert done.returncode == status, done.stderr
    return done


def report(*arguments, **options):
    return json.loads(run("report", *arguments, "--format", "json", **options).stdout)


def listing(store):
    return json.loads(run("list", "--format", "json", "--store", store).stdout)


def is_named(folder, config):
    """Whether pytest's command line names the folder, or something in it."""
    named = (Path(config.invocation_params.dir, argument.partition("::")[0]).resolve() for argument in config.args)
    return any(path.is_relative_to(folder.resolve()) for path in named)


def eventually(condition):
    """For what another process does in its own time. The limit only ends a test that would hang."""
    deadline = time.monotonic() + 100
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Service:
    """A `layerscope` command in a process group of its own, like a job in a shell."""

    def __init__(self, *arguments, prefix=(), env=None):
        self.lines, self._ignoring = [], None
        command, env = [*prefix, LAYERSCOPE, *map(str, arguments)], os.environ | (env or {})
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0, env=env)

    def ignore_log(self):
        """For long runs, whose log would fill the pipe."""
        self._ignoring = threading.Thread(target=collections.deque, args=(self.process.stderr, 0))
        self._ignoring.start()

    def expect(self, pattern):
        """Read the log up to the next line that matches."""
        for line in self.process.stderr:
            self.lines.append(line)
            if found := re.search(pattern, line):
                return found
        raise AssertionError(f"no line matches {pattern!r}:\n{''.join(self.lines)}")

    def wait(self):
        if self._ignoring:
            self._ignoring.join()
        self.lines += self.process.stderr
        return self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.wait() == 0, "".join(self.lines)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()
            self.wait()  # the log ends once the indexer has gone too
        if exception[0]:
            print(*self.lines, sep="")


class Server(Service):
    def __init__(self, store, *arguments, **options):
        super().__init__("serve", "--listen", "127.0.0.1:0", "--http", "off", "--store", store, *arguments, **options)
        self.store = store
        self.address = ("127.0.0.1", int(self.expect(r"listening on 127\.0\.0\.1:(\d+)")[1]))
        self.expect("recording to")

    def get(self, path, **headers):
        """The status and the text."""
        port = re.search(r"serving http://.*:(\d+)", "".join(self.lines))[1]
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()


class Relay(Service):
    def __init__(self, to, spool, *arguments, **options):
        super().__init__("relay", "--to", to, "--spool", spool, *arguments, **options)
        self.expect("forwarding to")


def build_armnn_driver():
    """The path of the program that drives Arm NN. Raises, with the reason, if it cannot be built."""
    source, driver = ROOT / "tests/data/armnn_driver.cpp", ROOT / ".cache/armnn_driver"
    if not driver.exists() or driver.stat().st_mtime < source.stat().st_mtime:
        driver.parent.mkdir(exist_ok=True)
        draft = driver.with_suffix(f".{os.getpid()}")  # other tests may be building it too
        command = ["g++", "-std=c++17", "-O2", "-w", source, "-o", draft, "-larmnn", "-pthread"]
        subprocess.run(command, check=True, capture_output=True)
        draft.rename(driver)
    return str(driver)


@contextlib.contextmanager
def network_namespace():
    """A prefix for commands that are to share a private network, and so a private Arm NN socket."""
    holder = ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if process.stdout.readline() != b"up\n":
            raise OSError("cannot make a network namespace with `unshare -rn` and `ip`")
        yield ["nsenter", "--target", str(process.pid), "--user", "--net", "--preserve-credentials"]
