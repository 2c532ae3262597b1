"""Two epochs under one framework. It logs each batch, saves after each step, and is killed at a given step."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torchvision import tv_tensors
from torchvision.transforms import v2

import oblong
from oblong.integrations.torch import DatasetLoader, Loader, as_tensors

EPOCHS = 2


class UserDataset:
    def __init__(self, data):
        self.data, self.transform = data, v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(0.5)])

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        image, labels = torch.from_numpy(oblong.read_image(self.data.paths[index])), self.data.labels[index]
        boxes = tv_tensors.BoundingBoxes(labels.boxes.copy(), format="XYXY", canvas_size=image.shape[:2])
        target = {"boxes": boxes, "labels": torch.tensor(labels.classes)}
        return self.transform(tv_tensors.Image(image.permute(2, 0, 1)), target)


def make_loader(kind, path, **options):
    data = oblong.open_dataset(path)
    if kind == "user dataset":
        return DatasetLoader(UserDataset(data), data.sizes, 96, 2, **options)
    mosaic = {"augment": oblong.Augment(), "recipe": oblong.Recipe(), "epochs": EPOCHS}
    return Loader(data, 96, 2, **mosaic, **options)


def summarize_batch(batch):
    content = batch.images.numpy().tobytes() + b"".join(t["boxes"].numpy().tobytes() for t in batch.targets)
    canvas = list(batch.images.shape[2:])
    return {"indices": batch.indices.tolist(), "canvas": canvas, "bytes": hashlib.sha256(content).hexdigest()}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Conv2d(3, 1, 1), 0

    def forward(self, batch):
        if self.steps == int(sys.argv[4]):
            dist.barrier()  # so that the last checkpoint is complete
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps += 1
        with Path(f"{dist.get_rank()}.jsonl").open("a") as log:
            print(json.dumps(summarize_batch(batch)), file=log)
        return {"loss": self.layer(batch.images / 255).square().mean()}


def train_plain(loader):
    dist.init_process_group("gloo")
    loader, model, state = loader(), torch.nn.parallel.DistributedDataParallel(Model()), Path("state.json")
    if state.exists():
        loader.load_state_dict(json.loads(state.read_text()))
    while loader.position[0] < EPOCHS:
        for batch in loader:
            model(batch)["loss"].backward()
            if dist.get_rank() == 0:
                state.write_text(json.dumps(loader.state_dict()))


def train_accelerate(loader):
    from accelerate import Accelerator

    from oblong.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=True)
    loader, model = prepare(accelerator, loader()), accelerator.prepare(Model())
    if Path("state").exists():
        accelerator.load_state("state")
    while loader.position[0] < EPOCHS:
        for batch in loader:
            accelerator.backward(model(batch)["loss"])
            accelerator.save_state("state")


def train_lightning(loader):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from oblong.integrations.lightning import ExactResume

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def train_dataloader(self):
            return loader()

        def training_step(self, batch, _):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    checkpoint_callback = ModelCheckpoint("state", save_last=True, every_n_train_steps=1, enable_version_counter=False)
    trainer = Trainer(
        accelerator="cpu", devices=2, max_epochs=EPOCHS, callbacks=[checkpoint_callback, ExactResume()], logger=False
    )
    trainer.fit(Module(), ckpt_path="state/last.ckpt" if Path("state").exists() else None)


def train_transformers(loader):
    from transformers import TrainingArguments

    from oblong.integrations.transformers import Trainer

    resume = any(Path().glob("state/checkpoint-*"))
    arguments = TrainingArguments("state", num_train_epochs=EPOCHS, save_steps=1, use_cpu=True, ddp_backend="gloo")
    keywords = loader(convert=lambda batch: {"batch": SimpleNamespace(**as_tensors(batch)._asdict())})
    Trainer(Model(), arguments, train_dataset=keywords).train(resume)


if __name__ == "__main__":
    globals()[f"train_{sys.argv[1]}"](lambda **options: make_loader(sys.argv[2], sys.argv[3], **options))
    dist.barrier()
    dist.destroy_process_group()
