"""Records ONNX Runtime's own sessions for a while, whenever they were made: inside `layerscope.profile()`.

A session's profiler can only be switched on as it is made. So the model is loaded once more, and that session answers.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy

from layerscope._client import Client
from layerscope._log import Warnings
from layerscope._network import Network
from layerscope.onnxruntime._session import InferenceSession, PlainSession, name_of
from layerscope.onnxruntime._work import Inputs

_WITH_A_FEED = ("run", "run_with_ort_values")
_BOUND = ("run_with_iobinding", "run_with_ortvaluevector")
_NO_NODES = "There are no node times, as the model could not be loaded again: {}."
_warnings = Warnings()


class _Watched:
    """One of the application's sessions. With no `stand_in`, it answers for itself, and only its runs are timed."""

    def __init__(self, session: Any, client: Client, plain: Callable[..., Any] | None, feed: Any) -> None:
        self.stand_in: InferenceSession | None = None
        self.inputs = Inputs(session)
        model, network = session._model_path or session._model_bytes, None
        try:
            if not plain:
                raise ValueError("its inputs are bound to the session")
            providers = session.get_providers()
            options = [session.get_provider_options()[name] for name in providers]
            stand_in = InferenceSession(model, session._sess_options_initial, providers, options, client=client)
            network, stand_in._layerscope_stands_in = stand_in._layerscope_network, True
            # Its file may have changed since, and the application must never be answered by another model.
            if not _are_equal(plain(session, None, feed), plain(stand_in, None, feed)):
                raise ValueError("it then gives other results")
            self.stand_in = stand_in
        except Exception as error:
            network = network or client.network(name_of(model, session))
            network._note(_NO_NODES.format(str(error).partition("\n")[0]))
        self.network: Network = network


class Automatic:
    """It is at work from when it is made until `stop`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._watched: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._loading = threading.Lock()
        self._replaced = {
            name: vars(PlainSession).get(name) for name in (*_WITH_A_FEED, *_BOUND) if hasattr(PlainSession, name)
        }
        for name in self._replaced:
            setattr(PlainSession, name, self._recorded(name, getattr(PlainSession, name)))

    def stop(self) -> None:
        for name, original in self._replaced.items():
            setattr(PlainSession, name, original) if original else delattr(PlainSession, name)
        for watched in list(self._watched.values()):
            if watched.stand_in:
                watched.stand_in.end_profiling()
        self._watched.clear()

    def _recorded(self, name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def run(session: Any, /, *arguments: Any, **keywords: Any) -> Any:
            feeds = [*arguments[1:2], *(keywords.get(key) for key in ("input_feed", "input_dict_ort_values"))]
            feed = next((each for each in feeds if each is not None), None) if name in _WITH_A_FEED else None
            if not (watched := self._watch(session, plain if name in _WITH_A_FEED else None, feed)):
                return plain(session, *arguments, **keywords)
            if watched.stand_in and name in _WITH_A_FEED:
                return getattr(watched.stand_in, name)(*arguments, **keywords)
            with watched.network.inference(attributes=watched.inputs.work(feed)):
                return plain(session, *arguments, **keywords)

        return run

    def _watch(self, session: Any, plain: Callable[..., Any] | None, feed: Any) -> _Watched | None:
        try:
            with self._loading:
                if session not in self._watched:
                    self._watched[session] = _Watched(session, self._client, plain, feed)
                return self._watched[session]
        except Exception as error:
            _warnings.once("cannot record a session: %r", error)
            return None


def _are_equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))
    ours, theirs = (each.numpy() if hasattr(each, "numpy") else each for each in (ours, theirs))
    return bool(numpy.array_equal(ours, theirs, equal_nan=numpy.asarray(ours).dtype.kind == "f"))
