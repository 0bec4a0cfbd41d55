"""Keras's ResNet-50 on JAX, at a batch size that does not fit. Argument: "cuda", or "cpu" for a tiny run."""

import sys

from tools.rig import capping

ON_GPU = sys.argv[1] == "cuda"
if ON_GPU:
    capping.cap_card("jax")

import keras  # noqa: E402
import numpy as np  # noqa: E402

from batchfit.keras import BatchFit  # noqa: E402

size, side = (256, 128) if ON_GPU else (2, 32)
model = keras.applications.ResNet50(weights=None, input_shape=(side, side, 3), classes=10)
if not ON_GPU:  # the first block alone, which compiles in seconds
    features = keras.layers.GlobalAveragePooling2D()(model.get_layer("conv2_block1_out").output)
    model = keras.Model(model.input, keras.layers.Dense(10, "softmax")(features))
model.compile(keras.optimizers.SGD(1e-3), "sparse_categorical_crossentropy")
images = np.random.default_rng(0).random((4 * size, side, side, 3), "float32")
history = model.fit(images, np.arange(len(images)) % 10, size, callbacks=[callback := BatchFit()], verbose=0)
result = callback.result
print(f"VERDICT {result.batch_size} x {result.accumulation_steps}, limited by {result.limited_by} on {result.device}")
assert np.isfinite(history.history["loss"]).all()
assert (result.limited_by == "memory") == ON_GPU
