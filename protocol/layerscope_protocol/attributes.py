"""What a span carries beside its times: the work it was given, and what held it up. This imports no `construct`."""

from enum import StrEnum

PACKET = 0xF0100000
MAX_KEY, MAX_VALUE = 64, 256
"""Characters. A sender cuts off the rest."""


class Kind(StrEnum):
    """How to read an attribute's value, which is always sent as text."""

    TEXT = "s"
    INTEGER = "i"
    FLOAT = "f"
    BOOLEAN = "b"
    USAGE = "u"
    """An integer that the client measured during an inference. Its key is a `Usage`, and nothing inherits it."""


class Key(StrEnum):
    """The attributes that layerscope records by itself, or gives a meaning to."""

    SHAPE = "shape"
    BATCH = "batch"
    MODULE = "module"
    PHASE = "phase"
    TOKENS = "tokens"
    CONTEXT = "context"
    CACHE = "cache_bytes"
    COUNTING = "counting_ns"
    TIMED_NODES = "timed_nodes"
    FLOPS = "flops"
    BYTES = "bytes"
    ACTIVATIONS = "activation_bytes"
    SEQUENCES = "sequences"
    PROMPT_TOKENS = "prompt_tokens"
    NEW_TOKENS = "new_tokens"
    PIPELINE = "pipeline"
    REQUEST = "request"
    TRACE = "trace"
    METHOD = "method"
    ROUTE = "route"
    STATUS = "status"
    # These four are only on the inferences of which they are true. The network then has a fact of the same name.
    AUTOGRAD = "autograd"
    TRAINING = "training"
    EXCESS_THREADS = "excess_threads"
    RECOMPILE = "recompile_ns"


class Phase(StrEnum):
    ENCODE = "encode"
    PREFILL = "prefill"
    DECODE = "decode"


class Usage(StrEnum):
    """Of the thread that ran an inference. One that is 0 is not sent. `client/binding/usage.c` has the same."""

    GC = "gc_ns"
    OFF_CPU = "off_cpu_ns"
    PAGE_FAULTS = "page_faults"
    PREEMPTIONS = "preemptions"
    WAITS = "waits"
    """How often it gave up the CPU by itself."""
    RESIDENT = "resident_bytes"
    """The whole process's, at the inference's end."""
    PEAK = "peak_bytes"
    """The most resident memory that was seen during the inference. It is sent only if that is more."""


GENERATE, PIPELINE, REQUEST = REQUEST_NAMES = "generate", "pipeline", "request"
"""A named span with one of these names is a request."""
