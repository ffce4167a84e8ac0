"""What each finding's remedy gains on a real model, and what looking for the findings costs.

The two sides take turns. Times are the process's CPU time, on one core, so that neighbours matter less.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import torch
import transformers

import layerscope
from layerscope.torch._circumstances import Circumstances
from tests import reports


def compare(title, cause, remedy, rounds=9):
    times = [], []
    for _ in range(rounds):
        for own, call in zip(times, (cause, remedy), strict=True):
            start = time.process_time()
            call()
            own.append(time.process_time() - start)
    before, after = map(statistics.median, times)
    print(f"{title}: {before * 1e3:.4g} ms, then {after * 1e3:.4g} ms, ratio {before / after:.2f}", flush=True)


def caller(model, given, *, grad=False, training=False, threads=1):
    def call():
        model.train(training)
        torch.set_num_threads(threads)
        with torch.inference_mode(not grad):
            model(given)

    return call


def peak_bytes(model, call):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.bin")
        with layerscope.connect(path) as client, layerscope.torch.instrument(model, client=client):
            for _ in range(4):
                call()
        return reports.of(path, warmup=1)["networks"][0]["process_memory"]["peak_bytes"]


def remedies():
    resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    gpt = transformers.AutoModel.from_pretrained("distilbert/distilgpt2")
    image, tokens = torch.randn(1, 3, 224, 224), torch.arange(128)[None]
    without, with_ = (peak_bytes(resnet, caller(resnet, image, grad=grad)) for grad in (False, True))
    print(f"autograd, ResNet-50: the peak is {(with_ - without) / 1e6:.0f} MB higher")
    compare("autograd, ResNet-50", caller(resnet, image, grad=True), caller(resnet, image))
    compare("training mode, distilgpt2", caller(gpt, tokens, training=True), caller(gpt, tokens))
    compare("8 threads, ResNet-50", caller(resnet, image, threads=8), caller(resnet, image), 5)

    def session(threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it spins through the other's turn
        path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        made = onnxruntime.InferenceSession(path, options)
        return lambda: made.run(None, {each.name: np.ones((1, 64), np.int64) for each in made.get_inputs()})

    compare("8 threads, MiniLM in ONNX Runtime", session(8), session(1))
    for dynamic in False, True:
        torch.compiler.reset()
        compiled = torch.compile(gpt, backend="eager", dynamic=dynamic)
        with torch.no_grad():
            compiled(tokens[:, :16].clone(), use_cache=False)
            start = time.process_time()
            for length in 17, 18, 19:
                compiled(tokens[:, :length].clone(), use_cache=False)
        print(f"a new length, distilgpt2, dynamic={dynamic}: {(time.process_time() - start) / 3 * 1e3:.0f} ms")


def decoding():
    """For each token."""
    gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    one, eight, head = caller(gpt, torch.ones(1, 1).long()), caller(gpt, torch.ones(8, 1).long()), gpt.lm_head
    compare("8 tokens of distilgpt2, one by one and as a batch", lambda: [one() for _ in range(8)], eight)
    narrow = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(head))
    compare("its head, in float32 and int8", *(caller(each, torch.ones(1, 768)) for each in (head, narrow)))


def costs():
    model, count = torch.nn.Sequential(*(torch.nn.Dropout() for _ in range(20))).eval(), 20_000
    given, circumstances = torch.ones(1), Circumstances(layerscope.connect(enabled=False).network())

    def look():
        for _ in range(count):
            circumstances.after(0, None, given, circumstances.before(0, model))

    def call():
        for _ in range(count):
            identity(given)

    identity = torch.nn.Identity()
    compare(f"{count} looks at an inference, against calls of an empty module", look, call)


def main(*parts):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    for part in costs, remedies, decoding:
        if part.__name__ in parts or not parts:
            part()
