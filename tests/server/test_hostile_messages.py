"""Whatever a node sends, the server refuses it or counts it, and the round goes on."""

import contextlib
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Pairs, random_users, simulation, sketch

from veilrec.errors import RefusedError, ReportError
from veilrec.flower import ConfigRecord, Message, RecordDict, start_local_run
from veilrec.flower.messages import SUM, Request, read_reports, read_roster, reports_record
from veilrec.privacy.accounting import Release
from veilrec.privacy.rounds import Round
from veilrec.protocol.reports import Report
from veilrec.server.app import Roster, add_replies

QUERIES = {"terms": sketch(cap=0.5), "square": Pairs(90, 0.5)}
FEDERATIONS = [
    ("terms", {"helpers": 2}),
    ("square", {}),
    ("terms", {"defense": "none"}),
    ("terms", {"aggregation": "ckks"}),
    ("terms", {"aggregation": "plain"}),
    ("square", {"aggregation": "plain"}),
    ("terms", {"aggregation": "plain", "defense": "none"}),
]
EXTREME_WORDS = [b"\xff" * 8, b"\0\0\0\x80" * 2, b"\xff\xff\xff\x7f" * 2, bytes(7) + b"\x80", bytes(8)]

integers = st.sampled_from([-1, 0, 1, 2, 2**31 + 1, 2**63, 2**64 - 1])
scalars = [integers, st.floats(), st.booleans(), st.text(max_size=3), st.binary(max_size=3)]
values = st.one_of(*scalars, *(st.lists(scalar, max_size=3) for scalar in scalars))


class Scene:
    """A round without noise, and the honest reports of its three clients."""

    def __init__(self, query, noise_multiplier=0, **settings):
        federation = simulation(random_users(3), epsilon=math.inf, **settings)
        self.leader, release = (
            federation.leader,
            Release(name="x", noise_multiplier=noise_multiplier),
        )
        self.round = Round(
            protocol=federation.protocol, task="a", index=0, release=release, shape=query.shape, cohort=3
        )
        key = self.leader.round_key(self.round)
        self.reports = federation.nodes[0].reports(self.round, query, key, [0, 1, 2])
        self.others = federation.nodes[0].clipped(self.round, query, np.array([1, 2])).total()

    def tally(self, content):
        """With `content` as the reply of client 0, between two honest ones."""
        start_local_run()
        tally = self.leader.open(self.round)
        for client in (1, 0, 2):
            request = Message(Request("", b"", b"", [client]).record(), 0, SUM)
            reply = reports_record([self.reports[client]]) if client else content
            add_replies(tally, [(request, Message(reply, reply_to=request))])
        return tally


def mutated(original, data):
    at, junk = data.draw(st.integers(0, len(original))), data.draw(st.binary(min_size=1, max_size=40))
    word = data.draw(st.sampled_from(EXTREME_WORDS))
    options = [
        original[:at],
        original + junk,
        (original[:at] + junk + original[at + len(junk) :])[: len(original)],
        (original[: at & ~7] + word * len(original))[: len(original)],
    ]
    return options[data.draw(st.integers(0, len(options) - 1))]


def edited(content, changes):
    return RecordDict({"veilrec": ConfigRecord({**content["veilrec"], **changes})})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("query", "settings"), FEDERATIONS, ids=str)
@given(data=st.data())
def test_a_mutated_report_is_counted_once_and_a_rejected_one_changes_nothing(query, settings, data):
    scene = Scene(QUERIES[query], **settings)
    honest = scene.reports[0]
    parts = {"body": honest.body, "envelopes": honest.envelopes}
    name = data.draw(st.sampled_from(list(parts)))
    parts[name] = mutated(parts[name], data)
    tally = scene.tally(reports_record([Report(0, **parts)]))
    assert (tally.accepted, tally.rejected) in [({1, 2}, 1), ({0, 1, 2}, 0)]
    added = scene.leader.release(tally) - scene.others
    if tally.rejected:
        assert not added.any()
    elif scene.round.protocol.verify:
        assert np.linalg.norm(added) <= scene.round.limit


@given(st.dictionaries(st.sampled_from(["clients", "bodies", "envelopes"]), values, min_size=1))
def test_a_reply_with_other_fields_harms_nobody_else(changes):
    scene = Scene(QUERIES["terms"])
    tally = scene.tally(edited(reports_record(scene.reports[:1]), changes))
    assert tally.accepted >= {1, 2} and tally.rejected <= 1


@given(st.dictionaries(st.sampled_from(["clients", "sizes", "query", "round_json", "model"]), values))
def test_any_record_is_read_or_refused(changes):
    content = edited(Request("", b"", b"", [0]).record(), {"sizes": [1]} | changes)
    for read in (Request.read, read_reports):
        with contextlib.suppress(ReportError):
            read(content)
    with contextlib.suppress(ReportError):
        roster = Roster.of({client: (0, size) for client, size in read_roster(content).items()})
        assert (roster.clients >= 0).all() and (roster.sizes > 0).all()


@pytest.mark.parametrize("count", [2, 100_000])
def test_more_reports_than_were_asked_for_count_as_one_and_take_no_memory(count):
    scene = Scene(QUERIES["terms"], aggregation="plain")
    content = reports_record([Report(0, b"")] * count)
    scene.tally(content)
    tracemalloc.start()
    tally, (_, peak) = scene.tally(content), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (tally.accepted, tally.rejected) == ({1, 2}, 1)
    assert peak < 1 << 20


def test_the_key_holder_refuses_noise_that_a_sum_has_no_room_for():
    Scene(QUERIES["terms"], noise_multiplier=800, aggregation="ckks")
    with pytest.raises(RefusedError, match="could overflow"):
        Scene(QUERIES["terms"], noise_multiplier=900, aggregation="ckks")
