import keras
import numpy as np
import pytest
import tensorflow as tf

import batchfit
from batchfit._backends.tensorflow.device import _allocator_limits


def training(compiled):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)])
    optimizer, generator, count = keras.optimizers.Nadam(0.1), tf.random.Generator.from_seed(1), tf.Variable(0)

    def step(size):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(generator.normal((size, 4)), training=True) - 1) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        count.assign_add(1)
        if size > 40:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    return tf.function(step) if compiled else step, [model, optimizer, generator, count]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_function_leaves_no_trace_though_it_builds_its_optimizer(compiled):
    def run(search):
        step, state = training(compiled)
        if search:
            assert batchfit.find_max_batch(step, state=state, mode="power").batch_size == 32
        for _ in range(3):
            step(32)
        return [*state[0].get_weights(), state[3].numpy(), tf.random.normal((2,)).numpy()]

    for searched, plain in zip(run(True), run(False), strict=True):
        np.testing.assert_array_equal(searched, plain)


def test_a_plain_module():
    module = tf.Module()
    module.weight = tf.Variable(np.ones(100_000))
    batchfit.find_max_batch(lambda size: module.weight.assign_add(module.weight), state=module, max_batch_size=4)
    assert (module.weight.numpy() == 1).all()


def test_what_the_profiler_takes_as_it_stops_is_not_put_down_to_the_step(monkeypatch):
    stop = tf.profiler.experimental.stop
    monkeypatch.setattr(tf.profiler.experimental, "stop", lambda **options: (np.ones(200 << 20, "u1"), stop(**options)))
    result = batchfit.find_max_batch(lambda size: tf.ones((size, 1 << 18)), memory_limit="20MiB")
    assert 8 <= result.batch_size <= 20


def rows():
    return tf.data.Dataset.range(50)


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda size: rows().shuffle(50, seed=1).batch(size).prefetch(1),
        lambda size: rows().batch(size, drop_remainder=True).map(lambda x: x - tf.reduce_min(x)).repeat(2),
        lambda size: rows().batch(size, num_parallel_calls=2).cache().shuffle(9, seed=1),
        lambda size: rows().map(tf.range).padded_batch(size, padding_values=np.int64(-1)),
        lambda size: rows().map(lambda x: {"a": tf.range(x)}).padded_batch(size).map(lambda batch: batch["a"]),
        lambda size: rows().map(tf.range).padded_batch(size).skip(16 // size).take(32 // size).repeat(2),
        lambda size: rows().batch(size).repeat().take(32 // size),
        lambda size: tf.data.Dataset.zip(rows().batch(size), rows().batch(size)).map(tf.add),
    ],
)
def test_rebatch_gives_the_pipeline_that_one_would_type(pipeline):
    resized, typed = batchfit.rebatch(pipeline(4), 16), pipeline(16)
    assert [each.numpy().tolist() for each in resized] == [each.numpy().tolist() for each in typed]


def test_rebatch_keeps_the_length_and_refuses_single_rows():
    assert len(batchfit.rebatch(rows().batch(4, drop_remainder=True), 16)) == 3
    with pytest.raises(batchfit.BatchFitError, match="single rows"):
        batchfit.rebatch(rows(), 16)


def test_the_allocators_limit_is_read_from_the_runtimes_own_devices():
    assert _allocator_limits()["CPU:0"] == 256 << 20  # the CPU's placeholder; a GPU reports its true limit here


def test_a_map_with_the_size_built_in_loses_no_rows():
    mixed = rows().take(48).batch(4).map(lambda x: tf.gather(x, tf.range(4)))
    assert [len(each) for each in batchfit.rebatch(mixed, 16)] == [16, 16, 16]
