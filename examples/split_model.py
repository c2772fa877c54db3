"""A model too large for one device, spread over two by accelerate's `device_map`.

With fewer than two accelerators, it simulates two that are each too small for the model.
"""

from __future__ import annotations

import torch
from accelerate import dispatch_model
from torch import nn

from placement import device_manager, device_of, get_device, to_device, where
from placement.testing import simulate


def main() -> None:
    if len(device_manager.available_devices) < 2:
        simulate(memory=3 * 2**20)

    torch.manual_seed(0)
    # No @place here: accelerate does the placing. Each layer takes 1 MiB.
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).eval()
    batch = torch.randn(8, 512)
    with torch.no_grad():
        expected = model(batch)
        device_map = {str(layer): get_device(layer // 2) for layer in range(4)}
        model = dispatch_model(model, device_map)
        print(where(model))
        # Feed the first layer. accelerate's hooks carry the activations from there.
        output = model(to_device(batch, device_of(model[0])))

    torch.testing.assert_close(to_device(output, "cpu"), expected, atol=1e-4, rtol=1e-4)
    print("The split model agrees with the whole one.")


if __name__ == "__main__":
    main()
