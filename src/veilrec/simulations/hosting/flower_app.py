"""The same ServerApp and ClientApp for `flwr run`. See examples/flower-app.

The run config names `data`, `out` and a TOML file of `settings`. Each of Flower's nodes hosts one batch of
clients, and the helper runs inside the ServerApp, so this too is a simulation.
"""

import functools
from pathlib import Path

from veilrec.client.app import client_app
from veilrec.client.clients import Clients
from veilrec.data.load import load
from veilrec.errors import SettingsError
from veilrec.flower import Context, Grid, ServerApp
from veilrec.options import parse
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.progress import Progress
from veilrec.simulations.experiment import experiment
from veilrec.simulations.hosting.population import populate
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import randomness_for
from veilrec.simulations.training import split_of, users_for
from veilrec.storage import read_json, write_json
from veilrec.training.draft import WORK, Identity

# How the nodes learn the helper's key without asking the server.
_PROTOCOL = f"{WORK}/protocol.json"

server = ServerApp()


@server.main()
def _train(grid: Grid, context: Context) -> None:
    data, out, config = _paths(context)
    progress = Progress(quiet=False)
    with experiment(data, Path(out), parse(Settings, {}, config), progress) as run:
        needed, present = len(run.simulation.nodes), len(list(grid.get_node_ids()))
        if present != needed:
            raise SettingsError(f"this data needs num-supernodes={needed}, and Flower has {present}")
        write_json(Path(out, _PROTOCOL), run.simulation.protocol.model_dump(mode="json"))
        print(run.finish(run.simulation.run_on(grid, run.training.run, progress)))


def _paths(context: Context) -> tuple[str, str, str]:
    config = context.run_config
    return str(config["data"]), str(config["out"]), str(config["settings"])


@functools.cache
def _nodes(data: str, out: str, config: str) -> list[Clients]:
    settings = parse(Settings, {}, config)
    split = split_of(load(data, settings), settings, Identity.read(Path(out)).split_seed)
    protocol = ProtocolTerms.model_validate(read_json(Path(out, _PROTOCOL)))
    return populate(users_for(split, settings), settings, protocol, randomness_for(settings).child("clients"))


client = client_app(lambda context: _nodes(*_paths(context))[int(context.node_config["partition-id"])])
