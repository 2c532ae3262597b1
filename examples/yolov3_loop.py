"""A YOLOv3 loop on `yolo_targets()`, the (N, 6) table that YOLO losses take.

python examples/yolov3_loop.py data.yaml 640 10
"""

import sys

import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

import oblong

path, size, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

data = oblong.open_dataset(path)
loader = oblong.Loader(
    data, size, augment=oblong.Augment(), recipe=oblong.Recipe(), epochs=epochs, close_mosaic=epochs // 8
)
model = DetectionModel("yolov3-tiny.yaml", nc=len(data.names), verbose=False).to(device)
model.args = get_cfg()  # the loss's weights
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for epoch in range(epochs):
    for batch in loader.epoch(epoch):
        images = torch.from_numpy(batch.images).to(device) / 255
        targets = torch.from_numpy(batch.yolo_targets()).to(device)
        loss, _ = model.loss(
            {"img": images, "batch_idx": targets[:, 0], "cls": targets[:, 1], "bboxes": targets[:, 2:]}
        )
        optimizer.zero_grad()
        loss.sum().backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.sum().item() / len(batch):.3f}")
