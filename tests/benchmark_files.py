"""Files as `trtexec` and LiteRT's `benchmark_model` lay them out, by their source. Neither program installs here."""

import json

LAYERS = {
    "Reformatting CopyNode for Input Tensor 0 to /stem/Conv + /stem/Relu": 0.0125,
    "/stem/Conv + /stem/Relu": 0.5,
    'PWN(/head/Sigmoid, "odd\\name")': 0.0625,
    "{ForeignNode[/head/Gather.../head/Add]}": 0.25,
}
"""In milliseconds."""


def trt_profile(layers=LAYERS, count=200, *, medians=True):
    lines, whole = ["[", f'  {{ "count" : {count} }}'], sum(layers.values())
    for name, mean in layers.items():
        median = f', "medianMs" : {mean * 0.8:g}' * medians
        times = f'"timeMs" : {mean * count:g}, "averageMs" : {mean:g}{median}, "percentage" : {100 * mean / whole:g}'
        lines.append(f', {{ "name" : "{name}", {times} }}')
    return "\n".join([*lines, "]", ""])


def trt_log(release, count=200):
    """Up to 8.5 the name comes first, and 8.0 has no median."""
    rows = [(name, mean * count, mean, mean * 0.8) for name, mean in [*LAYERS.items(), ("Total", sum(LAYERS.values()))]]
    if release == "10":
        lines = ["   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer"]
        lines += [f"{total:11.2f}{mean:13.4f}{median:13.4f}{25:10.1f}   {name}" for name, total, mean, median in rows]
    else:
        has = release == "8.5"
        lines = [f"{'Layer':>70}   Time (ms)   Avg. Time (ms){'   Median Time (ms)' * has}   Time %"]
        lines += [f"{x[0]:>70}{x[1]:12.2f}{x[2]:17.4f}{f'{x[3]:19.4f}' * has}{25:9.1f}" for x in rows]
    before = ["Selected Device: Orin", "GPU Compute Time: min = 0.7 ms, max = 0.9 ms, mean = 0.75 ms, median = 0.7 ms"]
    lines = [*before, "", f"=== Profile ({count} iterations ) ===", *lines, ""]
    return "".join(f"[04/26/2024-00:42:55] [I] {line}\n" for line in lines) + "&&&& PASSED TensorRT.trtexec\n"


def trt_times(computes):
    queries, now = [], 200.0
    for took in computes:
        times = {"startEnqMs": now, "endEnqMs": now + 0.01, "startH2dMs": now, "endH2dMs": now + 0.1}
        times |= {"startComputeMs": now + 0.1, "endComputeMs": now + 0.1 + took}
        times |= {"startD2hMs": now + 0.1 + took, "endD2hMs": (now := now + 0.12 + took)}
        times |= {"h2dMs": 0.1, "computeMs": took, "d2hMs": 0.02, "latencyMs": took + 0.12}
        queries.append("{ " + ", ".join(f'"{key}" : {value:g}' for key, value in times.items()) + " }\n")
    return "[\n  " + ", ".join(queries) + "]\n"


def trt_layers():
    def tensors(name, dimensions, format_="Channel major FP16 format where channel % 8 == 0"):
        return [{"Name": name, "Location": "Device", "Dimensions": dimensions, "Format/Datatype": format_}]

    image, half = tensors("x", [1, 3, 8, 8], "Row major linear FP32"), tensors("half", [1, 3, 8, 8])
    maps, gates, result = tensors("maps", [1, 16, 8, 8]), tensors("gates", [1, 16, 8, 8]), tensors("y", [-1, 10])
    weights = {"OutMaps": 16, "Weights": {"Type": "Half", "Count": 432}, "Bias": {"Type": "Half", "Count": 16}}
    layers = [
        {"LayerType": "Reformat", "Inputs": image, "Outputs": half},
        {"LayerType": "CaskConvolution", "Inputs": half, "Outputs": maps, "ParameterType": "Convolution", **weights},
        {"LayerType": "PointWiseV2", "Inputs": maps, "Outputs": gates, "ParameterType": "PointWise"},
        {"LayerType": "Myelin", "Inputs": maps + gates, "Outputs": result},
    ]
    named = [{"Name": name, **layer} for name, layer in zip(LAYERS, layers, strict=True)]
    return json.dumps({"Layers": named, "Bindings": ["x", "y"]}, indent=2)


NODES = [
    ("CONV_2D", "[net/conv/Relu;net/conv/Conv2D, net/conv/other]:0", 2.5, 1),
    ("Convolution (NHWC, F32) GEMM", "Delegate/Convolution (NHWC, F32) GEMM:1", 0.25, 4),
    ("SOFTMAX", "[net/probs]:2", 1.0, 0.5),
]
"""Each with the milliseconds of a call, and its calls in a run."""


def litert_table(nodes=NODES, runs=50, *, csv=False, start=False):
    whole = sum(mean * calls for *_, mean, calls in nodes)

    def rows(title, chosen):
        headings = ["node type", *["start"] * start, "first", "avg ms", "%", "cdf%", "mem KB", "times called", "Name"]
        yield f"{'=' * 30} {title} {'=' * 30}"
        yield ", ".join(headings).replace("avg ms", "avg_ms") if csv else "".join(f"\t{f'[{x}]':>9}" for x in headings)
        for type_, name, mean, calls in chosen:
            style, share = "g" if csv else ".3f", 100 * mean * calls / whole
            figures = [*[f"{0:{style}}"] * start, f"{2 * mean:{style}}", f"{mean:{style}}", *[f"{share:{style}}%"] * 2]
            cells = [type_, *figures, f"{0:{style}}", str(int(calls)), name.replace(",", "\t") if csv else name]
            yield ", ".join(cells) if csv else "".join(f"\t{cell:>9}" for cell in cells)
        yield ""

    us = 1000 * whole
    spread = f"first={2 * us:.0f} curr={us:.0f} min={us - 100:.0f} max={2 * us:.0f} avg={us:g} std=70"
    footer = f"Timings (microseconds): count={runs} {spread}"
    return "\n".join([*rows("Run Order", nodes), *rows("Top by Computation Time", nodes[:1]), footer, "", ""])


def litert_log(*parts, **layout):
    loading = litert_table([("AllocateTensors", "AllocateTensors/0", 1.5, 1)], 1, **layout)
    return (
        "INFO: Graph: [/data/local/tmp/detector.tflite]\n"
        "INFO: Inference timings in us: Init: 17187, First inference: 9000, Warmup (avg): 5000, Inference (avg): 4100\n"
        f"INFO: Profiling Info for Benchmark Initialization:\n{loading}"
        "INFO: Operator-wise Profiling Info for Regular Benchmark Runs:\n"
    ) + ("".join(parts) or litert_table(**layout))
