import re
import subprocess
import sys

import pytest

from tests.pages import examples_in
from tests.processes import ROOT

PAGES = ["README.md", *sorted(f"docs/{each.name}" for each in (ROOT / "docs").glob("*.md"))]


# The page on inference downloads models, and runs with the end-to-end tests.
@pytest.mark.parametrize("page", [each for each in PAGES if examples_in(each) and each != "docs/inference.md"])
def test_every_example_runs(page):
    namespace = {"__name__": "__main__"}
    for example in examples_in(page):
        exec(compile(example, page, "exec"), namespace)
    assert any("batchfit" in getattr(each, "__module__", getattr(each, "__name__", "")) for each in namespace.values())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text())
    assert [each for each in targets if not (ROOT / page).parent.joinpath(each).exists()] == []


@pytest.mark.parametrize(
    ("module", "missing"),
    [("keras", "keras"), ("keras_tuner", "keras-tuner"), ("lightning", "lightning"), ("transformers", "transformers")],
)
def test_a_missing_framework_gives_one_line_that_names_it(module, missing):
    hidden = ("keras", "keras_tuner", "lightning", "pytorch_lightning", "torch", "transformers")
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import batchfit.{module}"
    last_line = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith(f"ModuleNotFoundError: batchfit.{module} needs {missing}: run `pip install {missing}`")
