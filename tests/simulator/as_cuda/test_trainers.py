"""Libraries that choose CUDA for themselves, unchanged."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.simulator.as_cuda import MARKS
from tests.support import run

pytestmark = MARKS


def test_hugging_faces_trainer_resumes_exactly_in_float16(tmp_path):
    pytest.importorskip("transformers")
    # With two cards it uses DataParallel, and saves the generator of only one.
    run("-m", __name__, tmp_path, hide=False, CUDA_VISIBLE_DEVICES="1")
    whole, halfway, resumed = torch.load(tmp_path / "weights")
    assert whole["lm_head.weight"].is_cuda
    assert not whole["lm_head.weight"].cpu().equal(halfway["lm_head.weight"])
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def train_and_resume(tmp_path):
    import transformers

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 8))]

    def trained(folder, checkpoint=None):
        transformers.set_seed(0)
        shape = transformers.GPT2Config(
            vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2
        )
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            fp16=True,
            max_steps=8,
            save_steps=4,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            report_to=[],
        )
        model = transformers.GPT2LMHeadModel(shape)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=checkpoint and str(tmp_path / checkpoint))
        assert trainer.accelerator.scaler.is_enabled()
        return model.state_dict()

    whole, resumed = trained("whole"), trained("resumed", "whole/checkpoint-4")
    halfway = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "whole/checkpoint-4")
    torch.save([whole, halfway.state_dict(), resumed], tmp_path / "weights")


def test_lightning_trains_on_the_gpu(tmp_path):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, x):
            seen.append((x.device.type, (fitted := self.layer(x)).dtype))
            return nn.functional.mse_loss(fitted, 3 * x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=1,
        precision="16-mixed",
        max_epochs=1,
        logger=False,
        default_root_dir=tmp_path,
    )
    trainer.fit(model := Line(), torch.utils.data.DataLoader(torch.randn(512, 1), 8))
    assert set(seen) == {("cuda", torch.float16)}
    assert model.layer.weight.item() == pytest.approx(3, abs=0.05)


if __name__ == "__main__":
    train_and_resume(Path(sys.argv[1]))
