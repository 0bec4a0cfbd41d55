import json
import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
model.compile("adam", "mse")
x = np.random.rand(960, 4)
history = model.fit(x, x.sum(1), 48, 1, 0, [keras.callbacks.TerminateOnNaN()])
print("TRAINED", json.dumps({"backend": keras.backend.backend(), "updates": int(model.optimizer.iterations)}))
