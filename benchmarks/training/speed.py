"""A simulated float32 epoch on a 784-256-10 network, beside one written by hand in NumPy.

Both run on one thread, from the same weights and on the same batches.
"""

import tempfile
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import Row, fastest
from nnprec.frontends.job import load_job
from nnprec.numerics.arrays import Array
from nnprec.questions.train.loop import steps
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.optimizers import make_optimizer
from nnprec.questions.train.problem import load_problem

SAMPLES, RATE, MOMENTUM = 6400, 0.01, 0.9
BATCHES = (128, 32)  # in small ones, the optimiser's step outweighs the products
GOAL = 4.0  # at most this many times the peer's time

NETWORK = f"""
input: {{data: set.npz}}
layers:
  - {{type: dense, name: fc1, units: 256, activation: relu}}
  - {{type: dense, name: fc2, units: 10}}
train:
  targets: set.npz
  loss: cross_entropy
  epochs: 1
  shuffle: false
  optimizer: {{type: sgd, learning_rate: {RATE}, momentum: {MOMENTUM}}}
"""

Weights = Mapping[str, Array]


def rows() -> list[Row]:
    return [_row(batch) for batch in BATCHES]


def _row(batch: int) -> Row:
    random = np.random.default_rng(0)
    x, y = random.random((SAMPLES, 784), np.float32), random.integers(10, size=SAMPLES)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "set.npz"), x=x, y=y)
        Path(folder, "net.yaml").write_text(NETWORK)
        job = load_job(Path(folder, "net.yaml"))
        problem = load_problem(job, batch_size=batch)
    optimizer = make_optimizer(Objective(problem, job.precisions(["float32"])[0]))

    def simulated() -> Weights:
        return deque(steps(optimizer, np.arange(SAMPLES), 0), maxlen=1)[0].update.weights

    with threadpool_limits(1):
        ours, our_weights = fastest(simulated)
        peer, peer_weights = fastest(lambda: _by_hand(problem.start, x, y, batch))
    for name, start in problem.start.items():
        gap = np.linalg.norm(our_weights[name] - peer_weights[name])
        assert gap < 0.01 * np.linalg.norm(peer_weights[name] - start), name
    return Row(f"A float32 epoch of 784-256-10, batches of {batch}", ours, "NumPy", peer, 1 / GOAL)


def _by_hand(start: Weights, x: Array, y: Array, batch: int) -> Weights:
    weights = {name: value.astype(np.float32) for name, value in start.items()}
    velocities = [np.zeros_like(value) for value in weights.values()]
    w1, b1, w2, b2 = weights.values()
    for first in range(0, len(x), batch):
        inputs, labels = x[first : first + batch], y[first : first + batch]
        hidden = np.maximum(inputs @ w1.T + b1, 0)
        logits = hidden @ w2.T + b2
        outer = np.exp(logits - logits.max(1, keepdims=True))
        outer /= outer.sum(1, keepdims=True)
        outer[np.arange(len(labels)), labels] -= 1
        outer /= len(labels)
        inner = (outer @ w2) * (hidden > 0)
        gradients = (inner.T @ inputs, inner.sum(0), outer.T @ hidden, outer.sum(0))
        for weight, velocity, gradient in zip(weights.values(), velocities, gradients, strict=True):
            velocity *= MOMENTUM
            velocity += gradient
            weight -= RATE * velocity
    return weights
