"""`connect`'s options, addresses and environment."""

import os
import socket

import pytest

import layerscope
from layerscope._sending.address import FileAddress, parse_address
from layerscope_protocol.addresses import TcpAddress
from tests.client.collector import Collector
from tests.client.programs import leaf
from tests.client.recording import Recording


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("127.0.0.1:7317", TcpAddress("127.0.0.1", 7317)),
        ("[::1]:9", TcpAddress("::1", 9)),
        ("tls://[::1]:9", TcpAddress("::1", 9, tls=True)),
        ("armnn:9", TcpAddress("armnn", 9)),
        ("file:/a b/c:1.bin", FileAddress("/a b/c:1.bin")),
        ("file:here.bin", FileAddress(os.path.abspath("here.bin"))),
    ],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize(
    "text",
    [
        "",
        "tls://host",
        "host",
        ":1",
        "host:",
        "host:0",
        "host:65536",
        "host:²",
        "::1:7",
        "tcp://host:1",
        "file:",
        "[]:1",
    ],
)
def test_a_bad_address_is_named(text):
    with pytest.raises(ValueError, match=r"^the address") as error:
        parse_address(text)
    assert repr(text) in str(error.value)


@pytest.mark.parametrize(
    "options",
    [
        {"on_full": "wait"},
        {"sample_rate": 2},
        {"sample_rate": float("nan")},
        {"queue_bytes": 10},
        {"queue_bytes": "1M"},
        {"token": b"bytes"},
        {"token": 2000 * "x"},
        {"tags": "a=b"},
        {"tags": {"a": 1}},
        {"ca_file": 3},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must be"):
        layerscope.connect(enabled=False, **options)


@pytest.mark.parametrize("timeout", [-1, float("nan"), "soon"])
def test_a_bad_timeout_is_named(client, timeout):
    with pytest.raises(ValueError, match=r"^timeout must be"):
        client.close(timeout)


def test_ipv6(connect):
    try:
        with socket.create_server(("::1", 0), family=socket.AF_INET6):
            pass
    except OSError:
        pytest.skip("there is no IPv6 loopback")
    with Collector(socket.AF_INET6, ("::1", 0)) as collector:
        leaf(client := connect(collector.listen()), "six")
        assert collector.accept().recording(client).paths == ["six"]


def test_an_argument_outranks_the_environment(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_ADDRESS", f"file:{tmp_path}/environment")
    connect(tmp_path / "argument").close()
    assert os.listdir(tmp_path) == ["argument"]


@pytest.mark.parametrize(("value", "off"), [("1", True), ("True", True), ("0", False), ("", False), ("FALSE", False)])
def test_the_environment_can_switch_a_client_off(connect, tmp_path, monkeypatch, value, off):
    monkeypatch.setenv("LAYERSCOPE_DISABLE", value)
    leaf(client := connect(tmp_path / "capture"), "span")
    assert client.stats().recorded == (not off)


@pytest.mark.parametrize("address", ["nonsense", "file:{}/missing/capture.bin", "file:{}"])
def test_a_bad_address_raises_only_as_an_argument(connect, tmp_path, monkeypatch, caplog, address):
    with pytest.raises((ValueError, OSError), match=f"nonsense|{tmp_path}"):
        connect(address.format(tmp_path))
    monkeypatch.setenv("LAYERSCOPE_ADDRESS", address.format(tmp_path))
    leaf(client := connect(), "span")
    assert client.stats().recorded == 0
    assert "LAYERSCOPE_ADDRESS cannot be used" in caplog.text


def test_a_capture_file_is_replaced_unless_it_is_in_use(connect, tmp_path):
    (tmp_path / "run.bin").write_bytes(bytes(100_000))
    clients = [connect(tmp_path / name) for name in ("run.bin", "run.bin", "run.bin", "by-{pid}.bin")]
    for number, client in enumerate(clients):
        with client:
            leaf(client, str(number))
    pid = os.getpid()
    assert {path.name: Recording(path.read_bytes()).paths for path in tmp_path.iterdir()} == {
        "run.bin": ["0"],
        f"run.{pid}.bin": ["1"],
        f"run.{pid}-2.bin": ["2"],
        f"by-{pid}.bin": ["3"],
    }


def test_a_capture_file_ends_with_its_loss_only_if_it_has_any(connect, tmp_path):
    for rate, last in (1, "Timeline"), (0, "LinkLoss"):
        with connect(tmp_path / "run.bin", sample_rate=rate) as client:
            client.network().record(1, 2)
            assert client.flush(60)
        kinds = [type(packet).__name__ for packet in Recording((tmp_path / "run.bin").read_bytes()).packets]
        assert kinds[-1] == last
        assert "LinkLoss" not in kinds[:-1]
