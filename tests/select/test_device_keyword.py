"""`device=` means `device_id=`, wherever that is taken."""

import pytest
import torch

from placement import (
    device_manager,
    get_device,
    place,
    prefetch,
    set_device,
    to_device,
)
from tests.support import numbers, start_simulator

TAKING_AN_ID = {
    "get_device": get_device,
    "set_device": set_device,
    "to_device": lambda *a, **k: to_device(numbers(), *a, **k).device,
    "place": lambda *a, **k: place(*a, **k)(numbers)().device,
    "prefetch": lambda *a, **k: next(iter(prefetch([numbers()], *a, **k))).device,
    "get_device_str": device_manager.get_device_str,
    "to_torch_device": device_manager.to_torch_device,
    "move": lambda *a, **k: device_manager.move_tensor_to_device(numbers(), *a, **k).device,
    "info": device_manager.info,
    "memory": lambda *a, **k: device_manager.memory(*a, **k)[1],
    "peak_memory": lambda *a, **k: device_manager.peak_memory(*a, **k) is None,
    "synchronize": device_manager.synchronize,
    "autocast": lambda *a, **k: device_manager.autocast(torch.bfloat16, *a, **k).device,
    "grad_scaler": lambda *a, **k: device_manager.grad_scaler(*a, **k).is_enabled(),
}


@pytest.mark.parametrize("call", TAKING_AN_ID.values(), ids=TAKING_AN_ID)
def test_device_is_another_spelling(call):
    start_simulator(amp_dtype=torch.float16)
    set_device(1)
    for given in (None, "cpu", 0):
        assert call(device=given) == call(device_id=given)
    with pytest.raises(TypeError, match="given twice"):
        call(0, device=1)
