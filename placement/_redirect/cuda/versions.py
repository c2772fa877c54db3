"""Makes up versions of NVIDIA's software, which programs log and compare.

Only the program's own files get them. A library would go on to load NVIDIA's binaries.
"""

from __future__ import annotations

import sys
from types import CodeType
from typing import Any

from torch.compiler import is_dynamo_compiling

from placement._core.origin import Owner, origin_of
from placement._redirect.report import notes
from placement._stand_ins.provide import provided

__tracebackhide__ = True

_CUDA, _CUDNN, _NCCL = "12.8", 91002, (2, 27, 3)  # those of torch 2.8's usual build


def is_asked_by_the_program() -> bool:
    """Return True if the nearest frame that is not ours is the user's, and not a library's."""
    return not is_dynamo_compiling() and origin_of(_calling_code().co_filename).owner is Owner.USER


def _calling_code() -> CodeType:
    """Return the code object of the nearest caller outside this package."""
    frame = sys._getframe()
    while frame.f_back and origin_of(frame.f_code.co_filename).owner is Owner.PLACEMENT:
        frame = frame.f_back
    return frame.f_code


def _is_asked_about_a_stand_in() -> bool:
    """Return True if the calling function is named after a package that we provide.

    transformers 4 takes `flash_attn` for absent unless there is a version of CUDA.
    """
    return not is_dynamo_compiling() and any(
        name in _calling_code().co_name for name in provided.names
    )


def cuda_version(real: str | None) -> str | None:
    """Return `real`, or else a made-up `torch.version.cuda` if the user's own code is asking.

    A library gets one only in a function that is named after a package that we provide.
    """
    is_wanted = is_asked_by_the_program() or _is_asked_about_a_stand_in()
    return real or (_note_made_up_version("CUDA", _CUDA) if is_wanted else None)


def cudnn_version(function: Any) -> Any:
    """Return a made-up cuDNN version to the user's own code, and the real answer to a library."""
    return _note_made_up_version("cuDNN", _CUDNN) if is_asked_by_the_program() else function()


def is_there(function: Any) -> Any:
    """Tell the user's own code that torch has CUDA and cuDNN, and a library the real answer."""
    return is_asked_by_the_program() or function()


def compiled_version() -> Any:
    """Return the made-up version of CUDA as a number, such as 12080."""
    major, minor = map(int, _note_made_up_version("CUDA", _CUDA).split("."))
    return major * 1000 + minor * 10


def nccl_version() -> Any:
    """Return a made-up NCCL version."""
    return _note_made_up_version("NCCL", _NCCL)


def _note_made_up_version(name: str, version: Any) -> Any:
    """Note for the report that this version is made up, and return it."""
    notes.change(f"the version of {name} is made up: {version}")
    return version
