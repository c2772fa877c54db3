"""Trains in a framework with and without `prefetch`, on each rank of a launch, and saves it all."""

import faulthandler
import os
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from placement import prefetch

RANK = int(os.environ.get("RANK", 0))


def rows(count=37):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return [{"x": x, "labels": x.sum(), "number": torch.tensor(n)} for n, x in enumerate(inputs)]


def loader(count=37, **options):
    return DataLoader(rows(count), batch_size=3, num_workers=1, pin_memory=True, **options)


def as_it_is(thing):
    return thing


class Model(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.layers, self.note = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1)), seen.append

    def forward(self, x, labels, number):
        self.note((str(x.device), number.tolist()))
        fitted = self.layers(x)[:, 0]
        return {"loss": nn.functional.mse_loss(fitted, labels), "fitted": fitted}

    def weights(self):
        return [weight.tolist() for weight in self.parameters()]


def in_lightning(folder, wrap):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(seen)

        def train_dataloader(self):
            return wrap(loader(shuffle=True))

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"], sync_dist=True)

        def predict_step(self, batch):
            return batch["number"].tolist()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    seen, results = [], []
    for epochs, checkpoint in ((1, None), (2, folder / "last.ckpt")):
        lightning.seed_everything(0)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
        trainer = lightning.Trainer(
            accelerator="gpu", devices=2, max_epochs=epochs, accumulate_grad_batches=2, **quiet
        )
        trainer.fit(module := Module(), val_dataloaders=wrap(loader(11)), ckpt_path=checkpoint)
        trainer.save_checkpoint(folder / "last.ckpt")
        results += [trainer.callback_metrics["loss"].item(), module.model.weights()]
    return seen, results, trainer.predict(module, wrap(loader(11)))


def in_fabric(folder, wrap):
    import lightning

    fabric, seen = lightning.Fabric(accelerator="cuda", devices=2), []
    fabric.launch()
    fabric.seed_everything(0)
    model = Model(seen)
    module, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    batches = fabric.setup_dataloaders(wrap(loader(shuffle=True)))
    for batch in (batch for _ in range(2) for batch in batches):
        optimizer.zero_grad()
        fabric.backward(module(**batch)["loss"])
        optimizer.step()
    return seen, model.weights()


def in_accelerate(folder, wrap, is_inside):
    import accelerate

    def prepared(batches):
        return (
            accelerator.prepare(wrap(batches)) if is_inside else wrap(accelerator.prepare(batches))
        )

    seen, results = [], []
    for is_resumed in (False, True):
        accelerate.utils.set_seed(0)
        accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=4), Model(seen)
        module, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
        training = prepared(loader(shuffle=True))
        if is_resumed:
            accelerator.load_state(folder)
        for epoch in range(is_resumed, 3):
            is_cut = is_resumed and epoch == 1
            batches = accelerator.skip_first_batches(training, 4) if is_cut else training
            batches.set_epoch(epoch)
            for step, batch in enumerate(batches):
                with accelerator.accumulate(module):
                    accelerator.backward(module(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
                results.append(accelerator.sync_gradients)
                if (is_resumed, epoch, step) == (False, 1, 3):
                    accelerator.save_state(folder)
                    accelerator.wait_for_everyone()
        numbers = (accelerator.gather_for_metrics(batch["number"]) for batch in prepared(loader()))
        assert [n for each in numbers for n in each.tolist()] == list(range(37))
        results.append(model.weights())
    return seen, results


def in_trainer(folder, wrap):
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return wrap(super().get_train_dataloader())

        def get_eval_dataloader(self, *dataset):
            return wrap(super().get_eval_dataloader(*dataset))

        def get_test_dataloader(self, dataset):
            return wrap(super().get_test_dataloader(dataset))

    seen, results = [], []
    for checkpoint in (None, str(folder / "checkpoint-6")):
        transformers.set_seed(0)
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=3,
            save_steps=6,
            per_device_train_batch_size=3,
            per_device_eval_batch_size=3,
            gradient_accumulation_steps=2,
            dataloader_num_workers=1,
            learning_rate=0.1,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model := Model(seen), arguments, train_dataset=rows())
        trainer.train(resume_from_checkpoint=checkpoint)
        predicted = trainer.predict(rows(11)).predictions.tolist()
        results += [model.weights(), predicted, trainer.evaluate(rows(13))["eval_loss"]]
    return seen, results


RUNS = {
    "lightning": {"Lightning": in_lightning, "Fabric": in_fabric},
    "transformers": {
        "prepare(prefetch(loader))": partial(in_accelerate, is_inside=True),
        "prefetch(prepare(loader))": partial(in_accelerate, is_inside=False),
        "Trainer": in_trainer,
    },
}

if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # so that a hang says where each rank is
    package, home = sys.argv[1], Path(sys.argv[2])
    found = {
        name: [run(home / f"{name} {wrap.__name__}", wrap) for wrap in (as_it_is, prefetch)]
        for name, run in RUNS[package].items()
    }
    torch.save(found, home / str(RANK))
