"""The costs of PyTorch's operators, from the shapes of their arguments.

It knows an operator such as `linear` as well as the `addmm` inside it. So count only the outermost that is known.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from layerscope_protocol.costs import tensors
from layerscope_protocol.costs.cost import UNKNOWN, Cost
from layerscope_protocol.costs.tensors import FREE, Tensor, attention, broadcast, counted

Arguments = Sequence[Any]
"""Each is a `Tensor`, a plain value, a list of those, or None if it is unknown."""
_Outputs = Sequence[Tensor] | None
_Rule = Callable[[Arguments, _Outputs], Cost]

_VIEWS = """
    alias as_strided _assert_async _assert_tensor_metadata broadcast_tensors broadcast_to chunk detach diagonal empty
    empty_like empty_strided expand expand_as _has_compatible_shallow_copy_type is_nonzero item lift_fresh
    _local_scalar_dense mT movedim narrow new_empty numpy_T permute record_stream _reshape_alias resize resolve_conj
    resolve_neg result_type select size slice split split_with_sizes squeeze swapaxes sym_size t tensor_split transpose
    unbind unflatten unfold unsafe_chunk unsafe_split _unsafe_view unsqueeze view view_as view_as_complex view_as_real
"""
_ELEMENT_WISE = """
    abs add add_relu addcdiv addcmul __and__ bitwise_and bitwise_not bitwise_or ceil celu clamp clamp_max clamp_min clip
    cos dequantize div elu eq erf exp floor floor_divide ge gelu glu gt hardsigmoid hardswish hardtanh isin isinf isnan
    le leaky_relu lerp log log1p log2 log_sigmoid log_sigmoid_forward logical_and logical_not logical_or lt masked_fill
    maximum minimum mish mul ne neg __or__ pow prelu _prelu_kernel quantize_per_tensor reciprocal relu relu6 remainder
    round rsqrt rsub selu sigmoid sign silu sin softplus sqrt square sub tanh threshold true_divide where
"""
_REDUCTIONS = """
    adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d all amax amin
    any argmax argmin avg_pool1d avg_pool2d avg_pool3d cumprod cumsum diff equal linalg_vector_norm logsumexp max
    max_pool1d max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices mean min norm prod
    quantized_max_pool2d std sum topk var var_mean
"""
_COPIES = """
    cat channel_shuffle clone concat constant_pad_nd contiguous flatten flip im2col lift_fresh_copy pad pixel_shuffle
    pixel_unshuffle reflection_pad1d reflection_pad2d repeat repeat_interleave replication_pad1d replication_pad2d
    reshape reshape_as roll stack tile to _to_copy tril triu type_as upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact2d
"""
_FILLS = """
    arange eye fill full full_like linspace new_full new_ones new_zeros ones ones_like scalar_tensor zero zeros
    zeros_like
"""
_ATTENTION = """
    scaled_dot_product_attention _scaled_dot_product_attention_math _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_fused_attention_overrideable
"""


def cost_of(operator: str, inputs: Arguments, outputs: _Outputs = None, *, element_wise: bool = False) -> Cost:
    """`operator` is like `aten::addmm`. Without `outputs`, they are worked out where the arguments tell them.

    `element_wise` says that an operator which has no rule here is that.
    """
    space, _, name = operator.rpartition("::")
    in_place = name.endswith("_") and not name.endswith("__")
    rule = _RULES.get(name[:-1] if in_place else name) if space in ("aten", "quantized") else None
    if not (rule := rule or (_each(tensors.ELEMENT_WISE) if element_wise else None)):
        return UNKNOWN
    try:
        cost = rule(inputs, outputs)
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        return UNKNOWN  # These are not the arguments that the rule expects.
    return cost._replace(activation_bytes=0) if in_place and cost != UNKNOWN else cost


def _tensors(values: Arguments) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _product(inputs: Arguments, outputs: _Outputs, left: int = 0) -> Cost:
    a, b = inputs[left : left + 2]
    if outputs is None:
        batch = broadcast([a.shape[:-2], b.shape[:-2]])
        outputs = [Tensor((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), a.dtype)]
    return counted(2 * outputs[0].elements * a.shape[-1], _tensors(inputs), outputs, a.dtype)


def _linear(inputs: Arguments, outputs: _Outputs) -> Cost:
    x, weight = inputs[:2]
    return _product(inputs, outputs or [Tensor((*x.shape[:-1], weight.shape[0]), x.dtype)])


def _packed_linear(inputs: Arguments, outputs: Any, dtype: str = "int8") -> Cost:
    """Its weight is not a tensor."""
    x = inputs[0]
    weight = Tensor((outputs[0].shape[-1], x.shape[-1]), dtype)
    return counted(2 * outputs[0].elements * x.shape[-1], [x, weight], outputs, dtype)


def _any_linear(inputs: Arguments, outputs: _Outputs) -> Cost:
    return (_linear if isinstance(inputs[1], Tensor) else _packed_linear)(inputs, outputs)


def _einsum(inputs: Arguments, outputs: Any) -> Cost:
    """Of two operands."""
    terms, sizes = inputs[0].replace(" ", "").partition("->")[0].split(","), dict[object, int]()
    a, b = inputs[1]
    for term, operand in zip(terms, (a, b), strict=True):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(before) + len(after) - len(operand.shape), 0), *after]
        for label, size in zip(labels, operand.shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    terms_summed = math.prod(sizes.values())
    return counted(terms_summed * (1 + (terms_summed > outputs[0].elements)), (a, b), outputs, a.dtype)


def _convolution(inputs: Arguments, outputs: _Outputs, transposed: bool = False) -> Cost:
    x, weight = inputs[:2]
    transposed = transposed or (len(inputs) > 8 and inputs[6] is True)
    if outputs is None and transposed:
        return Cost(2 * x.elements * math.prod(weight.shape[1:]), dtype=x.dtype)
    if outputs is None:
        kernel = weight.shape[2:]
        settings = (list(each) * (len(kernel) // len(each)) for each in inputs[3:6])
        axes = zip(x.shape[-len(kernel) :], kernel, *settings, strict=True)
        sizes = [(size + 2 * pad - spread * (k - 1) - 1) // stride + 1 for size, k, stride, pad, spread in axes]
        outputs = [Tensor((*x.shape[: -len(kernel) - 1], weight.shape[0], *sizes), x.dtype)]
    flops = 2 * (x if transposed else outputs[0]).elements * math.prod(weight.shape[1:])
    return counted(flops, _tensors(inputs), outputs, weight.dtype)


def _attention(inputs: Arguments, outputs: _Outputs) -> Cost:
    query, key, value = inputs[:3]
    flops = attention(math.prod(query.shape[:-1]), key.shape[-2], query.shape[-1], value.shape[-1])
    made = Tensor((*query.shape[:-1], value.shape[-1]), query.dtype)
    return counted(flops, _tensors(inputs), [made], query.dtype)


def _multi_head_attention(inputs: Arguments, outputs: _Outputs) -> Cost:
    query, key = inputs[:2]
    width = query.shape[-1]
    flops = 4 * width * (query.elements + key.elements) + attention(
        query.elements // width, key.shape[-2], width, width
    )
    return counted(flops, _tensors(inputs), outputs or [query], query.dtype)


def _encoder_layer(inputs: Arguments, _outputs: _Outputs) -> Cost:
    x, weights = inputs[0], [inputs[place] for place in (3, 5, 14, 16)]
    width = x.shape[-1]
    flops = _steps(x, weights) + attention(x.elements // width, x.shape[-2], width, width)
    return counted(flops + 2 * tensors.LAYER_NORM * x.elements, _tensors(inputs), [x], x.dtype)


def _steps(x: Tensor, weights: Arguments) -> int:
    """Each row of `x` goes through each matrix."""
    return 2 * math.prod(x.shape[:-1]) * sum(each.elements for each in _tensors(weights) if len(each.shape) == 2)


def _recurrent(inputs: Arguments, outputs: _Outputs, weights: slice) -> Cost:
    return counted(_steps(inputs[0], inputs[weights]), _tensors(inputs), (outputs or ())[:1], inputs[0].dtype)


def _whole_recurrent(inputs: Arguments, outputs: _Outputs) -> Cost:
    """A packed sequence's sizes come before the state, and so put the weights one place further on."""
    place = 3 if isinstance(inputs[3], list | tuple) else 2
    return _recurrent(inputs, outputs, slice(place, place + 1))


def _each(flops: int) -> _Rule:
    def rule(inputs: Arguments, outputs: _Outputs) -> Cost:
        given = list(_tensors(inputs))
        made = outputs[0] if outputs else Tensor(broadcast(each.shape for each in given), given[0].dtype)
        return counted(flops * made.elements, given, [made], made.dtype)

    return rule


def _normalising(flops: int) -> _Rule:
    return lambda inputs, _: counted(flops * inputs[0].elements, _tensors(inputs), inputs[:1], inputs[0].dtype)


def _reduction(inputs: Arguments, outputs: _Outputs) -> Cost:
    return counted(inputs[0].elements, _tensors(inputs), outputs or (), inputs[0].dtype)


def _copy(inputs: Arguments, outputs: Any) -> Cost:
    return counted(0, _tensors(inputs[:1]), outputs, None)


def _lookup(_inputs: Arguments, outputs: Any) -> Cost:
    """It reads only what it picks."""
    return counted(0, outputs[:1], outputs[:1], None)


def _write_into(inputs: Arguments, _outputs: _Outputs) -> Cost:
    *_, source = _tensors(inputs)
    return counted(0, [source], [source], None)


_RULES: dict[str, _Rule] = tensors.rules_by_name(
    (_VIEWS, lambda _inputs, _outputs: FREE),
    (_ELEMENT_WISE, _each(tensors.ELEMENT_WISE)),
    (_REDUCTIONS, _reduction),
    (_COPIES, _copy),
    (_FILLS, lambda _, outputs: UNKNOWN if outputs is None else counted(0, (), outputs, None)),
    ("embedding gather index index_select masked_select take_along_dim _unsafe_index", _lookup),
    ("copy index_add index_copy index_put _index_put_impl scatter scatter_add", _write_into),
    ("mm bmm matmul mv dot _int_mm _scaled_mm _grouped_mm", _product),
    ("_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu", lambda i, o: _product(i, o or ())),
    ("addmm addmv baddbmm _addmm_activation", functools.partial(_product, left=1)),
    ("linear mkldnn_linear", _any_linear),
    ("linear_dynamic linear_relu linear_relu_dynamic", _packed_linear),
    ("linear_dynamic_fp16", functools.partial(_packed_linear, dtype="float16")),
    ("einsum", _einsum),
    ("convolution _convolution conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu", _convolution),
    ("conv_transpose1d conv_transpose2d conv_transpose3d", functools.partial(_convolution, transposed=True)),
    (_ATTENTION, _attention),
    ("_native_multi_head_attention", _multi_head_attention),
    ("_transformer_encoder_layer_fwd", _encoder_layer),
    ("lstm gru rnn_tanh rnn_relu", _whole_recurrent),
    ("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", functools.partial(_recurrent, weights=slice(2, 4))),
    ("mkldnn_rnn_layer", functools.partial(_recurrent, weights=slice(1, 3))),
    ("_cudnn_rnn miopen_rnn", functools.partial(_recurrent, weights=slice(1, 2))),
    ("batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm", _normalising(tensors.BATCH_NORM)),
    ("_native_batch_norm_legit _native_batch_norm_legit_no_training", _normalising(tensors.BATCH_NORM)),
    ("layer_norm native_layer_norm group_norm native_group_norm instance_norm", _normalising(tensors.LAYER_NORM)),
    ("rms_norm _fused_rms_norm _weight_norm _weight_norm_interface", _normalising(tensors.RMS_NORM)),
    ("softmax _softmax _safe_softmax _masked_softmax log_softmax _log_softmax", _normalising(tensors.SOFTMAX)),
    ("dropout native_dropout bernoulli", _normalising(tensors.ELEMENT_WISE)),
    ("upsample_linear1d upsample_bilinear2d", lambda i, o: _each(8)(i, o) if o else UNKNOWN),
    ("upsample_bicubic2d upsample_trilinear3d", lambda i, o: _each(32)(i, o) if o else UNKNOWN),
)
