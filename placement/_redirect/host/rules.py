"""The rules for which side (host or emulated GPU) the result of each torch function is on.

A result is on the GPU if any input is, and otherwise on the host. `RULES` has the exceptions. Each
rule runs with our function mode off.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _get_sequence_nr
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.nn import Parameter, functional
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._pytree import tree_leaves

from placement._redirect.cuda.pinned_marks import is_marked_as_pinned, mark_as_pinned
from placement._redirect.host import (
    autocast,
    dlpack,
    generators,
    gradients,
    half_precision,
    missing_dtypes,
    moves,
)
from placement._redirect.host.exported_calls import side_of_the_running_node
from placement._redirect.host.fallbacks import is_type_error_expected
from placement._redirect.host.sides import (
    GPU,
    HOST,
    any_is_on_gpu,
    gpu,
    mark_new_tensors_as_host,
    mark_side,
    side_named,
    side_of,
    storage_of,
    this_thread,
)
from placement._redirect.operators import is_custom, runs_program_code

__tracebackhide__ = True

Rule = Callable[[Any, Any, Any], Any]
# These are told plain `cpu`. They would write `cpu:0` into their graphs, or compare it with a
# fake tensor's device, which has no index.
_TRACERS = (
    *("torch._subclasses", "torch._export", "torch.export", "torch.fx", "torch._dynamo"),
    *("torch._inductor", "torch._functorch", "torch._prims", "torch._refs", "torch.onnx"),
)
# So are these, which compare with a device read while our mode was off, or with a gradient's, or
# with that of a mask that is on the GPU only by default.
_CHECKS_OF_DEVICES = (
    ("torch.nn.attention.flex_attention", "flex_attention"),
    ("torch.utils.checkpoint", "_default_meta_extractor"),
    ("torch.nested._internal.nested_tensor", "__new__"),
)
_WANTS_AN_ACCELERATOR = ("torch.nn.modules.batchnorm", "forward")  # and only tests the type
_RUNS_COMPILED_CODE = "torch._functorch._aot_autograd.runtime_wrappers"  # and copies gradients
_FACTS = "shape dtype ndim requires_grad layout is_sparse is_leaf is_meta is_nested is_cuda"
_QUESTIONS = """size dim numel stride is_contiguous is_floating_point is_complex item tolist __len__
    __hash__ element_size data_ptr untyped_storage __bool__ __float__ __int__ __index__"""


def default_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call a torch function, and put its result on the device that it names, if any.

    Otherwise the result is on the emulated GPU if any input is, and on the host if none is.
    """
    if isinstance(function, OpOverload) and moves.is_passed_on_by_a_dispatch_mode():
        return function(*arguments, **options)
    if (device := options.get("device")) is not None and not runs_program_code(function):
        if isinstance(function, OpOverload) and side_named(device):
            device = side_of_the_running_node() or device
        return call_on_device(device, function, arguments, options)
    values = (*arguments, *options.values())
    if any_is_on_gpu(values) and (is_custom(function) or any_is_on_gpu(_without_sizes(values))):
        return half_precision.call_with_float32_fallback(function, arguments, options)
    first_node = _get_sequence_nr()
    result = call_on_the_host(function, arguments, options)
    if gpu.is_in_use and _get_sequence_nr() != first_node:
        gradients.note_host_nodes(result, first_node)
    may_be_custom = isinstance(function, (OpOverload, OpOverloadPacket))  # whose kernel may upload
    return mark_new_tensors_as_host(result) if may_be_custom else mark_side(result, HOST)


def _without_sizes(values: Any) -> Any:
    """Drop the 0-dimensional integer tensors, if the first value is a tensor with dimensions.

    They are then sizes or indices, which may be on either side.
    """
    if not (type(values[0]) in (Tensor, Parameter) and values[0].dim()):
        return values
    return [each for each in tree_leaves(values) if not _is_integer_scalar_tensor(each)]


def _is_integer_scalar_tensor(value: Any) -> bool:
    return type(value) is Tensor and value.dim() == 0 and value.dtype in (torch.int32, torch.int64)


def call_on_the_host(function: Any, arguments: Any, options: Any) -> Any:
    """Call a torch function with the host's random generator and autocast state."""
    if generators.is_random(function):
        function = partial(generators.draw_on_the_host, function)
    was_there, this_thread.is_in_a_host_call = this_thread.is_in_a_host_call, True
    try:
        if torch._C._is_any_autocast_enabled():
            return autocast.call_with_host_autocast(function, *arguments, **options)
        return function(*arguments, **options)
    finally:
        this_thread.is_in_a_host_call = was_there


def call_on_device(device: Any, function: Any, arguments: Any, options: Any) -> Any:
    """Call a torch function with this `device`, and mark the result as host or emulated GPU.

    torch itself is told plain `cpu` for both.
    """
    side = side_named(device)
    if side is None:
        return function(*arguments, **options)
    options = {**options, "device": moves.device_for_torch(side)}
    if side is HOST:
        return mark_side(call_on_the_host(function, arguments, options), HOST)
    return mark_side(function(*arguments, **options), GPU)


def _default_device() -> Any:
    """Return torch's default device, if one is set. Its function mode lies below ours."""
    lowest = torch._C._len_torch_function_stack() and torch._C._get_function_stack_at(0)
    return lowest.device if isinstance(lowest, DeviceContext) else None


def _factory_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call a factory such as `torch.zeros` on the device that it names, or the default device."""
    device = options.get("device")
    if device is None and options.get("out") is not None:
        return default_rule(function, arguments, options)
    return call_on_device(
        (_default_device() or HOST) if device is None else device, function, arguments, options
    )


def _from_data_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call `torch.tensor`, `as_tensor` or `asarray`, and mark the result as host or emulated GPU.

    By default these stay on the side of a tensor that they are given, and may share its memory.
    """
    data = arguments[0] if arguments else options.get("data", options.get("obj"))
    is_here = isinstance(data, Tensor) and data.is_cpu
    device = options.get("device")
    if arguments and type(data).__name__ == "PyCapsule":  # of DLPack
        return _from_data_rule(
            function, (torch.utils.dlpack.from_dlpack(data), *arguments[1:]), options
        )
    if device is None:
        device = _default_device() or (side_of(data) if is_here else HOST)
    side = side_named(device)
    if side is None or (isinstance(data, Tensor) and not is_here):
        return call_on_device(options.get("device"), function, arguments, options)
    if is_here:
        made = function(*arguments, **{**options, "device": moves.device_for_torch(side)})
        return moves.finish_move(data, made, side)
    made = call_on_device(side, function, arguments, options)
    is_borrowed = (storage := storage_of(made)) is not None and not storage.resizable()
    if side is GPU and is_borrowed:  # as from NumPy
        made = made.detach().clone().requires_grad_(made.requires_grad)
    return mark_side(made, side)


def _sparse_factory_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Create a sparse tensor on the named or default device, or else where its inputs are."""
    has_a_default = options.get("device") is None and _default_device()
    return (_factory_rule if has_a_default else default_rule)(function, arguments, options)


def make_nested_tensor(function: Any, tensors: Any, **options: Any) -> Any:
    """Create a strided nested tensor, and record whether it is on the host or the emulated GPU."""
    # No function mode sees this call.
    side = side_named(device := options.get("device"))
    side = side or (GPU if any_is_on_gpu(tensors) else HOST)
    return mark_side(
        function(tensors, **{**options, "device": HOST if side_named(device) else device}), side
    )


def _nested_from_list_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Create the strided result of `as_nested_tensor`, which passes its device by position."""
    named = dict(zip(("dtype", "layout", "device", "pin_memory"), arguments[1:], strict=False))
    return default_rule(function, arguments[:1], named | options)


def _aten_clone_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call ATen's `clone`, which in an exported module may be a move between the sides."""
    if (side := side_of_the_running_node()) is None:
        return default_rule(function, arguments, options)
    if is_fake(arguments[0]):  # a tracer would record `to`, and drop it as changing nothing
        return mark_side(function(*arguments, **options), side)
    return moves.to_rule(Tensor.to, (*arguments, side), {**options, "copy": True})


def _device_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Read `Tensor.device`, giving `cpu:0` on the emulated GPU, except to torch's own tracers."""
    device = function(*arguments)
    if device != HOST or side_of(arguments[0]) is HOST:
        return device
    asker = sys._getframe(2)
    while asker.f_back and asker.f_code.co_name == "__torch_function__":
        asker = asker.f_back
    is_traced = isinstance(arguments[0], FakeTensor)
    module = asker.f_globals.get("__name__", "")
    if (module, asker.f_code.co_name) == _WANTS_AN_ACCELERATOR:
        return torch.device("cuda")
    is_a_tracer = module.startswith(_TRACERS) and module != _RUNS_COMPILED_CODE
    is_a_tracer &= asker.f_code.co_name != "clone_input"  # Dynamo's, which `opcheck` uses
    is_a_check = (module, asker.f_code.co_name) in _CHECKS_OF_DEVICES
    return device if is_traced or is_a_tracer or is_a_check else GPU


def _keep_side_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Mark a tensor's side explicitly, then call a method such as `numpy` or `share_memory_`.

    These make the memory look borrowed, and unmarked borrowed memory counts as the host's.
    """
    mark_side(arguments[0], side_of(arguments[0]))
    return function(*arguments, **options)


def _numpy_rule(function: Any, arguments: Any, options: Any) -> Any:
    """View a tensor as an array, but raise for the emulated GPU's where the program expects it."""
    is_refused = not options.get("force") and side_of(arguments[0]) is GPU
    if is_refused and is_type_error_expected():
        raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() first.")
    return _keep_side_rule(function, arguments, options)


def _pin_memory_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Answer torch's own `pin_memory` with a copy on the host, or the tensor if it is one."""
    tensor = arguments[0]
    return (
        tensor if is_marked_as_pinned(tensor) else mark_as_pinned(mark_side(tensor.clone(), HOST))
    )


def _same_side_as_self_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call a method like `x.new_tensor(y)`, whose result is on the emulated GPU only if `x` is."""
    if options.get("device") is not None:
        return call_on_device(options["device"], function, arguments, options)
    return mark_side(function(*arguments, **options), side_of(arguments[0]))


def _packed_sequence_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Pack or pad a sequence, leaving the data on its input's side and the lengths on the host."""
    data, lengths = function(*arguments, **options)
    return mark_side(data, side_of(arguments[0])), mark_side(lengths, HOST)


def _foreach_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call a `_foreach` function, and put each result on its own inputs' side, host or GPU."""
    results = function(*arguments, **options)
    given = (*arguments, *options.values())
    for position, result in enumerate(results):
        sources = (each[position] if isinstance(each, (list, tuple)) else each for each in given)
        mark_side(result, GPU if any_is_on_gpu(sources) else HOST)
    return results


def _product_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call a matrix product or convolution, first enabling float32 kernels for a slow GPU dtype.

    The kernels then stay on, so this rule removes itself from `RULES`.
    """
    for tensor in arguments:
        if isinstance(tensor, Tensor):
            break
    else:
        return default_rule(function, arguments, options)
    if side_of(tensor) is HOST:
        return default_rule(function, arguments, options)
    if half_precision.widen_if_slow(tensor.dtype):
        for each in [each for each, rule in RULES.items() if rule is _product_rule]:
            RULES.pop(each, None)
    return function(*arguments, **options)


def _missing_dtype_rule(function: Any, arguments: Any, options: Any) -> Any:
    """Call a function that on the emulated GPU, as on CUDA, takes more dtypes than on the host."""
    name, tensor = function.__name__, missing_dtypes.input_of(arguments, options)
    if missing_dtypes.is_missing(name, arguments, options) and side_of(tensor) is GPU:
        return missing_dtypes.compute(name, arguments, options)
    return default_rule(function, arguments, options)


def _build_rules() -> dict[Any, Rule]:
    """Map torch functions to the handlers that put their results on the host or the emulated GPU.

    A function whose result simply follows its inputs is left to `default_rule`.
    """
    tensor: Any = Tensor
    aten = torch.ops.aten
    homes = (torch, tensor, functional)
    products = (
        getattr(home, name, None) for home in homes for name in half_precision.PRODUCTS.split()
    )
    for_each = (name for name in dir(torch) if name.startswith("_foreach") and name[-1] != "_")
    creating = _device_constructors()
    return {
        **dict.fromkeys(filter(None, products), _product_rule),
        **{
            each: _sparse_factory_rule if "sparse" in each.__name__ else _factory_rule
            for each in creating
        },
        **{
            getattr(home, name): _missing_dtype_rule
            for home in (torch, tensor, aten)
            for name in missing_dtypes.NAMES
        },
        **dict.fromkeys(
            half_precision.overloads(" ".join(missing_dtypes.NAMES)), _missing_dtype_rule
        ),
        **dict.fromkeys([torch.tensor, torch.as_tensor, torch.asarray], _from_data_rule),
        **dict.fromkeys([tensor.to, tensor.type_as], moves.to_rule),
        **dict.fromkeys([aten.to, aten.to.device, aten.to.dtype_layout], moves.aten_to_rule),
        **dict.fromkeys([aten.to.other, aten.type_as, aten.type_as.default], moves.aten_to_rule),
        **dict.fromkeys([tensor.numpy, tensor.__array__], _numpy_rule),
        tensor.__dlpack__: lambda call, given, named: dlpack.export(call, *given, **named),
        tensor.share_memory_: _keep_side_rule,
        **dict.fromkeys(
            [torch._pack_padded_sequence, torch._pad_packed_sequence], _packed_sequence_rule
        ),
        **dict.fromkeys(
            [tensor.set_, tensor.backward, torch.autograd.backward], autocast.call_unchanged
        ),
        tensor._base.__get__: autocast.call_unchanged,
        torch._C._nn._parse_to: moves.parse_to_rule,
        **{getattr(torch, name): _foreach_rule for name in for_each},
        aten.copy.default: _same_side_as_self_rule,
        **dict.fromkeys([aten.clone.default, aten.lift_fresh_copy.default], _aten_clone_rule),
        tensor.pin_memory: _pin_memory_rule,
        tensor.cpu: moves.cpu_rule,
        torch._nested_tensor_from_tensor_list: _nested_from_list_rule,
        tensor.data.__set__: gradients.set_data,
        **dict.fromkeys([tensor.new_tensor, tensor.reshape_as], _same_side_as_self_rule),
        tensor.register_hook: gradients.register_hook,
        tensor.device.__get__: _device_rule,
        tensor.grad.__get__: gradients.read_grad,
        tensor.grad_fn.__get__: gradients.read_grad_fn,
        torch.autograd.grad: gradients.autograd_grad,
    }


RULES = _build_rules()
# These give no tensor, and are asked so often that the mode answers them first.
WITH_NO_SIDE = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _FACTS.split()),
        *(getattr(Tensor, name) for name in _QUESTIONS.split()),
        vars(torch._C.TensorBase)["grad"].__set__,
        torch.ops.profiler._record_function_enter_new,
        torch.ops.profiler._record_function_exit._RecordFunction,
        torch._C._set_grad_enabled,
    ]
)
