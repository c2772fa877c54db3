"""Adds the cause and the fix to torch's errors of mismatched devices and of full ones."""

from __future__ import annotations

import re
import traceback
from contextlib import ContextDecorator, suppress

import torch

from placement._core.render import printable
from placement._core.torch_facts import is_out_of_memory
from placement._diagnose import memory, mismatch
from placement._diagnose.frames import entries, ipython, users_own
from placement._errors import add_to_message

_MISMATCH = re.compile(
    r"(on|at) the same device|not on the expected device|same device type|different devices"
    r"|Input type \(.*\) and (weight|bias) type \(.*\) should be the same"
    r"|(not an|Expected) XLA tensor|Placeholder storage has not been allocated"
    r"|Expected .* to have .* (DeviceType|device)|Device Propagation",
    re.IGNORECASE,
)
_HOLDERS_HEADING = "The largest holders of device memory:"
_HOLDERS_SHOWN = 5


class _Explain(ContextDecorator):
    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        add_explanation(error)


def explain() -> _Explain:
    """Within this context, a device mismatch error names the tensor at fault, and the fix.

    An out-of-memory error names the largest holders of memory.
    It costs nothing until the error occurs, and never runs your code again.
    """
    return _Explain()


def add_explanation(error: BaseException | None) -> None:
    if not isinstance(error, RuntimeError):
        return
    # Whatever goes wrong in here, the user's own error must get through.
    with suppress(Exception), torch._C.DisableTorchFunction():
        said, lines = str(error), []
        if _MISMATCH.search(said) and mismatch.HEADING not in said:
            lines = mismatch.explanation(error)
        elif is_out_of_memory(error) and _HOLDERS_HEADING not in said:
            lines = _largest_holders(error)
        if lines:
            add_to_message(error, "\n".join(["", *map(printable, lines)]))


def _largest_holders(error: BaseException) -> list[str]:
    unwound = [entry.tb_frame for entry in entries(error.__traceback__)]
    callers = [frame for frame, _ in traceback.walk_stack(unwound[0])][:0:-1]
    holders = memory.holders(users_own(callers + unwound), error)[:_HOLDERS_SHOWN]
    remedies = ["Use a smaller batch or model, or `del` what you no longer need."]
    if ipython():
        remedies.append(
            "Then call placement.reclaim(): tracebacks and Out[...] keep tensors alive."
        )
    return [_HOLDERS_HEADING, *memory.describe(holders), *remedies] if holders else []
