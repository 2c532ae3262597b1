"""A torchvision detector under Lightning, on every GPU that it finds.

python examples/lightning_module.py data.yaml 640 10
"""

import sys

import lightning
import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

import oblong
from oblong.integrations.lightning import ExactResume
from oblong.integrations.torch import Loader, for_torchvision, gather, keep_sizes, to_source

path, size, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
splits = oblong.open_splits(path)
data = splits.train


class Detector(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        detector = fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=len(data.names) + 1)
        self.model = keep_sizes(detector)
        self.predictions = []

    def train_dataloader(self):
        # Created here, after the ranks have started. Lightning saves its state in each checkpoint.
        return Loader(data, size, batch_size=4, augment=oblong.Augment(), device=self.device)

    def training_step(self, batch, _):
        loss = sum(self.model(*for_torchvision(batch)).values())
        self.log("loss", loss, batch_size=len(batch.images))
        return loss

    def val_dataloader(self):
        return Loader.for_evaluation(splits.val, size, batch_size=4, device=self.device)

    def validation_step(self, batch, _):
        outputs = self.model(for_torchvision(batch)[0])
        self.predictions += zip(batch.indices.tolist(), to_source(outputs, batch), strict=True)

    def on_validation_epoch_end(self):
        self.log_dict(oblong.compute_map(splits.val, gather(self.predictions)))
        self.predictions.clear()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


trainer = lightning.Trainer(max_epochs=epochs, callbacks=ExactResume())
trainer.fit(Detector())
print(f"loss {trainer.callback_metrics['loss']:.3f}")
print({name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("mAP")})
