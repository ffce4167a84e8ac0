"""Recordings of made-up requests, with attributes and known times, made by the real client."""

from tests.planted import START_NS, connect

ENCODE_NS, PREFILL_NS_A_TOKEN, DECODE_NS, BETWEEN_NS = 30_000, 1000, 10_000, 500


class Generator:
    """A model of two layers that generates. Its clock runs on from one request to the next."""

    def __init__(self, client, name="model"):
        self.client, self.now = client, START_NS
        self.network = client.network(name)
        self.encoder = self.network.layer("encoder", op="Encoder", shapes="1x7 -> 1x7")
        self.decoder = self.network.layer("decoder", op="Decoder", shapes="first")

    def step(self, layer, took, **attributes):
        start = self.now + BETWEEN_NS
        self.now = start + took
        with self.network.inference(start_ns=start, end_ns=self.now, attributes=attributes):
            layer.record(start, self.now)

    def sequence(self, prompt, new, batch=1, encode_ns=0):
        if encode_ns:
            self.step(self.encoder, encode_ns, phase="encode", module="encoder", tokens=7, batch=batch, shape="1x7")
        shape = f"{batch}x{prompt}"
        self.step(
            self.decoder,
            PREFILL_NS_A_TOKEN * prompt,
            phase="prefill",
            tokens=prompt,
            context=0,
            batch=batch,
            shape=shape,
        )
        for context in range(prompt, prompt + new - 1):
            self.step(
                self.decoder, DECODE_NS, phase="decode", tokens=1, context=context, batch=batch, shape=f"{batch}x1"
            )

    def request(self, prompt, new, *, name="generate", attributes=None, **options):
        length = PREFILL_NS_A_TOKEN * prompt + DECODE_NS * (new - 1) + BETWEEN_NS * (new + 1)
        length += options["encode_ns"] + BETWEEN_NS if options.get("encode_ns") else 0
        start = self.now
        with self.client.span(name, start_ns=start, end_ns=start + length, attributes=attributes):
            self.sequence(prompt, new, **options)
        self.now = start + length


def generating(path, prompts, new=4, **options):
    with connect(path) as client:
        model = Generator(client)
        for number, prompt in enumerate(prompts):
            model.request(prompt, new, attributes={"request": f"r{number}"}, **options)
    return path


def serving(path, count=40):
    """Request N takes 1,000 N + 4,000 ns, and holds an inference of N tokens, 1,000 ns each. Every fourth is a GET."""
    with connect(path) as client:
        network = client.network("embedder")
        layer = network.layer("dense", op="Linear")
        for number in range(1, count + 1):
            start, took = START_NS + 10**6 * number, 1000 * number
            route = {"method": "GET", "route": "/one"} if number % 4 == 0 else {"method": "POST", "route": "/many"}
            with client.span(
                "request", start_ns=start, end_ns=start + took + 4000, attributes={"request": f"r{number}"}
            ) as request:
                attributes = {"tokens": number, "cached": number % 2 == 0, "load": number / 4}
                with network.inference(start_ns=start + 1000, end_ns=start + 1000 + took, attributes=attributes):
                    layer.record(start + 1000, start + 1000 + took)
                for key, value in (route | {"status": 500 if number == 4 else 200}).items():
                    request.set(key, value)
    return path
