"""Stand-ins for legacy types such as `torch.cuda.FloatTensor`, which name a device and dtype."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from placement._redirect import devices
from placement._redirect.cuda import moves
from placement._redirect.cuda.classes import StandIn, stand_in
from placement._redirect.cuda.float64 import DOUBLES
from placement._redirect.devices import HOST, real_default_device
from placement._redirect.target import target
from placement._redirect.tracing import untraced

__tracebackhide__ = True

_TorchsType = type(torch.FloatTensor)


@cache
def cuda_type(name: str) -> StandIn:
    """Return the stand-in for `torch.cuda.<name>`, a legacy type such as `FloatTensor`."""
    on_host = getattr(torch, name)

    def make(*arguments: Any, device: Any = None) -> Any:
        """Construct a tensor of this legacy type on the real device."""
        return _construct_on_the_device(on_host, *arguments, device=device)

    def recognizes(value: Any) -> bool:
        """Return True if the value is a device tensor with this legacy type's dtype."""
        return isinstance(value, Tensor) and value.dtype == on_host.dtype and devices.is_cuda(value)

    facts = {"dtype": on_host.dtype, "layout": torch.strided, "is_cuda": True, "is_sparse": False}
    return stand_in(f"torch.cuda.{name}", make, recognizes, **facts)


def sparse_cuda_type(name: str) -> StandIn:
    """Return the stand-in for `torch.cuda.sparse.<name>`, a legacy type such as `FloatTensor`."""
    on_host = getattr(torch.sparse, name)

    def make(*arguments: Any, device: Any = None) -> Any:
        """Construct a sparse tensor on the real device, from a size or from indices and values."""
        if not (arguments and isinstance(arguments[0], Tensor)):
            return _construct_on_the_device(on_host, *arguments, device=device)
        return torch.sparse_coo_tensor(*arguments, dtype=on_host.dtype)

    def recognizes(value: Any) -> bool:
        """Return True if the value is a sparse device tensor with this legacy type's dtype."""
        return isinstance(value, cuda_type(name)) and bool(value.is_sparse)

    facts = {"dtype": on_host.dtype, "layout": torch.sparse_coo, "is_cuda": True, "is_sparse": True}
    return stand_in(f"torch.cuda.sparse.{name}", make, recognizes, **facts)


@untraced
def _parse_tensor_type(kind: Any) -> tuple[bool, torch.dtype] | None:
    """Return (is on CUDA, dtype) for a dense legacy tensor type or its name, or else None."""
    if isinstance(kind, str):
        module, _, name = kind.rpartition(".")
        on_host = getattr(torch, name, None) if module in ("torch", "torch.cuda") else None
        return (module != "torch", on_host.dtype) if isinstance(on_host, _TorchsType) else None
    if kind is Tensor:
        return target.default_type_is_cuda, torch.get_default_dtype()
    kind_of_tensor: Any = kind
    if isinstance(kind, (StandIn, _TorchsType)) and not kind_of_tensor.is_sparse:
        return kind_of_tensor.is_cuda, kind_of_tensor.dtype
    return None


def type_of(owner: Any, cast: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Replace `type`: name a tensor's legacy type, or convert a tensor or module to a given type.

    CUDA's legacy types stand for the real device. `cast` is the original method.
    """
    kind = arguments[0] if arguments else options.get("dtype", options.get("dst_type"))
    if kind is None and isinstance(owner, Tensor) and devices.is_cuda(owner):
        return f"torch.cuda.{'sparse.' * owner.is_sparse}{_legacy_type_name(owner.dtype)}"
    meaning = None if kind is None or isinstance(kind, torch.dtype) else _parse_tensor_type(kind)
    if isinstance(kind, torch.dtype) and kind in DOUBLES:
        return moves.to_double(owner, partial(cast, *arguments, **options), kind.is_complex)
    if meaning is None:
        return cast(*arguments, **options)
    is_cuda, dtype = meaning
    if not isinstance(owner, Tensor):
        return _move_to_the_device(cast(dtype)) if is_cuda else moves.cpu(owner, cast(dtype).cpu)
    if is_cuda and devices.is_cuda(owner):
        # The tensor stays on its own device, which may not be the current one.
        return moves.to(owner, owner.to, devices.device_of(owner), dtype)
    return moves.to(owner, owner.to, "cuda" if is_cuda else HOST, dtype)


@untraced
def _legacy_type_name(dtype: torch.dtype) -> str:
    """Return the name of a dtype's legacy tensor type, such as "FloatTensor"."""
    return str(torch.empty(0, dtype=dtype, device="cpu").type()).rpartition(".")[2]


def set_default_tensor_type(function: Any, t: Any) -> None:
    """Replace `torch.set_default_tensor_type`. A CUDA type sets the default device and dtype."""
    is_cuda, dtype = _parse_tensor_type(t) or (False, torch.get_default_dtype())
    if is_cuda or target.default_type_is_cuda:
        torch.set_default_device(real_default_device("cuda") if is_cuda else None)
    if is_cuda:
        torch.set_default_dtype(dtype)
    else:
        function(t)
    target.default_type_is_cuda = is_cuda


def constructor_for(kind: Any) -> Callable[..., Any] | None:
    """Return what to call for `torch.Tensor` or a legacy tensor type, or None for other classes."""
    if kind is Tensor and target.default_type_is_cuda:  # it ignores the default device
        return partial(_construct_on_the_device, kind)
    return target.hardware.constructor_for(kind) if isinstance(kind, _TorchsType) else None


def _construct_on_the_device(kind: Any, /, *arguments: Any, device: Any = None) -> Any:
    """Call a legacy tensor constructor on the host, and move the result to the real device."""
    return _move_to_the_device(target.hardware.constructor_for(kind)(*arguments), device)


def is_instance(value: Any, kinds: Any, /) -> bool:
    """Replace `isinstance`, so that no device tensor has a host type like `torch.FloatTensor`."""
    if isinstance(kinds, tuple):
        return any(is_instance(value, kind) for kind in kinds)
    is_the_hosts_type = isinstance(kinds, _TorchsType) and isinstance(value, Tensor)
    return isinstance(value, kinds) and not (is_the_hosts_type and devices.is_cuda(value))


def _move_to_the_device(owner: Any, device: Any = None) -> Any:
    """Move a tensor or module to the real device, as its `cuda` method would."""
    return moves.cuda(owner, owner.to, device)
