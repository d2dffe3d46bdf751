"""Client updates per CPU second against pfl-research: one clipped, noised 3,706 x 64 update a user.

pfl pins an older dp-accounting, so install it beside veilrec, not over it:

    pip install --no-deps --target peers pfl multiprocess dill prv-accountant
    PYTHONPATH=peers python benchmarks/client_updates.py
"""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from common import cpu_seconds, data_folder, one_round
from threadpoolctl import threadpool_limits

from veilrec.data.load import load
from veilrec.privacy.contribution import Shape, Term
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

RANK = 64


@dataclass(frozen=True, eq=False)
class Projection(Query):
    """A user's history times its projection on the item factors."""

    name = "update"
    factors: np.ndarray

    @property
    def shape(self):
        return Shape(terms=(self.factors.shape,))

    def contribute(self, users):
        return [Term(users.histories, users.histories @ self.factors)]


def pfl_round(histories, factors):
    """pfl's own backend, clipping and noise. It is handed the update, with no autograd to slow it."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.common_types import Population
    from pfl.context import CentralContext
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam.base import AlgorithmHyperParams, ModelHyperParams
    from pfl.internal.ops import pytorch_ops
    from pfl.internal.ops.selector import set_framework_module
    from pfl.metrics import Metrics
    from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
    from pfl.stats import MappedVectorStatistics

    set_framework_module(pytorch_ops)
    rows, weights = torch.from_numpy(histories.toarray()), torch.from_numpy(factors)

    def simulate_one_user(model, user, context):
        (history,) = user.raw_data
        return MappedVectorStatistics({"factors": history.T @ (history @ weights)}), Metrics()

    def run():
        sampler = get_user_sampler("minimize_reuse", list(range(len(rows))))
        users = FederatedDataset(lambda user: Dataset([rows[user : user + 1]]), sampler)
        mechanism = CentrallyAppliedPrivacyMechanism(GaussianMechanism(1.0, 1.08))
        context = CentralContext(
            0, False, len(rows), Population.TRAIN, AlgorithmHyperParams(), ModelHyperParams()
        )
        backend = SimulatedBackend(users, users, postprocessors=[mechanism])
        algorithm = SimpleNamespace(simulate_one_user=simulate_one_user)
        asyncio.run(backend.async_gather_results(None, algorithm, central_context=context))

    return run


def main():
    data = load(data_folder() / "ml-1m")
    histories = data.keep_items(data.used_items()).matrix
    factors = np.random.default_rng(0).normal(size=(histories.shape[1], RANK)).astype(np.float32)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        peer = histories.shape[0] / cpu_seconds(pfl_round(histories, factors), repeats=2)
        users = Users.of(histories)
        ours = len(users) / cpu_seconds(lambda: one_round(users, Projection(factors), aggregation="plain"))
    print(f"pfl-research   {peer:9,.0f} updates per CPU second")
    print(f"veilrec plain  {ours:9,.0f} updates per CPU second   {ours / peer:.1f}x")


if __name__ == "__main__":
    main()
