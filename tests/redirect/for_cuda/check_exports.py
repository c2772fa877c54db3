import io

import pytest
import torch
from torch import nn
from truth import KIND

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(KIND == "xla", reason="it has no storages"),
]
KEEPS_ALIASES = torch.__version__ >= "2.9"  # in torch 2.4, an exported `to` always copies
needs_newer_torch = pytest.mark.skipif(torch.__version__ < "2.9", reason="its export lacks this")


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer, self.table = nn.Linear(2, 2).to(device), torch.ones(2, device=device)

    def forward(self, x):
        moved = x.to(x.device), x.to(x.device, torch.half), x.cpu(), x.cuda()
        made = torch.ones(2), torch.ones(2, device=x.device), torch.tensor([1], device=x.device)
        made += torch.tensor([2]), torch.ones(2).type_as(x), torch.ones_like(x, device="cpu")
        chosen = [each * (2 if each.is_cuda else 3) for each in (x, x + 1, self.layer.bias)]
        return *moved, *made, *chosen, x.new_ones(2), self.table * 2


def described(model, x):
    return [
        (each.is_cuda, KEEPS_ALIASES and each.data_ptr() == x.data_ptr(), each.tolist())
        for each in model(x)
    ]


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_exported_model_keeps_the_sides(device, is_strict):
    model, x = Model(device), torch.ones(2).cuda().to(device)
    program = torch.export.export(model, (x,), strict=is_strict)
    forms = {
        "plain": program.module(),
        "loaded": reloaded(program).module(),
        "decomposed": reloaded(program.run_decompositions({})).module(),
        "unflattened": torch.export.unflatten(program),
        "compiled": torch.compile(program.module(), backend="eager", fullgraph=True),
        "exported again": torch.export.export(program.module(), (x,), strict=True).module(),
    }
    found = {name: described(each, x) for name, each in forms.items()}
    assert found == dict.fromkeys(forms, described(model, x))


@needs_newer_torch
@pytest.mark.parametrize(("old", "new"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_an_exported_program_is_moved(old, new):
    from torch.export.passes import move_to_device_pass

    model, x = Model(old), torch.ones(2).cuda()
    program = move_to_device_pass(torch.export.export(model, (x.to(old),)), new)
    assert {each.device.type for each in program.module()(x.to(new))} == {new}
    assert program.state_dict["layer.bias"].data_ptr() != model.layer.bias.data_ptr()


class Branches(nn.Linear):
    def forward(self, x):
        y = (x + torch.ones(2).to(x.device)).clone()
        return torch.cond(y.sum() > 0, self.shift, self.shift, (y,))

    def shift(self, x):
        return self.bias + torch.ones(2, device=x.device)


def test_an_exported_module_is_exported_again():
    model, x = Branches(2, 2).cuda().requires_grad_(False), torch.ones(2).cuda()
    module = torch.export.export(model, (x,)).module()
    again = torch.export.export(module, (x,)).module()
    assert module(x).is_cuda and again(x).tolist() == (model.bias + 1).tolist()


class Regions(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            down, made = x.cpu(), torch.ones(2, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            products = x @ x, down @ down
        with torch.autocast("cpu", torch.bfloat16):
            products += x @ x, down @ down
        return down, made, *products, torch.zeros(2, 2).copy_(x)


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        return function(*arguments, **options or {})


@needs_newer_torch
@pytest.mark.parametrize("is_strict", [False, True])
def test_regions_keep_their_sides_and_dtypes(is_strict):
    def kinds(model):
        return [(each.is_cuda, each.dtype) for each in model(x)]

    x = torch.ones(2, 2).cuda()
    program = torch.export.export(Regions(), (x,), strict=is_strict)
    for each in (reloaded(program), program.run_decompositions()):
        assert kinds(each.module()) == kinds(Regions())
    module = program.module()
    with Passing():
        found = kinds(module)
    assert found == kinds(Regions())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("held_on", ["cpu", "cuda"])
def test_a_plain_attribute_follows_the_input(device, held_on):
    class Adding(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.amount = torch.ones(2, device=held_on)

        def forward(self, x):
            return x + self.amount.to(x.device)

    x = torch.ones(2).cuda().to(device)
    result = torch.export.export(Adding(), (x,), strict=False).module()(x)
    assert (result.device.type, result.tolist()) == (device, [2, 2])
