"""The example torch modules with no privacy, against the same modules trained centrally in plain torch.

    python benchmarks/own_models.py [DATA [MODEL ...]]

The central run keeps a vector for each user, and reports its best epoch on the test rows. Last, or with the
MODEL `start`, DP-SGD from the default's start is compared with the default alone, at epsilon 4.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import data_folder

import veilrec
from veilrec import plugins
from veilrec.data.load import load
from veilrec.evaluation.accuracy import summarize
from veilrec.models.module.batches import Batch, batches
from veilrec.models.registry import model_class
from veilrec.privacy.users import Users
from veilrec.simulations.options import Settings
from veilrec.simulations.training import split_of, split_seed

EXAMPLES = Path(__file__).parents[1] / "examples" / "plugins"
SPLITS = {"fedmf": "random", "fedncf": "random", "sasrec": "time"}
COMMON = {"sums": "direct", "workers": 1, "public_catalogue": True, "quiet": True}
# The federated rounds, and the central epochs.
LENGTHS = {"fedmf": (60, 24), "fedncf": (60, 24), "sasrec": (150, 30)}
# The examples' own defaults suit a private run. With no noise, both sides can learn more numbers.
SETTINGS = {
    "fedmf": {"rank": 32, "train_negatives": 4},
    "fedncf": {"rank": 16},
    "sasrec": {"rank": 32, "learning_rate": 0.01},
}
USERS_A_STEP, RATE = 64, 0.01


class Central(torch.nn.Module):
    """The module, with a table of all users in place of each local parameter."""

    def __init__(self, module, local, users):
        super().__init__()
        self.module = module
        self.tables = torch.nn.ParameterDict(
            {name: 0.01 * torch.randn(users, *module.get_parameter(name).shape[1:]) for name in local}
        )
        for name in local:
            delattr(module, name)

    def forward(self, method, who, batch):
        for name, table in self.tables.items():
            setattr(self.module, name, table[who])
        return getattr(self.module, method)(batch)


def central(kind, split, settings, epochs):
    """NDCG@10 after every second epoch of Adam."""
    users, items, rng = Users.from_dataset(split.train), len(split.train.catalogue), np.random.default_rng(0)
    torch.manual_seed(0)
    network = Central(kind.build(items, settings, 0), kind.local, len(users))
    optimizer, found = torch.optim.Adam(network.parameters(), RATE), []
    for epoch in range(1, epochs + 1):
        groups = batches(
            users.reseeded(epoch), np.arange(items), settings["longest"], settings["train_negatives"]
        )
        steps = [
            (who[part], Batch(*(field[part] for field in batch)))
            for who, batch in groups
            for part in np.array_split(rng.permutation(len(who)), -(-len(who) // USERS_A_STEP))
        ]
        for step in rng.permutation(len(steps)):
            optimizer.zero_grad()
            network.train()("loss", *steps[step]).mean().backward()
            optimizer.step()
        if epoch % 2 == 0:
            scores = torch.zeros(len(users), items)
            with torch.no_grad():
                for who, batch in steps:
                    scores[who] = network.eval()("scores", who, batch)[:, 1:]
            scores[users.seen.nonzero()] = -torch.inf
            found.append(summarize(scores.topk(10).indices.numpy(), split.test, items)["ndcg@10"])
    return found


def main(name="ml-100k", *models):
    torch.set_num_threads(1)
    data = load(data_folder() / name)
    for model in (own for own in models or SPLITS if own in SPLITS):
        plugins.load(EXAMPLES / f"{model}.py")
        own, start = (
            {"model": model, "split": SPLITS[model], "seed": 1} | SETTINGS[model],
            time.process_time(),
        )
        rounds, epochs = LENGTHS[model]
        run = veilrec.train(data, epsilon=np.inf, defense="none", rounds=rounds, **own, **COMMON)
        ours, seconds, settings = run.result["metrics"], time.process_time() - start, Settings(**own)
        split = split_of(data, settings, split_seed(settings))
        curve = central(model_class(model), split, run.model.settings, epochs)
        print(
            f"{model:8} federated {ours['ndcg@10']:.4f} in {seconds:.0f} s of CPU, "
            f"central {max(curve):.4f} at epoch {2 + 2 * np.argmax(curve)} of {epochs}: "
            f"{ours['ndcg@10'] / max(curve):.0%}; popularity {ours['popularity']['ndcg@10']:.4f}"
        )
    if not models or "start" in models:
        for trainer in ("blend", "blend-sgd"):
            own = {"epsilon": 4, "trainer": trainer, "split": "last" if name == "beauty" else "random"}
            runs = [veilrec.train(data, seed=seed, **own, **COMMON) for seed in range(3)]
            found = [run.result["metrics"]["ndcg@10"] for run in runs]
            print(f"{trainer:10} {np.mean(found):.4f}", np.round(found, 4), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
