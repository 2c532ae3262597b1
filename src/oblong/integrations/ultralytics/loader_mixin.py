"""The loaders of a trainer."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from ultralytics.utils import LOGGER, RANK
from ultralytics.utils.checks import check_imgsz
from ultralytics.utils.torch_utils import unwrap_model

from oblong.geometry.sizing import Size
from oblong.integrations.torch import allow_recompiles
from oblong.integrations.torch.distributed import DistributedContext
from oblong.integrations.ultralytics.acceleration.canvas_mixin import CanvasMixin
from oblong.integrations.ultralytics.acceleration.hooks import log_on_main_rank
from oblong.integrations.ultralytics.checkpoints import get_student
from oblong.integrations.ultralytics.crops.settings import record_inference_options
from oblong.integrations.ultralytics.crops.tile_selection import TileSelector
from oblong.integrations.ultralytics.dataloader_adapter import DataLoaderAdapter
from oblong.integrations.ultralytics.dataset_adapter import DatasetAdapter
from oblong.integrations.ultralytics.settings import get_fixed_size
from oblong.integrations.ultralytics.tasks import Task, ValidationLayout
from oblong.loading.loader import Loader
from oblong.planning.plan import Plan
from oblong.reports.crop_advice import compute_crop_advice
from oblong.reports.formatting import format_pixel_savings
lazy from oblong.integrations.albumentations import Albumentations


class LoaderMixin(CanvasMixin):
    """Builds the loaders of `_splits`, which the trainer opens."""

    task_class: ClassVar[type[Task]]
    _splits: dict[str, DatasetAdapter]
    _recovery_count = 0

    def build_dataset(self, img_path: object, mode: str = "train", batch: int | None = None) -> DatasetAdapter:
        return self._splits[mode]

    def get_dataloader(
        self, dataset_path: object, batch_size: int = 16, rank: int = 0, mode: str = "train"
    ) -> DataLoaderAdapter:
        """Return the loader of the split `mode`. `rank` is the local rank, or -1 to load all images in this process."""
        split, size = self._splits[mode], self._resolve_size()
        world_size = max(self.world_size, 1) if rank >= 0 else 1
        if mode != "train":
            loader = self._build_validation_loader(split, size, batch_size, world_size)
            split = replace(split, loss_crop_side=self.args.imgsz if self.options.crop else 0)
            return DataLoaderAdapter(loader, split, self.device)
        with DistributedContext.resolve(None, world_size).verify_across_ranks(lambda: loader.fingerprint):
            loader = self._build_training_loader(size, batch_size, world_size)
        if loader.plan.crop:
            self.options = record_inference_options(self.options, loader.plan, split.dataset)
            split = replace(split, canvas_count=sum(loader.plan.images_per_canvas.values()))
        else:
            export_size = split.task.select_export_size(split.dataset.sizes, size, self.stride)
            self.options = replace(self.options, export_size=export_size)
        self._log_training_loader(loader, size)
        return DataLoaderAdapter(loader, split, self.device)

    def _resolve_size(self) -> int | Size:
        """Return the long side, or the fixed size rounded up to the stride as Ultralytics rounds `imgsz`."""
        if self.options.size is None or not (self.options.crop or isinstance(self.options.size, tuple)):
            return int(self.args.imgsz)
        size = check_imgsz(self.options.size, self.stride)
        self.options = replace(self.options, size=size)
        return get_fixed_size(size) or size

    def _build_validation_loader(
        self, split: DatasetAdapter, size: int | Size, batch_size: int, world_size: int
    ) -> Loader:
        options = self.options
        layout = ValidationLayout(size, self.stride, batch_size, world_size, options=options)
        plan = split.task.build_validation_plan(split.dataset.sizes, layout)
        if options.crop:  # an image that this release of Ultralytics cannot validate is an error before training
            selector = TileSelector.from_model(
                get_student(unwrap_model(self.model)), options, self.args.task, self.args.max_det
            )
            selector.select_tile(max(plan.canvases, key=math.prod))
        return Loader(
            split.dataset,
            plan=plan,
            cache=False if options.crop and options.cache is True else options.cache,  # the memory is for training
            workers=options.validation_workers,
            **options.pixel_options,
            rank=RANK if world_size > 1 else 0,
        )

    def _build_training_loader(self, size: int | Size, batch_size: int, world_size: int) -> Loader:
        args, options, dataset = self.args, self.options, self._splits["train"].dataset
        plan_options: dict[str, Any] = {"batch_size": batch_size, "stride": self.stride, "world_size": world_size}
        plan_options["seed"] = args.seed + self._recovery_count

        def build_plan(max_shapes: int) -> Plan:
            fit = self.task_class.fixed_size_fit if isinstance(size, tuple) else "pad"
            return Plan(dataset.sizes, size, max_shapes=max_shapes, fit=fit, **plan_options)

        if options.crop:
            scale = options.inference_scale or 1
            geometry = {"size": options.size, "crop": options.crop, "source_scale": scale, **plan_options}
        else:
            selection = self.resolve_canvases(build_plan)
            geometry = {"plan": build_plan(selection.max_shapes), "mosaic_canvas": selection.mosaic_canvas}
        transforms = getattr(args, "augmentations", None)
        loader = Loader(
            dataset,
            **geometry,
            augment=options.build_augment(args),
            recipe=options.recipe,
            epochs=args.epochs,
            close_mosaic=args.close_mosaic,
            transform=Albumentations(transforms, dataset.flip_index) if transforms else None,
            swapped_classes=None if args.classes is None else np.ravel(args.classes).tolist(),
            augmentation_version=options.rules_version,
            reduce_jpeg=options.rules_version == 1,  # Ultralytics' inference resizes without antialiasing
            cache=options.cache,
            workers=options.workers,
            **options.pixel_options,
            rank=RANK if world_size > 1 else 0,
        )
        if args.compile:
            allow_recompiles(loader.plan)
        return loader

    def _log_training_loader(self, loader: Loader, size: int | Size) -> None:
        args, options, plan = self.args, self.options, loader.get_plan(0)
        for line in (format_pixel_savings(plan), *loader.notes):
            log_on_main_rank(line)
        if args.mosaic and args.close_mosaic >= args.epochs and not args.time:
            log_on_main_rank(f"close_mosaic={args.close_mosaic} covers all epochs, so mosaic is disabled.")
        if plan.crop:
            if (plan.resized_sizes <= plan.crop).all():
                _warn(f"No resized image is larger than crop={options.crop}. Raise size, or lower crop.")
            if options.has_oversized_objects:
                _warn(
                    f"Many objects are much larger than crop={options.crop}, and only tiled inference finds them. It "
                    "is slower, and exports lack it. Raise crop, or lower size."
                )
            return
        if options.max_shapes is None and not isinstance(size, tuple) and not plan.pixel_savings:
            log_on_main_rank("In this run, rectangles would save less than their warm-up. See max_shapes.")
        if self.task_class.supports_crop and (advice := compute_crop_advice(loader.data, size)):
            _warn(advice.format_text(size, is_command=False))


def _warn(message: str) -> None:
    if RANK <= 0:
        LOGGER.warning(f"oblong: {message}")
