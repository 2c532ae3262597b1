"""A plain loop whose forward and backward passes are replayed from CUDA graphs. Without a GPU it runs eagerly.

python examples/cuda_graphs_loop.py data.yaml 640 10
"""

import sys

import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

import oblong
from oblong.integrations.torch import GraphedModel, Loader

path, size, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
device = "cuda" if torch.cuda.is_available() else "cpu"


def convert_batch(batch):
    return torch.from_numpy(batch.images), torch.from_numpy(batch.yolo_targets())


dataset = oblong.open_dataset(path)
loader = Loader(dataset, size, augment=oblong.Augment(), max_shapes=3, convert=convert_batch, device=device)
model = DetectionModel("yolov8n.yaml", nc=len(dataset.names), verbose=False).to(device)
model.args = get_cfg()  # the gains of the loss
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
graphed_model = GraphedModel(model)


def compute_loss(batch):
    images, targets = batch
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        predictions = graphed_model(images / 255)  # in place of model(...)
        labels = {"batch_idx": targets[:, 0], "cls": targets[:, 1], "bboxes": targets[:, 2:]}
        return model.loss(labels, predictions)[0].sum()


graphed_model.capture(loader.iter_example_batches(), compute_loss)
print(f"{graphed_model.graph_count} batch shapes are replayed")

for epoch in range(epochs):
    total_loss = 0
    for batch in loader.epoch(epoch):
        loss = compute_loss(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.detach()
    print(f"epoch {epoch}: loss {total_loss / len(dataset):.3f}")
