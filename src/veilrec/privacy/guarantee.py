"""The guarantee in words and numbers: epsilon never stands without its unit and its trust."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from veilrec.privacy.ledger import Ledger, json_number
from veilrec.privacy.rounds import ProtocolTerms

OUTSIDE = "computed exactly from users' data by the simulation, and so outside the privacy guarantee"

_AGGREGATORS = {
    "shares": "any one of the server and its {helpers} is honest",
    "ckks": "the key holder is honest",
    "plain": "the server is honest: it sees every update, and the guarantee covers only what it publishes",
}
_CLIENTS = {
    "silo": "the user's own silo is honest: it sees their history and adds the noise",
    "device": "nobody: each device adds its own noise",
}
_CATALOGUES = {
    "table": "the item table",
    "declared": "the items in the data, as declared with --public-catalogue",
    "selected": "the item table, if there is one (any other item was selected privately)",
    "data": "the items in the data, even those that only one user has",
}


def catalogue_terms(source: str) -> dict[str, str]:
    """Where a run's item names come from, and so what its guarantee takes to be public."""
    return {"catalogue": source, "public": f"{_CATALOGUES[source]}; item attributes; who takes part"}


def unit(protocol: ProtocolTerms) -> dict[str, str]:
    """What epsilon is for."""
    devices = "; each installation that holds the user has a budget of its own" if protocol.federation else ""
    if protocol.period_days is None:
        return {"unit": "user", "adjacency": f"a user's whole history, against contributing nothing{devices}"}
    return {
        "unit": f"user and period of {protocol.period_days:g} days",
        "adjacency": f"a user's likes in one period, against none in it; their periods add up{devices}",
    }


def trust(protocol: ProtocolTerms) -> str:
    """Who must be honest for epsilon to hold."""
    if protocol.noise_at != "aggregators":
        return _CLIENTS[protocol.noise_at]
    count = len(protocol.helper_keys)
    trusted = _AGGREGATORS[protocol.aggregation].format(
        helpers="helper" if count == 1 else f"{count} helpers"
    )
    return f"{trusted}; so is the user's own silo" if protocol.silos else trusted


def spending(ledger: Ledger) -> dict[str, Any]:
    """Epsilon, and the releases from which anyone can recompute it. Repeats are merged into `steps`."""
    releases = [
        release.model_dump() | {"steps": release.steps * len(list(repeats))}
        for release, repeats in groupby(ledger.releases)
    ]
    return {"epsilon": json_number(ledger.spent), "delta": ledger.budget.delta, "releases": releases}


def guarantee(ledger: Ledger, protocol: ProtocolTerms, *, seeded: bool) -> dict[str, Any]:
    """The `privacy` part of a result."""
    noised = math.isfinite(ledger.spent)
    return {
        **spending(ledger),
        **unit(protocol),
        "trust": trust(protocol),
        **catalogue_terms("table"),
        "noise_source": "none" if not noised else "seeded" if seeded else "secure",
        "private": noised and not seeded,
    }


def sentence(privacy: Mapping[str, Any]) -> str:
    """A `guarantee` in one line."""
    if math.isinf(float(privacy["epsilon"])):
        return "NOT PRIVATE: epsilon is infinite"
    claim = (
        f"epsilon {privacy['epsilon']:.3g}, delta {privacy['delta']:g} per {privacy['unit']}; "
        f"trust: {privacy['trust']}"
    )
    if privacy["private"]:
        return claim
    return f"NOT PRIVATE, as {privacy.get('void', 'the noise is seeded')}; otherwise {claim}"
