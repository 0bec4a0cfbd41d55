"""Runs the notebooks, and stores what they show so that they can be read without being run."""

import re
import tempfile

import nbclient
import nbformat

from tests.processes import ROOT

#: Python starts a warning with the path of the code that it blames, and ends it with that code.
OUR_WARNING = re.compile(r"(?:BatchFit|MemoryLeak)Warning: .*\n")


def without_noise(output):
    """Of standard error, only batchfit's warnings are kept. The rest is start-up chatter with the machine's paths."""
    if output.get("name") == "stderr":
        output.text = "".join(OUR_WARNING.findall(output.text))
    is_blank = output.get("text") == "" or output.get("data") == {"text/plain": ""}
    return [] if is_blank else [output]


if __name__ == "__main__":
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        metadata = nbformat.from_dict(notebook.metadata)
        with tempfile.TemporaryDirectory() as folder:
            nbclient.execute(notebook, cwd=folder, timeout=120, record_timing=False)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [kept for output in cell.outputs for kept in without_noise(output)]
        notebook.metadata = metadata
        nbformat.write(notebook, path)
