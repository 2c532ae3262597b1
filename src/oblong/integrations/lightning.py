"""The Lightning integration."""

from oblong.integrations import require_extra

require_extra("lightning", "lightning")

import lightning  # noqa: E402


class ExactResume(lightning.Callback):
    """Keeps the checkpoints of a resumed run exact.

    After resuming from an epoch's last step, Lightning 2.6 does not count the next epoch as started. It then treats
    later checkpoints as finished epochs, skips the loader's state in them, and repeats batches.
    """

    def on_train_batch_start(self, trainer: lightning.Trainer, *_: object, **__: object) -> None:
        epochs = trainer.fit_loop.epoch_progress
        if epochs.current.ready == epochs.current.completed:
            epochs.increment_ready()
            epochs.increment_started()
