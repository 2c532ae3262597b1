import json
import re

import pytest

import oblong
from tests.datasets import samples
from tests.integrations.tiny_models import write_model_config
from tests.processes import make_import_blocker, run_python
from tests.synthetic_datasets import write_dataset

COMMANDS = ("plan", "check", "preview", "letterbox", "train", "val", "demo")


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", 12, val=4)


def test_cli_prints_version():
    assert run_python("-m", "oblong", "--version").stdout == f"oblong {oblong.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_cli_help_has_example(command, name):
    assert re.search(rf"\n +oblong {name} ", command(name, "--help").out)


@pytest.mark.parametrize("name", COMMANDS[:-1])
@pytest.mark.parametrize(
    ("args", "cause"),
    [(["empty"], "empty"), (["missing"], "missing"), (["data", "--size", "0"], "size"), (["data", "--sise"], "--size")],
)
def test_cli_invalid_argument_prints_one_message(command, data, monkeypatch, name, args, cause):
    monkeypatch.chdir(data.parents[1])
    (data.parents[1] / "empty").mkdir()
    model = ["--model", write_model_config(data.parent)]  # the default model is a download
    target = {"preview": ["--out=out.png"], "letterbox": ["--out=out"], "train": model, "val": model}.get(name, [])
    result = command(name, *args, *target, status=2)
    assert cause in result.err.splitlines()[-1] and not result.out


@pytest.mark.parametrize(("arg", "fix"), [("mixupp=1", "Did you mean mixup"), ("epochs=0", "epochs must")])
def test_train_invalid_setting_is_named(command, data, tmp_path, arg, fix):
    assert fix in command("train", data, "--out", tmp_path / "run", arg, status=2).err


def test_cli_without_torch_supports_all_but_training(data, tmp_path):
    def run(*args):
        code = make_import_blocker("torch", "ultralytics") + "import oblong.cli; oblong.cli.main()"
        return run_python("-c", code, *args, cwd=tmp_path, check=False)

    for args in (["plan", "--plot=a.png"], ["check"], ["preview", "--out=b.png"], ["letterbox", "--out=c"]):
        assert run(*args, data).returncode == 0
    train_process = run("train", data)
    assert (
        train_process.returncode == 2
        and train_process.stderr.count("\n") == 1
        and "[ultralytics]" in train_process.stderr
    )


def test_train_prints_results_and_protects_previous_run(command, data, tmp_path):
    args = [
        "train",
        data,
        "--model",
        write_model_config(tmp_path),
        "--epochs=1",
        "--size=96",
        "--out",
        tmp_path / "run",
    ]
    lines = command(*args, "plots=False").out.splitlines()
    assert lines[0].startswith("mAP50(B): ") and "pixels saved" in lines[-2]
    assert lines[-1] == f"Weights: {tmp_path / 'run/weights/best.pt'}"
    assert "contains another run" in command(*args, status=2).err
    assert "finished run" in command(*args, "--resume", status=2).err


@pytest.mark.parametrize("size", ["384x640", "384,640", "(384, 640)"])
def test_plan_fixed_size_is_height_by_width(command, tmp_path, size):
    (table := tmp_path / "sizes.csv").write_text("width,height\n1280,720\n")
    report = json.loads(command("plan", table, "--size", size, "--json").out)
    assert report["canvases"] == [{"height": 384, "width": 640, "images": 1}]


def test_plan_reports_pixel_counts(command, tmp_path):
    table = samples.write_file(tmp_path / "sizes.csv", "width,height\n" + "1280,720\n" * 32 + "480,640\n" * 16)
    report = json.loads(command("plan", table, "--json").out)
    content, batchings = 32 * 360 * 640 + 16 * 640 * 480, report["batchings"]
    assert (batchings["square"]["pixels"], batchings["oblong"]["pixels"]) == (
        48 * 640 * 640,
        32 * 384 * 640 + 16 * 640 * 480,
    )
    assert batchings["square"]["padding"] == pytest.approx(1 - content / (48 * 640 * 640))
    assert [batching["shuffles"] for batching in batchings.values()] == [True, False, True]
    assert (report["best_fixed"]["height"], report["best_fixed"]["width"]) == (352, 640)
    assert re.search(r"384x640 +32 ", command("plan", table).out)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffHeight;Width\r\n\r\n720;1280\r\n640;480\r\n",
        "file\twidth (px)\theight (px)\na.jpg\t1280.0\t720.0\nb.jpg\t480\t640",
        "# width height\n1.280000000000000000e+03 7.2E+02\n4.8e+02 6.4e+02\n",
        '# sizes\n"w","h"\n"1,280","720"\n480, 640\n,\n',
    ],
)
def test_plan_size_table_variants_match_clean_file(command, tmp_path, text):
    clean = samples.write_file(tmp_path / "clean.csv", "width,height\n1280,720\n480,640\n")
    assert command("plan", samples.write_file(tmp_path / "sizes.csv", text)).out == command("plan", clean).out


@pytest.mark.parametrize(
    "text",
    ["1280,720\n", "width,height\n", "width,height\n1280,tall\n", "w,h\n1.000,5\n", "file,w,h\na,4,5\nTotal,4,5\n"],
)
def test_plan_ambiguous_size_table_is_refused(command, tmp_path, text):
    assert "sizes.csv" in command("plan", samples.write_file(tmp_path / "sizes.csv", text), status=2).err


def test_check_reports_problems_classes_and_small_objects(command, tmp_path):
    data = samples.write_yolo(tmp_path)
    data.write_text("train: images/train\nnames: ['[bold]cat[/x]', dog]\n")
    assert "[bold]cat[/x]" in command("check", data).out
    with (tmp_path / "labels/train/wide.txt").open("a") as rows:
        rows.write("0 0.5 0.5 0.001 0.001\n1 0.5 oops\n")
    assert re.search(r"wide\.txt\D+4", command("check", data, status=1).out)
    report = json.loads(command("check", data, "--json", status=1).out)
    (split,) = report["splits"]
    assert report["problems"] == 1
    assert [(row["objects"], row["too_small"]) for row in split["classes"]] == [(2, 1), (2, 0)]


def test_check_escapes_unencodable_class_name(tmp_path):
    data = samples.write_file(samples.write_yolo(tmp_path), "train: images/train\nnames: [zo\xeb, dog]\n")
    assert "zo\\xeb" in run_python("-m", "oblong", "check", data, PYTHONIOENCODING="ascii").stdout


def test_check_decode_finds_damaged_image(command, data):
    damaged_path = data.parent / "images/train/0005.png"
    content = damaged_path.read_bytes()
    damaged_path.write_bytes(content[:100] + bytes(200) + content[300:])
    command("check", data)
    assert "0005.png" in command("check", data, "--decode", status=1).out
