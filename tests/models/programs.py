"""Programs as users write them, with no word of layerscope. Each prints what its own stopwatch says, in seconds.

Run one as `python programs.py NAME`.
"""

import asyncio
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
import transformers

GPT, T5, WHISPER = "distilbert/distilgpt2", "google-t5/t5-small", "openai/whisper-tiny"
NEW = 6
LENGTH = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False}
PROMPTS = [3, 4, 2, 400, 3, 5]
stopwatch = []


def timed(function, *arguments, **keywords):
    began = time.perf_counter()
    result = function(*arguments, **keywords)
    stopwatch.append(time.perf_counter() - began)
    return result


def ids(batch, length):
    return torch.full((batch, length), 262)


def gpt():
    return transformers.AutoModelForCausalLM.from_pretrained(GPT)


def decoder():
    model = gpt()
    for length in PROMPTS:
        timed(model.generate, ids(1, length), **LENGTH)


def batched():
    model = gpt()
    timed(model.generate, ids(3, 4), **LENGTH)
    timed(model.generate, ids(1, 4), num_beams=4, **LENGTH)


def streamed():
    streamer = transformers.TextIteratorStreamer(transformers.AutoTokenizer.from_pretrained(GPT))
    thread = threading.Thread(target=timed, args=(gpt().generate, ids(1, 4)), kwargs={"streamer": streamer, **LENGTH})
    thread.start()
    assert "".join(streamer)
    thread.join()


def speculative():
    timed(gpt().generate, ids(1, 20), prompt_lookup_num_tokens=5, max_new_tokens=20, min_new_tokens=20)


def served():
    """As a handler streams its answer: `generate` runs on a thread of its own."""
    from starlette.applications import Starlette
    from starlette.responses import StreamingResponse
    from starlette.routing import Route

    def handler(_):
        streamer = transformers.TextIteratorStreamer(tokenizer)
        threads.append(
            threading.Thread(target=model.generate, args=[ids(1, 4)], kwargs=LENGTH | {"streamer": streamer})
        )
        threads[0].start()
        return StreamingResponse(streamer)

    async def send(_):
        pass

    model, tokenizer, threads = gpt(), transformers.AutoTokenizer.from_pretrained(GPT), []
    scope = {"type": "http", "method": "GET", "path": "/stream", "headers": [], "asgi": {"spec_version": "2.4"}}
    asyncio.run(Starlette(routes=[Route("/stream", handler)])(scope, None, send))
    threads[0].join()


def piped():
    timed(transformers.pipeline("text-generation", GPT), ["One two", "Three four"], **LENGTH)


def by_hand():
    model = gpt()
    for _ in range(2):
        outputs = model(ids(1, 4))
        for _ in range(NEW - 1):
            outputs = model(outputs.logits[:, -1:].argmax(-1), past_key_values=outputs.past_key_values)


def whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    for _ in range(2):
        timed(model.generate, torch.zeros(1, 80, 3000), **LENGTH)


def t5(delay="0"):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    if float(delay):  # Even a sleep of 0 gives up the core, which would be noise in so brief a layer.
        model.encoder.final_layer_norm.register_forward_hook(lambda *_: time.sleep(float(delay)))
    for _ in range(20):
        timed(model.generate, ids(1, 9), **LENGTH)


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    for _ in range(4):
        timed(model, torch.zeros(1, 3, 128, 128))


class _WithPast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        outputs = self.model(input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache)
        return outputs.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def _cache_names(prefix):
    return [f"{prefix}.{layer}.{half}" for layer in range(6) for half in ("key", "value")]


def export(path):
    """With the inputs and outputs that Optimum gives a decoder."""
    model = _WithPast(transformers.AutoModelForCausalLM.from_pretrained(GPT, attn_implementation="eager"))
    example = ids(1, 3), torch.ones(1, 5, dtype=torch.long), torch.arange(2, 5)[None], *torch.zeros(12, 1, 12, 2, 64)
    inputs = ["input_ids", "attention_mask", "position_ids"]
    axes = {name: {1: f"{name}_length"} for name in inputs} | {
        name: {2: "past"} for name in _cache_names("past_key_values")
    }
    names = {
        "input_names": inputs + _cache_names("past_key_values"),
        "output_names": ["logits", *_cache_names("present")],
    }
    torch.onnx.export(model.eval(), example, path, dynamo=False, dynamic_axes=axes, **names)


def exported(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(Path(path))

    for length in 3, 40:
        given, past, context, times = ids(1, length).numpy(), np.zeros((12, 1, 12, 0, 64), "f"), 0, []
        for _ in range(NEW):
            end = context + given.shape[1]
            feed = {
                "input_ids": given,
                "attention_mask": np.ones((1, end), "int64"),
                "position_ids": np.arange(context, end)[None],
            }
            feed |= zip(_cache_names("past_key_values"), past, strict=True)
            times.append(time.perf_counter())
            logits, *past = session.run(None, feed)
            times.append(time.perf_counter())
            given, context = logits[:, -1:].argmax(-1), end
        stopwatch.append(times[-1] - times[0])  # With no span around them, a request is only its steps.


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](*sys.argv[2:])
    print(sum(stopwatch))
