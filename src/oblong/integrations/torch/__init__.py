"""PyTorch: rank-aware loaders, adapters for detection models, and transfer to a device."""

from oblong.integrations import require_extra

require_extra("torch", "torch")

from oblong.integrations.torch.compilation import allow_recompiles  # noqa: E402
from oblong.integrations.torch.distributed import gather  # noqa: E402
from oblong.integrations.torch.graphs.graphed_model import GraphedModel  # noqa: E402
from oblong.integrations.torch.loaders import DatasetLoader, Loader  # noqa: E402
from oblong.integrations.torch.model_adapters import for_detr, for_torchvision, from_detr, keep_sizes, to_source  # noqa: E402
from oblong.integrations.torch.sampler import BatchSampler  # noqa: E402
from oblong.integrations.torch.samples import Letterboxed, collate  # noqa: E402
from oblong.integrations.torch.tensor_batch import TensorBatch, as_tensors  # noqa: E402

__all__ = [
    "BatchSampler",
    "DatasetLoader",
    "GraphedModel",
    "Letterboxed",
    "Loader",
    "TensorBatch",
    "allow_recompiles",
    "as_tensors",
    "collate",
    "for_detr",
    "for_torchvision",
    "from_detr",
    "gather",
    "keep_sizes",
    "to_source",
]
