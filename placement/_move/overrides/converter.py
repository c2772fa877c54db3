"""Answers an own method's requests for copies by the plan's rules, and notes what it asks for."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from placement._move.goal import Goal
from placement._move.overrides.named import NamedTensors
from placement._move.parameters import Successors
from placement._move.plan import Plan
from placement._move.rollback.undo import Undo
from placement._move.rules import casts, refusals
from placement._move.transfer.copier import Copier
from placement._walk.graph import Graph, descendants
from placement._walk.identity import NOTHING, IdentityDict, IdentitySet, Things
from placement._walk.leaf import Leaf, Role
from placement._walk.paths import Paths


class Converter:
    """`behind` is what the objects with a `to` hold, which the plan's own walk did not enter."""

    def __init__(self, plan: Plan, behind: Graph, paths: Paths, copier: Copier, undo: Undo) -> None:
        self.goal, self.copier, self._undo = plan.request.goal, copier, undo
        self._graphs, self._paths = (plan.graph, behind), paths
        self._staying = IdentitySet(plan.staying)
        # Those objects' weights are cast on their way, as a model may not fit on the device uncast.
        weights = {key: leaf for key, leaf in behind.leaves.items() if leaf.is_registered}
        self._leaves = behind.gradients() | weights | plan.graph.gradients() | plan.graph.leaves
        self._passed_by = plan.uncast | casts.passed_by(behind) if self.goal.dtype else NOTHING
        self._under_own_apply = IdentitySet(descendants(plan.methods.with_apply))
        self.successors = Successors(paths)

        # What the methods have done. Others only read these.
        self.keeps_dtype = IdentitySet(plan.keeps_dtype)  # given another dtype, or never cast
        self.handed_out: IdentityDict[Tensor, tuple[Tensor, int]] = IdentityDict()  # and versions
        self.sent: Things = IdentitySet()  # to the target
        self.told_to_stay: Things = IdentitySet()  # sent to where they are, which is not the target
        names = plan.request.options.keep_dtype
        names |= plan.request.options.skip_keys if self.goal.dtype else frozenset()
        if behind.roots and names:
            self.keeps_dtype = casts.never_cast(behind, names, plan.keeps_dtype)
        self.named = NamedTensors(self.keeps_dtype if names else NOTHING, self.goal)

    def stays(self, tensor: Tensor) -> bool:
        return tensor in self._staying

    def keep_back(self, tensors: Iterable[Tensor]) -> None:
        self._staying.update(tensors)

    def spare(self, things: Iterable[object]) -> None:
        """Cast none of the tensors among these from now on."""
        self.keeps_dtype.update(thing for thing in things if issubclass(type(thing), Tensor))

    def goal_for(self, tensor: Tensor) -> Goal:
        return self.goal.sparing(tensor, self.keeps_dtype)

    def convert(self, tensor: Tensor, *, may_cast: bool = True) -> Tensor:
        """The tensor as we would move and cast it."""
        goal = self.goal_for(tensor) if may_cast else self.goal.uncast()
        leaf = self._leaves.get(id(tensor))
        if self.stays(tensor) or not goal.changes(tensor):
            return tensor
        if leaf and leaf.is_registered and goal.moves(tensor):
            refusals.refuse_if_on_meta(tensor, self._paths)
        is_gradient = leaf and leaf.name == "grad" and isinstance(leaf.holder, Tensor)
        if leaf and leaf.role is Role.TRAINED and not is_gradient:
            return self._moved_in_place(tensor, goal)
        # A parameter takes its copy as its data, which it must share with nothing else.
        is_private = is_gradient or (leaf and leaf.is_registered and isinstance(tensor, Parameter))
        copy = self.copier.new_data(tensor, goal) if is_private else self._shared_copy(tensor, goal)
        if tensor in self.keeps_dtype:
            self.keeps_dtype.add(copy)
        return copy

    def _shared_copy(self, tensor: Tensor, goal: Goal) -> Tensor:
        self.forget_overwritten([tensor])
        copy = self.copier.shared_copy(tensor, goal)
        self.handed_out[tensor] = copy, _version(copy)
        return copy

    def forget_overwritten(self, sources: Iterable[Tensor]) -> None:
        """A copy that a method has written to stands for its source no more."""
        for source in filter(self.handed_out.__contains__, sources):
            copy, version = self.handed_out[source]
            if _version(copy) != version:
                self.copier.forget(source)

    def _moved_in_place(self, tensor: Tensor, goal: Goal) -> Tensor:
        self._undo.save_tensors([tensor])
        with torch.no_grad():
            grad = tensor.grad
            data = self.copier.new_data(tensor, goal)
            grad = None if grad is None else self.copier.new_data(grad, goal)
        return self.successors.move_in_place(tensor, data, grad)

    def send_to_target(self, tensor: Tensor, is_cast: bool, knows_dtype: bool) -> Tensor:
        """A method that `knows_dtype` was given ours, and so decides for itself what `is_cast`."""
        leaf, goal = self._leaves.get(id(tensor)), self.goal_for(tensor)
        if leaf is None and tensor not in self.keeps_dtype:
            return tensor.to(goal.device, (goal if is_cast else goal.uncast()).dtype_for(tensor))
        is_cast = is_cast or bool(leaf and not knows_dtype and self._is_cast_on_the_way(leaf))
        return self.convert(tensor, may_cast=is_cast)

    def _is_cast_on_the_way(self, leaf: Leaf) -> bool:
        """Return True if the cast that is to follow can be made at once, which spares memory."""
        may_be_protected = leaf.role is Role.BUFFER and leaf.holder in self._under_own_apply
        return leaf.tensor not in self._passed_by and not may_be_protected

    def is_weight(self, tensor: Tensor) -> bool:
        """A parameter, buffer or gradient: what `Module.to` copies with no reads in between."""
        leaf = self._leaves.get(id(tensor))
        return leaf is not None and (leaf.role >= Role.BUFFER or leaf.is_registered)

    def saw(
        self, tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None, result: Tensor
    ) -> None:
        """Note a call of `Tensor.to`. What the method makes for itself is its own affair."""
        if not (id(tensor) in self._leaves or any(tensor in graph for graph in self._graphs)):
            return
        if device is not None and device == self.goal.device:
            self.sent.add(tensor)
        elif device is not None and result is tensor:
            self.told_to_stay.add(tensor)
        if dtype and self.goal.dtype not in (None, dtype) and id(tensor) in self._leaves:
            # It has its reasons for another dtype. A parameter is about to get the result's data.
            self.keeps_dtype.add(tensor if isinstance(tensor, Parameter) else result)


def _version(tensor: Tensor) -> int:
    """It counts writes in place, but not under `inference_mode`."""
    return 0 if tensor.is_inference() else tensor._version
