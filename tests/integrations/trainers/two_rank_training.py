"""`python -m` this module with MODEL DATA PROJECT [TILE]: Ultralytics' multi-GPU launch on two CPU processes.

Each rank appends [epoch, file names, canvas, worker count] for each batch to RANK.jsonl.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from ultralytics import YOLO
from ultralytics.engine import validator

from oblong.integrations.ultralytics import DetectionTrainer
from tests.integrations.tiny_models import QUICK_TRAIN_ARGS


class TwoCpuTrainer(DetectionTrainer.with_options(max_shapes=2)):
    """Replaces only the selection of devices."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.world_size = 2
        self.ddp = "LOCAL_RANK" not in os.environ

    def _setup_ddp(self):
        dist.init_process_group("gloo")
        initialize, backend_class = DistributedDataParallel.__init__, validator.AutoBackend
        DistributedDataParallel.__init__ = lambda *args, device_ids, **kwargs: initialize(*args, **kwargs)
        validator.get_torch_device_backend = lambda _: SimpleNamespace(current_device=lambda: 0)
        validator.AutoBackend = lambda **kwargs: backend_class(**kwargs | {"device": self.device})

    def preprocess_batch(self, batch):
        entry = [self.epoch, batch["im_file"], batch["img"].shape[2:], self.train_loader.num_workers]
        with Path(f"{dist.get_rank()}.jsonl").open("a") as log:
            print(json.dumps(entry), file=log)
        return super().preprocess_batch(batch)


if __name__ == "__main__":
    # 8 is Ultralytics' default, so a rank cannot tell from its settings that the user chose it.
    settings = QUICK_TRAIN_ARGS | {"name": "run", "epochs": 2, "workers": 8}
    settings |= {"tile": int(sys.argv[4])} if sys.argv[4:] else {}
    YOLO(sys.argv[1]).train(trainer=TwoCpuTrainer, data=sys.argv[2], project=sys.argv[3], **settings)
