"""`to_device` against plain `.to`, on every module that torch's own tests know."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

from placement import to_device
from tests.move.differential import differences, outputs, seeded

pytest.importorskip("expecttest")
with torch.backends.__allow_nonbracketed_mutation():  # or importing it would freeze torch's flags
    from torch.testing._internal.common_modules import module_db

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def forward(module, call, device, dtype):
    def moved(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    args, kwargs = tree_map_only(torch.Tensor, moved, (call.args, call.kwargs))
    try:
        return outputs(seeded(module, *args, **kwargs))
    except RuntimeError as error:  # no kernel for this dtype, which is then so for both
        return str(error)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_a_module_ends_as_with_plain_to(info, dtype, device, request):
    if info.is_lazy and "replaces" in request.node.name:
        pytest.skip("plain .to breaks a lazy module on such a device")
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
    )
    for sample in (samples[0], samples[-1]):
        made = sample.constructor_input
        ours, plain = (
            seeded(info.module_cls, *copy.deepcopy(made.args), **copy.deepcopy(made.kwargs))
            for _ in range(2)
        )
        assert to_device(ours, device, dtype=dtype) is ours
        plain.to(device, dtype)
        assert differences(ours, plain) == []
        call = sample.forward_input
        assert forward(ours, call, device, dtype) == forward(plain, call, device, dtype)
        assert differences(to_device(ours, "cpu"), plain.to("cpu")) == []
