"""The labels that carry meaning, and the escaping of names that the wire would refuse."""

import re
from enum import StrEnum


class Known(StrEnum):
    """Arm NN's well-known labels, in the order that it declares them."""

    NAME = "name"
    TYPE = "type"
    INDEX = "index"
    BACKEND_ID = "backendId"
    CHILD = "child"
    EXECUTION_OF = "execution_of"
    PROCESS_ID = "processId"
    LAYER = "layer"
    WORKLOAD = "workload"
    NETWORK = "network"
    CONNECTION = "connection"
    INFERENCE = "inference"
    WORKLOAD_EXECUTION = "workload_execution"
    START_OF_LIFE = "start_of_life"
    END_OF_LIFE = "end_of_life"


class Further(StrEnum):
    """layerscope's own labels. A sender declares one before its first use, like any other label."""

    OPERATOR = "operator"
    SHAPES = "shapes"
    TASK = "task"
    FAILED = "failed"
    DEVICE_TIME = "device_time"
    NETWORK_LOAD = "network_load"


# The GUIDs of the two event classes are the hashes of these texts, which are never sent.
EVENT_CLASS_SEEDS = {Known.START_OF_LIFE: "ARMNN_PROFILING_SOL", Known.END_OF_LIFE: "ARMNN_PROFILING_EOL"}

UNNAMED = "<Unnamed>"
MAX_TEXT = 100_000
"""Characters. Escaping can make ten of one, and the label must still fit the largest packet."""

# The metadata's info string. Only a stream with ours has escaped names.
ARMNN_INFO = "ArmNN"
CLIENT_INFO = "layerscope"

# `re` compiles these on first use. Doing it here would add a tenth to the time of `import layerscope`.
_CODE_POINT = "(10[0-9a-f]{4}|[0-9a-f]{1,5})"
_FORBIDDEN_IN_TEXT = r"[^\x01-\x7f]|\\(?=u\{)"
_ESCAPE_IN_TEXT = rf"\\u\{{{_CODE_POINT}\}}"
_FORBIDDEN_IN_NAME = r"[^A-Za-z0-9_]|_(?=U[0-9a-f])"
_ESCAPE_IN_NAME = rf"_U{_CODE_POINT}_"


def escape_text(text: str) -> str:
    r"""For labels and other text fields: `é` becomes `\u{e9}`, and plain ASCII stays as it is."""
    return re.sub(_FORBIDDEN_IN_TEXT, lambda found: f"\\u{{{ord(found[0]):x}}}", text)


def escape_name(text: str) -> str:
    """For categories, counter sets and units, which allow only `A-Z a-z 0-9 _`: `%` becomes `_U25_`."""
    return re.sub(_FORBIDDEN_IN_NAME, lambda found: f"_U{ord(found[0]):x}_", text)


def unescape_text(text: str) -> str:
    return re.sub(_ESCAPE_IN_TEXT, _character, text)


def unescape_name(text: str) -> str:
    return re.sub(_ESCAPE_IN_NAME, _character, text)


def restore_backslashes(name: str) -> str:
    r"""An unescaped `dense\bias` is valid JSON, but no name holds a backspace or a form feed."""
    return name.replace("\b", r"\b").replace("\f", r"\f")


def _character(found: re.Match[str]) -> str:
    # A lone surrogate cannot be stored or printed as UTF-8, so it is shown as Python would show it.
    return chr(int(found[1], 16)).encode(errors="backslashreplace").decode()


OWN_WORK = "layerscope: "
"""Starts the name of a span in which the client itself holds the program up."""
READING_OPERATORS = f"{OWN_WORK}reading operators"
AWAITING_TURN = f"{OWN_WORK}waiting for its turn"
WITH_OPERATORS = " (operators)"
"""Ends the name of the network that has some inferences of another, with the operators in their modules."""
NODES_AWAITED = (
    "ONNX Runtime's node times have not come. A session sends them after its first runs, or at a normal exit; "
    "LAYERSCOPE_PROFILE_RUNS=N sends them after N."
)
"""A network's note that holds only while it has inferences and no layers."""
