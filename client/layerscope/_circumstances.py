"""What a runtime tells of its threads, and how it marks the inferences that ran in a way that wastes time."""

import math

from layerscope import machine
from layerscope._network import Network
from layerscope_protocol.attributes import Key


def tell_threads(network: Network, threads: int | None, *, on_cpu: bool) -> dict[str, int]:
    """Gives the attributes for the inferences that run with this many."""
    cores = machine.usable_cores()
    network._tell({"threads": threads, "cores": cores})
    excess = threads - math.ceil(cores) if threads and cores and on_cpu else 0
    return {Key.EXCESS_THREADS.value: excess} if excess > 0 else {}
