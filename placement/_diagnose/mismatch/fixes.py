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

from placement._diagnose.frames import entries, place_of, variables
from placement._diagnose.mismatch.aliases import Aliases, Only, shares_its_bytes
from placement._diagnose.mismatch.edits import replacements
from placement._diagnose.mismatch.scopes import Surroundings
from placement._diagnose.mismatch.source import failing_node, tree_of, value_of
from placement._diagnose.mismatch.suspects import Suspect, in_callers
from placement._diagnose.mismatch.writes import has_a_write, writes_of
from placement._walk.leaf import is_trainable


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
        for suspect in astray:
            is_read = suspect.operand not in self._written
            at_the_roots = [fixer.at_the_root(root, is_read) for root in suspect.roots()]
            if all(at_the_roots) and not self._has_a_fixed_home:
                found += filter(None, at_the_roots)
            elif is_read:
                to_wrap.append(suspect.operand)
            else:
                found += map(fixer.in_words, suspect.roots())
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

    def at_the_root(self, root: Suspect, is_read: bool) -> str | None:
        """Code that moves it for good, where that is safe."""
        name, device = root.name, self._device
        if root.kind == "new":
            return f"make `{name}` on the right device: pass it device={device}."
        if root.kind == "state":
            return f"the optimizer's state stayed behind. Call to_device({root.owner}, {device})."
        if root.kind in ("weight", "attribute"):
            return self._for_a_model(root)
        # A trained tensor must stay the object that its optimizer knows.
        if root.tensor is None or is_trainable(root.tensor):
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
        if variable in code.co_freevars and owner == variable:
            return None
        if owner == variable and variable not in variables(self._frame):
            is_safe = self._is_the_only_way(owner) and not self._around.is_a_loops(variable)
            return f"{fix}  # where {variable} is made" if is_safe else None
        if not self._around.has_room_before():
            return None
        is_only_read = is_read and owner == variable and not has_a_write(self._node)
        is_as_if_wrapped = is_only_read and self._around.is_used_only_here(variable)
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
        if root.tensor is not None and has_a_write(self._around.tree):
            is_alone = root.kind == "weight" or self._aliases.are_held_once(Only([root.tensor]))
            if not is_alone or (root.tensor.is_cpu and shares_its_bytes(root.tensor)):
                return None
        if root.kind == "attribute":
            return (
                f"Module.to leaves plain attributes behind. Call to_device({model}, "
                f"{self._device}), or make `{root.name}` a buffer with register_buffer."
            )
        return f"move the model with to_device({model}, {self._device})."

    def in_words(self, root: Suspect) -> str:
        name, entry = root.owner or root.name, self._entry
        if root.tensor is not None and (outer := in_callers(root, self._callers)):
            name, entry = outer[0].owner or outer[0].name, outer[1]
        node = failing_node(entry)
        line = node and Surroundings(tree_of(entry), node).line_that_sets(_variable_in(name))
        place = f" ({place_of(entry.tb_frame, line)})" if line else ""
        return (
            f"put `{name}` on {self._home} where it is first made{place}. This line may write to "
            "it, and a copy made here would lose that."
        )
