"""Runs an operator from inside a dispatch mode as it would have run without one.

PyTorch switches off every dispatch key above the mode's own. An operator that calls others then computes something
else: without autocast, without the signs of conjugate views, and with another kernel for a weight's transpose.
"""

import functools
from typing import Any

import torch

_C: Any = torch._C
_OF_VIEWS = "Conjugate", "Negative", "ZeroTensor"  # By now, these have nothing left to do for the operator itself.
_OF_WEIGHTS = "ADInplaceOrView"
_FUSED = "aten::_native_multi_head_attention", "aten::_transformer_encoder_layer_fwd"
_BILINEAR = "aten::_trilinear"  # On other devices, `bilinear` has switched autocast off around it.
NEEDED = "_ForceDispatchKeyGuard", "_RestorePythonTLSSnapshot", "_dispatch_tls_local_exclude_set"


def run(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    try:
        off = _C._dispatch_tls_local_exclude_set() - _keys(*_OF_VIEWS)
        if (wanted := _keys_of_the_caller(operator, torch.is_inference_mode_enabled())) is not None:
            with _C._RestorePythonTLSSnapshot():
                off = off - (wanted - _C._dispatch_tls_local_exclude_set())
    except Exception:  # A higher-order operator does not come through the dispatcher.
        off = None
    if off is None:
        return operator(*arguments, **keywords)
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), off):
        return operator(*arguments, **keywords)


@functools.cache
def _keys_of_the_caller(operator: Any, is_inference: bool) -> Any:
    """Those that are to be as the program had them. None if this may be a step of some other operator."""
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_whole = operator.namespace != "aten" or operator._schema.name in _FUSED
    if not (is_inference or is_whole or has_kernel("CompositeImplicitAutograd")):
        return _keys("AutocastCPU") if operator._schema.name == _BILINEAR else None
    autocast = [name for name in _C.DispatchKey.__members__ if name.startswith("Autocast")]
    return _keys(*autocast, *[_OF_WEIGHTS] * (is_inference and not has_kernel(_OF_WEIGHTS)))


@functools.cache
def _keys(*names: str) -> Any:
    return functools.reduce(lambda a, b: a | b, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names))
