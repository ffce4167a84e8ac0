"""Lists what programs, scripts and stores may rely on, a line for each thing, by using it as they would.

`python -m tests.surface` adds the new lines to the files in `tests/data/surface`. It never removes one.
"""

import asyncio
import contextlib
import csv
import functools
import http.client
import inspect
import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import layerscope
from layerscope_protocol import packets
from tests import captures, trees
from tests.program import ROOT, Service, run

FOLDER = ROOT / "tests/data/surface"

_SPECIAL_METHODS = ("__call__", "__enter__", "__exit__")
_VIEWS = ("recordings", "networks", "layers", "inferences", "spans", "counters")
_START_NS, _PERIOD_NS = 10**9, 10**7
_INFERENCES, _STALLED, _SHIFTED = 120, 30, 60


class Samples:
    """A store of small recordings, chosen so that no list in any answer is empty. Each is made on first use."""

    def __init__(self, folder):
        self.folder = folder
        self.store = folder / "store"

    @functools.cached_property
    def base(self):
        return self._record("base", conv_ns=100_000, backend="CpuAcc", last_layer="argmax")

    @functools.cached_property
    def new(self):
        return self._record("new", conv_ns=1_000_000, backend="CpuRef", last_layer="softmax")

    @functools.cached_property
    def served(self):
        """A service that generates tokens."""
        path = self.folder / "served.bin"
        with layerscope.connect(path, on_full="block") as client:
            _serve(client)
        return self.output("import", path).strip()

    @functools.cached_property
    def folded(self):
        """A file, of a model with twins whose ninth inference is slow."""
        return trees.write(self.folder / "folded.bin", scale=lambda number, _: 1 + (number == 9))

    @functools.cached_property
    def archive(self):
        """It has two more devices like `base`, beside which `new` is an outlier."""
        self._record("like base", conv_ns=101_000, backend="CpuAcc", last_layer="softmax")
        self._record("also like base", conv_ns=102_000, backend="CpuAcc", last_layer="softmax")
        assert self.base != self.new
        self.output("import", captures.path("20.08/late_ack"))  # Its network is never described.
        run("archive", "--to", self.folder / "archive", "--store", self.store)
        return self.folder / "archive"

    def output(self, *arguments, status=0):
        return run(*arguments, "--store", self.store, status=status).stdout

    def _record(self, name, **network):
        path = self.folder / f"{name}.bin"
        with layerscope.connect(path, on_full="block") as client:
            client.counter("heat", kind="level", unit="C")
            _play(client, **network)
        with path.open("ab") as file:
            for number in range(2 * _INFERENCES):
                heat = 90 if number // 2 == _STALLED or number // 2 >= _SHIFTED else 40
                file.write(packets.encode(packets.PeriodicCapture(_START_NS + number * _PERIOD_NS // 2, ((0, heat),))))
        return self.output("import", path).strip()


def _play(client, *, conv_ns, backend, last_layer):
    """One inference stalls, and later ones are slower for good. Another network runs beside both."""
    network, neighbour = client.network("net"), client.network("neighbour")
    conv = network.layer("conv", op="Conv", backend=backend, shapes="1x3 -> 1x8")
    kernel = network.layer("gemm", backend=backend, parent=conv)
    copy = network.layer("copy", op="MemCopy", backend="CpuAcc", inputs=[conv])
    last = network.layer(last_layer, op=last_layer, backend="CpuAcc", inputs=[copy])
    with network.loading(start_ns=_START_NS - 2000, end_ns=_START_NS - 1000):
        pass
    beside = []
    for number in range(_INFERENCES):
        start = _START_NS + number * _PERIOD_NS
        slowdown = 8 if number == _STALLED else 2 if number >= _SHIFTED else 1
        conv_end = start + slowdown * conv_ns + 100 * (number * 7 % 10)
        client.record("decode", start - 500, start)
        with network.inference(start_ns=start, end_ns=conv_end + 50_000):
            kernel.record(start, start + 1000, parent=conv.record(start, conv_end), device_time=True)
            copy.record(conv_end, conv_end + 30_000)
            last.record(conv_end + 30_000, conv_end + 40_000)
        if slowdown > 1:
            beside.append((start, conv_end))
    with ThreadPoolExecutor(1) as other_thread:
        list(other_thread.map(lambda times: neighbour.record(*times), beside))
    asyncio.run(_fail_in_a_task(client))


def _serve(client):
    network = client.network("decoder")
    layer = network.layer("head", op="Linear")
    for number in range(_INFERENCES):
        start, request = _START_NS + number * _PERIOD_NS, {"request": f"r{number}", "route": "/ask"}
        with client.span("request", start_ns=start, end_ns=start + 3000, attributes=request):
            for step, (phase, tokens) in enumerate([("prefill", 2 + number % 3), ("decode", 1)]):
                since, work = start + 1000 * step, {"phase": phase, "tokens": tokens}
                with network.inference(start_ns=since, end_ns=since + 900, attributes=work):
                    layer.record(since, since + 800)


async def _fail_in_a_task(client):
    with contextlib.suppress(KeyError), client.span("fetch", start_ns=_START_NS - 9000, end_ns=_START_NS - 3000):
        raise KeyError


def flags(_samples):
    """Each command, its flags, and the choices that they take."""
    commands = re.findall(r"^  (\S+)", run("--help").stdout.partition("Commands:")[2].split("\n\n")[0], re.MULTILINE)
    for command in commands:
        yield command
        for usage in re.findall(r"^  (-\S+(?: \S+)*)", run(command, "--help").stdout, re.MULTILINE):
            names = re.findall(r"(?<!\S)--?[a-z][a-z-]*", usage)
            yield from (f"{command} {name}" for name in names)
            if choices := re.search(r"\[(\S+\|\S+)\]", usage):
                yield from (f"{command} {names[-1]} {choice}" for choice in choices[1].split("|"))


def client(samples):
    for name in layerscope.__all__:
        yield from _public(name, getattr(layerscope, name))
    with layerscope.connect(samples.folder / "client.bin") as made:
        network = made.network("net")
        layer = network.layer("conv")
        for instance in made, network, layer, made.counter("bytes"):
            yield from (f"{type(instance).__name__}.{key}" for key in dir(instance) if not key.startswith("_"))
        openers = {
            "Client.span": functools.partial(made.span, "decode"),
            "Layer.run": layer.run,
            "Network.inference": network.inference,
            "Network.loading": network.loading,
        }
        # These may be compiled, and then have no signature to inspect.
        for path, open_span in openers.items():
            for keyword in "parent", "start_ns", "end_ns", "device_time", "attributes":
                with contextlib.suppress(TypeError):
                    open_span(**{keyword: None})
                    yield f"{path}({keyword})"


def torch(_samples):
    for name in layerscope.torch.__all__:
        yield from _public(name, getattr(layerscope.torch, name))


def onnxruntime(_samples):
    for name in layerscope.onnxruntime.__all__:
        yield from _public(name, getattr(layerscope.onnxruntime, name))


def asgi(_samples):
    for name in layerscope.asgi.__all__:
        yield from _public(name, getattr(layerscope.asgi, name))


def sql(samples):
    """Each view's columns, with their types, and the same views in a notebook."""
    from layerscope_server import api

    for view in _VIEWS:
        for column in json.loads(samples.output("sql", f"DESCRIBE {view}", samples.base, "--format", "json")):
            yield f"{view}.{column['column_name']} {column['column_type']}"
    for name in api.__all__:
        yield from _public(name, getattr(api, name))
    with api.Views(samples.base, store=samples.store) as views:
        yield from (f"Views.{key}" for key in dir(views) if not key.startswith("_"))
        for view in _VIEWS:
            yield from (f"Views.{view}.{column}" for column in getattr(views, view).columns)


def answers(samples):
    """The fields of each command's JSON, and the columns of its CSV."""
    base, new, archive = samples.base, samples.new, samples.archive

    def fields(command, *arguments, status=0):
        return _fields(command, json.loads(samples.output(command, *arguments, "--format", "json", status=status)))

    yield from fields("list")
    yield from fields("report", new, "--by", "op")
    yield from fields("report", samples.served, "--split", "tokens")
    yield from (*fields("diff", samples.folded, samples.folded), *fields("explain", samples.folded))
    yield from fields("diff", base, new, "--fail-above", 5, status=1)
    yield from fields("explain", new, "--inference", _STALLED + 1, "--network", "net")
    yield from fields("explain", new)
    yield from fields("sql", "SELECT 1 AS one", new)
    fleet = "fleet", "--from", archive, "--by", "op", "--group-by", "software"
    yield from _fields("fleet", json.loads(run(*fleet, "--format", "json").stdout))
    for source in new, captures.path("20.08/rich_directory"), captures.path("20.08/counters"):
        for line in samples.output("dump", source, "--format", "json").splitlines():
            entry = json.loads(line)
            yield from _fields(f"dump {entry.get('packet') or entry['message']}", entry)
    tables = {
        "report": samples.output("report", new, "--format", "csv"),
        "export": samples.output("export", new, "--format", "csv"),
        "fleet": run(*fleet, "--format", "csv").stdout,
    }
    for command, table in tables.items():
        yield from (f"{command} csv {column}" for column in next(csv.reader(table.splitlines())))
    serve = "serve", "--listen", "127.0.0.1:0", "--http", "off", "--no-armnn", "--log-format", "json"
    with Service(*serve, "--store", samples.folder / "empty store") as service:
        yield from _fields("log", json.loads(service.expect(".*recording to.*")[0]))
        service.stop()


def viewer(samples):
    """The fields of each answer of the viewer's API."""
    questions = {
        "": [""],
        "/report": ["", "?by=op"],
        "/distributions": [""],
        "/latency": [""],
        "/counters": ["?ids=0"],
        "/timeline": ["", f"?start_ns=0&end_ns={_PERIOD_NS}"],
        "/find": ["?q=conv&time_ns=0"],
        "/inference": ["?number=2"],
        "/explain": [f"?number={_STALLED + 1}"],
        "/diff": [f"?base={samples.base}"],
        "/compare": [f"?base={samples.base}&fail_above=5"],
        "/sampling": [""],
    }
    about_work = "/tree", "/slices", "/work", "/scatter?key=tokens", "/lookup?q=r1"
    new, served, folded = samples.new, samples.served, samples.output("import", samples.folded).strip()
    with Service("view", "--http", "127.0.0.1:0", "--no-open", "--store", samples.store) as service:
        port = int(service.expect(r"serving http://.*:(\d+)/")[1])
        yield from _fields("/api/session", _get(port, "/api/session"))
        yield from _fields("/api/recordings", _get(port, "/api/recordings"))
        yield from _fields("error", _get(port, "/api/recordings/none", status=404))
        for route, queries in questions.items():
            for query in queries:
                yield from _fields(f"/api/recordings/ID{route}", _get(port, f"/api/recordings/{new}{route}{query}"))
        span = _get(port, f"/api/recordings/{new}/find?q=conv&time_ns=0")["span"]["id"]
        others = [(served, asked) for asked in about_work] + [(new, f"/span?id={span}")]
        for recording, asked in *others, (folded, "/explain?number=9"), (folded, f"/compare?base={folded}"):
            answer = _get(port, f"/api/recordings/{recording}{asked}")
            yield from _fields(f"/api/recordings/ID{asked.partition('?')[0]}", answer)
        service.stop()


PARTS = {part.__name__: part for part in (flags, client, torch, onnxruntime, asgi, sql, answers, viewer)}


def promised(part):
    return set((FOLDER / f"{part}.txt").read_text().splitlines())


def _public(name, value):
    """A function with its parameters, or a class with the public members that this project gives it."""
    yield name
    if not inspect.isclass(value):
        yield from _parameters(name, value)
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("layerscope")]
    for key in {key for base in ours for key in vars(base)}:
        if not key.startswith("_") or key in _SPECIAL_METHODS:
            yield f"{name}.{key}"
        if not key.startswith("_"):
            yield from _parameters(f"{name}.{key}", getattr(value, key))
    if name in (
        "CpuTime",
        "InferenceSession",
        "Measurement",
        "Middleware",
        "Profiler",
        "Views",
    ):  # The user makes these.
        yield from _parameters(name, value.__new__ if issubclass(value, tuple) else value.__init__)


def _parameters(path, function):
    """Each by its name, and by its place if it can be given without one."""
    if not inspect.isfunction(function):
        return
    signature = inspect.signature(function, follow_wrapped=False)
    parameters = [each for each in signature.parameters.values() if each.name not in ("self", "_cls")]
    for place, parameter in enumerate(parameters, 1):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{path}({parameter.name})"
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{path}({parameter.name}) is argument {place}"


def _fields(title, value, path=""):
    """The path of each field, as in `report .networks[].layers[].name`."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"{title} {path}.{key}"
            yield from _fields(title, member, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _fields(title, item, f"{path}[]")


def _get(port, path, status=200):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        body = response.read()
    assert response.status == status, (path, body)
    return json.loads(body)


def main():
    with tempfile.TemporaryDirectory() as folder:
        samples = Samples(Path(folder))
        for name, part in PARTS.items():
            path = FOLDER / f"{name}.txt"
            path.touch()
            path.write_text("".join(f"{line}\n" for line in sorted(promised(name) | set(part(samples)))))


if __name__ == "__main__":
    main()
