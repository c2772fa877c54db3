"""The function mode that tracks each tensor's side, in every thread and in the backward pass."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _get_function_stack_at,
    _is_torch_function_enabled,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._device import DeviceContext

from placement._core.mode_calls import given_faithfully, real_call
from placement._redirect.host import half_precision, rules
from placement._redirect.host.rules import RULES, WITH_NO_SIDE
from placement._redirect.host.sides import MARK, gpu, own_storage
from placement._redirect.patches import patch
from placement._redirect.rewrite import files

__tracebackhide__ = True

_NO_OPTIONS: dict[str, Any] = {}


class Sides(TorchFunctionMode):
    """The function mode that marks each result as on the host or on the emulated GPU."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        """Run a torch function, and mark its result as on the host or on the emulated GPU."""
        if is_dynamo_compiling():
            from placement._redirect.host import traced

            return traced.call(function, arguments, options or {})
        if types and any(map(_overrides_torch_functions, types)) and _is_torch_function_enabled():
            result = _call_the_overrides(function, types, arguments, options or {})
            if result is not NotImplemented:
                return result
        if options is not None or function not in given_faithfully:  # only C omits them
            function, options = real_call(function, arguments, options, sys._getframe(1))
        if function in WITH_NO_SIDE:
            return function(*arguments, **options) if options else function(*arguments)
        if rule := RULES.get(function):
            return rule(function, arguments, options or _NO_OPTIONS)
        # Most calls have a GPU tensor first, so that case makes no further call in Python.
        if arguments and (type(first := arguments[0]) is Tensor or type(first) is Parameter):
            try:
                storage = own_storage(first)
                mark = getattr(storage, MARK, None)
                is_on_gpu = gpu.is_in_use and storage.resizable() if mark is None else not mark
            except RuntimeError:
                is_on_gpu = False
            if is_on_gpu:
                try:
                    if not options:
                        return function(*arguments)
                    if "device" not in options:
                        return function(*arguments, **options)
                except RuntimeError as error:
                    if not half_precision.lacks_a_kernel(error, function, options or _NO_OPTIONS):
                        raise
                    return half_precision.call_in_float32(
                        function, arguments, options or _NO_OPTIONS
                    )
        return rules.default_rule(function, arguments, options or _NO_OPTIONS)


def _overrides_torch_functions(kind: Any) -> bool:
    """Return True if a class has a `__torch_function__` class method in redirected code."""
    if kind is Tensor or kind is Parameter:
        return False
    method = getattr(kind.__torch_function__, "__func__", None)
    code = getattr(method, "__code__", None)
    return code is not None and files.is_redirected(code.co_filename)


def _call_the_overrides(function: Any, types: Any, arguments: Any, options: Any) -> Any:
    """Offer a call to each class's `__torch_function__` with our mode on, where torch has it off.

    Such a method may hold tensors of either side, and move them.
    """
    for kind in types:
        if inspect.ismethod(method := kind.__torch_function__):
            result = call_with_mode(method, function, types, arguments, options)
            if result is not NotImplemented:
                return result
    if all(inspect.ismethod(kind.__torch_function__) for kind in types):  # or torch would ask again
        raise TypeError(f"no implementation found for '{resolve_name(function)}' on {list(types)}")
    return NotImplemented


_MODE = Sides()
_this_thread = threading.local()


def enable() -> bool:
    """Turn on, in this thread, the function mode that tells host tensors from the emulated GPU's.

    It goes below any mode that the program may exit. Return False if it was already on.
    """
    modes = _mode_stack()
    if _MODE in modes:
        return False
    lowest = 1 if modes and isinstance(modes[0], DeviceContext) else 0
    _replace_mode_stack([*modes[:lowest], _MODE, *modes[lowest:]])
    return True


def disable() -> None:
    """Turn off, in this thread, the function mode that tells host tensors from GPU ones."""
    _replace_mode_stack([mode for mode in _mode_stack() if mode is not _MODE])


def _mode_stack() -> list[Any]:
    """Return this thread's torch function modes, the outermost first."""
    return [_get_function_stack_at(n) for n in range(_len_torch_function_stack())]


def _replace_mode_stack(modes: list[Any]) -> None:
    """Replace this thread's stack of torch function modes with the given list."""
    while _len_torch_function_stack():
        _pop_torch_function_stack()
    for mode in modes:
        _push_on_torch_function_stack(mode)


def enter_this_thread() -> None:
    """Enable our function mode in this thread, unless that has been done before.

    This serves the thread that imports torch, and any that was running by then.
    """
    if not hasattr(_this_thread, "has_entered"):
        _this_thread.has_entered = True
        enable()


def call_with_mode(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a function under the function mode that tells host tensors from the emulated GPU's."""
    _this_thread.has_entered = True
    has_entered = enable()
    try:
        return function(*arguments, **options)
    finally:
        if has_entered:
            disable()


def call_with_mode_even_if_disabled(
    function: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    """Call a function under our function mode, even where torch has turned all such modes off.

    It does that under a dispatch mode, for one. The program's own modes then stay off.
    """
    if call_with_mode(torch._C._is_torch_function_mode_enabled):
        return call_with_mode(function, *arguments, **options)
    with _OurModeAlone():
        return function(*arguments, **options)


def disable_all_but_our_mode() -> Any:
    """Return a context like `DisableTorchFunction`, in which our mode stays on if it is now."""
    is_on = torch._C._is_torch_function_mode_enabled() and _MODE in _mode_stack()
    return _OurModeAlone() if is_on else torch._C.DisableTorchFunction()


class _OurModeAlone(ExitStack):
    """A context in which our function mode is on, and any other mode or override is off."""

    def __enter__(self) -> Any:
        self.callback(_replace_mode_stack, _mode_stack())
        _replace_mode_stack([_MODE])
        self.enter_context(vars(torch._C)["_EnableTorchFunction"]())
        self.enter_context(torch._C.DisableTorchFunctionSubclass())


def call_without_mode(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a function with our function mode off, unless one above it may ask about sides.

    The mode of a `with torch.device(...)` block does not.
    """
    modes = _mode_stack()
    if [each for each in modes if type(each) is not DeviceContext][-1:] != [_MODE]:
        return function(*arguments, **options)
    _replace_mode_stack([mode for mode in modes if mode is not _MODE])
    try:
        return function(*arguments, **options)
    finally:
        now, place = _mode_stack(), modes.index(_MODE)
        _replace_mode_stack([*now[:place], _MODE, *now[place:]])


def start() -> None:
    """Enable our function mode in this thread, in new threads and in the backward pass."""
    enter_this_thread()
    patch(threading.Thread, "_bootstrap_inner", call_with_mode)
    patch(vars(torch._C)["_nested"], "nested_tensor", rules.make_nested_tensor)
    # torch turns a mode off for the call that it handles, but hooks and checkpoints run in there.
    patch(torch.autograd, "_engine_run_backward", call_with_mode)
