"""safetensors opens its files in Rust, with a list of its own of the devices that exist."""

from __future__ import annotations

from typing import Any

import torch

from placement._redirect.cuda import moves
from placement._redirect.devices import DeviceClass, is_the_targets, real

__tracebackhide__ = True


def safe_open(
    kind: Any, filename: Any, framework: str, device: Any = "cpu", *more: Any, **options: Any
) -> Any:
    place = real(device) if framework in ("pt", "torch", "pytorch") else None
    if isinstance(place, DeviceClass) and is_the_targets(place):
        return _Moving(kind(filename, framework, "cpu", *more, **options), place)
    return kind(filename, framework, device, *more, **options)


class _Moving:
    """An open file or a slice of one, whose tensors arrive on the device."""

    def __init__(self, inner: Any, device: torch.device) -> None:
        self._inner, self._device = inner, device

    def _moved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._moved(each) for name, each in value.items()}
        if hasattr(value, "get_shape"):
            return _Moving(value, self._device)
        return moves.to(value, value.to, self._device) if torch.is_tensor(value) else value

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._inner, name)
        return lambda *arguments, **options: self._moved(method(*arguments, **options))

    def __getitem__(self, index: Any) -> Any:
        return self._moved(self._inner[index])

    def __enter__(self) -> _Moving:
        self._inner.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._inner.__exit__(*error)
