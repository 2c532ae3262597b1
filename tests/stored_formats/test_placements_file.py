import numpy as np

import oblong
from tests.stored_formats.scenarios import VERSION_1


def test_version_1_placements_equal_those_of_letterbox(frozen_dataset):
    placements = oblong.read_placements(VERSION_1)
    assert len(placements) >= len(frozen_dataset)
    for path in frozen_dataset.paths:
        _, expected = oblong.letterbox(oblong.read_image(path), 96)
        assert placements[f"images/train/{path.name}"] == expected
    # A 90 x 160 image is scaled by 0.6 and centered on a 64 x 96 canvas.
    np.testing.assert_allclose(placements["images/train/00.png"].boxes([[0, 0, 160, 90]]), [[0, 5, 96, 59]], atol=1e-4)
