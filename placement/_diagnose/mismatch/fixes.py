"""Decides which tensors of a failed line should move, and words a fix only where it can tell."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Collection
from types import TracebackType

import torch

from placement._diagnose.frames import variables
from placement._diagnose.mismatch.suspects import Suspect, in_callers
from placement._walk.leaf import is_trainable


class Verdict:
    def __init__(
        self,
        suspects: list[Suspect],
        mentioned: set[torch.device],
        involved: Collection[int],
        node: ast.AST | None,
    ) -> None:
        self._suspects, self._involved = suspects, involved
        # A moved copy of what is written in place would take the write with it.
        written = (each for each in suspects if each.name == _written_in(node))
        self._written = next((s for s in written if s.roots()[0].kind == "variable"), None)
        self.home = self._written.device if self._written else _home(suspects, mentioned)

    def fixes(self, entry: TracebackType, callers: list[TracebackType]) -> list[str]:
        device, astray = f'"{self.home}"', self._astray()
        if self._written:
            return [_wrapped(each.name, device) for each in astray]
        roots = [root for suspect in astray for root in suspect.roots()]
        if any(root.is_placed for root in roots):  # only its author knows what should move
            return []
        first: dict[str, Suspect] = {}
        for root in roots:  # moving a model or a batch takes all of it along
            is_alone = root.kind in ("left", "new", "temporary")
            first.setdefault(root.name if is_alone else root.owner, root)
        return list(dict.fromkeys(_fix(root, device, entry, callers) for root in first.values()))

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


def _written_in(node: ast.AST | None) -> str | None:
    if isinstance(node, ast.AugAssign):
        return ast.unparse(node.target)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return ast.unparse(node.func.value) if node.func.attr.endswith("_") else None
    return None


def _home(suspects: list[Suspect], mentioned: set[torch.device]) -> torch.device | None:
    """With the weights, unless those are on the CPU and have yet to be moved."""
    weights = {suspect.device for suspect in suspects if suspect.kind == "weight"}
    if len(weights) == 1:
        (device,) = weights
        if device and (device.type != "cpu" or any(each.kind == "state" for each in suspects)):
            return device
    votes = Counter(suspect.device for suspect in suspects if suspect.device)
    return max([*votes, *mentioned], key=lambda d: (d.type != "cpu", votes[d]), default=None)


def _wrapped(name: str, device: str) -> str:
    return f"replace `{name}` with to_device({name}, {device})."


def _fix(suspect: Suspect, device: str, entry: TracebackType, callers: list[TracebackType]) -> str:
    name, owner = suspect.name, suspect.owner
    if suspect.kind == "new":
        return f"make `{name}` on the right device: pass it device={device}."
    # A trained tensor must stay the object that its optimizer knows.
    is_trained = suspect.tensor is not None and is_trainable(suspect.tensor)
    if suspect.kind == "temporary" or (is_trained and suspect.kind in ("variable", "left")):
        return _wrapped(owner if suspect.kind == "variable" else name, device)
    if suspect.kind == "left":
        return (
            f"moving the model leaves `{name}` behind. Write {name} = to_device({name}, {device})."
        )
    if suspect.kind == "state":
        return f"the optimizer's state stayed behind. Call to_device({owner}, {device})."
    if suspect.kind == "variable":
        code, root = entry.tb_frame.f_code, re.split(r"\W", owner)[0]
        is_local = owner != root or (
            root in variables(entry.tb_frame) and root not in code.co_freevars
        )
        fix = f"{owner} = to_device({owner}, {device})"
        return fix if is_local else f"{fix}  # where {root} is made"
    outer = in_callers(suspect, callers)
    model = (outer[0].owner if outer and outer[0].kind == suspect.kind else owner) or "model"
    if suspect.kind == "attribute":
        return (
            f"Module.to leaves plain attributes behind. Call to_device({model}, {device}), or make "
            f"`{name}` a buffer with register_buffer."
        )
    return f"move the model with to_device({model}, {device})."
