"""What an explanation calls the things that ran."""

from layerscope_server.query.definitions import titles
from layerscope_server.query.inferences import network_names
from layerscope_server.query.recording import OpenRecording


class Names:
    """By id. Layers, named spans and networks never share one."""

    def __init__(self, recording: OpenRecording) -> None:
        definitions = recording.definitions
        self.spans, self.networks = definitions.span_names, network_names(recording)
        self.plain = {id_: layer.name for id_, layer in definitions.layers.items()}
        self._titles = dict(self.plain)
        for layers in map(definitions.layers_of, self.networks):
            self._titles.update(zip((each.id for each in layers), titles([each.name for each in layers]), strict=True))

    def title(self, id_: int) -> str:
        if id_ in self.networks:
            return f"an inference of {self.networks[id_]}"
        return self._titles.get(id_, "(unknown layer)")
