"""Prints LiteRT's own operator profile of a small model with a loop: `python litert_summary.py FOLDER RUNS`.

No registry has `benchmark_model`. The wheel's C library has the code that prints its tables, and no headers.
"""

import ctypes
import sys
from pathlib import Path

import ai_edge_litert
import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

OPERATORS = "FULLY_CONNECTED", "WHILE", "LESS", "ADD", "SIN"
FLOAT, INT, BOOL = schema.TensorType.FLOAT32, schema.TensorType.INT32, schema.TensorType.BOOL
WIDTH, TURNS = 256, 3
buffers = [schema.BufferT()]


def made(kind, **fields):
    vars(value := kind()).update(fields)
    return value


def tensor(name, shape=(1, WIDTH), type_=FLOAT, data=None):
    if data is not None:
        buffers.append(made(schema.BufferT, data=np.frombuffer(data.tobytes(), np.uint8)))
    return made(
        schema.TensorT, name=name, shape=list(shape), type=type_, buffer=(len(buffers) - 1) * (data is not None)
    )


def counter(name, value=None):
    return tensor(name, [1], INT, None if value is None else np.int32([value]))


def node(name, inputs, outputs, options=None):
    fields = {"opcodeIndex": OPERATORS.index(name), "inputs": inputs, "outputs": outputs}
    if options:
        kind = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        fields |= {"builtinOptionsType": kind, "builtinOptions": options}
    return made(schema.OperatorT, **fields)


def graph(name, tensors, inputs, outputs, *nodes):
    return made(schema.SubGraphT, name=name, tensors=tensors, inputs=inputs, outputs=outputs, operators=list(nodes))


def model():
    weights = tensor("weights", (WIDTH, WIDTH), data=np.ones((WIDTH, WIDTH), np.float32))
    main = graph(
        "main",
        [tensor("x"), weights, tensor("net/dense"), counter("zero", 0), counter("net/turns"), tensor("net/loop")],
        [0],
        [5],
        node("FULLY_CONNECTED", [0, 1, -1], [2], schema.FullyConnectedOptionsT()),
        node("WHILE", [3, 2], [4, 5], made(schema.WhileOptionsT, condSubgraphIndex=1, bodySubgraphIndex=2)),
    )
    tensors = [counter("i"), tensor("v"), counter("end", TURNS), tensor("cond/less", [1], BOOL)]
    condition = graph("cond", tensors, [0, 1], [3], node("LESS", [0, 2], [3]))
    tensors = [counter("i"), tensor("v"), counter("one", 1), counter("body/next"), tensor("body/sin")]
    body = graph("body", tensors, [0, 1], [3, 4], node("ADD", [0, 2], [3], schema.AddOptionsT()), node("SIN", [1], [4]))
    codes = [getattr(schema.BuiltinOperator, name) for name in OPERATORS]
    codes = [made(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code) for code in codes]
    whole = made(schema.ModelT, version=3, operatorCodes=codes, subgraphs=[main, condition, body], buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(whole.Pack(builder), b"TFL3")
    return builder.Output()


library = ctypes.CDLL(str(Path(ai_edge_litert.__file__).with_name("libLiteRt.so")))


def call(name, *arguments):
    assert not getattr(library, f"LiteRt{name}")(*arguments), name


def get(name, *arguments):
    call(name, *arguments, ctypes.byref(handle := ctypes.c_void_p()))
    return handle


(path := Path(sys.argv[1], "loop.tflite")).write_bytes(model())
zero, one, host_memory, cpu = ctypes.c_size_t(0), ctypes.c_size_t(1), 1, 1
environment, options = get("CreateEnvironment", 0, None), get("CreateOptions")
loaded = get("CreateModelFromFile", environment, bytes(path))
call("SetOptionsHardwareAccelerators", options, cpu)
setting, keep = ctypes.create_string_buffer(b"enable_profiling = true"), ctypes.CFUNCTYPE(None, ctypes.c_void_p)(id)
call("AddOpaqueOptions", options, get("CreateOpaqueOptions", b"runtime_options_string", setting, keep))
compiled = get("CreateCompiledModel", environment, loaded, options)
ranked = ctypes.create_string_buffer(256)
call("GetRankedTensorType", get("GetSubgraphInput", get("GetModelSubgraph", loaded, zero), zero), ranked)
size = ctypes.c_size_t(4 * WIDTH)
x, y = (get("CreateManagedTensorBuffer", environment, host_memory, ranked, size) for _ in "xy")
profiler = get("CompiledModelGetProfiler", compiled)
call("StartProfiler", profiler)
for _ in range(int(sys.argv[2])):
    call("RunCompiledModel", compiled, zero, one, ctypes.byref(x), one, ctypes.byref(y))
    summary = ctypes.string_at(get("GetProfileSummary", profiler, compiled))
print(summary.decode())
