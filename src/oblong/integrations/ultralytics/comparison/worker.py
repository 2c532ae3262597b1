"""The process of one side: `python -m oblong.integrations.ultralytics.comparison.worker JOB.json`."""

import sys
from pathlib import Path

import msgspec
import ultralytics

from oblong.integrations.ultralytics.comparison.recorder import Recorder
from oblong.integrations.ultralytics.comparison.records import Job
from oblong.integrations.ultralytics.comparison.sampling import SamplingRecorder
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.registry import get_trainer_class


def run_job(job: Job) -> None:
    recorder = Recorder() if job.budget_seconds is None else SamplingRecorder(job.budget_seconds, job.is_subset)
    model = ultralytics.YOLO(job.model)  # oblong's own class would give the stock side oblong's trainer
    trainer_class = None
    if job.options is not None:
        options = TrainerOptions.from_stored(job.options)
        changes = {name: getattr(options, name) for name in job.option_names}
        trainer_class = get_trainer_class(model).with_options(**changes)
    for event, callback in recorder.get_callbacks().items():
        model.add_callback(event, callback)
    model.train(trainer=trainer_class, **job.settings)
    Path(job.result_path).write_bytes(msgspec.json.encode(recorder.build_record(model.trainer)))


if __name__ == "__main__":
    run_job(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Job))
