"""Ultralytics models that are small enough to learn synthetic shapes in seconds."""

import yaml

HEADS = {
    "detect": ["Detect", ["nc"]],
    "segment": ["Segment", ["nc", 8, 16]],
    "pose": ["Pose", ["nc", "kpt_shape"]],
    "obb": ["OBB", ["nc", 1]],
    "semantic": ["SemanticSegment", ["nc"]],
    "rtdetr": ["RTDETRDecoder", ["nc", 32, 16, 2, 2, 1, 32]],
}
QUICK_TRAIN_ARGS = {"imgsz": 96, "batch": 8, "nbs": 8, "plots": False, "val": False, "amp": False, "device": "cpu"}


def write_model_config(directory, task="detect"):
    layers = [[-1, 1, "Conv", [channels, 3, step]] for channels, step in ((8, 2), (16, 2), (32, 2), (32, 1), (32, 2))]
    model = {"nc": 3, "kpt_shape": [4, 3], "backbone": layers, "head": [[[3, 4], 1, *HEADS[task]]]}
    (file := directory / f"tiny-{task}.yaml").write_text(yaml.safe_dump(model))
    return str(file)
