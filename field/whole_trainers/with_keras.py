"""Keras's `fit` on the torch backend, with dropout and clipping."""

from pathlib import Path

import keras
import numpy as np
from keras import layers


class NeverCleared(keras.Sequential):
    def zero_grad(self) -> None:
        pass


def train(folder: Path, bug: bool) -> None:
    keras.backend.clear_session()  # Layers are numbered, and each run must give the same names.
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x, y = 5 * rng.standard_normal((32, 8), dtype=np.float32), rng.integers(3, size=32)
    kind = NeverCleared if bug else keras.Sequential
    model = kind(
        [keras.Input((8,)), layers.Dense(16, "relu"), layers.Dropout(0.1), layers.Dense(3)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-2, global_clipnorm=0.5), loss)
    model.fit(x, y, batch_size=4, verbose=0)
