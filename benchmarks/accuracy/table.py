"""Which runs the benchmark consists of."""

import json
from dataclasses import dataclass
from pathlib import Path

SEEDS = (0, 1)


@dataclass(frozen=True)
class Experiment:
    """The runs on one dataset. `settings` are all that differ from Ultralytics' defaults, on both sides."""

    stock_epochs: int
    oblong_epochs: tuple[int, ...]
    settings: dict
    model: str = "yolov8n.yaml"
    is_pretrained: bool = True


EXPERIMENTS = {
    "vhr10": Experiment(12, (12, 9), {"imgsz": 256}),
    "aquarium": Experiment(16, (16, 12), {"imgsz": 256}),
    "facemask": Experiment(12, (12, 9), {"imgsz": 256}),
    "visdrone": Experiment(20, (20, 15), {"imgsz": 320}),
    "vhr10-segment": Experiment(8, (8,), {"imgsz": 256}, "yolov8n-seg.yaml"),
    "vhr10-obb": Experiment(8, (8,), {"imgsz": 256}, "yolov8n-obb.yaml"),
    "coco256-pose": Experiment(8, (8,), {"imgsz": 256}, "yolov8n-pose.yaml"),
    "coco256": Experiment(12, (12,), {"imgsz": 256}, is_pretrained=False),
    "sparse-tiles": Experiment(2, (2,), {"imgsz": 320, "tile": 320}),
    "visdrone-tiles": Experiment(2, (2,), {"imgsz": 320, "tile": 320}),
}


@dataclass(frozen=True)
class Run:
    dataset: str
    side: str
    epochs: int
    seed: int

    @property
    def name(self):
        return f"{self.dataset}/{self.side}-{self.epochs}/{self.seed}"


RUNS = [
    Run(dataset, side, epochs, seed)
    for dataset, experiment in EXPERIMENTS.items()
    for side, epochs in [("stock", experiment.stock_epochs), *(("oblong", count) for count in experiment.oblong_epochs)]
    for seed in SEEDS
]


def read_rows(path: Path):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {row["name"]: row for row in rows}
