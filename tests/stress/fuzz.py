"""Coverage-guided fuzzing: `python -m tests.stress.fuzz framer|schemas|kernel [SECONDS]`.

The first two use atheris. The kernel needs clang and its runtime, and runs under ASan and UBSan.
Corpora and findings go to `.cache/fuzz`.
"""

import contextlib
import dataclasses
import io
import os
import random
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def check_framer(data):
    """However the bytes are split, the collector keeps the same ones, and the indexer takes whatever it keeps."""
    from layerscope_protocol.framing import Framer
    from layerscope_protocol.handshake import CollectorEnd, State
    from layerscope_server.timeline.indexer import Indexer

    size, outcomes = 1 + (data[-1] if data else 0), []
    for pieces in [data], [data[at : at + size] for at in range(0, len(data), size)]:
        framer, end, kept = Framer(), CollectorEnd(), b""
        packets = [raw for piece in pieces for raw in framer.feed(piece).packets]
        for piece in pieces:
            arrival = end.receive(piece)
            kept += b"".join(arrival.capture)
            if arrival.hello:
                end.resume(len(kept := end.opening))
        assert Framer("little" if not framer.order else framer.order).feed(kept).data == kept
        outcomes.append((packets, str(framer.error), end.state is State.ACTIVE and kept))
    assert outcomes[0] == outcomes[1]
    if kept:
        indexer = Indexer()
        list(indexer.read(io.BytesIO(kept).readinto))
        assert (
            Indexer(io.BytesIO(b"".join(indexer.checkpoint()))).definitions.tables().keys()
            == indexer.definitions.tables().keys()
        )


def check_schemas(data):
    """A packet gives a value or the peer's error. A value that can be built parses to itself."""
    from layerscope_protocol.errors import LocalProtocolError, RemoteProtocolError
    from layerscope_protocol.framing import PacketType, RawPacket
    from layerscope_protocol.messages import Layout
    from layerscope_protocol.packets import decode, encode

    if len(data) < 2:
        return
    word0 = list(PacketType)[data[0] % len(PacketType)]
    layout = Layout("big" if data[1] & 1 else "little", 8 if data[1] & 2 else 4)
    with contextlib.suppress(RemoteProtocolError, LocalProtocolError):
        built = encode(decode(RawPacket(0, word0, data[2:]), layout), layout)
        try:
            assert encode(decode(RawPacket(0, word0, built[8:]), layout), layout) == built
        except RemoteProtocolError as error:
            raise AssertionError("what was built does not parse") from error


def seeds(target):
    from layerscope_protocol import link
    from layerscope_protocol.framing import Framer, PacketType, frame
    from layerscope_protocol.messages import Layout, encode_message
    from layerscope_protocol.metadata import LINK_PACKET_VERSIONS
    from layerscope_protocol.packets import encode
    from tests import captures
    from tests.server.test_kernel import random_messages

    streams = [captures.read(name)[:5000] for name in ("20.08/counters", "20.08/rich_directory", "20.08/late_ack")]
    metadata = captures.packets(streams[1])[0]
    hello = link.LinkHello(stream_id=bytes(16), tags=(("a", "b"),), opening=encode(metadata))
    linked = [dataclasses.replace(metadata, packet_versions=LINK_PACKET_VERSIONS), hello]
    streams.append(b"".join(map(encode, [*linked, link.LinkLoss(1), link.LinkNote("n"), link.LinkEnd()])))
    if target == "framer":
        return streams
    if target == "schemas":
        raws = (raw for stream in streams for raw in Framer().feed(stream).packets)
        return [bytes([list(PacketType).index(raw.word0), 0]) + raw.body[:700] for raw in raws]
    bodies = (
        b"".join(encode_message(m, Layout()) for m in list(random_messages(random.Random(n)))[:300]) for n in range(20)
    )
    return [captures.read("23.08/late_activate")[1284:] + b"\0"] + [
        frame(PacketType.TIMELINE, body) + bytes([4 * number & 31]) for number, body in enumerate(bodies)
    ]


def main(target, seconds="600"):
    if target != "kernel":
        import atheris

        with atheris.instrument_imports(include=["construct", "layerscope_protocol", "layerscope_server"]):
            import layerscope_server.timeline.indexer  # noqa: F401
    corpus = ROOT / ".cache/fuzz" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(target)):
        (corpus / f"seed{number}").write_bytes(seed)
    options = [
        f"-max_total_time={seconds}",
        f"-artifact_prefix={corpus}-",
        "-timeout=30",
        "-print_final_stats=1",
        str(corpus),
    ]
    if target != "kernel":
        atheris.Setup([sys.argv[0], *options], {"framer": check_framer, "schemas": check_schemas}[target])
        atheris.Fuzz()
    from layerscope_server.timeline.codes import ROLE_TEXTS

    program = corpus.with_name("fuzz_kernel")
    sources = [
        Path(__file__).with_name("fuzz_kernel.c"),
        *(ROOT / f"server/kernel/{n}.c" for n in ("nodes", "pairing", "state")),
    ]
    texts = ",".join(f'"{text.decode()}"' for text in ROLE_TEXTS)
    flags = ["-O1", "-g", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", f"-DROLE_TEXTS={texts}"]
    subprocess.run(["clang", *flags, "-I", ROOT / "server/kernel", *sources, "-o", program], check=True)
    os.execv(program, [program, *options])


if __name__ == "__main__":
    main(*sys.argv[1:])
