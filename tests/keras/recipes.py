"""Keras programs of ordinary kinds: 100 rows in batches of 32, for two epochs. Each gives a model and its data."""

import keras
import numpy as np
from keras import layers, ops

BACKEND = keras.backend.backend()
ROWS = 100
_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(ROWS, 6)).astype("float32"), _rng.normal(size=(ROWS, 4)).astype("float32")
LABELS, WEIGHTS = _rng.integers(4, size=ROWS), _rng.uniform(0, 2, ROWS).astype("float32")
TOKENS = (_rng.integers(1, 4, (ROWS, 5)) * (np.arange(5) < _rng.integers(1, 6, (ROWS, 1)))).astype("int32")


def body(*middle, last=None, regularizer=None):
    first = layers.Dense(16, "tanh", kernel_regularizer=regularizer)
    hidden = [layers.Dense(16, "tanh") for _ in range(3)]
    return keras.Sequential([keras.Input((6,)), first, *middle, *hidden, layers.Dense(4, last)])


def sgd(rate=0.05, **settings):
    return keras.optimizers.SGD(rate, momentum=0.9, **settings)


def mean_with_schedule_and_average():
    rate = keras.optimizers.schedules.CosineDecay(0.1, 8)
    optimizer = sgd(rate, use_ema=True, ema_momentum=0.5, global_clipnorm=0.2)
    return body(regularizer="l2"), {"optimizer": optimizer, "loss": "mse", "metrics": ["mae"]}, {"x": X, "y": Y}


def summed():
    loss = keras.losses.MeanSquaredError("sum")
    return body(), {"optimizer": sgd(0.002), "loss": loss}, {"x": X, "y": Y, "sample_weight": WEIGHTS}


def class_weights_and_loss_scale():
    optimizer = keras.optimizers.LossScaleOptimizer(sgd(), dynamic_growth_steps=2)
    loss = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    data = {"x": X, "y": LABELS, "class_weight": {0: 0.0, 1: 5.0, 2: 1.0, 3: 0.2}}
    return body(last="softmax"), {"optimizer": optimizer, "loss": loss, "metrics": ["accuracy"]}, data


def masked_tokens():
    stack = [layers.Embedding(4, 16, mask_zero=True), layers.Dense(16, "tanh"), layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *stack])
    settings = {"optimizer": sgd(0.5), "loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    return model, settings, {"x": TOKENS, "y": TOKENS[:, ::-1].copy()}


def several_outputs():
    """Without a short batch, which TensorFlow weighs in each output's log by whether its trace knows the rows."""
    hidden = body()(inputs := keras.Input((6,)))
    model = keras.Model(inputs, {name: layers.Dense(4, name=name)(hidden) for name in "ab"})

    def own_loss(y_true, y_pred):
        return ops.mean(ops.abs(y_true - y_pred) ** 3, axis=-1)

    settings = {"optimizer": sgd(0.01), "loss": {"a": "mse", "b": own_loss}, "loss_weights": {"a": 1, "b": 0.3}}
    return model, settings, {"x": X[:96], "y": {"a": Y[:96], "b": -Y[:96]}}


def sum_with_a_penalty():
    loss = keras.losses.MeanSquaredError("sum")
    return body(regularizer=keras.regularizers.L2(1.0)), {"optimizer": sgd(0.002), "loss": loss}, {"x": X, "y": Y}


def dice():
    data = {"x": X, "y": (Y > 0.5).astype("float32")}
    return body(last="sigmoid"), {"optimizer": sgd(1.0), "loss": keras.losses.Dice()}, data


def over_the_positives():
    """It has a value for each row, and yet goes by the whole batch. Few batches have a positive."""

    def loss(y_true, y_pred):
        return ops.mean(ops.square(y_true - y_pred), -1) / ops.maximum(1.0, ops.sum(ops.cast(y_true > 2, "float32")))

    return body(), {"optimizer": sgd(), "loss": loss}, {"x": X, "y": Y}


class Decorrelating(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(ops.square(ops.matmul(ops.transpose(x), x) / 32)))
        return x


def added_loss():
    model = body(Decorrelating(), layers.Dense(16, activity_regularizer="l2"))
    return model, {"optimizer": sgd(), "loss": "mse"}, {"x": X, "y": Y}


def mixing_layer():
    centred = layers.Lambda(lambda x: x - ops.mean(x, axis=0, keepdims=True))
    return body(centred), {"optimizer": sgd(), "loss": "mse"}, {"x": X, "y": Y}


def batch_norm():
    x = inputs = keras.Input((6,))
    x = layers.Dense(16)(x)
    for _ in range(3):
        x = x + layers.Activation("tanh")(layers.BatchNormalization(momentum=0.5)(layers.Dense(16)(x)))
    return keras.Model(inputs, layers.Dense(4)(x)), {"optimizer": sgd(0.01), "loss": "mse"}, {"x": X, "y": Y}


class WithOwnStep(keras.Model):
    """`phases` lists an optimizer, the weights that it moves, and the function of a batch that gives their loss."""

    def __init__(self):
        super().__init__()
        self.tracker, self.seeds = keras.metrics.Mean(name="own_loss"), keras.random.SeedGenerator(1)

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, *arguments):
        if BACKEND == "jax":
            return self.stateless_step(*arguments)
        for optimizer, weights, loss_of in self.phases():
            if BACKEND == "torch":
                self.zero_grad()
                (loss := loss_of(arguments[0])).backward()
                optimizer.apply([weight.value.grad for weight in weights], weights)
            else:
                import tensorflow as tf

                with tf.GradientTape() as tape:
                    loss = loss_of(arguments[0])
                optimizer.apply(tape.gradient(loss, weights), weights)
            self.tracker.update_state(loss)
        return {"own_loss": self.tracker.result()}

    def stateless_step(self, state, batch):
        import jax

        groups = [
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        ]
        variables = [variable for group in groups for variable in group]
        now = dict(zip(map(id, variables), (value for group in state for value in group), strict=True))

        def in_scope(function, values):
            with keras.StatelessScope([(variable, values[id(variable)]) for variable in variables]) as scope:
                return function(), {id(variable): scope.get_current_value(variable) for variable in variables}

        for optimizer, weights, loss_of in self.phases():

            def loss_at(values, before=now, weights=weights, loss_of=loss_of):
                return in_scope(lambda: loss_of(batch), before | dict(zip(map(id, weights), values, strict=True)))

            values = [now[id(weight)] for weight in weights]
            (loss, after), gradients = jax.value_and_grad(loss_at, has_aux=True)(values)
            values, slots = optimizer.stateless_apply([now[id(one)] for one in optimizer.variables], gradients, values)
            now = after | dict(zip(map(id, [*weights, *optimizer.variables]), [*values, *slots], strict=True))
            result, now = in_scope(lambda loss=loss: self.tracker(loss), now)
        return {"own_loss": result}, tuple([now[id(variable)] for variable in group] for group in groups)


class Vae(WithOwnStep):
    def __init__(self):
        super().__init__()
        self.encoder = body()
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(16, "tanh"), layers.Dense(6)])

    def call(self, x):
        return self.encoder(x)

    def loss_of(self, x):
        mean, log_variance = ops.split(self.encoder(x), 2, axis=-1)
        code = mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)
        divergence = ops.mean(ops.exp(log_variance) + ops.square(mean) - log_variance)
        return ops.mean(ops.square(self.decoder(code) - x)) + divergence

    def phases(self):
        return [(self.optimizer, self.trainable_weights, self.loss_of)]


def vae():
    return Vae(), {"optimizer": sgd()}, {"x": X}


class Gan(WithOwnStep):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = body(layers.BatchNormalization()), body()
        # Without momentum it has no state but its count, which JAX's step keeps among the model's variables.
        self.of_critic = keras.optimizers.SGD(0.05)
        self.of_critic.build(self.critic.trainable_weights)

    def call(self, x):
        return self.generator(x)

    def score(self, x):
        made = self.generator(keras.random.normal(ops.shape(x), seed=self.seeds), training=True)
        return self.critic(ops.concatenate([made, made[:, :2]], -1))

    def phases(self):
        def of_critic(x):
            return ops.mean(ops.softplus(self.score(x) - ops.mean(self.critic(x))))

        def of_generator(x):
            return ops.mean(ops.softplus(-self.score(x)))

        critics = self.optimizer if BACKEND == "jax" else self.of_critic
        weights = (
            [self.trainable_weights] * 2
            if BACKEND == "jax"
            else [self.critic.trainable_weights, self.generator.trainable_weights]
        )
        return [(critics, weights[0], of_critic), (self.optimizer, weights[1], of_generator)]


def gan():
    model, optimizer = Gan(), sgd()
    optimizer.build(model.trainable_weights if BACKEND == "jax" else model.generator.trainable_weights)
    return model, {"optimizer": optimizer}, {"x": X}


#: They are run in parts, with no second forward pass.
ADDITIVE = [mean_with_schedule_and_average, summed, class_weights_and_loss_scale, masked_tokens, several_outputs]
OTHERS = [sum_with_a_penalty, dice, over_the_positives, added_loss, mixing_layer, batch_norm, vae, gan]


def clamped_by_the_batch():
    clamped = layers.Lambda(lambda x: x / ops.maximum(1.0, ops.max(ops.abs(x))))
    return keras.Sequential([keras.Input((6,)), clamped, body()]), {"optimizer": sgd(), "loss": "mse"}, {"x": X, "y": Y}


def with_a_capacity():
    first_few = layers.Lambda(lambda x: x * ops.cast(ops.cumsum(ops.cast(x > 0, "float32"), axis=0) <= 12, "float32"))
    return body(first_few), {"optimizer": sgd(), "loss": "mse"}, {"x": X, "y": Y}


def metric_of_the_batch():
    return body(), {"optimizer": sgd(), "loss": "mse", "metrics": [keras.losses.dice]}, {"x": X, "y": np.abs(Y)}


def embedding_tied_weight_and_idle_head():
    """On TensorFlow the first has a sparse gradient and the last has none. Adam and weight decay show both."""
    hidden = layers.BatchNormalization()(layers.Embedding(4, 4)(inputs := keras.Input((5,), dtype="int32")))
    hidden = (dense := layers.Dense(4, "tanh"))(layers.GlobalAveragePooling1D()(hidden))
    tied = layers.Lambda(lambda x: ops.matmul(x, ops.transpose(dense.kernel)), output_shape=(4,))(hidden)
    model = keras.Model(inputs, [layers.Dense(4)(tied), layers.Dense(4)(hidden)])
    settings = {"optimizer": keras.optimizers.AdamW(0.01, weight_decay=1.0, epsilon=1e-3), "loss": ["mse", None]}
    return model, settings, {"x": TOKENS[:96], "y": [Y[:96], None]}


TRAPS = [clamped_by_the_batch, with_a_capacity, metric_of_the_batch, embedding_tied_weight_and_idle_head]
