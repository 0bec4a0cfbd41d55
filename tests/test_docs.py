import json
import re
import subprocess
import sys

import pytest

from tools.pages import examples_in
from tools.processes import ROOT

PAGES = ["README.md", *sorted(f"docs/{each.name}" for each in (ROOT / "docs").glob("*.md"))]


def without_peaks(text):
    """A kernel's workspace differs a little from one processor to another."""
    return re.sub(r"it takes [\d.]+", "it takes", text)


def anchors_in(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


# The page on inference downloads models, and runs with the end-to-end tests.
@pytest.mark.parametrize("page", [each for each in PAGES if examples_in(each) and each != "docs/inference.md"])
def test_every_example_runs(page, capsys):
    namespace = {"__name__": "__main__"}
    for example in examples_in(page):
        exec(compile(example, page, "exec"), namespace)
    assert any("batchfit" in getattr(each, "__module__", getattr(each, "__name__", "")) for each in namespace.values())
    printed = without_peaks(capsys.readouterr().out).splitlines()
    quoted = re.findall(r"^#> (.*)", without_peaks((ROOT / page).read_text()), re.MULTILINE)
    assert [line for line in quoted if line not in printed] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text())
    assert [each for each in targets if not (ROOT / page).parent.joinpath(each).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", (ROOT / page).read_text()):
        assert anchor in anchors_in((ROOT / page).parent / target if target else ROOT / page)


@pytest.mark.parametrize(
    ("module", "missing"),
    [("keras", "keras"), ("keras_tuner", "keras-tuner"), ("lightning", "lightning"), ("transformers", "transformers")],
)
def test_a_missing_framework_gives_one_line_that_names_it(module, missing):
    hidden = ("keras", "keras_tuner", "lightning", "pytorch_lightning", "torch", "transformers")
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import batchfit.{module}"
    last_line = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith(f"ModuleNotFoundError: batchfit.{module} needs {missing}: run `pip install {missing}`")


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_stored_with_their_outputs_and_plots(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert all(cell["execution_count"] for cell in cells)
    assert any(cell["outputs"] for cell in cells)
    for cell in cells:
        has_a_picture = any("image/png" in output.get("data", {}) for output in cell["outputs"])
        assert has_a_picture == (".plot()" in "".join(cell["source"]))
