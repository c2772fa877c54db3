"""What `dtype=` leaves alone, and the warning for what it rounds where `Module.to` would not."""

from __future__ import annotations

from collections import UserDict, UserList
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module

from placement._errors import warn_once
from placement._move.transfer.copier import Copier
from placement._torch import is_out_of_memory
from placement._walk.access import ATTRIBUTE, ITEM, field_names
from placement._walk.graph import Graph, Link, registered_in
from placement._walk.leaf import Role
from placement._walk.paths import Paths

_PATHS_NAMED = 3
_NO_NAME = object()


def exempt(walk: Graph, copier: Copier, names: Collection[Any]) -> None:
    """Tell `copier` what never to cast: counts, a loss scale, and whatever is under `names`."""
    if copier.dtype is None:
        return
    never = copier.never_cast
    named = [k for k, x in walk.objects.items() if k in never or issubclass(type(x), GradScaler)]
    holders: set[int] = set()
    for key, links in walk.links.items() if names else ():
        if matching := [link for link in links if link[0] is not None and _name(link) in names]:
            named.append(key)
            holders.update(id(link[0]) for link in matching)
    if named:
        around = walk.above(holders)  # a part may point back at the whole
        never |= walk.below(named, lambda part: id(part) not in around)
    for module in walk.modules if names or named else ():
        never.update(id(t) for n, t in registered_in(module) if n in names or id(module) in never)
    for key, leaf in (walk.leaves | walk.gradients()).items():
        follows_a_kept_tensor = isinstance(leaf.holder, Tensor) and id(leaf.holder) in never
        if leaf.role in (Role.COUNTER, Role.HOST_COUNTER) or follows_a_kept_tensor:
            never.add(key)


def _name(link: Link) -> object:
    holder, how, key = link
    if how == ITEM and not issubclass(type(holder), dict) and type(key) is int:
        return next(iter(field_names(holder)[key : key + 1]), _NO_NAME)
    is_wrapper = issubclass(type(holder), (UserDict, UserList))  # its items live in `data`
    return _NO_NAME if is_wrapper and (how, key) == (ATTRIBUTE, "data") else key


def warn_if_rounded(
    attributes: Iterable[Tensor], walk: Graph, copier: Copier, paths: Paths
) -> None:
    """`attributes` are modules' plain attributes that are about to be cast."""
    dtype = copier.dtype
    rounded = [t for t in attributes if dtype and not _is_derived(t, walk) and _changes(t, dtype)]
    if not rounded:
        return
    named = [paths.of(tensor) for tensor in rounded[:_PATHS_NAMED]]
    more = f" and {len(rounded) - len(named)} more" if len(rounded) > len(named) else ""
    warn_once(
        ("rounded", named[0], type(walk.owner_of(rounded[0])).__qualname__),
        f"dtype={dtype} changes the values of {', '.join(named)}{more}. Plain .to would leave "
        "such an attribute as it is. Name it in keep_dtype= to move it without the cast, or "
        "register it as a buffer if the cast is meant.",
    )


def _is_derived(tensor: Tensor, walk: Graph) -> bool:
    """weight_norm, spectral_norm and pruning compute such an attribute anew at each call."""
    holder, _, name = walk.links[id(tensor)][0]
    return isinstance(holder, Module) and any(
        f"{name}_{suffix}" in holder._parameters for suffix in ("orig", "v")
    )


def _changes(tensor: Tensor, dtype: torch.dtype) -> bool:
    if tensor.is_meta:
        return False
    try:
        old = tensor.detach().cpu()  # the device may have no room for this
        old = old.coalesce().values() if old.is_sparse else old
        return not ((old.to(dtype).to(old.dtype) == old) | old.isnan()).all().item()
    except RuntimeError as error:  # a layout or dtype that torch cannot compare
        if is_out_of_memory(error):
            raise
        return dtype.itemsize <= tensor.dtype.itemsize
