"""The ASGI middleware, under a real uvicorn."""

import asyncio
import http.client
import itertools
import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import layerscope
from layerscope_server.api import Views
from tests.program import Service, listing

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
APP = """
import os, time, numpy, onnxruntime
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

session = onnxruntime.InferenceSession("model.onnx")

def embed(request):
    length = int(request.path_params["length"])
    session.run(None, {"ids": numpy.zeros((1, length), "int64"), "keep": numpy.ones(1, bool)})
    time.sleep(0.002)
    return PlainTextResponse(str(os.getpid()))

def fail(request):
    raise KeyError

app = Starlette(routes=[Route("/embed/{length}", embed), Route("/fail", fail)])
"""
WSGI_APP = """
import os, time, layerscope

network = layerscope.connect(on_full="block").network("model")

def app(_, start):
    with network.inference():
        pass
    time.sleep(0.002)
    start("200 OK", [])
    return [str(os.getpid()).encode()]
"""


def get(port, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def test_two_workers_give_one_report_and_lose_nothing_at_sigterm(graphs, tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(graphs.lookup())
    (tmp_path / "app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    uvicorn = [sys.executable, "-m", "uvicorn", "app:app", "--port", port, "--workers", 2, "--no-access-log"]
    store, environment = tmp_path / "store", {"LAYERSCOPE_PROFILE_RUNS": "100000"}
    with Service(
        "record", "--auto", "--no-armnn", "--store", store, "-o", "out.json", "--", *uvicorn, env=environment
    ) as service:
        for _ in range(2):
            service.expect("Application startup complete")
        get(port, "/fail")
        answers = [get(port, "/embed/9", traceparent=f"00-{TRACE}-00f067aa0ba902b7-01")]
        with ThreadPoolExecutor(8) as pool:
            while len(set(answers)) < 2:
                answers += pool.map(lambda _: get(port, "/embed/3"), range(16))
        service.process.terminate()
        service.wait()
    report = json.loads((tmp_path / "out.json").read_text())
    assert [each["state"] for each in listing(store)] == ["closed", "closed"]
    [network], (embed, failed) = report["networks"], sorted(report["requests"], key=lambda each: each["name"])
    assert (network["inferences"]["count"], network["inferences"]["with_layers"]) == (len(answers), len(answers))
    assert (embed["name"], embed["count"], embed["inference_ns"]) == (
        "GET /embed/{length}",
        len(answers),
        network["inferences"]["total_ns"],
    )
    assert (failed["name"], failed["failed"], any(report["loss"].values())) == ("GET /fail", 1, False)
    with Views(store=store) as views:
        spans = views.spans.filter(f"attributes['request'] = '{TRACE}' AND kind = 'execution'")
        assert sorted(spans.select("name, attributes['shape'], attributes['status']").fetchall()) == [
            ("gather", "1x9, 1", "200"),
            ("not", "1x9, 1", "200"),
        ]


@pytest.mark.parametrize("preload", [[], ["--preload"]])
def test_gunicorns_gevent_workers_lose_nothing(tmp_path, monkeypatch, preload):
    monkeypatch.setenv("HOME", str(tmp_path))  # for its control socket
    (tmp_path / "app.py").write_text(WSGI_APP)
    monkeypatch.chdir(tmp_path)
    gunicorn = [sys.executable, "-m", "gunicorn", "app:app", "-b", "127.0.0.1:0", "-w", 2, "-k", "gevent", *preload]
    with Service("record", "--no-armnn", "--store", "store", "-o", "out.json", "--", *gunicorn) as service:
        port, answers = int(service.expect(r"Listening at: http://127.0.0.1:(\d+)")[1]), []
        with ThreadPoolExecutor(8) as pool:
            while len(set(answers)) < 2 or len(list(itertools.groupby(answers))) < 8:  # Until both are at work.
                answers += pool.map(lambda _: get(port, "/"), range(16))
        service.process.terminate()
        service.wait()
    report = json.loads((tmp_path / "out.json").read_text())
    assert "Traceback" not in "".join(service.lines)
    assert {each["state"] for each in listing("store")} == {"closed"}
    assert sum(each["inferences"]["count"] for each in report["networks"]) == len(answers)


def serve(client, app, headers=()):
    async def send(_):
        pass

    scope = {"type": "http", "method": "PUT", "path": "/a", "headers": list(headers)}
    asyncio.run(layerscope.asgi.Middleware(layerscope.asgi.Middleware(app, client), client)(scope, None, send))


def requests(client, tmp_path):
    client.close(60)
    with Views(tmp_path / "capture.bin") as views:
        return views.spans.filter("name = 'request'").select("attributes, failed, start_ns + duration_ns").fetchall()


async def answer(_scope, _receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@pytest.mark.parametrize(
    ("headers", "request_id", "trace"),
    [
        ({"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "X-Request-ID": "mine"}, "mine", TRACE),
        ({"traceparent": f"01-{TRACE}-00f067aa0ba902b7-01-later"}, TRACE, TRACE),
        ({"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01-more"}, None, None),
        ({"traceparent": f"ff-{TRACE}-00f067aa0ba902b7-01"}, None, None),
        ({"traceparent": f"00-{'0' * 32}-00f067aa0ba902b7-01"}, None, None),
        ({"traceparent": f"00-{TRACE}-{'0' * 16}-01"}, None, None),
    ],
)
def test_a_requests_id(client, tmp_path, headers, request_id, trace):
    serve(client, answer, ((name.encode(), value.encode()) for name, value in headers.items()))
    [(attributes, _, _)] = requests(client, tmp_path)
    assert (attributes.pop("trace", None), attributes["request"] == request_id or len(attributes["request"]) == 16) == (
        trace,
        True,
    )
    assert attributes | {"request": ""} == {"request": "", "method": "PUT", "route": "/a", "status": "204"}


def test_a_request_ends_with_its_response_and_an_exception_passes_through(client, tmp_path):
    answered = []

    async def answer_and_go_on(*arguments):
        await answer(*arguments)
        answered.append(time.monotonic_ns())

    async def fail(*_):
        raise KeyError

    serve(client, answer_and_go_on)
    with pytest.raises(KeyError):
        serve(client, fail)
    (_, failed, end_ns), (attributes, also_failed, _) = sorted(requests(client, tmp_path), key=lambda row: row[2])
    assert (failed, end_ns <= answered[0], also_failed, attributes["route"]) == (False, True, True, "/a")
