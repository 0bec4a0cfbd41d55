"""Padded rows of uneven length under Keras."""

import keras
import numpy as np
import pytest

from batchfit._recovery.by_length import measuring
from batchfit.keras import BatchFit

WIDTH, ROWS = 64, 96


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    def seconds_of(run, batch):
        run(batch)
        return 60 + np.prod(keras.tree.flatten(batch)[0].shape)

    monkeypatch.setattr(measuring, "seconds_of", seconds_of)


def texts(count):
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(2, 0.6, count).clip(2, WIDTH)
    x = generator.integers(1, 20, (count, WIDTH)) * (np.arange(WIDTH) < lengths[:, None])
    return x.astype("int32"), (x[:, 0] % 3).astype("int32"), (x % 3).astype("int32")


def net(tags=False, mask_zero=True, is_flat=False, has_metric=True, dropout=0.0):
    keras.utils.set_random_seed(0)
    hidden = [
        keras.layers.Embedding(20, 8, keras.initializers.RandomNormal(0, 2), mask_zero=mask_zero),
        keras.layers.Dropout(dropout),
    ]
    hidden += [] if tags else [keras.layers.Flatten() if is_flat else keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential(
        [keras.Input((WIDTH if is_flat else None,), dtype="int32"), *hidden, keras.layers.Dense(3, "softmax")]
    )
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"] * has_metric)
    return model


def fitted(model, y, *callbacks):
    history = model.fit(texts(ROWS)[0], y, batch_size=32, shuffle=False, verbose=0, callbacks=callbacks).history
    return np.concatenate([weight.ravel() for weight in model.get_weights()]), history


@pytest.mark.parametrize(
    ("settings", "is_cut"),
    [
        ({}, True),
        ({"tags": True, "has_metric": False}, True),
        ({"tags": True}, False),
        ({"mask_zero": False}, False),
        ({"mask_zero": False, "is_flat": True}, False),
    ],
    ids=["classes", "tags", "an accuracy over all positions", "no mask", "one width"],
)
def test_the_update_and_the_logs_are_the_own(settings, is_cut, capsys):
    y = texts(ROWS)[2 if settings.get("tags") else 1]
    own, own_history = fitted(net(**settings), y)
    ours, history = fitted(net(**settings), y, BatchFit(effective_batch_size="keep"))
    np.testing.assert_allclose(ours, own, atol=1e-5)
    assert history == {name: pytest.approx(values, rel=1e-5) for name, values in own_history.items()}
    assert ("sorted by length" in capsys.readouterr().out) == is_cut


def test_dropout_is_on_again_after_the_check(capsys):
    y, callback = texts(ROWS)[1], BatchFit(effective_batch_size="keep")
    (without, _), (ours, _) = fitted(net(), y), fitted(net(dropout=0.5), y, callback)
    assert "sorted by length" in capsys.readouterr().out
    assert abs(ours - without).max() > 1e-3


def test_evaluation_and_prediction_are_cut_and_keep_their_order(monkeypatch):
    from batchfit._trainers.keras.evaluation import EvaluationStep

    def run(step, part, *arguments, original=EvaluationStep.run):
        widths.add(keras.tree.flatten(part.batch)[0].shape[1])
        return original(step, part, *arguments)

    monkeypatch.setattr(EvaluationStep, "run", run)
    model, (x, y, _), settings = net(), texts(32 * 70), {"batch_size": 32, "verbose": 0}
    for call, data in ((model.predict, [x]), (model.evaluate, [x, y])):
        widths = set()
        np.testing.assert_allclose(call(*data, callbacks=[BatchFit()], **settings), call(*data, **settings), 1e-5)
        assert min(widths) < WIDTH


def net_with_flags():
    """Its second input is averaged without a mask."""
    keras.utils.set_random_seed(0)
    inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
    embeddings = [keras.layers.Embedding(20, 8, "he_normal", mask_zero=masks) for masks in (True, False)]
    means = [keras.layers.GlobalAveragePooling1D()(embed(x)) for embed, x in zip(embeddings, inputs, strict=True)]
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(keras.layers.Concatenate()(means)))
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    return model


def flagged_at(position, tokens):
    return [tokens, ((tokens > 0) & (np.arange(WIDTH) == position)).astype("int32")]


def test_a_row_whose_second_input_is_all_padding_does_not_show_that_it_may_be_trimmed():
    def weights(*callbacks):
        model, (tokens, y, _) = net_with_flags(), texts(ROWS)
        model.fit(flagged_at(6, tokens), y, batch_size=32, shuffle=False, verbose=0, callbacks=list(callbacks))
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    np.testing.assert_allclose(weights(BatchFit(effective_batch_size="keep")), weights(), atol=1e-5)


def test_a_rare_second_input_without_a_mask_keeps_its_predictions():
    model, x, settings = net_with_flags(), flagged_at(15, texts(32 * 70)[0]), {"batch_size": 32, "verbose": 0}
    np.testing.assert_allclose(model.predict(x, callbacks=[BatchFit()], **settings), model.predict(x, **settings), 1e-5)
