"""The numbers that the ingest kernel and its twin share, each under a name.

`kernel/codes.h` has the same names, and a test holds the two equal. Checkpoints and Parquet files store these
numbers, so an existing one never changes.
"""

from enum import IntEnum
from typing import NamedTuple

from layerscope_protocol.labels import Further, Known
from layerscope_protocol.packing import FACTS, NOTE, PATH

NONE = (1 << 64) - 1
"""No GUID. 0 is a real one."""


class Role(IntEnum):
    """What a label means to the kernel."""

    NONE = 0
    INFERENCE = 1
    WORKLOAD_EXECUTION = 2
    NETWORK_LOAD = 3
    NETWORK = 4
    LAYER = 5
    WORKLOAD = 6
    NAME = 7
    OPERATOR = 8
    SHAPES = 9
    NOTE = 10
    PROCESS_ID = 11
    BACKEND_ID = 12
    TYPE = 13
    CHILD = 14
    EXECUTION_OF = 15
    START_OF_LIFE = 16
    END_OF_LIFE = 17
    TASK = 18
    FAILED = 19
    DEVICE_TIME = 20
    PATH = 21
    FACTS = 22


SPAN_TYPES = frozenset({Role.INFERENCE, Role.WORKLOAD_EXECUTION, Role.NETWORK_LOAD})
ENTITY_TYPES = SPAN_TYPES | {Role.NETWORK, Role.LAYER, Role.WORKLOAD}
"""The roles that a `type` link can give to an entity, which then has that role as its type."""
EVENT_TYPE = 7
"""The type of an event that waits for its link. It is none of `ENTITY_TYPES`."""
DEFINITION_TAGS = frozenset({Role.NAME, Role.OPERATOR, Role.SHAPES, Role.NOTE, Role.PROCESS_ID, Role.PATH, Role.FACTS})
"""Attributes of networks, layers and span names, which the kernel passes on as facts."""
SPAN_TAGS = frozenset({Role.TASK, Role.FAILED, Role.DEVICE_TIME})
"""Attributes of a span, which go into its row."""

_TEXTS = {label.name: label.value for label in (*Known, *Further)} | {"NOTE": NOTE, "PATH": PATH, "FACTS": FACTS}
ROLE_TEXTS = tuple(_TEXTS[role.name].encode() for role in Role if role != Role.NONE)
"""The text of each role's label, in the order of `Role`."""


class MessageId:
    """The first word of a timeline message."""

    LABEL = 0
    ENTITY = 1
    EVENT_CLASS = 2
    RELATIONSHIP = 3
    EVENT = 4


class Fact(IntEnum):
    """What the kernel passes on instead of handling. Each is four words: one of these, then its arguments."""

    LABEL = 0  # GUID, the text's position in the buffer, its length
    ENTITY = 1  # GUID, type: a network, a layer, or a workload that names spans
    TAG = 2  # entity, label, role
    LINK = 3  # head, layer, role
    MARK = 4  # network, time, role
    ADOPTION = 5  # workload that has already run, its layer
    UNREADABLE = 6  # position of the message, end of its packet, and 1 if that is a compact one


class SpanKind(IntEnum):
    INFERENCE = 0
    EXECUTION = 1
    NAMED = 2
    LOAD = 3


SPAN_COLUMNS = {
    "kind": "B",
    "failed": "B",
    "device_time": "B",
    "id": "Q",
    "network": "Q",
    "layer": "Q",
    "inference": "Q",
    "parent": "Q",
    "thread": "Q",
    "task": "Q",
    "start_ns": "q",
    "duration_ns": "q",
    "children_ns": "q",
}
"""What `take` gives, in order, with each column's `array` type code."""


class Counts(NamedTuple):
    """What `counts` gives, in order: the entities that were given up on, that still wait, and that are kept."""

    evicted_inferences: int
    evicted_executions: int
    stray_events: int
    open_inferences: int
    open_executions: int
    open_events: int
    pinned: int


class StateHeader(NamedTuple):
    """The first words of a kernel's state. Pairs of a GUID and its role follow, and then the nodes."""

    evicted_inferences: int
    evicted_executions: int
    stray_events: int
    event_held: int  # 1 if an event waits for its link. If not, this and the next three are 0
    event_guid: int
    event_time: int
    event_thread: int
    roles: int  # how many pairs follow


# The twin reads these two for every message, so they hold plain integers, which are faster than an enum's members.
class Pool:
    """Which bound a node counts against. Past the bound, the pool's least recently used node is evicted."""

    OPEN = 0  # MAX_OPEN
    SPENT = 1  # MAX_SPENT
    PINNED = 2  # never evicted; see MAX_KEPT


class Flag:
    """The bits of a node's `flags`."""

    STARTED = 1
    ENDED = 2
    FAILED = 4
    DEVICE = 8  # its time is a device's
    NAMED = 16  # it has a name, or it is a run of a workload that has one and no layer
    LOADING = 32  # a load, or inside one
    PRESUMED = 64  # its inference is only the head of a link
    COUNTED = 128  # among its parent's running children
    RAN = 256  # a workload that has been executed
    CLAIMED = 512  # a layer that has a workload
    CLAIMED_OLD = 1024  # a layer that has a workload older than its own description
    FORGOTTEN = 2048  # about to be dropped


MAX_OPEN = 1 << 16
"""Entities that wait for more messages. Past this the least recently used is evicted, as incomplete."""
MAX_SPENT = 1 << 12
"""Workloads that have run once and may never again, like Arm NN's inputs and outputs."""
MAX_INTERVALS = 1 << 12
"""Children of one span whose times are kept apart, so that overlaps between them count once."""
MAX_KEPT = 500_000
"""Networks, layers, span names and lasting workloads, which are never evicted. A stream with more is refused."""
MAX_ROLES = 128
"""GUIDs with a meaning. A stream needs about 20."""
