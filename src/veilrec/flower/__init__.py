"""The only package that imports Flower: its reporting is switched off first, and its internals stay here."""

import os

os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore import telemetry
from flwr.supercore.run import Run as FlowerRun
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "ClientApp",
    "ConfigRecord",
    "Context",
    "Error",
    "FlowerRun",
    "Grid",
    "Message",
    "RecordDict",
    "ServerApp",
    "local_context",
    "name_message",
    "start_local_run",
]

# Flower reads the variable once, which may have been before this module was imported.
telemetry.FLWR_TELEMETRY_ENABLED = os.environ["FLWR_TELEMETRY_ENABLED"]

_LOCAL_RUN = 1


def start_local_run() -> FlowerRun:
    """Outside Flower's own runtimes, a message cannot be built until the process has an identity."""
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = _LOCAL_RUN
    return FlowerRun.create_empty(_LOCAL_RUN)


def local_context(node: int = 0) -> Context:
    return Context(run_id=_LOCAL_RUN, node_id=node, node_config={}, state=RecordDict(), run_config={})


def name_message(message: Message, message_id: str) -> None:
    """Set the id that a reply will refer to, as Flower's own grids do."""
    message.metadata.__dict__["_message_id"] = message_id
