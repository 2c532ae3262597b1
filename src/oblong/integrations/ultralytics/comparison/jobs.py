"""Each side's training call on the staged dataset, which may be a subset of the user's."""

import math
from dataclasses import replace
from pathlib import Path

from oblong.integrations.ultralytics.comparison.records import Job
from oblong.integrations.ultralytics.comparison.results import Workload
from oblong.integrations.ultralytics.comparison.settings import ComparisonSettings
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.settings import get_loader_settings
from oblong.loading.memory_cache import MEMORY_FRACTION
from oblong.system import get_available_memory

_MIN_CACHE_BYTES = 1024


def build_job(
    side: str,
    model: str,
    settings: ComparisonSettings,
    workload: Workload,
    phase_epochs: dict[bool, int],
    budget_seconds: float | None,
    result: Path,
) -> Job:
    """Return the job of "stock" or "oblong". The caller adds the settings `data` and `save_dir`."""
    # Staging has applied these already.
    side_settings = {k: v for k, v in settings.by_side[side].items() if k not in ("fraction", "classes", "split")}
    options = {k: v for k, v in settings.options.items() if k not in ("val", "images", "holdout")}
    scale = workload.train_image_count / workload.staged_train_image_count
    if scale > 1:
        # The optimizer, the accumulation and the number of canvases depend on the run's step count, so keep that.
        side_settings["epochs"] = round(workload.epochs * scale)
        side_settings["close_mosaic"] = math.ceil(phase_epochs.get(True, 0) * scale)
        # Likewise, cache only the fraction of the subset that would fit in memory for the whole dataset.
        cache = TrainerOptions().merge(get_loader_settings(side_settings) | options).cache
        if cache and cache != "disk":
            budget_bytes = MEMORY_FRACTION * get_available_memory() if cache is True or cache == "ram" else int(cache)
            options["cache"] = max(round(budget_bytes / scale), _MIN_CACHE_BYTES)
    job = Job(
        model=model,
        settings=side_settings,
        options=None,
        option_names=[],
        budget_seconds=budget_seconds,
        is_subset=scale > 1,
        result_path=str(result),
    )
    if side == "stock":
        return job
    return replace(job, options=TrainerOptions().merge(options).to_stored(), option_names=list(options))
