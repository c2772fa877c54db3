"""Records which device meshes the program asked for on the host, and which on the device.

With the CPU as the device, torch cannot tell: both say `cpu`.
"""

from __future__ import annotations

from typing import Any

import torch

from placement._redirect.tracing import untraced

__tracebackhide__ = True

_IS_THE_HOSTS = "_placement_is_hosts"
_asked_for: set[bool] = set()  # whether each mesh so far was the host's


def note_a_mesh(mesh: Any, is_the_hosts: bool) -> None:
    """Record whether the program asked for a mesh on the host or on the device."""
    setattr(mesh, _IS_THE_HOSTS, is_the_hosts)
    _asked_for.add(is_the_hosts)


def is_the_hosts(mesh: Any) -> bool:
    """Return True for a mesh that the program asked for on the host, or a slice of one.

    Any other is the device's, like torch's default mesh, unless the program has only the host's.
    """
    root = getattr(mesh, "_root_mesh", None)
    return bool(getattr(mesh if root is None else root, _IS_THE_HOSTS, _asked_for == {True}))


def is_the_hosts_when_traced(mesh: Any) -> bool:
    """Answer `is_the_hosts` under `torch.compile`, which cannot read a mesh's own attributes.

    The graph breaks only if the program has meshes on both the host and the device.
    """
    answer = _answer_for_all()
    return torch.compiler.disable(is_the_hosts)(mesh) if answer is None else answer


@untraced
def _answer_for_all() -> bool | None:
    """Return whether every mesh so far is the host's, or None if only some are."""
    return None if len(_asked_for) > 1 else _asked_for == {True}
