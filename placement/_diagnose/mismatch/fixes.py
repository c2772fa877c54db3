"""Decides which tensors of a failed line should move, and prints code only where it is safe.

A name may be given a moved copy only if nothing else can reach the tensor, or nothing else uses the
name. Otherwise the operand is moved where it is read. One that may be written gets only words.
"""

from __future__ import annotations

import ast
import itertools
import re
import traceback
from collections import Counter
from collections.abc import Collection
from types import TracebackType

import torch
from torch.nn import Parameter

from placement._diagnose.frames import entries, ipython, place_of, variables
from placement._diagnose.mismatch.aliases import Aliases, Only, shares_its_bytes
from placement._diagnose.mismatch.edits import replacements
from placement._diagnose.mismatch.scopes import Surroundings
from placement._diagnose.mismatch.source import failing_node, tree_of, value_of
from placement._diagnose.mismatch.suspects import Suspect, in_callers
from placement._diagnose.mismatch.writes import may_write, writes_of
from placement._walk.leaf import is_trainable

_OF_A_MODEL = ("weight", "attribute")


class Verdict:
    def __init__(
        self,
        suspects: list[Suspect],
        mentioned: set[torch.device],
        involved: Collection[int],
        entry: TracebackType,
    ) -> None:
        self._suspects, self._involved, self._entry = suspects, involved, entry
        self._node = failing_node(entry)
        surely, perhaps = writes_of(self._node, entry.tb_frame) if self._node else ([], [])
        if isinstance(node := self._node, ast.Subscript):
            is_stored_to = Surroundings(tree_of(entry), node).stores_into(ast.unparse(node.value))
            surely = [node.value] if is_stored_to else surely
        self._written = {ast.unparse(each) for each in (*surely, *perhaps)}
        targets = [s for s in suspects if s.operand in map(ast.unparse, surely)]
        # What is written stays, unless it is a model's, which can move in place.
        stays = [each for each in targets if each.roots()[0].kind != "weight"]
        self._has_a_fixed_home = len({each.device for each in stays}) == 1
        self.home = stays[0].device if self._has_a_fixed_home else _home(suspects, mentioned)

    def fixes(self, callers: list[TracebackType]) -> list[str]:
        """With no source, the suspects are only a guess, and there is none."""
        astray = self._astray()
        if not self._node or any(root.is_placed for each in astray for root in each.roots()):
            return []  # only its author knows what should move
        fixer = _Fixer(self._entry, self._node, callers, self.home, self._suspects)
        found: list[str] = []
        to_wrap: list[str] = []
        for operand in dict.fromkeys(each.operand for each in astray):
            parts = [each for each in astray if each.operand == operand]
            roots = [root for each in parts for root in each.roots()]
            is_read = operand not in self._written
            at_the_roots = [fixer.at_the_root(root, is_read) for root in roots]
            is_a_model = any(each.name != operand and each.kind in _OF_A_MODEL for each in parts)
            if all(at_the_roots) and not self._has_a_fixed_home:
                found += filter(None, at_the_roots)
            elif is_read and (not is_a_model or all(map(fixer.can_move_in_place, parts))):
                to_wrap.append(operand)
            else:
                found += map(fixer.in_words, roots)
        wrapped = replacements(self._node, self._entry, to_wrap, f'"{self.home}"')
        return list(dict.fromkeys([*found, *wrapped]))

    def _astray(self) -> list[Suspect]:
        astray = [s for s in self._suspects if s.device != self.home and s.kind != "inner"]
        if not self._involved:
            return astray
        # What a library was given, but had no part in the failure, may be where it is on purpose.
        derived = {each.device for each in self._suspects if each.kind == "inner"}
        return [
            each
            for each in astray
            if each.tensor is None
            or id(each.tensor) in self._involved
            or each.kind == "weight"
            or each.device in derived
        ]


def _home(suspects: list[Suspect], mentioned: set[torch.device]) -> torch.device | None:
    """With the weights, unless those are on the CPU and have yet to be moved."""
    weights = {suspect.device for suspect in suspects if suspect.kind == "weight"}
    if len(weights) == 1:
        (device,) = weights
        if device and (device.type != "cpu" or any(each.kind == "state" for each in suspects)):
            return device
    votes = Counter(suspect.device for suspect in suspects if suspect.device)
    return max([*votes, *mentioned], key=lambda d: (d.type != "cpu", votes[d]), default=None)


def _variable_in(text: str) -> str:
    return re.split(r"\W", text)[0]


class _Fixer:
    def __init__(
        self,
        entry: TracebackType,
        node: ast.AST,
        callers: list[TracebackType],
        home: torch.device | None,
        suspects: list[Suspect],
    ) -> None:
        self._entry, self._node, self._callers, self._home = entry, node, callers, home
        self._device, self._frame = f'"{home}"', entry.tb_frame
        self._roots = [root for suspect in suspects for root in suspect.roots()]
        self._around = Surroundings(tree_of(entry), node)
        frames = [each.tb_frame for each in entries((callers or [entry])[0])]
        depth = frames.index(self._frame) + 1
        outer = [frame for frame, _ in traceback.walk_stack(frames[0])][1:]
        self._aliases = Aliases(outer + frames[:depth], frames[depth:])
        self._held_once: dict[str, bool] = {}
        self._buffers_held_once: dict[str, bool] = {}

    def at_the_root(self, root: Suspect, is_read: bool) -> str | None:
        """Code that moves it for good, where that is safe."""
        name, device = root.name, self._device
        if root.kind == "new":
            return f"make `{name}` on the right device: pass it device={device}."
        if root.kind == "state":
            return f"the optimizer's state stayed behind. Call to_device({root.owner}, {device})."
        if root.kind in _OF_A_MODEL:
            return self._for_a_model(root)
        # A trained tensor must stay the object that its optimizer knows.
        if root.tensor is None or root.tensor.requires_grad or is_trainable(root.tensor):
            return None
        if root.kind == "variable":
            return self._for_a_variable(root, is_read)
        if self._around.has_room_before() and self._aliases.are_held_once(Only([root.tensor])):
            fix = f"{name} = to_device({name}, {device})"
            return f"moving the model leaves `{name}` behind. Write {fix}."
        return None

    def _for_a_variable(self, root: Suspect, is_read: bool) -> str | None:
        owner, variable, code = root.owner, _variable_in(root.owner), self._frame.f_code
        fix = f"{owner} = to_device({owner}, {self._device})"
        if (variable in code.co_freevars and owner == variable) or self._around.needs_on_the_host(
            owner
        ):
            return None
        if owner == variable and variable not in variables(self._frame):
            is_safe = not self._around.is_at_the_top and self._is_the_only_way(owner)
            return f"{fix}  # where {variable} is made" if is_safe else None
        if not self._around.has_room_before():
            return None
        is_only_read = is_read and owner == variable and not may_write(self._node, self._frame)
        is_shared_by_cells = self._around.is_at_the_top and ipython()
        is_as_if_wrapped = (
            is_only_read and not is_shared_by_cells and self._around.is_used_only_here(variable)
        )
        return fix if is_as_if_wrapped or self._is_the_only_way(owner) else None

    def _is_the_only_way(self, owner: str) -> bool:
        if owner not in self._held_once:
            written = ast.parse(owner, mode="eval").body
            inside = (root.tensor for root in self._roots if root.owner == owner)
            things = Only(itertools.chain([value_of(written, self._frame)], inside))
            self._held_once[owner] = self._aliases.are_held_once(things)
        return self._held_once[owner]

    def _for_a_model(self, root: Suspect) -> str | None:
        outer = in_callers(root, self._callers)
        is_named_outside = outer is not None and outer[0].kind == root.kind
        model = (outer[0].owner if outer and is_named_outside else root.owner) or "model"
        entry = outer[1] if outer and is_named_outside else self._entry
        node = failing_node(entry)
        if node and Surroundings(tree_of(entry), node).is_a_loops(_variable_in(model)):
            return None
        if not self.can_move_in_place(root) or self._around.sets_again(root.name):
            return None
        if root.kind == "attribute":
            return (
                f"Module.to leaves plain attributes behind. Call to_device({model}, "
                f"{self._device}), or make `{root.name}` a buffer with register_buffer."
            )
        return f"move the model with to_device({model}, {self._device})."

    def can_move_in_place(self, root: Suspect) -> bool:
        """Of a model's tensor. A move leaves its views behind, and replaces all but a parameter."""
        if root.tensor is None or root.kind not in _OF_A_MODEL:
            return True
        if issubclass(type(root.tensor), Parameter):
            # On a device, an RNN's weights are views of one buffer.
            return not (root.tensor.is_cpu and shares_its_bytes(root.tensor))
        if root.owner not in self._buffers_held_once:
            others = (
                each
                for each in self._roots
                if each.owner == root.owner and each.device == root.device
            )
            things = Only(
                each.tensor
                for each in others
                if each.tensor is not None and not issubclass(type(each.tensor), Parameter)
            )
            self._buffers_held_once[root.owner] = self._aliases.are_held_once(things)
        return self._buffers_held_once[root.owner]

    def in_words(self, root: Suspect) -> str:
        name, entry = root.owner or root.name, self._entry
        if root.tensor is not None and (outer := in_callers(root, self._callers)):
            name, entry = outer[0].owner or outer[0].name, outer[1]
        node = failing_node(entry)
        line = node and Surroundings(tree_of(entry), node).line_that_sets(_variable_in(name))
        place = f" ({place_of(entry.tb_frame, line)})" if line else ""
        return (
            f"put `{name}` on {self._home} where it is first made{place}. A move made here might "
            "lose what is written to it."
        )
