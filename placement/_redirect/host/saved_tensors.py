"""Keeps sides (host or emulated GPU) in the hooks that pack autograd's saved tensors."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from placement._redirect.host.callbacks import call_program_code
from placement._redirect.host.gradients import is_running_a_host_node
from placement._redirect.host.sides import mark_new_tensors_as_host
from placement._redirect.patches import patch

__tracebackhide__ = True


class _Program:
    """Records whether the program has made a pack hook of its own."""

    has_pack_hooks = False


program = _Program()


def start() -> None:
    """Patch `saved_tensors_hooks`, so that a pack hook's moves copy as they do on CUDA."""
    patch(torch.autograd.graph.saved_tensors_hooks, "__init__", _init_saved_tensors_hooks)


def _init_saved_tensors_hooks(init: Any, hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
    """Set up hooks for saved tensors, with our mode on in `pack_hook`, which an operator calls."""
    # A checkpoint's hook moves nothing, and the compiler inlines a hook that is a graph.
    is_a_checkpoints = getattr(pack_hook, "__module__", None) == "torch.utils.checkpoint"
    if not (is_a_checkpoints or is_dynamo_compiling() or isinstance(pack_hook, torch.nn.Module)):
        pack_hook, program.has_pack_hooks = partial(_pack, pack_hook), True
    init(hooks, pack_hook, unpack_hook)


def _pack(hook: Any, tensor: Any) -> Any:
    """Call the program's pack hook. What a host node saves for a double backward is the host's."""
    is_from_the_engine = sys._getframe(1).f_code.co_name == "_engine_run_backward"
    if is_from_the_engine and is_running_a_host_node():
        mark_new_tensors_as_host(tensor)
    return call_program_code(hook, tensor)
