"""Arm NN's profiling protocol: bytes to packets and back, with no I/O, threads or clock.

Its modules are not public API. Nothing is imported here, because `construct` is slow to import and
the modules that `import layerscope` needs do without it.

It also has what the client and the importers both need to write a stream: the span record and its encoder,
the description of a network, and the reading of ONNX Runtime's events.
"""
