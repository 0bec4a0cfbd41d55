"""Writes the stubs that show an editor each option, with its default and meaning: `make stubs`.

`help()` reads the signature that `OptionSet.shown_by` makes when the module runs. An editor runs nothing.
"""

import ast
import importlib
import inspect
import subprocess
import sys
import textwrap

from tools.processes import ROOT

MODULES = (
    "batchfit._api.find",
    "batchfit.keras",
    "batchfit.keras_tuner",
    "batchfit.lightning",
    "batchfit.transformers",
)
HEADER = "# Written by `make stubs`, from the module beside it and _core/options.py.\n"


def path_of(module, suffix):
    return ROOT.joinpath(*module.split(".")).with_suffix(suffix)


def _option_types():
    tree = ast.parse(path_of("batchfit._core.options", ".py").read_text())
    options = next(node for node in tree.body if getattr(node, "name", None) == "Options")
    return {field.target.id: ast.unparse(field.annotation) for field in options.body if hasattr(field, "annotation")}


def _signature(node, function):
    """The parameters that the function has once it runs, with their types as the source writes them."""
    types = _option_types()
    types |= {argument.arg: ast.unparse(argument.annotation) for argument in ast.walk(node.args) if _is_typed(argument)}
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        kind = types.get(name)
        if parameter.default is None and kind != "Any" and "None" not in kind:
            kind += " | None"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parameters.append(f"{name}: {kind}{default}" if kind else name)
    return ", ".join(parameters)


def _is_typed(node):
    return isinstance(node, ast.arg) and node.annotation is not None


def _docstring(text):
    return textwrap.indent(f'"""{text}\n"""' if "\n" in text else f'"""{text}"""', "    ")


def _function(node, function):
    takes_options = hasattr(function, "__signature__")
    parameters = _signature(node, function) if takes_options else ast.unparse(node.args)
    body = f"\n{_docstring(function.__doc__)}" if function.__doc__ else " ..."
    return f"def {node.name}({parameters}) -> {ast.unparse(node.returns)}:{body}"


def _class(node, kind):
    attributes = [part for part in ast.walk(node) if isinstance(part, ast.AnnAssign) and _is_public(part.target.attr)]
    members = [f"{attribute.target.attr}: {ast.unparse(attribute.annotation)}" for attribute in attributes]
    for method in node.body:
        is_own = isinstance(method, ast.FunctionDef) and not hasattr(kind.__base__, method.name)
        if getattr(method, "name", None) == "__init__" or (is_own and _is_public(method.name)):
            members.append(_function(method, getattr(kind, method.name)))
    bases = ", ".join(map(ast.unparse, node.bases))
    body = textwrap.indent("\n".join(members), "    ")
    return f"class {node.name}({bases}):\n{_docstring(ast.get_docstring(node))}\n{body}"


def _is_public(name):
    return not name.startswith("_")


def stub_of(module_name):
    module, tree = importlib.import_module(module_name), ast.parse(path_of(module_name, ".py").read_text())
    parts = ["from collections.abc import Callable, Iterable", "from typing import Literal"]
    parts += ["from batchfit._core.options import LossReduction, Mode, Objective, Scaling"]
    parts += [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            write = _class if isinstance(node, ast.ClassDef) else _function
            parts.append(write(node, getattr(module, node.name)))
    text = "\n".join(parts)
    # ruff drops the imports that the stub has no use for.
    for command in (["check", "--fix-only"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", path_of(module_name, ".pyi")]
        text = subprocess.run(ruff, input=text, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    return HEADER + text


if __name__ == "__main__":
    for name in MODULES:
        path_of(name, ".pyi").write_text(stub_of(name))
