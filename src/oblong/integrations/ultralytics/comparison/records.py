"""What the parent process and a side's process exchange, as JSON files."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Job:
    """One side's training call.

    Attributes:
        settings: The keyword arguments of `YOLO.train`.
        options: Options of oblong's trainer, in their checkpoint format. None selects the stock trainer.
        option_names: The keys of `options` that the user set.
        budget_seconds: The training time to sample. None trains to the end.
        is_subset: Whether the staged training set is a subset of the user's.
        result_path: The file that receives the `RunRecord`.
    """

    model: str
    settings: dict[str, object]
    options: dict[str, object] | None
    option_names: list[str]
    budget_seconds: float | None
    is_subset: bool
    result_path: str


@dataclass(kw_only=True)
class EpochRecord:
    """The timings of one epoch, or of its first steps.

    Attributes:
        is_mosaic_closed: Whether the epoch belongs to the last `close_mosaic` epochs.
        is_warmup: Whether it is excluded from the steady state, as the first epoch of each phase is.
        first_use_*: The part of the steps, images and training seconds that ran a batch shape for the first time.
        validation_seconds: None if the epoch had no validation.
        validation_batch_seconds: The part of `validation_seconds` that grows with the number of images.
        is_checkpoint_timed: False if `checkpoint_seconds` does not represent an epoch of the real run.
        end_seconds: The time from the start of the call to the end of the epoch.
    """

    is_mosaic_closed: bool
    is_warmup: bool
    is_complete: bool = False
    step_count: int = 0
    image_count: int = 0
    training_seconds: float = 0
    first_use_step_count: int = 0
    first_use_image_count: int = 0
    first_use_seconds: float = 0
    validation_seconds: float | None = None
    validation_batch_seconds: float = 0
    checkpoint_seconds: float = 0
    is_checkpoint_timed: bool = True
    end_seconds: float = 0
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The measurements of one training call. The image counts are those that the trainer accepted."""

    device: str
    batch_size: int
    train_image_count: int
    val_image_count: int
    validates_each_epoch: bool
    setup_seconds: float
    total_seconds: float
    epochs: list[EpochRecord]
    metrics: dict[str, float]
    peak_gpu_bytes: int | None
