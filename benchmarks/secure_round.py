"""CPU for one secure round against Flower's SecAgg+: 100 clients, 237,184 floats, 21 shares.

Both sides run in this process with no transport. veilrec's figure also covers clipping and noise.
"""

import copy
import logging
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from common import cpu_seconds, one_round
from scipy.sparse import eye_array

from veilrec.flower import ClientApp, local_context, start_local_run
from veilrec.privacy.contribution import Shape, Term
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

CLIENTS, FLOATS, SHARES, THRESHOLD = 100, 237_184, 21, 14
UPDATES = np.random.default_rng(0).normal(size=(CLIENTS, FLOATS)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class GivenUpdate(Query):
    name = "update"

    @property
    def shape(self):
        return Shape.vector(FLOATS)

    def contribute(self, users):
        return [Term(UPDATES[users.histories.indices])]


def secagg_round():
    # Flower is imported only after veilrec has switched its reporting off.
    from flwr.client import NumPyClient
    from flwr.client.mod import secaggplus_mod
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters
    from flwr.server import LegacyContext, ServerConfig
    from flwr.server.strategy import FedAvg
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

    class Client(NumPyClient):
        def __init__(self, node):
            self.node = node

        def fit(self, parameters, config):
            return [UPDATES[self.node - 2]], 1, {}

    logging.getLogger("flwr").setLevel(logging.ERROR)
    client = ClientApp(lambda context: Client(context.node_id).to_client(), mods=[secaggplus_mod])
    contexts = {node: local_context(node) for node in range(2, CLIENTS + 2)}

    def send_and_receive(messages, timeout=None):
        return [
            client(copy.deepcopy(message), contexts[message.metadata.dst_node_id]) for message in messages
        ]

    grid = SimpleNamespace(
        run=start_local_run(), get_node_ids=lambda: list(contexts), send_and_receive=send_and_receive
    )
    start = ndarrays_to_parameters([np.zeros(1, np.float32)])
    strategy = FedAvg(fraction_evaluate=0, min_available_clients=CLIENTS, initial_parameters=start)
    context = LegacyContext(local_context(), ServerConfig(num_rounds=1), strategy)
    DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(SHARES, THRESHOLD, max_weight=1))(grid, context)
    (mean,) = parameters_to_ndarrays(
        arrayrecord_to_parameters(context.state.array_records["parameters"], True)
    )
    np.testing.assert_allclose(mean, UPDATES.mean(0), atol=1e-3)


def main():
    users = Users.of(eye_array(CLIENTS, dtype=np.float32, format="csr"))
    peer = cpu_seconds(secagg_round, repeats=1)
    print(f"Flower SecAgg+     {peer:7.3f} s")
    for name, defense in (("shares", "none"), ("verified shares", "default")):
        ours = cpu_seconds(
            lambda defense=defense: one_round(users, GivenUpdate(), defense=defense), repeats=4
        )
        print(f"{name:<18} {ours:7.3f} s   {peer / ours:.0f}x less")


if __name__ == "__main__":
    main()
