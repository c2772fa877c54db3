"""Converts the tensors of modules, whether torch's `_apply` asks or a user's own `to` does.

Where a device's tensors cannot take each other's data (XLA, meta), `_apply` makes new parameters,
which splits tied weights and orphans optimizers. We hand their data back to the old objects.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from placement._move.parameters import succeed
from placement._move.rollback.undo import Undo
from placement._move.rules import refusals
from placement._move.transfer.copier import Copier
from placement._torch import has_own_to
from placement._walk.leaf import Leaf, Role
from placement._walk.paths import Paths


class Converter:
    def __init__(self, copier: Copier, undo: Undo, paths: Paths) -> None:
        self.copier, self.undo, self.paths = copier, undo, paths
        self.known: dict[int, Leaf] = {}
        self.kept: set[int] = set()  # skipped, or a template: nothing moves these
        self.replaced: dict[int, Tensor] = {}  # parameters that could not keep their identity
        # What the users' own methods did:
        self.asked: set[int] = set()  # sent to the target
        self.settled: set[int] = set()  # told to stay where they are
        self.uncast: dict[int, Tensor] = {}  # plain attributes, moved with no word on their dtype

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.kept:
            return tensor
        if leaf := self.known.get(id(tensor)):
            refusals.refuse_if_on_meta(leaf, self.copier, self.paths)
            if leaf.role is Role.TRAINED and not isinstance(leaf.holder, Tensor):
                return self.move_in_place(tensor, self.copier)
        return self.copier.copy(tensor)

    def move_in_place(self, tensor: Tensor, copier: Copier) -> Tensor:
        """Do what `_apply` does to a parameter, for a trained tensor that is not one."""
        if id(tensor) not in self.replaced and copier.changes(tensor):
            self.undo.save_tensors([tensor])
            with torch.no_grad():
                old_grad, data = tensor.grad, copier.copy(tensor)
                grad = None if old_grad is None else copier.copy(old_grad)
            if data is not tensor:
                stand_in = Parameter(data.data, False) if isinstance(tensor, Parameter) else data
                stand_in.requires_grad_(tensor.requires_grad).grad = grad
                self._succeed(tensor, stand_in)
        return self.replaced.get(id(tensor), tensor)

    def hand_back(self) -> None:
        """Put each module's original parameters back in it, with the new ones' data."""
        successors: dict[int, Any] = dict(self.replaced)
        for saved in self.undo.modules.values():
            parameters = saved.module._parameters
            for name, current in list(parameters.items()):
                original = saved.parameters.get(name)
                if original is None or current is None or current is original:
                    continue
                # Not where a user's `to` put another kind of parameter there on purpose.
                is_copy = current.requires_grad == original.requires_grad
                if is_copy and type(current) in (Parameter, type(original)):
                    if id(original) not in successors:
                        successors[id(original)] = self._succeed(original, current)
                    parameters[name] = successors[id(original)]
        self.undo.renew_rnn_weights()

    def _succeed(self, original: Tensor, replacement: Tensor) -> Tensor:
        if (successor := succeed(original, replacement)) is not original:
            self.replaced[id(original)] = successor
        return successor


class Rerouted(TorchFunctionMode):
    """Sends the copies that a user's own method makes through our converter.

    That gives them our casts and skipped keys, and one copy for a tied weight. A method that is
    `told` the dtype decides for itself what to cast.
    """

    def __init__(self, converter: Converter, *, told: bool) -> None:
        self._converter, self._told = converter, told

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, converter = kwargs or {}, self._converter
        if func is not Tensor.to and func is not Tensor.cpu:
            if getattr(func, "__name__", None) not in _BOOKKEEPING:
                converter.copier.wait()  # it may overwrite a source, or use another stream
            return func(*args, **kwargs)
        tensor, copier = args[0], converter.copier
        if func is Tensor.to and id(tensor) in converter.kept:
            return tensor
        device, dtype = _request(args[1:], kwargs) if func is Tensor.to else (_CPU, None)
        if device is None and dtype and dtype is copier.dtype and tensor.device == copier.device:
            device = copier.device  # so that this cast, too, can make room for itself
        if device is not None and device == copier.device and not has_own_to(tensor):
            converter.asked.add(id(tensor))
            if dtype in (None, copier.dtype):
                moved = self._moved(tensor, dtype if tensor.is_floating_point() else None)
                leaf = converter.known.get(id(tensor))
                if leaf and leaf.role >= Role.BUFFER:
                    copier.note_stream()
                else:  # the method may go on to write to the source, even through NumPy
                    copier.wait()
                return moved
        if device is None and dtype and dtype is copier.dtype and id(tensor) in copier.never_cast:
            return tensor
        result = func(*args, **kwargs)
        if dtype and copier.dtype not in (None, dtype) and id(tensor) in converter.known:
            # It has its reasons for another dtype. A parameter is about to get the result's data.
            kept = tensor if isinstance(tensor, Parameter) else result
            copier.never_cast.add(id(kept))
            copier.keep_alive([kept])
        if device is not None and device != copier.device:
            copier.copies.pop(id(tensor), None)  # it may be changed there, and then sent again
            converter.settled.update([id(tensor)] if result is tensor else ())
        return result

    def _moved(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        converter, copier = self._converter, self._converter.copier
        leaf = converter.known.get(id(tensor))
        is_cast_unasked = dtype is None and copier.casts(tensor)
        if id(tensor) in copier.never_cast or (leaf and not is_cast_unasked):
            return converter(tensor)
        is_ours_to_cast = leaf and leaf.role is not Role.ATTRIBUTE and not self._told
        if is_ours_to_cast or (leaf and leaf.role is Role.TRAINED):
            return converter(tensor)
        moved = tensor.to(copier.device, dtype or copier.supported(tensor.dtype))
        if leaf and leaf.role is Role.ATTRIBUTE:
            converter.uncast[id(moved)] = moved
        return moved


_CPU = torch.device("cpu")
# What `Module.to` calls between two copies. None of it touches a tensor's values.
_BOOKKEEPING = frozenset(
    {"__get__", "__set__", "is_floating_point", "is_complex", "requires_grad_", "detach"}
    | {"_parse_to", "_set_grad_enabled", "_has_compatible_shallow_copy_type"}
)


def _request(args: Any, kwargs: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """The device and dtype in the arguments of `Tensor.to`, if it is asked for nothing else."""
    try:
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    except (RuntimeError, TypeError):  # copy=True, or a mistake that the call itself will report
        return None, None
    return (None, None) if memory_format else (device, dtype)
