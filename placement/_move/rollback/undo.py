"""Remembers modules and optimizers as they are, so that a failed move can put them back."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn import Module, RNNBase

from placement._move.parameters import Saved
from placement._move.rebuild import Edit
from placement._move.rollback import interrupts
from placement._walk import access
from placement._walk.contents import Contents
from placement._walk.graph import Graph
from placement._walk.type_info import MODULE, TENSOR, TYPES


class SavedModule:
    def __init__(self, module: Module) -> None:
        self.module = module
        # An RNN's weak references to its weights would keep us from swapping them.
        self.attributes = {k: v for k, v in vars(module).items() if k != "_flat_weight_refs"}
        self.parameters = dict(module._parameters.items())
        self.buffers = dict(module._buffers.items())
        self.children = dict(module._modules.items())

    def restore(self) -> None:
        module = self.module
        _refill(vars(module), self.attributes)
        _refill(module._parameters, self.parameters)
        _refill(module._buffers, self.buffers)
        _refill(module._modules, self.children)


def _refill(table: Any, saved: dict[str, Any]) -> None:
    present = dict(table.items())  # TorchScript's tables offer little else
    for name, value in saved.items():
        if name not in present or present[name] is not value:
            table[name] = value
    for name in present.keys() - saved.keys():
        del table[name]


class Undo:
    """Everything is saved before it is changed, and restoring twice does no harm.

    From the first save on, Ctrl-C waits for a moment at which it is safe.
    """

    def __init__(self) -> None:
        self.modules: dict[int, SavedModule] = {}
        self.tensors: dict[int, Saved] = {}
        self._holders: dict[int, Contents] = {}

    def save_modules(self, modules: Iterable[Module]) -> None:
        interrupts.hold()
        for module in modules:
            if id(module) not in self.modules:
                saved = self.modules[id(module)] = SavedModule(module)
                self.save_tensors(saved.parameters.values())

    def save_tensors(self, tensors: Iterable[Tensor | None]) -> None:
        interrupts.hold()
        for tensor in tensors:
            if tensor is not None and id(tensor) not in self.tensors:
                saved = self.tensors[id(tensor)] = Saved(tensor)
                if saved.grad is not None:
                    self.save_tensors([saved.grad])

    def save_holders(self, holders: Iterable[Any]) -> None:
        for holder in holders:
            if id(holder) not in self._holders:
                interrupts.hold()
                self._holders[id(holder)] = Contents(holder)

    def save_exposed(self, exposed: Graph) -> None:
        """Before a user's own method runs, which may write to anything that it can reach."""
        self.save_modules(exposed.modules)
        self.save_tensors(leaf.tensor for leaf in exposed.leaves.values())
        keys = exposed.above(exposed.leaves) | exposed.in_place
        holders = (exposed.objects[key] for key in keys if key in exposed.objects)
        self.save_holders(h for h in holders if TYPES[type(h)].kind not in (MODULE, TENSOR))

    def apply(self, edits: list[Edit]) -> None:
        for edit in edits:
            if TYPES[type(edit.holder)].kind == MODULE:
                self.save_modules([edit.holder])
            else:
                self.save_holders([edit.holder])
            access.write(*edit)

    def restore(self) -> None:
        for module in self.modules.values():
            module.restore()
        for contents in self._holders.values():
            contents.restore()
        for saved in self.tensors.values():
            saved.restore_data()
        for saved in self.tensors.values():
            saved.restore_grad()
        self.renew_rnn_weights()

    def renew_rnn_weights(self) -> None:
        """An RNN keeps its own list of its weights. torch's way to renew that would allocate."""
        for saved in self.modules.values():
            if isinstance(rnn := saved.module, RNNBase):
                weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]
                rnn._flat_weights = weights
                # In no variable, where a traceback could keep them alive through a restore.
                rnn._flat_weight_refs = [None if w is None else weakref.ref(w) for w in weights]
