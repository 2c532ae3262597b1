"""Ultralytics YOLO and Darknet: one text file of labels for each image."""
