"""Two real processes under each framework."""

import json

import pytest

from tests.integrations import logged_training
from tests.processes import TWO_RANK_ARGS, run_python
from tests.synthetic_datasets import write_dataset

IMAGE_COUNT, STEP_COUNT = 19, 5


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), IMAGE_COUNT)


@pytest.mark.parametrize(
    ("framework", "kind"),
    [(name, "oblong") for name in ("plain", "accelerate", "lightning", "transformers")]
    + [("lightning", "user dataset")],
)
def test_killed_run_resumes_with_identical_batches(framework, kind, data, tmp_path):
    # Killed in the first epoch, at its very end, and in the second.
    for steps in (2, STEP_COUNT - 2, 3, -1):
        run = run_python(
            *TWO_RANK_ARGS, "-m", logged_training.__name__, framework, kind, data, steps, cwd=tmp_path, check=steps < 0
        )
        assert steps < 0 or "SIGKILL" in run.stderr, run.stderr

    logs = [list(map(json.loads, (tmp_path / f"{rank}.jsonl").read_text().splitlines())) for rank in range(2)]
    for rank, log in enumerate(logs):
        reference_loader = logged_training.make_loader(kind, data, rank=rank, world_size=2)
        assert log == [logged_training.summarize_batch(batch) for _ in range(2) for batch in reference_loader]
    assert [step["canvas"] for step in logs[0]] == [step["canvas"] for step in logs[1]]
    first, second = (
        [*step["indices"] for log in logs for step in log[start : start + STEP_COUNT]] for start in (0, STEP_COUNT)
    )
    assert sorted(first) == sorted(second) == list(range(IMAGE_COUNT))
    assert first != second


def test_two_rank_scenarios(data, tmp_path):
    process = run_python(*TWO_RANK_ARGS, "-m", "tests.integrations.rank_scenarios", data, tmp_path)
    assert process.stdout.count("scenarios passed") == 2
