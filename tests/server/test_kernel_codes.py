"""The ingest kernel's headers against the twin's names, and both against what earlier releases have stored."""

import hashlib
import io
import re
import struct
from pathlib import Path

import pytest

from layerscope_protocol import framing, messages
from layerscope_server.timeline import codes, twin, twin_nodes
from layerscope_server.timeline.indexer import Indexer
from tests import captures

KERNEL = Path(__file__).parents[2] / "server" / "kernel"


def without_comments(header):
    return re.sub(r"/\*.*?\*/", "", (KERNEL / header).read_text(), flags=re.DOTALL)


def enums_in_c():
    """For each enum in codes.h, its names and their numbers, less a last name that only gives its size."""
    enums = {}
    for enum, body in re.findall(r"enum\s*(\w*)\s*\{(.*?)\}", without_comments("codes.h"), flags=re.DOTALL):
        numbers, number = {}, -1
        for member in body.split(","):
            name, _, literal = member.partition("=")
            number = int(literal, 0) if literal else number + 1
            numbers[name.strip()] = number
        if list(numbers)[-1].endswith("_COUNT"):
            numbers.popitem()
        enums[enum] = numbers
    return enums


def by_value(prefix, namespace):
    return {prefix + name: getattr(namespace, name) for name in dir(namespace) if name.isupper()}


def by_position(prefix, names):
    return {prefix + name.upper(): position for position, name in enumerate(names)}


BYTE_COLUMNS = [name for name, code in codes.SPAN_COLUMNS.items() if struct.calcsize(code) == 1]
WORD_COLUMNS = [name for name, code in codes.SPAN_COLUMNS.items() if struct.calcsize(code) == 8]


def test_both_kernels_give_each_name_the_same_number():
    assert enums_in_c() == {
        "Role": by_value("ROLE_", codes.Role),
        "Fact": by_value("FACT_", codes.Fact),
        "SpanKind": by_value("KIND_", codes.SpanKind),
        "ByteColumn": by_position("BYTE_", BYTE_COLUMNS),
        "WordColumn": by_position("WORD_", WORD_COLUMNS),
        "Counts": by_position("COUNTS_", codes.Counts._fields),
        "StateHeader": by_position("STATE_", codes.StateHeader._fields),
        "Pool": by_value("POOL_", codes.Pool),
        "Flag": by_value("FLAG_", codes.Flag),
        "Constants": {"EVENT_TYPE": codes.EVENT_TYPE, "MAX_ROLES": codes.MAX_ROLES},
        "MessageId": by_value("MESSAGE_", codes.MessageId),
        "Link": by_value("LINK_", messages.Link),
        "Framing": {
            "HEADER_SIZE": framing.HEADER_SIZE,
            "TIMELINE_WORD0": framing.PacketType.TIMELINE,
            "MAX_BODY": framing.MAX_BODY,
        },
    }


def test_both_kernels_give_the_columns_in_the_order_of_the_table():
    assert list(codes.SPAN_COLUMNS) == BYTE_COLUMNS + WORD_COLUMNS == list(twin.SpanRow._fields)


def test_both_kernels_save_a_nodes_words_in_the_same_order():
    [saved] = re.findall(r"struct Node \{(.*?)Interval \*intervals;", without_comments("ingest.h"), flags=re.DOTALL)
    names = [word for word in re.findall(r"\w+", saved) if word != "u64"]
    assert names == [*twin_nodes.NODE_WORDS, "interval_count"]


@pytest.mark.usefixtures("each_kernel")
def test_the_state_has_the_bytes_that_stored_checkpoints_have():
    """The tests above still pass if both kernels change alike, and then no stored checkpoint would load."""
    indexer, states = Indexer(), hashlib.sha256()
    for piece in captures.pieces(captures.read("20.08/lossy"), 5000):
        list(indexer.read(io.BytesIO(piece).readinto))
        _, _, state = b"".join(indexer.checkpoint()).partition(b"\n")
        states.update(state)
    assert states.hexdigest() == "6da10038020cc48da60c3390dd398358ae11014c02962ab40ad27d0a0f24860a"
