"""Stream metadata: the packet that opens a runtime's stream."""

from dataclasses import dataclass
from typing import Any

import construct as cs

from layerscope_protocol.fields import Fields, Schema, tupled
from layerscope_protocol.framing import MAGIC, PacketType

VERSION = 1 << 22
"""1.0.0, as `major << 22 | minor << 12 | patch`. Arm NN has never sent another."""

ARMNN_PACKET_VERSIONS = tuple(
    (int(word0), VERSION)
    for word0 in (
        *(kind for kind in PacketType if kind >> 26 == 0),
        *(kind for kind in PacketType if kind >> 26 == 3),
        *(kind for kind in PacketType if kind >> 26 == 1),
    )
)
LINK_PACKET_VERSIONS = (*ARMNN_PACKET_VERSIONS, (int(PacketType.LINK_ACCEPT), VERSION))
"""The version table of a sender that offers layerscope's link packets."""
COMPACT_PACKET_VERSIONS = (*LINK_PACKET_VERSIONS, (int(PacketType.SPANS), VERSION))
"""That of one which also offers compact packets of spans."""

_FIXED_SIZE = 40
_STRINGS = ("info", "hardware", "software", "process")


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamMetadata:
    pid: int
    info: str
    hardware: str = ""
    software: str = ""
    process: str = ""
    version: int = VERSION
    max_data_length: int = 4096
    packet_versions: tuple[tuple[int, int], ...] = ARMNN_PACKET_VERSIONS

    @property
    def offers_link(self) -> bool:
        return any(word0 == PacketType.LINK_ACCEPT for word0, _ in self.packet_versions)

    @property
    def offers_compact(self) -> bool:
        return self.offers_link and any(word0 == PacketType.SPANS for word0, _ in self.packet_versions)


def metadata_schema(f: Fields) -> Schema:
    versions = cs.Struct(
        *f.halves("count"),
        "entries" / cs.Array(cs.this.count, tupled(cs.Sequence(f.u32, f.u32))),
    )
    body = cs.Struct(
        "magic" / cs.Const(MAGIC, f.u32),
        "version" / f.u32,
        "max_data_length" / f.u32,
        "pid" / f.u32,
        *(f"{name}_at" / f.u32 for name in _STRINGS),
        "table_at" / f.u32,
        cs.Padding(4),
        # 19.11 and 20.02 give an empty string the offset 0.
        *(name / cs.If(cs.this[f"{name}_at"], cs.Pointer(cs.this[f"{name}_at"], f.c_string)) for name in _STRINGS),
        "table" / cs.Pointer(cs.this.table_at, versions),
    )
    return cs.ExprAdapter(body, _from_wire, _lay_out)


def _from_wire(parsed: Any, _: object) -> StreamMetadata:
    return StreamMetadata(
        pid=parsed.pid,
        version=parsed.version,
        max_data_length=parsed.max_data_length,
        packet_versions=tuple(parsed.table.entries),
        **{name: parsed[name] or "" for name in _STRINGS},
    )


def _lay_out(metadata: StreamMetadata, _: object) -> dict[str, object]:
    wire: dict[str, object] = {
        "version": metadata.version,
        "max_data_length": metadata.max_data_length,
        "pid": metadata.pid,
        "table": {"count": len(metadata.packet_versions), "entries": metadata.packet_versions},
    }
    at = _FIXED_SIZE
    for name in _STRINGS:
        text: str = getattr(metadata, name)
        wire |= {name: text, f"{name}_at": at}
        at += len(text.encode()) + 1
    return wire | {"table_at": at}
