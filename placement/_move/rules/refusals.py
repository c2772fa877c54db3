"""What a move refuses, and what it leaves or takes with a warning."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from types import GeneratorType
from typing import Any

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from placement._errors import PlacementError, warn_once
from placement._move.transfer.copier import Copier
from placement._render import printable
from placement._walk.access import MANAGED
from placement._walk.graph import Graph
from placement._walk.leaf import Leaf
from placement._walk.paths import Paths
from placement._walk.type_info import TYPES
from placement._walk.walk import Walk

_SOURCES_OF_BATCHES = (DataLoader, _BaseDataLoaderIter, Dataset, GeneratorType)
_SHARDED_CLASSES = frozenset({"FSDPModule", "FullyShardedDataParallel", "DTensor"})


def refuse_if_spread(walk: Graph, leaving: list[Leaf], paths: Paths) -> None:
    """`leaving` are the modules' tensors that would change device."""
    things: list[Any] = [*walk.modules, *(leaf.tensor for leaf in leaving)]
    classes = set(map(type, things))
    sharded = {c for c in classes if any(base.__name__ in _SHARDED_CLASSES for base in c.__mro__)}
    spread = [*_dispatched(walk), *(thing for thing in things if type(thing) in sharded)]
    would_move = walk.above(id(leaf.tensor) for leaf in leaving) if spread else ()
    for thing in spread:
        if id(thing) in would_move:
            raise PlacementError(
                f"{paths.of(thing)} is spread over devices by accelerate's device_map, FSDP or "
                "DTensor, and moving it would break that. Nothing was moved. Leave it where it is "
                "and move only its inputs, or name it in skip_keys=."
            )


def _dispatched(walk: Graph) -> Iterator[Module]:
    """The models that accelerate runs on several devices, or whose weights it has offloaded."""
    devices: dict[int, set[str]] = {}
    for module in walk.modules:
        attributes = vars(module)
        if len(set((attributes.get("hf_device_map") or {}).values())) > 1:
            inside = walk.below([id(module)], by=(MANAGED,))
            weights = (leaf for leaf in walk.leaves.values() if id(leaf.holder) in inside)
            if len({leaf.tensor.device for leaf in weights}) > 1:
                yield module
        if (outer := attributes.get("_hf_hook")) is None:
            continue
        model = [module, *walk.owners_of(module)][-1]
        for hook in getattr(outer, "hooks", [outer]):
            if (device := getattr(hook, "execution_device", None)) is not None:
                devices.setdefault(id(model), set()).add(str(device))
            if getattr(hook, "offload", False) is True or len(devices.get(id(model), ())) > 1:
                yield model


def refuse_if_on_meta(leaf: Leaf, copier: Copier, paths: Paths) -> None:
    if leaf.tensor.is_meta and leaf.is_registered and copier.takes_elsewhere(leaf.tensor):
        copier.current = None
        raise PlacementError(
            f"{paths.of(leaf.tensor)} is on the meta device, so it has no data to move. "
            "Nothing was moved. Load the weights with load_state_dict(..., assign=True), or "
            "call to_empty(device=...) and initialise them."
        )


def warn_of_referenced(walk: Graph, copier: Copier, paths: Paths) -> None:
    inside = Walk(*walk.referenced)
    staying = (f for f in inside.leaves.values() if not f.is_at_home and copier.differs(f.tensor))
    affected = inside.above(id(leaf.tensor) for leaf in staying)
    for module in walk.referenced:
        if id(module) in affected:
            path, kind = paths.of(module), printable(type(module).__name__)
            warn_once(
                (path, kind),
                f"{path} (a {kind}) stays where it is, because the object that holds it may merely "
                "refer to it. Pass it to to_device itself, or name it in skip_keys=.",
            )
            return


def warn_of_unregistered(modules: Collection[Module], paths: Paths) -> None:
    first = next(iter(modules))
    path, kind = paths.of(first), printable(type(first).__name__)
    others = f", and so do {len(modules) - 1} more" if len(modules) > 1 else ""
    warn_once(
        ("unregistered", path, kind),
        f"{path} (a {kind}) moves with the module that holds it{others}, though Module.to would "
        "leave what is not registered. If it is a part of that module, put it in an nn.ModuleList "
        "or nn.ModuleDict. If it is someone else's, name the attribute in skip_keys=.",
    )


def warn_if_a_source_of_batches(root: object) -> None:
    if issubclass(type(root), _SOURCES_OF_BATCHES) and not TYPES[type(root)].moves_itself(root):
        kind = printable(type(root).__name__)
        warn_once(
            ("loader", kind),
            f"This {kind} comes back unchanged, because its batches don't exist yet. "
            "Iterate over prefetch(loader), or call to_device on each batch.",
        )
