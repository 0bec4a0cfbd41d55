"""A program that was written against release 0.1.0 keeps working."""

import json

import pytest

from tests.released.programs import FILES, public_names

RELEASED = json.loads((FILES / "names.json").read_text())
#: How far the callbacks grow a batch is the one default that has changed.
NEW_DEFAULTS = {"objective": "'auto'", "min_steps_per_epoch": "None"}
CALLBACKS = ("batchfit.keras.BatchFit", "batchfit.lightning.BatchFit", "batchfit.keras_tuner.BatchFitHyperModel")


@pytest.fixture(scope="module")
def today():
    return public_names()


def positional(parameters):
    return [name for name, kind, _ in parameters if kind != "KEYWORD_ONLY"]


@pytest.mark.parametrize("name", RELEASED)
def test_every_call_takes_the_same_arguments_in_the_same_order_with_the_same_defaults(name, today):
    for method, released in RELEASED[name]["calls"].items():
        current = today[name]["calls"][method]
        assert positional(current)[: len(positional(released))] == positional(released)
        defaults = {parameter: default for parameter, _, default in current}
        expected = {parameter: default for parameter, _, default in released}
        if name in CALLBACKS and method == "__init__":
            expected |= NEW_DEFAULTS
        if name == "batchfit.explain":  # what was required has a default now
            expected["batch_size"] = "None"
        assert {parameter: defaults.pop(parameter) for parameter in expected} == expected
        assert all(defaults.values()), "a new parameter needs a default"


@pytest.mark.parametrize("name", [name for name in RELEASED if "fields" in RELEASED[name]])
def test_every_class_keeps_its_fields_properties_and_bases(name, today):
    released, current = RELEASED[name], today[name]
    assert current["fields"][: len(released["fields"])] == released["fields"]
    assert set(current["properties"]) >= set(released["properties"])
    assert set(current["bases"]) >= set(released["bases"])
