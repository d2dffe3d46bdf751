"""Runs a helper or a key holder until it is stopped."""

from veilrec.federation.home import Home
from veilrec.server.services.helper import HelperService
from veilrec.server.services.key_holder import KeyHolderService
from veilrec.server.services.rpc import serving

SERVICES = {"helper": HelperService, "key-holder": KeyHolderService}


def run_service(home: Home, listen: str | None = None) -> None:
    address = listen or home.card.address
    with home.running(), serving(home, SERVICES[home.role](home).methods(), address) as server:
        nodes = len(home.enrolment().active)
        home.log("listening", address=address, federation=home.fingerprint, nodes=nodes)
        server.wait_for_termination()
