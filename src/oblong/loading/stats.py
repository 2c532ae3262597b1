"""Loader timings, and the diagnosis of a bottleneck."""

import threading
from dataclasses import dataclass, fields

_LOCK = threading.Lock()
_MAX_WAITING_FRACTION = 0.2


@dataclass(slots=True)
class Stats:
    """Totals since the loader was created, or since `reset`. The stage times are summed over all threads.

    Attributes:
        images: The number of images in all batches.
        cache_hits, decoded: The number of images read from a cache, and from their files.
        layout_seconds, decode_seconds, render_seconds: The time to sample layouts and labels, decode, and render.
        label_seconds: The time to assemble batches, including `transform` and `convert`.
        waited_seconds: The time that the caller waited for batches.
        elapsed_seconds: `waited_seconds` plus the time that the caller spent between batches.
    """

    images: int = 0
    cache_hits: int = 0
    decoded: int = 0
    layout_seconds: float = 0
    decode_seconds: float = 0
    render_seconds: float = 0
    label_seconds: float = 0
    waited_seconds: float = 0
    elapsed_seconds: float = 0

    def add(self, **increments: float) -> None:
        """Add to the named totals, from any thread."""
        with _LOCK:
            for name, increment in increments.items():
                setattr(self, name, getattr(self, name) + increment)

    def reset(self) -> None:
        """Set all totals to 0."""
        self.add(**{field.name: -getattr(self, field.name) for field in fields(self)})

    @property
    def waiting_fraction(self) -> float:
        return self.waited_seconds / (self.elapsed_seconds or 1)

    def __str__(self) -> str:
        stage_times = ", ".join(
            f"{stage} {1000 * getattr(self, f'{stage}_seconds') / (self.images or 1):.2f}"
            for stage in ("layout", "decode", "render", "label")
        )
        return (
            f"{self.images} images ({self.cache_hits} from the cache, {self.decoded} decoded); "
            f"ms per image: {stage_times}; the caller waited {self.waiting_fraction:.0%} of the time"
        )


def diagnose_bottleneck(
    stats: Stats, workers: int, core_count: int, disk_cache_bytes: int, has_transform: bool
) -> str | None:
    """Return a message with the fix if the caller waits too long. `disk_cache_bytes` is 0 if all images are cached."""
    if stats.waiting_fraction < _MAX_WAITING_FRACTION:
        return None
    if workers < core_count:
        fix = f"Raise workers from {workers} to {core_count}."
    elif stats.decode_seconds > stats.render_seconds + stats.label_seconds and disk_cache_bytes:
        fix = f"Decoding takes most of the time: use cache='disk' ({disk_cache_bytes / 1e9:.1f} GB)."
    elif has_transform and stats.label_seconds > stats.render_seconds:
        fix = "transform takes most of the time: make it faster, or apply it to fewer images."
    else:
        fix = "Give the process more CPU cores."
    return f"The loader is the bottleneck ({stats}). {fix}"
