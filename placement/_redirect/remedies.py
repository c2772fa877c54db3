"""Names the option that may help with an error in a library. This module imports no torch."""

from __future__ import annotations

import re
import traceback

from placement._core.origin import Owner, origin_of
from placement._errors import add_to_message
from placement._redirect.rewrite import files

_OF_NO_CUDA = re.compile(r"compiled with CUDA|NVIDIA driver|No CUDA GPUs|on a CUDA device|NCCL")


def name_an_option(error: BaseException) -> None:
    """Add the option to the message, if the error was raised in a library."""
    if not isinstance(error, Exception) or isinstance(error, OSError) and error.errno:
        return
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        owner, _, module = origin_of(file)
        package = module.partition(".")[0]
        if owner is Owner.USER and not file.startswith("<"):
            return
        if package and files.is_redirected(file):
            add_to_message(
                error,
                f"{package} was redirected, so it sees CUDA. If this works under plain `python`, "
                f"try `placement run --skip {package}`.",
            )
            return
        is_left_out = files.rewriting.named.get(package.lower()) is False
        if package and not is_left_out and _OF_NO_CUDA.search(str(error)):
            remedy = f"{package} is not redirected. Try `placement run --package {package}`."
            add_to_message(error, remedy)
            return
