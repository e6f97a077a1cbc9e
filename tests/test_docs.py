"""The manual and the notebooks run as written."""

import os
import re
import shlex
from pathlib import Path

import matplotlib
import nbclient
import nbformat
import pytest

import taskzoo as tz
from taskzoo.cli import main
from taskzoo.inference.fits.population import PopulationFit

matplotlib.use("Agg")
ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
pytestmark = pytest.mark.filterwarnings("ignore:The scores of")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.mark.slow
def test_the_readmes_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = find_code_blocks(ROOT / "README.md", "python")
    namespace = {}
    exec(code, namespace)
    assert namespace["fit"].diagnose().ok
    assert namespace["ranking"].index[-1] == "pooled"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "(?:python|sh)")], ids=lambda page: page.stem
)
@pytest.mark.slow
def test_every_snippet_runs(page, tmp_path, monkeypatch):
    """A fit that does not converge is an error here, as in all tests."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for code in find_code_blocks(page, "python"):
        exec(code, namespace)
    for line in "".join(find_code_blocks(page, "sh")).splitlines():
        assert main(shlex.split(line.removeprefix("taskzoo "))) == 0


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebooks_run(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, 4)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    if "downloaded on first use" in path.read_text("utf-8") and not os.environ.get("TASKZOO_DATA"):
        pytest.skip("set TASKZOO_DATA to a directory of the original files")
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=1200)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


def test_notebooks_keep_their_outputs():
    assert len(NOTEBOOKS) == 8
    for path in NOTEBOOKS:
        outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]
        assert any("image/png" in output.get("data", {}) for output in outputs)
        assert not any(output["output_type"] == "error" for output in outputs)
        assert "ConvergenceWarning" not in str(outputs)


def test_the_reference_names_everything():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    members = [name for name in dir(PopulationFit) if not name.startswith("_")]
    assert [name for name in [*(f"tz.{name}" for name in tz.__all__), *members] if f"`{name}`" not in text] == []


def test_links_and_anchors_resolve():
    for page in [*ROOT.glob("*.md"), *PAGES]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
