"""`tls://` addresses: who is trusted, and that a link works inside TLS as it does outside."""

import ssl

import pytest
import trustme

from tests.client.collector import Collector
from tests.client.programs import chain, leaf, run_program
from tests.client.recording import Recording, tally


@pytest.fixture
def kernel():
    """TLS is the same on both kernels, so one will do."""


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def ca_file(authority, tmp_path):
    authority.cert_pem.write_to_path(path := tmp_path / "ca.pem")
    return path


def serving(authority, name="127.0.0.1"):
    authority.issue_cert(name).configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    return Collector(tls=context)


def test_a_stream_resumes_inside_tls(connect, authority, ca_file):
    with serving(authority) as collector:
        client = connect(f"tls://{collector.listen()}", ca_file=ca_file, token="sesame")
        chain(client, layers=99)[1](100)
        first = collector.accept()
        while len(first.data) < 20_000:
            assert first.read()
        first.reset()
        second = collector.accept(stored=first.data)
        assert tally(second.finish(client))[0] == client.stats().sent == 10_000
        assert (second.hello.token, second.ended) == ("sesame", True)


@pytest.mark.parametrize("variable", ["LAYERSCOPE_TLS_CA", "SSL_CERT_FILE"])
@pytest.mark.parametrize("link", [True, False])
def test_the_environment_or_the_system_gives_the_roots(connect, authority, ca_file, monkeypatch, variable, link):
    monkeypatch.setenv(variable, str(ca_file))
    with serving(authority) as collector:
        leaf(client := connect(f"tls://{collector.listen()}"), "span")
        assert collector.accept(link=link).recording(client).paths == ["span"]


@pytest.mark.parametrize("fault", ["issuer", "name"])
def test_an_untrusted_collector_gets_nothing(connect, authority, ca_file, caplog, fault):
    with serving(trustme.CA()) if fault == "issuer" else serving(authority, "other.example") as collector:
        leaf(client := connect(f"tls://{collector.listen()}", ca_file=ca_file), "span")
        for _ in range(2):
            with pytest.raises(OSError, match=r"ALERT|reset"):
                collector.accept()
    client.close(timeout=0)
    assert client.stats() == (1, 1, 0, 0, 0)
    assert caplog.text.count("while TLS fails: [SSL: CERTIFICATE_VERIFY_FAILED]") == 1


def test_there_is_no_falling_back_to_plain_tcp(connect, collector, ca_file, caplog):
    connect(f"tls://{collector.listen()}", ca_file=ca_file)
    for _ in range(3):
        with collector.socket.accept()[0] as connection:
            assert connection.recv(4096)[0] == 22  # A TLS handshake record.
    collector.socket.close()
    assert "is it serving TLS?" in caplog.text


@pytest.mark.parametrize("content", [None, "no certificate"])
def test_a_bad_ca_file_raises_only_as_an_argument(connect, collector, tmp_path, monkeypatch, caplog, content):
    path, address = tmp_path / "bad.pem", f"tls://{collector.address}"
    if content:
        path.write_text(content)
    with pytest.raises(ValueError, match=r"^ca_file must be"):
        connect(address, ca_file=path)
    monkeypatch.setenv("LAYERSCOPE_TLS_CA", str(path))
    leaf(client := connect(address), "span")
    assert client.stats().recorded == 0
    assert "LAYERSCOPE_TLS_CA cannot be used" in caplog.text


def test_a_ca_file_with_a_plain_address_warns(connect, collector, ca_file, caplog):
    connect(collector.address, ca_file=ca_file)
    assert "not encrypted" in caplog.text


def test_a_fork_harms_neither_session(tmp_path, authority, ca_file):
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    source = """
        import os, sys
        import layerscope
        from tests.client.collector import Collector
        from tests.client.programs import chain

        with Collector() as nobody, layerscope.connect(nobody.address):
            assert "ssl" not in sys.modules
        import ssl

        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("server.pem")
        with Collector(tls=context) as collector:
            client = layerscope.connect(f"tls://{collector.listen()}", ca_file="ca.pem")
            parent, infer = collector.accept(), chain(client, layers=99)[1]
            infer(50)
            if not os.fork():
                infer()
                sys.exit()
            open("child", "wb").write((child := collector.accept()).drain())
            assert os.wait()[1] == 0
            assert child.hello.stream_id != parent.hello.stream_id
            open("parent", "wb").write(parent.finish(client))
    """
    run_program(tmp_path, source)
    assert tally((tmp_path / "parent").read_bytes())[0] == 5000
    assert len(Recording((tmp_path / "child").read_bytes()).spans) == 100
