"""A torchvision detector under Accelerate. A second run resumes from the checkpoint.

accelerate launch examples/accelerate_loop.py data.yaml 640 10
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

import oblong
from oblong.integrations.accelerate import prepare
from oblong.integrations.torch import Loader, for_torchvision, gather, keep_sizes, to_source

path, size, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
accelerator = Accelerator()

splits = oblong.open_splits(path)
data = splits.train
loader = prepare(accelerator, Loader(data, size, batch_size=4, augment=oblong.Augment()))
model = keep_sizes(fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=len(data.names) + 1))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4))
if Path("checkpoint").exists():
    accelerator.load_state("checkpoint")

while (epoch := loader.position[0]) < epochs:
    for batch in loader:
        loss = sum(model(*for_torchvision(batch)).values())
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    accelerator.save_state("checkpoint")
    accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")

detector, predictions = accelerator.unwrap_model(model).eval(), []
with torch.inference_mode():
    for batch in Loader.for_evaluation(splits.val, size, batch_size=4, device=accelerator.device):
        outputs = detector(for_torchvision(batch)[0])
        predictions += zip(batch.indices.tolist(), to_source(outputs, batch), strict=True)
accelerator.print(oblong.compute_map(splits.val, gather(predictions)))
