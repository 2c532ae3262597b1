"""A torchvision detector in a plain loop, on any number of processes. A second run resumes from the checkpoint.

torchrun --nproc-per-node 2 examples/torchrun_loop.py data.yaml 640 10
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

import oblong
from oblong.integrations.torch import Loader, for_torchvision, gather, keep_sizes, to_source

path, size, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

splits = oblong.open_splits(path)
data = splits.train
loader = Loader(data, size, batch_size=4, augment=oblong.Augment(), device=device)
detector = fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=len(data.names) + 1)
model = torch.nn.parallel.DistributedDataParallel(keep_sizes(detector).to(device))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, Path("checkpoint.pt")
if checkpoint.exists():
    for name, state in torch.load(checkpoint, map_location=device).items():
        parts[name].load_state_dict(state)

while (epoch := loader.position[0]) < epochs:
    for step, batch in enumerate(loader, loader.position[1] + 1):
        loss = sum(model(*for_torchvision(batch)).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step % 500 == 0 or step == len(loader)):
            torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.partial")
            Path("checkpoint.partial").replace(checkpoint)
            print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")

detector.eval()
predictions = []
with torch.inference_mode():
    for batch in Loader.for_evaluation(splits.val, size, batch_size=4, device=device):
        outputs = detector(for_torchvision(batch)[0])
        predictions += zip(batch.indices.tolist(), to_source(outputs, batch), strict=True)
predictions = gather(predictions)
if dist.get_rank() == 0:
    print(oblong.compute_map(splits.val, predictions))
dist.destroy_process_group()
