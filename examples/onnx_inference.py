"""Detect with an exported YOLO model through OpenCV, and print boxes in each image's own pixels. It needs no torch.

yolo export model=best.pt format=onnx imgsz=384,640 simplify=False
python examples/onnx_inference.py best.onnx 384 640 photo.jpg other.jpg
"""

import sys

import cv2
import numpy as np

import oblong

network, size = cv2.dnn.readNetFromONNX(sys.argv[1]), (int(sys.argv[2]), int(sys.argv[3]))

for path in sys.argv[4:]:
    images, (placement,) = oblong.letterbox_batch([oblong.read_image(path)], size, dtype=np.float32)
    network.setInput(images)
    rows = network.forward()[0].T  # center x, center y, width, height, and a score for each class
    starts, sides, scores, classes = (
        rows[:, :2] - rows[:, 2:4] / 2,
        rows[:, 2:4],
        rows[:, 4:].max(1),
        rows[:, 4:].argmax(1),
    )
    boxes = placement.inverse.boxes(np.hstack([starts, starts + sides]), clip=True)
    for row in cv2.dnn.NMSBoxesBatched(np.hstack([starts, sides]), scores, classes, 0.25, 0.7):
        print(path, classes[row], f"{scores[row]:.3f}", *(f"{value:.1f}" for value in boxes[row]))
