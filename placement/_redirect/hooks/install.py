"""Installs the real hooks in place of the placeholders that served until torch was imported."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from placement._core.imports import after_import
from placement._core.mode_calls import remember_originals
from placement._redirect import devices, steps, tracing
from placement._redirect.cuda import (
    checkpoints,
    classes,
    graphs,
    groups,
    kernels,
    loaders,
    namespace,
    parallel,
)
from placement._redirect.hooks import attributes, calls, comparisons, texts, warning_locations
from placement._redirect.host.cpu import hardware_for
from placement._redirect.rewrite import names
from placement._redirect.target import target
from placement._select.required import required_backend


def start(device_type: str, on_use: Callable[[], None]) -> None:
    """Patch torch and `warnings`, and put the hooks that rewritten code calls in the builtins.

    `device_type` is that of the real device, and "cpu" starts the GPU emulation. `on_use` is called
    when the program first uses the device.
    """
    remember_originals()
    target.on_use = [on_use, steps.start_if_needed, groups.extend_gloo_if_needed]
    if not target.is_found:  # an emulated GPU must track tensors from the very first
        target.hardware = hardware_for(required_backend() or device_type)
    classes.pickle_by_torchs_names()
    devices.keep_indices_in_copies()
    parallel.patch_data_parallel()
    warning_locations.start()
    _patch_torch()
    names.publish(
        callee=calls.callee,
        prepare_call=calls.prepare_call,
        receiver=calls.receiver,
        decorator=calls.decorator,
        read_attribute=attributes.read_attribute,
        read_device_field=attributes.read_device_field,
        compare=comparisons.compare,
        match_subject=comparisons.match_subject,
        comparable=comparisons.comparable,
        as_cuda_device=devices.as_cuda_device,
        converter=texts.converter,
        named=texts.named,
        context_device=devices.context_device,
        import_stand_in=namespace.import_stand_in,
        import_all=namespace.import_all,
        device_class=devices.DeviceClass,
    )
    after_import("torch._dynamo.eval_frame", tracing.prepare_dynamo)


@cache
def _patch_torch() -> None:
    """Patch torch's checkpoints, graph capture, DDP, kernel registration and loaders, once."""
    for part in (checkpoints, graphs, groups, kernels, loaders):
        part.start()
