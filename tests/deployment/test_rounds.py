"""Open rounds: devices upload and leave, and what was acknowledged is counted once."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from parties import PATIENT, Parties, until

from veilrec.aggregators.tallies import PlainTally
from veilrec.client.connection import RoundClosed
from veilrec.client.node import Participant
from veilrec.data.load import load
from veilrec.errors import RefusedError, UnreachableError
from veilrec.privacy.journal import Journal
from veilrec.privacy.users import Users
from veilrec.server.founding import revoke
from veilrec.server.jobs import Server, train, unfinished
from veilrec.server.uploads import OpenRound, senders

HURRIED = {"round_timeout": 0.01, "patience": 0}


@contextlib.contextmanager
def opened(parties, round_, **options):
    """The server's port and the future of the round's sum and turnout."""
    server = Server(parties.home("server"), PATIENT.model_copy(update={"patience": 20, "wait": 0} | options))
    with server.listening(), ThreadPoolExecutor(1) as pool:
        result = pool.submit(
            server.run, lambda own: own.collect(round_, parties.query, np.arange(0)), Journal()
        )
        until(lambda: server.port.round or result.done())
        yield server.port, result


def sync(parties, name, **options):
    return Participant(parties.home(name)).sync(**options)


def exact(parties, round_):
    return parties.query.clipped(Users.of(parties.data.matrix), round_.bounds).total()


@pytest.mark.parametrize("aggregation", ["shares", "ckks", "plain"])
def test_acknowledged_reports_outlast_the_server_and_count_once(tmp_path, monkeypatch, aggregation):
    parties = Parties(tmp_path / "federation", aggregation=aggregation, epsilon=math.inf)
    round_ = parties.round()
    with parties.aggregators(), opened(parties, round_) as (port, result):
        assert sync(parties, "device-1").reports == 1
        until(lambda: not port.round.unverified)
        # The second is stored, and not yet summed.
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(OpenRound, "verify_batch", lambda _: 1 / 0)
            assert sync(parties, "device-2").reports == 1
            result.result()
    with parties.aggregators(), opened(parties, round_) as (_, result):
        with parties.connected("device-1") as connection:
            connection.upload(round_.key, Participant(parties.home("device-1")).store.outbox.get(0))
        assert [sync(parties, name).reports for name in parties.names] == [0, 0, 1]
        total, turnout = result.result()
    assert np.array_equal(total, exact(parties, round_))
    assert (turnout.accepted, turnout.rejected) == (3, 0)
    assert not list(parties.folder.glob("server/rounds/*.sqlite*"))


def test_an_upload_goes_on_where_it_was_cut(tmp_path):
    wide = load("synthetic:users=12,items=500,rows=400")
    parties = Parties(tmp_path / "federation", wide, nodes=1, min_cohort=1, epsilon=math.inf)
    round_ = parties.round()
    with pytest.MonkeyPatch.context() as patch, parties.aggregators():
        for module in ("client.connection", "server.port", "server.uploads"):
            patch.setattr(f"veilrec.{module}.PIECE_BYTES", 1024)
        with opened(parties, round_) as (port, result):
            calls, put = [], port.round.put

            def cut_once(client, size, start, piece):
                calls.append((client, start))
                if len(calls) == 3:
                    raise ValueError
                return put(client, size, start, piece)

            port.round.put = cut_once
            with pytest.raises(UnreachableError):
                sync(parties, "device-1")
            assert sync(parties, "device-1").reports == 12
            assert np.array_equal(result.result()[0], exact(parties, round_))
    assert calls[:4] == [(0, 0), (0, 1024), (0, 2048), (0, 2048)]


def test_a_device_pays_only_for_a_round_that_has_a_place_for_it(tmp_path):
    parties = Parties(tmp_path / "federation", min_cohort=2)
    round_ = parties.round(cohort=2)
    with parties.aggregators(), opened(parties, round_) as (_, result):
        assert sync(parties, "device-1", defer=True).waiting == 1
        assert [sync(parties, name).reports for name in ("device-2", "device-3")] == [1, 0]
        with parties.connected("device-3") as connection, pytest.raises(RoundClosed):
            assert not parties.home("device-3").ledger.charges
            connection.upload(round_.key, parties.reports(round_)[2])
        assert sync(parties, "device-1", defer=True).reports == 1
        assert result.result()[1].accepted == 2


def test_uploads_that_were_given_up_hold_no_more_than_a_rounds_disk(tmp_path, monkeypatch):
    round_ = Parties(tmp_path / "federation", aggregation="plain").round(cohort=3)
    monkeypatch.setattr("veilrec.server.uploads.PIECE_BYTES", 8)
    open_ = OpenRound(tmp_path / "round.sqlite", PlainTally(round_), None, lambda _: True, 600, 600)
    assert open_.put(0, 16, 0, bytes(8)) and open_.put(1, 8, 0, bytes(8))
    for client in range(2, 20):
        assert open_.put(client, 16, 0, bytes(8))
        open_.decline([client], "failed")
    held = senders(tmp_path / "round.sqlite")
    assert {0, 1} <= set(held) and len(held) <= 4
    assert open_.put(0, 16, 8, bytes(8)) and list(open_.unverified) == [1, 0]
    open_.close()


def test_those_who_reported_to_an_abandoned_round_have_paid(tmp_path):
    parties = Parties(tmp_path / "federation", aggregation="plain")
    round_ = parties.round(share=1)
    with opened(parties, round_) as (port, result), pytest.raises(RefusedError, match="needs 3 reports"):
        sync(parties, "device-1")
        port.round.decline([1, 2], "failed")
        result.result()
    Server(parties.home("server"), PATIENT).begin("b", "another job")
    assert parties.home("server").ledger.able(range(3), round_.charge).tolist() == [False, True, True]
    assert not list(parties.folder.glob("server/rounds/*.sqlite*"))


def test_a_host_pays_as_a_whole_however_few_of_its_ids_report(tmp_path):
    parties = Parties(tmp_path / "federation", nodes=1, min_cohort=2)
    round_ = parties.round(share=1, cohort=2)
    with parties.aggregators(), opened(parties, round_) as (_, result):
        assert sync(parties, "device-1").reports == result.result()[1].accepted == 2
    for party in ("server", "helper"):
        assert parties.home(party).ledger.able(range(4), round_.charge).tolist() == [False] * 3 + [True]


def test_a_few_devices_of_many_release_nothing(tmp_path):
    parties = Parties(tmp_path / "federation", min_cohort=2)
    round_ = parties.round(cohort=50_001)
    with parties.aggregators():
        with opened(parties, round_, round_timeout=0.01, patience=1.5) as (_, result):
            assert [sync(parties, name).reports for name in parties.names[:2]] == [1, 1]
            with pytest.raises(UnreachableError, match="needs 12,501 reports and has 2"):
                result.result()
        assert not parties.home("helper").ledger.charges
        assert parties.home("server").ledger.spent == 0
        # The deadline has passed, so it closes as soon as it has its quorum.
        with opened(parties, round_, round_timeout=0.01, quorum=1e-5) as (_, result):
            assert (result.result()[1].accepted, result.result()[1].asked) == (2, 50_001)


@pytest.mark.parametrize("aggregation", ["shares", "ckks"])
def test_a_counted_report_outlasts_its_devices_revocation(tmp_path, aggregation):
    parties = Parties(tmp_path / "federation", aggregation=aggregation, epsilon=math.inf)
    with parties.aggregators(), opened(parties, parties.round()) as (port, result):
        sync(parties, "device-1")
        until(lambda: not port.round.unverified)
        revoke(parties.folder, ["device-1"])
        sync(parties, "device-2"), sync(parties, "device-3")
        assert np.array_equal(result.result()[0], exact(parties, parties.round()))


def test_a_job_strands_no_other_unasked(tmp_path):
    parties = Parties(tmp_path / "federation", total_epsilon=6, rounds=0)
    home, hurried = parties.home("server"), PATIENT.model_copy(update=HURRIED)
    with parties.aggregators():
        with pytest.raises(UnreachableError):
            train(home, tmp_path / "first", hurried)
        with pytest.raises(RefusedError, match=r"first is unfinished.*--abandon"):
            train(home, tmp_path / "second", hurried)
        with parties.devices():
            train(home, tmp_path / "second", PATIENT.model_copy(update={"abandon": True}))
    assert unfinished(home) is None
