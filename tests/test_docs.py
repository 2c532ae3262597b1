"""The manual's `python` and `sh` blocks run, in order, in a directory with the files that they name."""

import re
import shlex

import pytest
from PIL import Image

from tests.processes import ROOT, run_python
from tests.synthetic_datasets import write_dataset

PAGES = sorted((ROOT / "docs").glob("*.md"))


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_code_blocks(p, "python") or find_code_blocks(p, "sh")], ids=lambda p: p.name
)
def test_docs_snippets_run(page, tmp_path):
    directory = write_dataset(tmp_path / "data", 12, val=4).parent
    (tmp_path / "data.yaml").write_text(f"path: data\n{(directory / 'data.yaml').read_text()}")
    Image.new("RGB", (481, 321)).save(tmp_path / "photo.jpg")
    (tmp_path / "sizes.csv").write_text("width,height\n1280,720\n480,640\n")
    for line in "".join(find_code_blocks(page, "sh")).splitlines():
        run_python("-m", *shlex.split(line), cwd=tmp_path)
    run_python("-c", "".join(find_code_blocks(page, "python")), cwd=tmp_path)


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_docs_links_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
