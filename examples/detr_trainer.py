"""DETR or RT-DETR under Hugging Face's Trainer. The last argument is a model on the hub, or a directory.

python examples/detr_trainer.py data.yaml 800 10 facebook/detr-resnet-50
"""

import sys
from functools import partial

import torch
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, AutoModelForObjectDetection, TrainingArguments

import oblong
from oblong.integrations.torch import Loader, for_detr, from_detr, gather
from oblong.integrations.transformers import Trainer

path, size, epochs, pretrained = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
splits = oblong.open_splits(path)
processor = AutoImageProcessor.from_pretrained(pretrained)
model = AutoModelForObjectDetection.from_pretrained(
    pretrained, id2label=dict(enumerate(splits.train.names)), ignore_mismatched_sizes=True
)
# TrainingArguments starts the process group, so it comes before the loaders.
arguments = TrainingArguments("detr", num_train_epochs=epochs, learning_rate=1e-5, max_grad_norm=0.1)
options = {"size": size, "batch_size": 2, "rule": "short", "max_size": size * 1333 // 800}
convert = partial(for_detr, processor=processor)
loader = Loader(splits.train, max_shapes=12, augment=oblong.Augment(mosaic=0), convert=convert, **options)
result = Trainer(model, arguments, train_dataset=loader).train()
print(f"loss {result.training_loss:.3f}")

model.eval()
predictions = []
with torch.inference_mode():
    for batch in Loader.for_evaluation(splits.val, device=model.device, **options):
        inputs = convert(batch)
        outputs = model(inputs["pixel_values"], inputs["pixel_mask"])
        detections = processor.post_process_object_detection(outputs, threshold=-1)  # all, with normalized corners
        boxes = torch.stack([box_convert(detection["boxes"], "xyxy", "cxcywh") for detection in detections])
        source_boxes = from_detr(boxes, batch, processor=processor)
        for index, detection, boxes in zip(batch.indices.tolist(), detections, source_boxes, strict=True):
            predictions.append((index, {name: value.cpu() for name, value in detection.items()} | {"boxes": boxes}))
predictions = gather(predictions)
if arguments.process_index == 0:
    print(oblong.compute_map(splits.val, predictions))
