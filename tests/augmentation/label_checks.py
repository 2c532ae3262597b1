"""Compares labels with the pixels of `tests.synthetic_datasets`, where class `c` is drawn in channel `c`."""

from dataclasses import replace

import cv2
import numpy as np

from oblong import Augment, Loader

IDENTITY = Augment(mosaic=0, scale=0, translate=0, fliplr=0, hsv_h=0, hsv_s=0, hsv_v=0, min_visible=0, min_side=0)
AXIS_ALIGNED = {"mosaic": 0.7, "scale": 0.5, "translate": 0.1, "fliplr": 0.5, "flipud": 0.5}


def list_samples(dataset, augment_options, **loader_options):
    """Return (image, labels) for two epochs."""
    loader = Loader(dataset, 160, 6, augment=replace(IDENTITY, **augment_options), fill=0, **loader_options)
    return [*zip(batch.images, batch.labels, strict=True) for batch in [*loader, *loader]]


def _list_pixel_centers(mask):
    return np.argwhere(mask)[:, ::-1] + 0.5


def assert_boxes_fit(samples, *, threshold=127, max_gap=1, quantile=1):
    """Assert that each bright pixel is in a box of its class, and each box side within `max_gap` of its object."""
    gaps = []
    for image, labels in samples:
        for class_id, plane in enumerate(image):
            boxes, centers = labels.boxes[labels.classes == class_id], _list_pixel_centers(plane > threshold)[:, None]
            assert ((centers >= boxes[:, :2] - 1) & (centers <= boxes[:, 2:] + 1)).all(2).any(1).all()
            centers = _list_pixel_centers(plane)
            for box in boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) > 6]:
                inside = centers[((centers >= box[:2] - 1) & (centers <= box[2:] + 1)).all(1)]
                bounds = np.concatenate([inside.min(0), inside.max(0)]).clip(np.tile(box[:2], 2), np.tile(box[2:], 2))
                gaps.append(np.abs(bounds - box).max())
    assert len(gaps) > 40
    assert np.quantile(gaps, quantile) <= max_gap


def assert_masks_fit(samples, max_distance=1):
    """Assert that the masks and the bright pixels cover each other, within `max_distance` pixels."""
    pixel_count, kernel = 0, np.ones((2 * max_distance + 1,) * 2)
    for image, labels in samples:
        brightness, labeled = image.max(0), labels.masks(image.shape[1:]).max(0, initial=0)
        assert ((brightness > 127) > cv2.dilate(labeled, kernel)).sum() <= 2
        assert (labeled > (cv2.dilate(brightness, kernel) > 63)).sum() <= 2  # a clipped object can be a dim sliver
        pixel_count += labeled.sum()
    assert pixel_count > 5000
