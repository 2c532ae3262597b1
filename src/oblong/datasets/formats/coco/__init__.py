"""COCO JSON: boxes, polygons, run-length masks, crowds and keypoints."""
