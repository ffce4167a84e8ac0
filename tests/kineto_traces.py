"""Traces of a GPU, with the fields and the layout that Kineto's `output_json.cpp` gives them."""

import json

HOST, GPU = {"pid": 4242, "tid": 4242}, {"pid": 0, "tid": 7}


def event(category, name, start, length, where=HOST, **arguments):
    return {"ph": "X", "cat": category, "name": name, **where, "ts": start, "dur": length, "args": arguments}


def launch(call, start, correlation, category="cuda_runtime"):
    flow = {"ph": "s", "id": correlation, **HOST, "ts": start, "cat": "ac2g", "name": "ac2g"}
    return [event(category, call, start, 5, correlation=correlation, **{"External id": 999}), flow]


def kernel(name, start, length, correlation, category="kernel", stream=7):
    where = GPU | {"tid": stream}
    flow = {"ph": "f", "id": correlation, **where, "ts": start, "cat": "ac2g", "name": "ac2g", "bp": "e"}
    return [event(category, name, start, length, where, device=0, stream=stream, correlation=correlation), flow]


def two_steps(api="cuda"):
    """In each step of 1,000 us the GPU is busy for 450: two of the kernels overlap for 50."""
    operators, later = [], []
    for step, at in enumerate((10_000, 11_000)):
        first = 10 * step
        operators += [
            event("user_annotation", f"ProfilerStep#{step + 5}", at, 1000),
            event("cpu_op", "aten::linear", at + 10, 100),
            event("cpu_op", "aten::addmm", at + 20, 80),
            event("cpu_op", "aten::copy_", at + 200, 50),
            event("cpu_op", "triton_fused", at + 300, 30),
        ]
        later += [
            *kernel("sgemm", at + 260, 300, first + 1),
            *launch(f"{api}LaunchKernel", at + 30, first + 1),
            *kernel("Memcpy HtoD", at + 510, 100, first + 2, "gpu_memcpy", stream=9),
            *launch(f"{api}MemcpyAsync", at + 210, first + 2),
            *kernel("triton_fused", at + 700, 20, first + 3),
            *launch(f"{api}ModuleLaunchKernel", at + 310, first + 3, "cuda_driver"),
            *kernel("in_graph", at + 750, 30, first + 4),
            *kernel("in_graph", at + 780, 40, first + 4),
            *launch(f"{api}GraphLaunch", at + 400, first + 4),
            *kernel("unlaunched", at + 900, 10, first + 5),
            event("gpu_user_annotation", f"ProfilerStep#{step + 5}", at + 260, 650, GPU),
            event("cuda_sync", "Stream Sync", at + 920, 50, GPU, correlation=first + 6),
        ]
    whole = event("Trace", "PyTorch Profiler (0)", 9000, 4000, {"pid": "Spans", "tid": "PyTorch Profiler"})
    return [*operators, *later, whole]


def text(events):
    body = ",\n".join(f"  {json.dumps(each, indent=4)}" for each in events)
    head = '{\n  "schemaVersion": 1,\n  "deviceProperties": [\n    {"id": 0, "name": "A GPU"}\n  ],\n'
    return f'{head}  "traceEvents": [\n{body}\n  ],\n  "traceName": "trace.json"\n}}'
