"""Train each side on each dataset, append a row for each run, and report. Runs that have a row are skipped.

python -m benchmarks.accuracy --shared ../shared/data --cores 0 1
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock, Timeout

from benchmarks.accuracy.data import prepare_dataset
from benchmarks.accuracy.table import EXPERIMENTS, RUNS, read_rows
from benchmarks.offline import keep_ultralytics_offline
lazy from benchmarks.accuracy.report import print_report


def run_worker(cores, options):
    """Execute each run that has no row and that no other worker has locked."""
    os.sched_setaffinity(0, cores)
    for run in [run for pattern in options.only for run in RUNS if fnmatch(run.name, pattern)]:
        run_directory = options.work / "runs" / run.name
        run_directory.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(run_directory / "lock", timeout=0):
                if run.name not in read_rows(options.rows):
                    execute_run(run, run_directory, options)
        except Timeout:
            continue


def execute_run(run, run_directory, options):
    with FileLock(options.work / "data.lock"):
        data = prepare_dataset(run.dataset, options.shared, options.work)
    experiment = EXPERIMENTS[run.dataset]
    settings = experiment.settings | {"epochs": run.epochs, "seed": run.seed, "device": options.device}
    weights = str(options.shared.absolute() / "weights/yolov8n-coco.safetensors") if experiment.is_pretrained else None
    job = {"data": str(data), "directory": str(run_directory), "model": experiment.model, "weights": weights}
    job |= {"is_oblong": run.side == "oblong", "settings": settings}
    with (run_directory / "log.txt").open("w") as log:
        command = [sys.executable, "-m", "benchmarks.accuracy.run", json.dumps(job)]
        subprocess.run(command, stdout=log, stderr=log, check=True)
    row = {"name": run.name, "date": str(date.today()), "cores": os.process_cpu_count()} | settings
    row |= json.loads((run_directory / "result.json").read_text())
    with options.rows.open("a") as rows:
        print(json.dumps(row), file=rows)
    print(f"{run.name}: {row['seconds']} s, mAP {row['selection']['map']} on the selection split", flush=True)


def parse_core_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shared", type=Path, default="../shared/data", help="holds the datasets and weights")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "oblong-accuracy"))
    parser.add_argument("--rows", type=Path, default=Path(__file__).with_name("rows.jsonl"))
    parser.add_argument("--only", nargs="*", default=["*"], help="patterns of run names, such as 'vhr10/stock-*'")
    parser.add_argument(
        "--cores", nargs="+", type=parse_core_range, default=[[0]], help="0 1, or 0-7 8-15: a run on each"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", type=Path, default="docs/accuracy.png")
    options = parser.parse_args()
    keep_ultralytics_offline(options.work)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda cores: run_worker(cores, options), options.cores))
    print_report(read_rows(options.rows), options.plot)


main()
