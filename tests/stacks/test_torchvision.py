"""torchvision keeps some plain attributes on the CPU. Its modules must run as after `.to`."""

import pytest
import torch
from torch import nn

from placement import place, to_device
from tests.move.differential import outputs, seeded
from tests.support import start_simulator

pytestmark = pytest.mark.stack


def ssd():
    from torchvision.models.detection import anchor_utils
    from torchvision.models.detection.ssd import SSD

    backbone = nn.Conv2d(3, 2, 8, stride=8)
    backbone.out_channels = [2]
    model = SSD(backbone, anchor_utils.DefaultBoxGenerator([[2]]), (32, 32), 2)
    target = {"boxes": torch.tensor([[1.0, 1, 20, 20]]), "labels": torch.tensor([1])}
    return model, lambda put: ([put(torch.rand(3, 32, 32))], [put(target)])


def whitening(version):
    def make():
        from torchvision import transforms
        from torchvision.transforms import v2

        kind = {1: transforms, 2: v2}[version].LinearTransformation
        return kind(torch.rand(12, 12), torch.rand(12)), lambda _: [torch.rand(3, 2, 2)]

    return make


def transform(name, *args, with_labels=False, **options):
    def make():
        from torchvision.transforms import v2

        def inputs(put):
            return put([torch.rand(4, 1, 300, 300), torch.arange(4)][: 1 + with_labels])

        return getattr(v2, name)(*args, **options), inputs

    return make


MODULES = {
    "SSD": ssd,
    "LinearTransformation": whitening(1),
    "v2.LinearTransformation": whitening(2),
    "MixUp": transform("MixUp", num_classes=4, with_labels=True),
    "CutMix": transform("CutMix", num_classes=4, with_labels=True),
    "RandomResizedCrop": transform("RandomResizedCrop", 8),
    "RandomErasing": transform("RandomErasing", p=1),
}
MOVES = {
    "to_device": lambda module, device, dtype: to_device(module, device, dtype=dtype),
    "place": lambda module, device, dtype: place(device, dtype=dtype)(lambda: module)(),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("name", MODULES)
def test_it_runs_as_after_plain_to(name, move):
    device = start_simulator()[1]
    dtype = None if name == "SSD" else torch.bfloat16

    def run(move):
        module, inputs = MODULES[name]()
        move(module, device, dtype)
        results = [module(*inputs(lambda x: to_device(x, device))) for _ in range(5)]
        return hash(tuple(outputs([results, torch.rand(1)])))  # or a failure would print them

    assert seeded(run, MOVES[move]) == seeded(run, nn.Module.to)
