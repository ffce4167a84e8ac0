"""An `InferenceSession` that streams each run, and the node times of its first runs."""

import contextlib
import functools
import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import onnxruntime

from layerscope import _lifecycle
from layerscope._client import Client
from layerscope._log import Warnings
from layerscope._shared_client import shared_client, wants
from layerscope.onnxruntime._circumstances import introduce, native_threads
from layerscope.onnxruntime._graph import Graph
from layerscope.onnxruntime._later import LaterWindows
from layerscope.onnxruntime._origin import origin_of
from layerscope.onnxruntime._window import NodeLayers, ProfileWindow, Run, on_our_clock
from layerscope.onnxruntime._work import Inputs, Work
from layerscope_protocol.onnxruntime_profile import Interval

_PROFILE_RUNS = 50
_PROFILE_BYTES = 64_000_000
"""Events cannot be counted until the end, and a loop makes thousands in one run, of about 3 kB each."""
_NO_WORK: Work = {}
_warnings = Warnings()
PlainSession: Any = onnxruntime.InferenceSession
_NEEDED_FOR_NODES = "end_profiling", "get_profiling_start_time_ns", "get_session_options"
_MISSING = [name for name in _NEEDED_FOR_NODES if not hasattr(PlainSession, name)]
_options_in_use: "weakref.WeakValueDictionary[tuple[int, int], threading.Lock]" = weakref.WeakValueDictionary()


def _timed(name: str, feed: str | None = None) -> Callable[..., Any]:
    """`feed` names the second parameter, if that maps names to inputs. Only then can another session take the run."""
    if not (method := getattr(PlainSession, name, None)):
        return property()  # type: ignore[return-value] # This release has none, and so neither has our class.

    @functools.wraps(method)
    def run(self: "InferenceSession", /, *arguments: Any, **keywords: Any) -> Any:
        if not self._layerscope_network and not self._adopt():
            return method(self, *arguments, **keywords)
        window, work = self._layerscope_window, None
        if feed:
            later = self._layerscope_later
            may_open = later and later.is_wanted and (window is None or window.ended)
            if later and may_open and (stand_in := later.session_for_a_run(self._load_again)):
                return run(stand_in, *arguments, **keywords)
            work = self._layerscope_inputs.work(arguments[1] if len(arguments) > 1 else keywords.get(feed))
        if self._layerscope_crowding:
            work = (work or _NO_WORK) | self._layerscope_crowding
        span, finished = self._layerscope_network.inference(attributes=work or _NO_WORK), None
        if window is None or window.ended:
            with span:
                return method(self, *arguments, **keywords)
        window.enter()
        try:
            start = time.monotonic_ns()
            with span:
                result = method(self, *arguments, **keywords)
            finished = Run(Interval(start, time.monotonic_ns(), threading.get_native_id()), span)
            return result
        finally:
            window.leave(finished, self._end_own_profile)

    return run


class InferenceSession(PlainSession):  # type: ignore[misc]
    """ONNX Runtime's session, with six more keywords.

    `name` is the network's in reports. The first `profile_runs` runs get node times. It defaults to
    `LAYERSCOPE_PROFILE_RUNS`, or 50. Node times end sooner if the process grows by `profile_bytes` meanwhile.
    `profile_every` is the seconds until the next such window, and defaults to `LAYERSCOPE_PROFILE_EVERY`, or never.
    `connections` is whether to find what feeds each node, for which the model is loaded twice. It defaults to
    `LAYERSCOPE_CONNECTIONS`, or else to whether the model is under 500 MB.
    `client` defaults to one that the process shares.
    """

    _layerscope_network: Any = None
    _layerscope_window: ProfileWindow | None = None
    _layerscope_later: LaterWindows | None = None
    _layerscope_graph: Graph | None = None
    _layerscope_providers: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
    _layerscope_stands_in = False
    _layerscope_crowding: Work = _NO_WORK

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        *arguments: Any,
        name: str | None = None,
        profile_runs: int | None = None,
        profile_bytes: int = _PROFILE_BYTES,
        profile_every: float | None = None,
        connections: bool | None = None,
        client: Client | None = None,
        **keywords: Any,
    ) -> None:
        if profile_runs is None:
            profile_runs = _default_profile_runs()
        for keyword, limit in ("profile_runs", profile_runs), ("profile_bytes", profile_bytes):
            if not isinstance(limit, int) or limit < 0:
                raise ValueError(f"{keyword} must be an integer, 0 or more, not {limit!r}")
        if profile_every is None:
            profile_every = _default_profile_every()
        elif not isinstance(profile_every, int | float) or not profile_every >= 0:
            raise ValueError(f"profile_every must be a number of seconds, 0 or more, not {profile_every!r}")
        client = client or shared_client()
        options = onnxruntime.SessionOptions() if sess_options is None else sess_options
        self._layerscope_providers, self._layerscope_layers = (arguments, keywords), NodeLayers()
        connections = wants("connections") if connections is None else connections
        if profile_runs and _MISSING:
            _warnings.once("ONNX Runtime %s lacks %s, so its nodes are not timed", onnxruntime.__version__, _MISSING[0])
            profile_runs = 0
        self._layerscope_settings = options, profile_runs, profile_bytes, client
        if profile_runs and connections is not False and not client._queue.closed:
            providers = arguments[0] if arguments else keywords.get("providers")
            self._layerscope_graph = Graph(path_or_bytes, options, providers, any_size=bool(connections))
        with self._opening_window():
            threads_before, start = native_threads(), time.monotonic_ns()
            super().__init__(path_or_bytes, options, *arguments, **keywords)
            end = time.monotonic_ns()
            if not self._adopt(name, path_or_bytes, client):
                return
            with self._layerscope_network.loading(start_ns=start, end_ns=end):
                pass
            with _warnings.instead_of_faults("a session's threads are unknown"):
                self._layerscope_crowding = {**introduce(self._layerscope_network, self, threads_before, profile_runs)}
        if problem := self._layerscope_graph and self._layerscope_graph.problem:
            self._layerscope_network._note(f"Its connections are unknown, as its graph was not read: {problem}.")
        if profile_runs and not client._queue.closed:
            with _warnings.instead_of_faults("a session can have no later node times"):
                self._layerscope_later = LaterWindows(path_or_bytes, profile_every, self._layerscope_network, client)

    def _adopt(self, name: str | None = None, model: Any = None, client: Client | None = None) -> bool:
        """Give it its network. A session that ONNX Runtime made without `__init__` comes here when it runs."""
        with _warnings.instead_of_faults("a session is not recorded"):
            self._layerscope_inputs = Inputs(self)
            network = (client or shared_client()).network(name_of(model, self) if name is None else name)
            if self.__dict__.setdefault("_layerscope_network", network) is not network:
                network.unload()  # Another thread was quicker.
            elif client:
                network._set_origin(lambda: origin_of(model, self))
            else:
                network._note("There are no node times, as the session was not made by InferenceSession().")
        return bool(self._layerscope_network)

    def profile_again(self) -> None:
        """Open another window of node times, with the next run that is in none."""
        if self._layerscope_later:
            self._layerscope_later.open_next()

    def _load_again(self) -> "InferenceSession":
        """A session with a window of its own, which records into this one's network."""
        assert self._layerscope_later
        other = object.__new__(InferenceSession)
        other._layerscope_settings, other._layerscope_network = self._layerscope_settings, self._layerscope_network
        other._layerscope_layers, other._layerscope_inputs = self._layerscope_layers, self._layerscope_inputs
        other._layerscope_graph, other._layerscope_stands_in = self._layerscope_graph, True
        other._layerscope_crowding = self._layerscope_crowding
        arguments, keywords = self._layerscope_providers
        with other._opening_window():
            PlainSession.__init__(
                other, self._layerscope_later.model, self._layerscope_settings[0], *arguments, **keywords
            )
        return other

    @contextlib.contextmanager
    def _opening_window(self) -> Iterator[None]:
        """The block makes the session underneath."""
        options, runs, _, client = self._layerscope_settings
        wanted = bool(runs) and not client._queue.closed
        with _profiling(options, wanted) as folder:
            began = time.monotonic_ns()
            yield
            with _warnings.instead_of_faults("a session has no node times"):
                if self._layerscope_network and wanted:
                    self._open_window(folder, began)
        if folder:
            with _warnings.instead_of_faults("a session's options still have the profiler on"):
                # A session that is made from this one's options must not inherit it.
                copy = self.get_session_options()
                copy.enable_profiling, copy.profile_file_prefix = False, options.profile_file_prefix

    def _open_window(self, folder: str | None, began: int) -> None:
        network, (options, runs, most_growth, client) = self._layerscope_network, self._layerscope_settings
        if folder and (made := os.listdir(folder)):
            # The folder goes at once, so that nothing is left behind however the process ends.
            with contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(open(os.path.join(folder, max(made)), "rb", buffering=0))
                origin = on_our_clock(self.get_profiling_start_time_ns(), began)
                self._layerscope_window = ProfileWindow(
                    client, network, runs, most_growth, file, origin, self._layerscope_layers, self._layerscope_graph
                )
                on_failure.pop_all()
            self._layerscope_ending = functools.partial(_end_window, weakref.ref(self))
            _lifecycle.before_close[self._layerscope_ending] = client
        elif options.enable_profiling and not folder:
            network._note("The application has ONNX Runtime's profiler on itself. Report on that file for nodes.")
        else:
            network._note("There are no node times, as ONNX Runtime's profile could not go in a temporary folder.")

    run = _timed("run", "input_feed")
    run_with_iobinding = _timed("run_with_iobinding")
    run_with_ort_values = _timed("run_with_ort_values", "input_dict_ort_values")
    run_with_ortvaluevector = _timed("run_with_ortvaluevector")

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> Any:
        if not self._layerscope_network and not self._adopt():
            return super().run_async(output_names, input_feed, callback, user_data, run_options)
        window = self._layerscope_window
        if window and window.ended:
            window = None
        if window:
            window.enter()
        work = (self._layerscope_inputs.work(input_feed) or _NO_WORK) | self._layerscope_crowding
        start = time.monotonic_ns()

        def done(outputs: Any, data: Any, error: str) -> None:
            end = time.monotonic_ns()
            span = self._layerscope_network.inference(start_ns=start, end_ns=end, attributes=work).__enter__()
            span.__exit__(RuntimeError if error else None, None, None)
            if window:
                window.leave(None if error else Run(Interval(start, end, 0), span), self._end_own_profile)
            callback(outputs, data, error)

        try:
            return super().run_async(output_names, input_feed, done, user_data, run_options)
        except BaseException:
            if window:
                window.leave(None, self._end_own_profile)
            raise

    def end_profiling(self) -> Any:
        """Send the node times so far, and take no more. If the profiler was the application's, give its file."""
        self._end_later_window()
        if self._layerscope_window is None:
            return super().end_profiling()
        self._layerscope_window.end(self._end_own_profile)
        return ""

    def set_providers(self, *arguments: Any, **keywords: Any) -> Any:
        """This makes a new session underneath, and the old one's profiler goes with it."""
        window = self._layerscope_window
        self._end_later_window()
        others = {name: value for name, value in self._layerscope_providers[1].items() if "provider" not in name}
        self._layerscope_providers = arguments, others | keywords
        opening = self._opening_window() if window and window.unused else contextlib.nullcontext()
        if window:
            window.end(self._end_own_profile, patient=False)
        with opening:
            return super().set_providers(*arguments, **keywords)

    def __copy__(self) -> "InferenceSession":
        """A copy shares the network and the window, which end with the original."""
        copy = object.__new__(type(self))
        copy.__dict__ = vars(self) | {"_layerscope_original": self}
        return copy

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or "_layerscope_original" in vars(self):
            return
        if self._layerscope_window:
            self._layerscope_window.end(self._end_own_profile)
        self._end_later_window()
        if (network := vars(self).get("_layerscope_network")) and not self._layerscope_stands_in:
            network.unload()

    def _end_later_window(self) -> None:
        if stand_in := self._layerscope_later and self._layerscope_later.stand_in:
            stand_in.end_profiling()

    def _end_own_profile(self) -> None:
        _lifecycle.before_close.pop(self._layerscope_ending, None)
        super().end_profiling()


def name_of(model: Any, session: Any) -> str:
    is_path = isinstance(model, str | os.PathLike)
    return os.path.basename(os.fsdecode(model)) if is_path else str(session.get_modelmeta().graph_name)


def _default_profile_runs() -> int:
    given = os.environ.get("LAYERSCOPE_PROFILE_RUNS", "").strip()
    if given and not given.isdecimal():
        _warnings.once("LAYERSCOPE_PROFILE_RUNS is ignored: %r is not a whole number", given)
    return int(given) if given.isdecimal() else _PROFILE_RUNS


def _default_profile_every() -> float | None:
    given = os.environ.get("LAYERSCOPE_PROFILE_EVERY", "").strip()
    if given.replace(".", "", 1).isdecimal():
        return float(given)
    if given:
        _warnings.once("LAYERSCOPE_PROFILE_EVERY is ignored: %r is not a number of seconds", given)
    return None


def _end_window(reference: weakref.ref[InferenceSession]) -> None:
    if session := reference():
        session.end_profiling()


@contextlib.contextmanager
def _profiling(options: Any, wanted: bool) -> Iterator[str | None]:
    """Options cannot be copied, so the application's are changed for a block. Gives the profile's folder, if any."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_options_in_use.setdefault((os.getpid(), id(options)), threading.Lock()))
        folder = None
        if wanted and isinstance(options, onnxruntime.SessionOptions) and not options.enable_profiling:
            with contextlib.suppress(OSError):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="layerscope-"))
        if folder:
            stack.callback(setattr, options, "profile_file_prefix", options.profile_file_prefix)
            stack.callback(setattr, options, "enable_profiling", False)
            options.enable_profiling, options.profile_file_prefix = True, os.path.join(folder, "profile")
        yield folder
