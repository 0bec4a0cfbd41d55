"""Runs the notebooks, and stores what they show so that they can be read without being run."""

import re
import tempfile

import nbclient
import nbformat

from tools.processes import ROOT

#: Python starts a warning with the path of the code that it blames, and ends it with that code.
OUR_WARNING = re.compile(r"(?:BatchFit|MemoryLeak)Warning: .*\n")
TENSORFLOWS_WARNING = re.compile(r"WARNING:tensorflow:.*\n")


def without_noise(output):
    """Of the warnings, only batchfit's are kept. The frameworks' own name paths and addresses of one machine."""
    if output.get("name") == "stderr":
        output.text = "".join(OUR_WARNING.findall(output.text))
    if output.get("name") == "stdout":
        output.text = TENSORFLOWS_WARNING.sub("", output.text)
    is_blank = output.get("text") == "" or output.get("data") == {"text/plain": ""}
    return [] if is_blank else [output]


if __name__ == "__main__":
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        metadata = nbformat.from_dict(notebook.metadata)
        with tempfile.TemporaryDirectory() as folder:
            nbclient.execute(notebook, cwd=folder, timeout=120, record_timing=False, coalesce_streams=True)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [kept for output in cell.outputs for kept in without_noise(output)]
        notebook.metadata = metadata
        nbformat.write(notebook, path)
