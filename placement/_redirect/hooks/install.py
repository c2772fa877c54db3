"""Puts the real hooks in place of those that served until torch was imported."""

from __future__ import annotations

from collections.abc import Callable

from placement._core.imports import after_import
from placement._redirect import devices, steps, tracing
from placement._redirect.cuda import classes, namespace
from placement._redirect.hooks import attributes, calls
from placement._redirect.rewrite import names
from placement._redirect.target import target


def start(on_use: Callable[[], None]) -> None:
    target.on_use = [on_use, steps.start_if_needed]
    classes.pickle_by_torchs_names()
    names.publish(
        call=calls.call,
        method=calls.method,
        decorator=calls.decorator,
        seen=attributes.seen,
        named=attributes.named,
        spelled=devices.spelled,
        entered=devices.entered,
        imported=namespace.imported,
        import_all=namespace.import_all,
        device_class=devices.DeviceClass,
    )
    after_import("torch._dynamo.eval_frame", tracing.never_compile_alone)
