"""What must hold on every backend: over fakes, on the simulator, on XLA and on real hardware."""

import pickle

import pytest
import torch
from torch import nn

from placement import (
    DeviceUnavailableError,
    GPUVendor,
    device_manager,
    device_of,
    get_device,
    prefetch,
    set_device,
    to_device,
)
from placement.kernels import KernelBackend


def check_answers():
    """All that a backend can answer without holding a tensor."""
    manager = device_manager
    count = len(manager.available_devices)
    assert count and manager.get_all_devices() == list(range(count))
    assert manager.is_available(count - 1) and not manager.is_available(count)
    with pytest.raises(DeviceUnavailableError):
        get_device(count)

    for index in range(count):
        device, info = get_device(index), manager.info(index)
        assert device.index == index
        assert get_device(f"{manager.backend}:{index}") == get_device(str(device)) == device
        assert (info.device, info.index, info.backend) == (device, index, manager.backend)
        assert info.name and isinstance(info.vendor, GPUVendor)
        assert info.kernel_backends[-1] is KernelBackend.torch
        assert info.supports(torch.float32) and info.supports(info.amp_dtype or torch.int64)
        assert {info, pickle.loads(pickle.dumps(info))} == {info}
        assert info.dlpack_device is None or get_device(info.dlpack_device) == device
        memory = manager.memory(index)
        assert memory is None or 0 <= memory[0] <= memory[1]
        peak = manager.peak_memory(index)
        assert peak is None or peak >= 0
        assert manager.grad_scaler(index).is_enabled() == (info.amp_dtype is torch.float16)
        with manager.autocast(device_id=index):
            is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
                device.type
            )
            assert (torch.get_autocast_dtype(device.type) if is_on else None) == info.amp_dtype
        manager.synchronize(index)

    assert get_device("auto").index in range(count)
    assert get_device(count - 1).type in manager._repr_html_()
    manager.empty_cache()
    manager.mark_step()
    manager.manual_seed(1)
    state, drawn = manager.rng_state(), torch.rand(2)
    manager.set_rng_state(state)
    assert torch.rand(2).equal(drawn)
    manager.compile_options["spoilt"] = True
    assert "spoilt" not in manager.compile_options
    assert set_device(count - 1) == get_device() == get_device(count - 1)
    set_device(0)


def check_moves():
    device = get_device(0)
    dtypes = (torch.float32, torch.int64, torch.bool)
    batch = [(torch.randn(1 + n % 7, 3) * 9).to(dtypes[n % 3]).t() for n in range(60)]
    for non_blocking in (False, True):
        there = to_device(batch, 0, non_blocking=non_blocking)
        assert device_of(there) == device
        assert all(map(torch.equal, to_device(there, "cpu", non_blocking=non_blocking), batch))

    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    start = weight.detach().clone()
    to_device(model, 0)
    for tokens in prefetch([torch.arange(5)] * 4, 0):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens.flip(0)).backward()
        optimizer.step()
    assert model[0].weight is model[1].weight is weight
    assert device_of((model, optimizer)) == device
    assert not torch.equal(weight.detach().cpu(), start)

    device_manager.mark_step()
    state, masks = to_device(device_manager.rng_state(), 0), []
    for _ in range(2):
        device_manager.set_rng_state(state)
        masks.append(nn.functional.dropout(torch.ones(256, device=device)).tolist())
    assert masks[0] == masks[1]

    sent = [torch.full((2**18,), float(n)) for n in range(12)]
    loader = torch.utils.data.DataLoader(sent, None, num_workers=1, prefetch_factor=4)
    sums = [arrived.sum() for arrived in prefetch(loader, 0)]
    assert [total.item() for total in sums] == [n * 2.0**18 for n in range(12)]
