"""Stock Ultralytics against oblong for several models and settings, as one table. Run nothing else meanwhile.

python -m benchmarks.training DATA --rows yolo11n yolo11n-compile --epochs 100
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.offline import keep_ultralytics_offline

# Each row holds keyword arguments of `compare_training`.
ROWS = {
    "yolo11n": {"model": "yolo11n.yaml"},
    "yolo11n-cache": {"model": "yolo11n.yaml", "stock": {"cache": "ram"}},
    "yolo11n-compile": {"model": "yolo11n.yaml", "stock": {"cache": "ram", "compile": True}},
    "yolo11n-batch128": {"model": "yolo11n.yaml", "settings": {"batch": 128}},
    "yolo26n": {"model": "yolo26n.yaml"},
    "yolo26n-compile": {"model": "yolo26n.yaml", "stock": {"cache": "ram", "compile": True}},
    "yolo11m": {"model": "yolo11m.yaml"},
    "yolo11n-seg": {"model": "yolo11n-seg.yaml"},
}
COLUMNS = {
    "Images a second": lambda side: f"{side.images_per_second:,.0f}",
    "Start-up, s": lambda side: f"{side.startup_seconds:.0f}",
    "Whole run, s": lambda side: f"{side.total_seconds:,.0f}",
    "GPU memory, GB": lambda side: f"{side.peak_gpu_bytes / 1e9:.1f}" if side.peak_gpu_bytes else "-",
    "mAP50-95": lambda side: f"{side.final_map:.3f}" if side.metrics else "-",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a dataset; a -seg row needs polygons")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["yolo11n", "yolo26n", "yolo11m"])
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--seconds", type=float, default=30, help="the training time to sample on each side")
    parser.add_argument("--train", action="store_true", help="train to the end, instead of projecting")
    parser.add_argument("--cuda-graphs", action="store_true", help="enable CUDA graphs on oblong's side")
    parser.add_argument("--json", type=Path, help="a file that receives each row's full result as one line")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as config_directory:
        keep_ultralytics_offline(Path(config_directory))
        from oblong.integrations.ultralytics.comparison import compare_training

        print(f"| Row (stock / oblong) | {' | '.join(COLUMNS)} | Speedup |\n{'|---' * (len(COLUMNS) + 2)}|")
        for name in args.rows:
            settings = {"epochs": args.epochs, "imgsz": args.size} | ROWS[name].get("settings", {})
            result = compare_training(
                args.data,
                **ROWS[name] | {"settings": settings},
                oblong={"cuda_graphs": args.cuda_graphs},
                train=args.train,
                seconds=args.seconds,
                log=lambda message: print(message, file=sys.stderr),
            )
            cells = [f"{format_cell(result.stock)} / {format_cell(result.oblong)}" for format_cell in COLUMNS.values()]
            print(f"| {name} | {' | '.join(cells)} | {result.speedup:.2f}x |", flush=True)
            if args.json:
                with args.json.open("a") as file:
                    print(json.dumps({"row": name} | asdict(result)), file=file)


if __name__ == "__main__":
    main()
