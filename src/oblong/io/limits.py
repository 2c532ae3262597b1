"""Input limits. Larger input is refused before it consumes time or memory."""

MAX_IMAGE_PIXELS = 2**30  # OpenCV's own decoding limit.
MAX_IMAGE_SIDE = 2**20
MAX_IMAGE_BYTES = 2**31 - 1
MAX_CHANNELS = 512
MAX_CLASSES = 100_000
MAX_KEYPOINTS = 10_000
MAX_CONFIG_BYTES = 8 * 2**20  # A YAML, an obj.data or a file of class names.
MAX_LABEL_BYTES = 64 * 2**20  # The labels of one image.
MAX_LIST_BYTES = 2**31 - 1
MAX_JSON_BYTES = 16 * 2**30
MAX_YAML_VALUES = 1_000_000  # Counted with every alias expanded.
MAX_NESTING_DEPTH = 64  # Of YAML collections and of directories.
