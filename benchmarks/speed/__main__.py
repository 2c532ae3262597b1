"""Time oblong and its peers in alternation, and print ratios of medians. The machine must be idle.

python -m benchmarks.speed --shared ../shared/data
"""

import argparse
import os
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.offline import keep_ultralytics_offline
from benchmarks.speed.calls import CALLS
from benchmarks.speed.loaders import WORKLOADS, compare_loaders

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "--shared", type=Path, default="../shared/data", help="contains coco128, tiny_coco, drone and sizes"
)
parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "oblong-speed"))
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument(
    "--only", nargs="+", default=["*"], help=f"patterns of: {'; '.join([*CALLS, *(w.name for w in WORKLOADS)])}"
)
options = parser.parse_args()
keep_ultralytics_offline(options.work)
os.environ["OBLONG_CACHE_DIR"] = str(options.work / "cache")

for name, call in CALLS.items():
    if any(fnmatch(name, pattern) for pattern in options.only):
        call(options.shared, options.work)
for workload in WORKLOADS:
    if any(fnmatch(workload.name, pattern) for pattern in options.only):
        compare_loaders(workload, options.shared, options.work, options.rounds)
