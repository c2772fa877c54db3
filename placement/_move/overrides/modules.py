"""Moves the registered tensors of modules in place, through their own methods and torch's."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.nn import Module

from placement._move.overrides import calls
from placement._move.overrides.converter import Converter, Rerouted
from placement._move.overrides.destinations import Home, Homes
from placement._move.rollback.undo import Undo
from placement._move.rules import refusals
from placement._torch import has_own_to
from placement._walk.access import MANAGED
from placement._walk.graph import descendants, registered_in
from placement._walk.leaf import Leaf
from placement._walk.type_info import TYPES
from placement._walk.walk import Reach, Walk


class Modules:
    """The modules of one walk. Making this refuses what cannot move, and saves the rest."""

    def __init__(self, walk: Walk, converter: Converter) -> None:
        self._walk, self._converter = walk, converter
        self._copier, self._paths = converter.copier, converter.paths
        self._done: set[int] = set()
        self._saved_for_a_try = set(map(id, walk.modules))
        self.left_to_cast: list[Module] = []  # their `to` has no way to take a dtype

        changes = self._copier.changes
        changing = [f for f in walk.leaves.values() if changes(f.tensor) and f.is_registered]
        classes: set[Any] = set(map(type, walk.modules))
        special = {c for c in classes if TYPES[c].own_to or c._apply is not Module._apply}
        with_methods = [
            m for m in walk.modules if type(m) in special or "to" in vars(m) or "_apply" in vars(m)
        ]
        moves = self._copier.device is not None
        self._has_work = bool(changing or (moves and (with_methods or walk.self_movers)))
        self.has_own_methods = self._has_work and bool(with_methods)
        if not self._has_work:
            return

        watched = descendants(with_methods, set())
        passed_over = self._keep_what_the_walk_passed_over()
        self._refuse(
            [f for f in changing if id(f.tensor) not in converter.kept], set(map(id, watched))
        )
        converter.known |= walk.gradients() | walk.leaves
        converter.undo.save_modules([*walk.modules, *passed_over])
        if with_methods or any(has_own_to(leaf.tensor) for leaf in changing):
            converter.undo.save_exposed(Walk(*walk.modules, reach=Reach.EXPOSED))
        watched = [module for module in watched if id(module) in walk.links]
        self.homes = Homes(watched, walk, self._copier, converter.kept)

    def _keep_what_the_walk_passed_over(self) -> list[Module]:
        """`_apply` comes to skipped tensors all the same. Returns the skipped children."""
        walk = self._walk
        children = (child for module in walk.modules for child in module._modules.values())
        skipped = descendants((c for c in children if c is not None), set(map(id, walk.modules)))
        for module in (*walk.modules, *skipped):
            for _, tensor in registered_in(module):
                leaf = walk.leaves.get(id(tensor))
                if leaf is None or not leaf.is_registered:
                    self._converter.kept.add(id(tensor))
                    if tensor.is_leaf and tensor.grad is not None:
                        self._converter.kept.add(id(tensor.grad))
        return skipped

    def _refuse(self, changing: list[Leaf], watched: set[int]) -> None:
        leaving = [leaf for leaf in changing if self._copier.takes_elsewhere(leaf.tensor)]
        refusals.refuse_if_spread(self._walk, leaving, self._paths)
        for leaf in leaving:
            if id(leaf.holder) not in watched:  # an own method may keep it back, or fill it
                refusals.refuse_if_on_meta(leaf, self._copier, self._paths)

    def move(self) -> None:
        if not self._has_work:
            return
        walk, converter = self._walk, self._converter
        children = {id(child) for module in walk.modules for child in module._modules.values()}
        self._children = children - set(map(id, walk.roots))
        outermost = [id(m) for m in walk.modules if walk.owner_of(m) is None]
        registered = walk.below(outermost, by=(MANAGED,)) if walk.unregistered else walk.links
        passed = [module for module in walk.modules if id(module) in registered]
        for module in passed:
            if self._is_in_charge(module) and id(module) not in self._done:
                self._call_to(module)
                self._done.update(map(id, module.modules()))
        for module in passed:
            self._apply(module)
        self._move_unregistered([module for module in walk.modules if id(module) not in registered])
        for saved in converter.undo.modules.values() if walk.skip_keys else ():
            for name in saved.buffers.keys() & walk.skip_keys:  # it may have another name too
                saved.module._buffers[name] = saved.buffers[name]
        converter.hand_back()

    def _move_unregistered(self, modules: list[Module]) -> None:
        """They are plain attributes, so they stay with an owner that is kept back."""
        walk, converter, copier = self._walk, self._converter, self._copier
        converter.kept |= converter.settled
        tensors = (tensor for module in modules for _, tensor in registered_in(module))
        still = [id(t) for t in tensors if id(t) not in converter.kept and copier.differs(t)]
        unmoved = walk.above(still, lambda holder: issubclass(type(holder), Module))
        staying: set[int] = set()
        moved = []
        for module in modules:
            if id(module) in walk.unregistered and id(module) not in self._done:
                owner = walk.owner_of(module)
                if owner and (id(owner) in staying or self.homes.of(owner) != self.homes.target):
                    self._done.update(map(id, descendants([module], staying)))
                    continue
                moved += [module] if id(module) in unmoved else []
                if self._is_in_charge(module) and self._try_its_to(module):
                    self._done.update(map(id, module.modules()))
            self._apply(module)
        if moved:
            refusals.warn_of_unregistered(moved, self._paths)

    def _is_in_charge(self, module: Module) -> bool:
        # A child's `to` is not: torch never calls it, so it may move nothing.
        return self._has_to(module) and id(module) not in self._children

    def _has_to(self, module: Module) -> bool:
        is_callable = calls.own_to_of(module) and id(module) not in calls.running.ids
        return bool(is_callable and self._copier.device)

    def _apply(self, module: Module) -> None:
        if id(module) in self._done:
            return
        if type(module)._apply is Module._apply and "_apply" not in vars(module):
            module._apply(self._converter, recurse=False)
        else:
            self._apply_to_all_of(module)
            self._done.update(map(id, module.modules()))

    def _apply_to_all_of(self, module: Module) -> None:
        mode = Rerouted(self._converter, told=True)
        calls.call(partial(module._apply, self._converter), module, self._copier, mode)

    def _call_to(self, module: Module) -> None:
        own_to, dtype = calls.own_to_of(module), self._copier.dtype
        told = bool(own_to and own_to.takes_dtype)
        mode = Rerouted(self._converter, told=told)
        result = calls.call_to(module, self._copier, mode, dtype=dtype if told else None)
        if isinstance(result, Module) and result is not module:  # it moved a copy instead
            del result
            self._apply_to_all_of(module)
        if dtype and not told:
            self.left_to_cast.append(module)

    def _try_its_to(self, module: Module) -> bool:
        """For a `to` that torch never calls. If it fails, whatever it did is undone."""
        undo = Undo()
        undo.save_modules(module.modules())
        parts = (part for each in module.modules() for part in vars(each).values())
        exposed = Walk(*parts, leave=self._saved_for_a_try, reach=Reach.EXPOSED)
        self._saved_for_a_try.update(exposed.objects)  # what children share is walked once
        undo.save_exposed(exposed)
        try:
            self._call_to(module)
        except Exception as error:
            calls.excuse(error, module, self._copier, self._paths)
        else:
            return True
        undo.restore()
        return False

    def tell_children(self) -> dict[Home, list[Module]]:
        """Call the `to` of children that have moved. Returns those that it took elsewhere."""
        if not self.has_own_methods:
            return {}
        walk, copier = self._walk, self._copier
        with_to = list(filter(self._has_to, walk.modules))
        children = (c for module in with_to for c in module._modules.values() if c is not None)
        inner = set(map(id, descendants(children, set())))  # left to the `to` around them
        told = [m for m in with_to if id(m) in self._children and id(m) not in inner]
        told = [module for module in told if self.homes.of(module).device is not None]
        watched = [module for module in descendants(told, set()) if id(module) in walk.links]
        homes = Homes(watched, walk, copier, self._converter.kept)
        for module in told:
            self._try_its_to(module)
        if told:
            self._converter.hand_back()
        return homes.apart()
