"""Modules that are held by something other than a module or a container.

A plain object may merely refer to its module, so that module stays. But an object that also says
which `device` it is on, such as an agent or a pipeline, must end up whole: all moved, or all left.
"""

from __future__ import annotations

import inspect
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

from torch.nn import Module

from placement._core.render import printable
from placement._core.torch_facts import DeviceClass, torch_knows
from placement._errors import PlacementError, warn_once
from placement._move.goal import Goal
from placement._move.request import Request
from placement._walk import access
from placement._walk.graph import Graph, Note
from placement._walk.identity import NOTHING, IdentityDict, IdentitySet, Things
from placement._walk.leaf import Role, is_trainable
from placement._walk.paths import Paths
from placement._walk.type_info import MODULE, OBJECT, RECORD, TYPES
from placement._walk.walk import walk

_DEVICE_FIELDS = ("device", "_device")


def with_owners_decided(graph: Graph, request: Request, paths: Paths) -> Request:
    """The request, with the objects that move `whole`, and all that is `left` with the others."""
    is_only_modules = len(graph.objects) == len(graph.modules)
    if is_only_modules or not (graph.modules or graph.referenced or request.options.skip_keys):
        return request
    goal, staying = request.goal, NOTHING
    if graph.referenced:  # a wrapper of a module that was passed has nothing of its own to move
        weights = IdentitySet(leaf.tensor for leaf in graph.leaves.values() if leaf.is_registered)
        staying = _with_a_change(walk(*graph.referenced), goal, weights)
    owners = _owners(graph) if goal.device else IdentityDict()
    moving = _with_a_change(graph, goal) if owners else NOTHING
    whole, left = IdentitySet[Any](), IdentitySet[Any]()
    for owner, parts in owners.items():
        stay, go = (
            [*staying & parts],
            [*moving & [part for part in parts if part in graph.in_place]],
        )
        if stay and go:
            raise _split(owner, go[0], stay[0], paths)
        if stay:
            left.add(owner)
        elif go or (_outdated_notes(owner, goal) and not has_a_skipped_model(owner, request)):
            whole.add(owner)
    _refuse_if_skipping_splits(graph, request, whole | left, paths)
    for module in staying & graph.referenced:
        _warn_of_referenced(
            module, any(module in IdentitySet(owners[each]) for each in left), paths
        )
        break
    if left:
        roots = (root for root in graph.roots if root not in left)
        left = IdentitySet(graph.objects.values()) - graph.below(roots, lambda x: x not in left)
    return request._replace(whole=whole, left=left) if whole or left else request


def trained_in(graph: Graph, whole: Things) -> Things:
    """Leaves such as an agent's temperature, which keep their identity as a module's do."""
    return IdentitySet(filter(is_trainable, graph.below(whole, _is_no_module) & graph.data()))


def device_notes(graph: Graph, request: Request) -> list[Note]:
    """For each object that moves whole, and its helpers, such as a replay buffer."""
    if not request.whole:
        return []
    inside = graph.below(filter(request.may_change, request.whole), _is_no_module)
    holders = (thing for thing in inside if TYPES[type(thing)].kind in (RECORD, OBJECT))
    return [note for holder in holders for note in _outdated_notes(holder, request.goal)]


def has_a_skipped_model(holder: object, request: Request) -> bool:
    """Then its `device` is still that of the model."""
    fields = access.fields(holder) if request.options.skip_keys else {}
    skipped = [value for name, value in fields.items() if name in request.options.skip_keys]
    weights = (leaf for leaf in walk(*skipped).leaves.values() if leaf.is_registered)
    return bool(skipped) and any(request.goal.moves(leaf.tensor) for leaf in weights)


def _owners(graph: Graph) -> IdentityDict[Any, list[Any]]:
    """Each object with a `device` and weights, and the modules and optimizers that it holds."""
    owners: IdentityDict[Any, list[Any]] = IdentityDict()
    for part in (*graph.modules, *graph.optimizers, *graph.referenced):
        links = graph.links[id(part)]
        if len(links) > 1 or links[0][1] != access.MANAGED:  # not just a root or a child
            records = graph.above([part], lambda holder: TYPES[type(holder)].kind == RECORD)
            for holder in IdentitySet(link[0] for each in records for link in graph.links_to(each)):
                if _says_its_device(holder):
                    owners.setdefault(holder, []).append(part)
    return IdentityDict(pair for pair in owners.items() if any(map(_has_weights, pair[1])))


def _has_weights(part: object) -> bool:
    return isinstance(part, Module) and any(m._parameters or m._buffers for m in part.modules())


def _is_no_module(thing: object) -> bool:
    return TYPES[type(thing)].kind != MODULE


def _with_a_change(graph: Graph, goal: Goal, moving_anyway: Things = NOTHING) -> Things:
    leaves = (
        leaf
        for leaf in graph.leaves.values()
        if not (leaf.is_at_home or leaf.tensor in moving_anyway)
    )
    return graph.above(leaf.tensor for leaf in leaves if goal.differs(leaf.tensor))


def _says_its_device(thing: object) -> bool:
    if TYPES[type(thing)].kind not in (RECORD, OBJECT) or type(thing) in (dict, list, tuple):
        return False
    value = inspect.getattr_static(thing, "device", None)
    if type(value) is MemberDescriptorType:
        value = access.fields(thing).get("device")
    is_index = type(value) is int
    return _is_a_device(value) or is_index or isinstance(value, (property, cached_property))


def _is_a_device(value: object) -> bool:
    return type(value) is DeviceClass or (type(value) is str and torch_knows(value))


def _outdated_notes(holder: object, goal: Goal) -> list[Note]:
    fields, new, notes = access.fields(holder), goal.device, []
    assert new
    spellings = [str(new)] if new.index else [str(new), new.type]
    for name in _DEVICE_FIELDS:
        if _is_a_device(value := fields.get(name)) and str(value) not in spellings:
            notes.append(Note(holder, name, str(new) if type(value) is str else new))
    return notes


def _refuse_if_skipping_splits(
    graph: Graph, request: Request, decided: Things, paths: Paths
) -> None:
    """Skipping its model leaves a result's outputs free to move, but not an agent's own weights."""
    leaves = graph.leaves.values() if request.options.skip_keys else ()
    for tensor in (leaf.tensor for leaf in leaves if leaf.role is Role.DATA):
        for holder, _, _ in graph.links_to(tensor) if is_trainable(tensor) else ():
            is_split = _says_its_device(holder) and has_a_skipped_model(holder, request)
            if is_split and holder not in decided and request.goal.moves(tensor):
                raise PlacementError(
                    f"{paths.of(holder)} has one `device`, but {paths.of(tensor)} would move while "
                    "skip_keys= keeps its model back. Nothing was moved. Name that tensor in "
                    "skip_keys= too, or pass the model instead of skipping it."
                )


def _split(owner: object, going: object, staying: object, paths: Paths) -> PlacementError:
    return PlacementError(
        f"{paths.of(owner)} has one `device`, but {paths.of(going)} would move while "
        f"{paths.of(staying)} stays, since it was not passed. Nothing was moved. Pass all of its "
        "modules and optimizers beside it, or name those that are to stay in skip_keys=."
    )


def _warn_of_referenced(module: object, with_its_holder: bool, paths: Paths) -> None:
    path, kind = paths.of(module), printable(type(module).__name__)
    remedy = "Pass it to to_device itself, or name it in skip_keys=."
    if with_its_holder:
        remedy = (
            "That object has a `device`, so all of it stays. To move it whole, pass its modules "
            "and optimizers beside it: to_device((agent, agent.model, agent.optimizer))."
        )
    warn_once(
        (path, kind),
        f"{path} (a {kind}) stays where it is, because the object that holds it may merely refer "
        f"to it. {remedy}",
    )
