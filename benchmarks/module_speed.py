"""Users per CPU second against pfl-research, when both train one torch module with an embedding table.

    PYTHONPATH=peers python benchmarks/module_speed.py [DATA ...]

client_updates.py says how to install pfl. A round is one clipped gradient step of every user, summed and
noised. Neither side encodes its reports, and pfl is handed each user's tensors ready made.
"""

import asyncio
import sys
from functools import partial

import numpy as np
import torch
from common import cpu_seconds, data_folder, one_round
from threadpoolctl import threadpool_limits
from torch import nn

import veilrec
from veilrec.data.load import load
from veilrec.models.module.batches import Batch, batches
from veilrec.models.module.queries import ModuleUpdate
from veilrec.plugins import torch_model
from veilrec.privacy.users import Users

USERS, PEER_USERS = 2048, 200


@torch_model("bag", rank=64, train_negatives=1)
class Bag(nn.Module):
    """A user is the mean of their items' vectors, and the loss is BPR's."""

    def __init__(self, items, options):
        super().__init__()
        self.items = nn.Embedding(items, options.rank)

    def forward(self, batch):
        liked, others = self.items(torch.cat([batch.items, batch.negatives[..., 0]], 1)).chunk(2, 1)
        shares = batch.mask / batch.mask.sum(1, keepdim=True)
        return shares[:, None] @ liked, liked - others, shares

    def loss(self, batch):
        user, gaps, shares = self(batch)
        return (nn.functional.softplus(-user @ gaps.mT)[:, 0] * shares).sum(1)

    def scores(self, batch):
        return self(batch)[0][:, 0] @ self.items.weight.T


class ForPfl(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def loss(self, *fields):
        return self.module.loss(Batch(*fields)).sum()

    def metrics(self, *fields):
        return {}


def pfl_round(model, users):
    """pfl's own federated averaging, with no evaluation. Its users have no padding."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.common_types import Population
    from pfl.context import CentralContext
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.model.pytorch import PyTorchModel
    from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

    held = [
        [field[user : user + 1, batch.mask[user]] for field in batch]
        for who, batch in batches(users, model.head, model.settings["longest"], 1)
        for user in range(len(who))
    ]
    module = ForPfl(model.build(len(model.head), model.settings, 0))
    peer = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0))

    def run():
        sampler = get_user_sampler("minimize_reuse", list(range(len(held))))
        data = FederatedDataset(lambda user: Dataset(held[user]), sampler)
        mechanism = CentrallyAppliedPrivacyMechanism(GaussianMechanism(1.0, 1.08))
        algorithm = NNAlgorithmParams(1, 1, len(held), None)
        local = NNTrainHyperParams(local_batch_size=None, local_num_epochs=1, local_learning_rate=1.0)
        context = CentralContext(0, False, len(held), Population.TRAIN, algorithm, local)
        backend = SimulatedBackend(data, data, postprocessors=[mechanism])
        asyncio.run(backend.async_gather_results(peer, FederatedAveraging(), central_context=context))

    return run


def rates(data):
    everyone = Users.from_dataset(data)
    users = everyone[np.random.default_rng(0).permutation(len(everyone))[:USERS]]
    start = {"rounds": 0, "head": len(data.catalogue), "epsilon": np.inf, "test": "none", "sums": "direct"}
    model = veilrec.train(data, model="bag", workers=1, quiet=True, **start).model
    query = ModuleUpdate(model.state(), None, None, 0)
    ours = partial(one_round, users, query, aggregation="plain", sums="direct")
    sides = ours, pfl_round(model, users[:PEER_USERS])
    with threadpool_limits(1):
        # The two take turns, so that both meet the same load on the machine.
        ours, peer = np.min([[cpu_seconds(side, 1) for side in sides] for _ in range(5)], axis=0)
    return len(users) / ours, PEER_USERS / peer


def main(*names):
    torch.set_num_threads(1)
    for name in names or ("ml-100k", "ml-1m", "beauty"):
        data = load(data_folder() / name)
        data = data.keep_items(data.used_items())
        ours, peer = rates(data)
        print(f"{name}, {len(data.catalogue):,} items: {ours:,.0f} against {peer:,.0f}, {ours / peer:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
