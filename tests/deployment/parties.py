"""A federation's parties inside the test's process, over real TLS on loopback."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from cluster import found_federation

from veilrec.aggregators.rpc import serving
from veilrec.client.connection import Connection, https_client
from veilrec.client.node import Participant
from veilrec.data.load import load
from veilrec.flower import Message, start_local_run
from veilrec.flower.messages import SUM, Request, read_reports
from veilrec.models.spectral.counts import ItemCounts
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.rounds import Round
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import JobOptions

ROOT = Path(__file__).parents[2]
PATIENT = JobOptions(wait=30, patience=120)
THREE_USERS = load("synthetic:users=3,items=16,rows=21")


class TakingTurns(Participant):
    """Real devices have a process each, and do not share the CKKS library's state."""

    turn = threading.Lock()

    def reply_to(self, message):
        with self.turn:
            return super().reply_to(message)

    def _held(self, *_):
        # Waiting for a turn overruns the hold, which then grows fourfold. test_timing.py tests the hold.
        return contextlib.nullcontext()


class Parties:
    def __init__(self, folder, data=THREE_USERS, nodes=3, **settings):
        found_federation(folder, data, nodes, **{"min_cohort": 3, "reply_jitter": 0.005} | settings)
        start_local_run()
        self.folder, self.data = folder, data
        self.names = [f"device-{number + 1}" for number in range(nodes)]
        self.query = ItemCounts(len(data.catalogue), 1.0, False)
        self.federation = self.home("server").federation

    def home(self, name):
        return PartyFolder(self.folder / name)

    def round(self, share=0.25, query=None, **changes):
        """A round that spends `share` of one run's budget."""
        noise = Budget(self.federation.run_epsilon, self.federation.delta).noise_multiplier(share)
        terms = {
            "protocol": self.federation.protocol,
            "task": "a",
            "index": 0,
            "cohort": len(self.data.users),
        }
        release = Release(name="x", noise_multiplier=noise)
        return Round(**{"release": release, "shape": (query or self.query).shape} | terms | changes)

    def ask(self, name, round_, query=None, round_key=b"", clients=None):
        """The reply of a device that has just started."""
        home = self.home(name)
        clients = clients or list(range(home.keys.first, home.keys.first + home.keys.users))
        request = Request(round_.model_dump_json(), (query or self.query).encode(), round_key, clients)
        return Participant(home).reply_to(Message(request.record(), 2, SUM))

    def reports(self, round_, round_key=b""):
        replies = [self.ask(name, round_, round_key=round_key) for name in self.names]
        return [report for reply in replies for report in read_reports(reply.content)]

    def client(self):
        return https_client(self.federation.server.address, self.federation.server.certificate)

    @contextlib.contextmanager
    def connected(self, name):
        with self.client() as client:
            yield Connection(client, self.home(name).fingerprint, self.home(name).keys.signing, ())

    @contextlib.contextmanager
    def aggregators(self):
        with contextlib.ExitStack() as stack:
            for card in self.folder.glob("*/card.json"):
                home = PartyFolder(card.parent)
                stack.enter_context(serving(home, home.card.address))
            yield

    @contextlib.contextmanager
    def devices(self, *names):
        """They stop when the block ends, by withdrawing."""
        devices = [TakingTurns(self.home(name)) for name in names or self.names]
        threads = [threading.Thread(target=device.run, daemon=True) for device in devices]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            for device in devices:
                device.store.withdraw()
            for device, thread in zip(devices, threads, strict=True):
                thread.join(60)
                device.store.rejoin()


@contextlib.contextmanager
def process(command, cwd, environment=None, **options):
    """A process with the veilrec command on its path. It and its children end with the block."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"} | (environment or {})
    with subprocess.Popen(command, cwd=cwd, env=variables, start_new_session=True, **options) as started:
        try:
            yield started
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(started.pid, signal.SIGKILL)


def paid(ledger):
    """Its charges, whoever reported."""
    return {key: (charge.release, charge.leak) for key, charge in ledger.charges.items()}


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never held")
        time.sleep(0.05)
