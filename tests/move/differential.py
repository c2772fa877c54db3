"""Describes an object after a move, so that ours can be held against plain `.to`."""

import torch
from torch.utils._pytree import tree_leaves


def tensors_in(thing, path="", seen=None):
    """Every tensor that can be reached, found by code that shares nothing with our own walk."""
    seen = set() if seen is None else seen
    if isinstance(thing, torch.Tensor):
        yield path, thing
    if id(thing) in seen or isinstance(thing, type) or type(thing) is type(torch):
        return
    seen.add(id(thing))
    parts = list(dict.items(thing)) if isinstance(thing, dict) else []
    parts += enumerate(thing) if isinstance(thing, (list, tuple)) else ()
    parts += vars(thing).items() if type(thing).__dictoffset__ else ()
    for key, part in parts:
        yield from tensors_in(part, f"{path}/{key}", seen)


def facts(tensor):
    is_empty = tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    values = None if is_empty else tensor.detach().cpu().to_dense().tolist()
    return type(tensor), tensor.device, tensor.dtype, tensor.requires_grad, repr(values)


def outputs(result):
    return [facts(leaf) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def state(thing):
    return {path: facts(tensor) for path, tensor in tensors_in(thing)}


def differences(ours, plain):
    """The paths of the tensors that are not the same in both."""
    mine, theirs = state(ours), state(plain)
    return sorted(path for path in mine | theirs if mine.get(path) != theirs.get(path))


def seeded(function, *args, **kwargs):
    torch.manual_seed(0)
    return function(*args, **kwargs)
