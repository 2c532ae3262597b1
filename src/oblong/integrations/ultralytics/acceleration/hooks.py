"""What the trainer mixins share."""

from typing import TYPE_CHECKING, Any

from ultralytics.utils import LOGGER, RANK

from oblong.integrations.ultralytics.options import TrainerOptions

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class TrainerHooks(_Trainer):
    """The base of a mixin that precedes any Ultralytics trainer. Type checkers allow all of that trainer's members."""

    options: TrainerOptions


def log_on_main_rank(message: str) -> None:
    if RANK <= 0:
        LOGGER.info(f"oblong: {message}")
