"""`to_device` inside torch's own modes, and inside other libraries' training loops."""

import dataclasses

import pytest
import torch
from torch import nn

from placement import device_of, place, set_device, to_device
from tests.support import numbers


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("device_id", [1, None, "sim:1"])
def test_a_compiled_step_has_no_graph_break(device_id, sim):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=counting, fullgraph=True)
    def step(batch):
        batch = to_device(batch, device_id, dtype=torch.float16)
        return to_device(batch["x"][0], device_id) * batch["ids"]

    set_device(1)
    batch = {"x": [numbers()], "ids": torch.arange(3), "name": "a"}
    for _ in range(3):
        result = step(batch)
        assert (result.device, result.dtype, result.tolist()) == (sim[1], torch.float16, [0, 2, 6])
    assert len(graphs) == 1


def test_a_compiled_step_follows_a_new_default_and_moves_records(sim):
    record = dataclasses.make_dataclass("Record", ["x"])
    step = torch.compile(lambda x: to_device(x) + to_device(record(x)).x, backend="eager")
    assert [(set_device(index), step(numbers()).device)[1] for index in (0, 1, 0)] == [*sim, sim[0]]


def test_under_inference_mode_and_autocast(device):
    batch = [numbers() for _ in range(20)]
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        model = to_device(nn.Linear(3, 1), device)
        moved = to_device(batch, device)
        assert model(moved[0]).device == device and moved[0].dtype == torch.float32
    assert not to_device(batch, device)[0].is_inference()


@pytest.mark.filterwarnings("ignore")
def test_in_a_lightning_loop(sim, tmp_path):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(width, 1)

        def on_fit_start(self):
            to_device(self, 1)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return to_device(batch, self.device)

        def training_step(self, batch):
            loss = self.layer(batch["x"]).square().mean()
            seen.append((loss.device, loss.item()))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, default_root_dir=tmp_path, **options
    )
    trainer.fit(Model(), torch.utils.data.DataLoader([{"x": numbers()}]))
    assert {device for device, _ in seen} == {sim[1]} and seen[-1][1] < seen[0][1]

    placed = place(1, dtype=torch.bfloat16)(Model)(width=5)
    assert (placed.device, placed.dtype, placed.hparams.width) == (sim[1], torch.bfloat16, 5)


def test_in_an_accelerate_loop(sim):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, device_placement=False)
    model = nn.Linear(3, 1)
    loader = torch.utils.data.DataLoader([{"x": numbers()}] * 3)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), 0.01), loader
    )
    losses = []
    for batch in loader:
        loss = model(to_device(batch, device_of(model))["x"]).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        to_device((model, optimizer), 1)
    assert device_of((model, optimizer)) == sim[1] and losses == sorted(losses, reverse=True)
