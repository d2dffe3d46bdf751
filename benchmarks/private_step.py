"""CPU time of one private Mult-VAE step (3706-600-200, batch 256) against a plain one.

    python benchmarks/private_step.py

Both take the same network, loss and optimizer. The private step also clips each user and draws secure noise.
"""

import statistics
import time

import numpy as np
import torch

from veilrec.crypto.randomness import Randomness
from veilrec.models.gradient.networks import MultVaeNetwork, multinomial
from veilrec.models.gradient.private_sgd import PrivateSgd

ITEMS, HIDDEN, LATENT, BATCH = 3706, 600, 200, 256
REPEATS = 25


def losses(network, histories):
    mask = torch.nn.functional.dropout(torch.ones_like(histories), 0.5)
    encoding = network.encode(histories, mask)
    scores = network.decode(encoding.sample(torch.randn_like(encoding.mean)))
    return multinomial(scores, histories) + 0.2 * encoding.divergence()


def plain_step(histories):
    network = MultVaeNetwork(ITEMS, LATENT, [HIDDEN])
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        losses(network, histories).mean().backward()
        optimizer.step()

    return step


def private_step(histories):
    network = MultVaeNetwork(ITEMS, LATENT, [HIDDEN])
    optimizer = PrivateSgd(
        torch.optim.SGD(network.parameters(), lr=1e-3),
        network,
        {name: 1.0 for name, _ in network.named_parameters()},
        clip=1.0,
        noise_multiplier=1.0,
        expected_batch=BATCH,
        randomness=Randomness.secure(),
    )
    return lambda: optimizer.step_on(len(histories), lambda rows: losses(network, histories[rows]))


def main():
    torch.set_num_threads(1)
    histories = torch.tensor(np.random.default_rng(0).random((BATCH, ITEMS)) < 0.04, dtype=torch.float32)
    steps = {"plain": plain_step(histories), "private": private_step(histories)}
    seconds = {name: [] for name in steps}
    for _ in range(REPEATS):
        for name, step in steps.items():
            start = time.process_time()
            step()
            seconds[name].append(time.process_time() - start)
    plain, private = (statistics.median(times) for times in seconds.values())
    print(f"plain {plain * 1e3:.1f} ms, private {private * 1e3:.1f} ms: {private / plain:.2f}x")


if __name__ == "__main__":
    main()
