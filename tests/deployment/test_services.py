"""What the helper and the key holder refuse, over their real gRPC ports."""

import dataclasses
import math
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
from parties import PATIENT, Parties

from veilrec.aggregators import rpc
from veilrec.aggregators.base import pack
from veilrec.aggregators.rpc import Remote
from veilrec.client.clients import Sealer
from veilrec.crypto import signing
from veilrec.crypto.randomness import Randomness
from veilrec.errors import BudgetError, RefusedError, ReportError, SettingsError, UnreachableError
from veilrec.privacy.accounting import Release
from veilrec.protocol.keys import ENROLMENT, TLS_NAME
from veilrec.server.founding import enrol, revoke
from veilrec.server.jobs import remote_leader

CLIENTS = range(9)


class Bench(Parties):
    """The server's side of a round, driven by hand."""

    def __init__(self, folder, **settings):
        super().__init__(folder / "federation", **settings)
        self.leader = remote_leader(self.home("server"), PATIENT)

    def answers(self, round_):
        return self.reports(round_, self.leader.round_key(round_))

    def tally(self, round_, reports):
        tally = self.leader.open(round_)
        tally.add(reports, CLIENTS)
        return tally

    def forged(self, round_, client, signing_key, value=0):
        sealer = Sealer(round_, self.leader.round_key(round_), Randomness.secure(), signing_key)
        return sealer.vector(client, np.full(round_.shape.size, value, np.int64))


@pytest.fixture(params=["shares", "ckks"])
def bench(request, tmp_path):
    return Bench(tmp_path, aggregation=request.param)


@pytest.mark.parametrize("aggregation", ["shares", "ckks"])
def test_bad_reports_are_rejected_and_the_round_goes_on(tmp_path, aggregation):
    bench = Bench(tmp_path, aggregation=aggregation, epsilon=math.inf)
    enrol(bench.folder, ["revoked", "replayer", "impostor", "bloated", "padded"], 1)
    round_, key = (
        bench.round(index=1),
        {
            name: bench.home(name).keys.signing
            for name in ("revoked", "replayer", "bloated", "padded", "device-1")
        },
    )
    with bench.aggregators():
        replayed = bench.forged(bench.round(), 4, key["replayer"])
        good = bench.answers(round_)
        bloated, padded = bench.forged(round_, 6, key["bloated"]), bench.forged(round_, 7, key["padded"])
        bad = [
            good[0],
            bench.forged(round_, 3, key["revoked"], 1),
            replayed,
            bench.forged(round_, 5, key["device-1"], 1),
            dataclasses.replace(bloated, body=bloated.body + bytes(8)),
            dataclasses.replace(padded, envelopes=bytes(1 << 20)),
            bench.forged(round_, 8, signing.new_key_pair()[0], 1),
        ]
        assert bench.tally(round_, bad[1:2]).accepted == {3}
        revoke(bench.folder, ["revoked"])
        tally = bench.tally(round_, [*good, *bad])
        assert (tally.accepted, tally.rejected) == ({0, 1, 2}, len(bad))
        (total,) = round_.shape.unflatten(bench.leader.release(tally) / round_.limit)
    histories = bench.data.matrix.toarray()
    assert total == pytest.approx((histories / np.linalg.norm(histories, axis=1)[:, None]).sum(0), abs=1e-5)


def test_an_aggregator_goes_by_its_own_enrolment(bench):
    (own,) = (path.with_name(ENROLMENT) for path in bench.folder.glob("*/card.json"))
    before = own.read_bytes()
    enrol(bench.folder, ["sybil"], 1)
    own.write_bytes(before)
    with bench.aggregators():
        assert bench.tally(
            bench.round(), [bench.forged(bench.round(), 3, bench.home("sybil").keys.signing)]
        ).rejected


def test_a_round_is_released_once_and_never_one_short(bench):
    enrol(bench.folder, ["device-4"], 1)
    bench.names.append("device-4")
    round_ = bench.round(cohort=4)
    with bench.aggregators():
        reports = bench.answers(round_)
    with bench.aggregators():
        short, fewer, everyone = (bench.leader.close(bench.tally(round_, reports[:n])) for n in (2, 3, 4))
        with pytest.raises(RefusedError, match="needs reports from 3"):
            bench.leader.finish(round_, short)
    with bench.aggregators():
        total = bench.leader.finish(round_, everyone)
    with bench.aggregators():
        assert np.array_equal(bench.leader.finish(round_, everyone), total)
        with pytest.raises(RefusedError, match="already released"):
            bench.leader.finish(round_, fewer)
    assert np.abs(total).max() < 30 * round_.limit
    assert not list(bench.folder.glob("*/rounds/round-keys*"))


def test_an_aggregator_refuses_less_noise_and_other_terms(bench):
    (peer,), protocol = bench.leader.peers, bench.federation.protocol
    nobody = [{}] if protocol.helper_keys else [{}, b"x"]
    with bench.aggregators():
        for weak in (bench.round(share=1.1), bench.round(release=Release(name="x", noise_multiplier=0))):
            with pytest.raises(BudgetError):
                peer.release(weak, *nobody)
        with pytest.raises(RefusedError, match="agreed"):
            peer.release(bench.round(protocol=protocol.model_copy(update={"min_cohort": 1})), *nobody)
        with pytest.raises(RefusedError, match="malformed"):
            peer._call("Verify", bench.round(), {-1: b""}, {}, {})


def test_a_batch_of_reports_takes_one_call_unless_it_is_too_long(bench, monkeypatch):
    calls, answer = [], rpc.answer
    with bench.aggregators():
        reports = bench.answers(bench.round())
        monkeypatch.setattr(rpc, "answer", lambda *call: calls.append(call[1].name) or answer(*call))
        assert len(bench.tally(bench.round(), reports).accepted) == 3 and calls == ["Verify"]
        monkeypatch.setattr(rpc, "_BATCH_BYTES", 1)
        assert len(bench.tally(bench.round(), reports).accepted) == 3 and calls == ["Verify"] * 4


def test_the_shipped_descriptor_is_that_of_the_proto(tmp_path):
    source, made = Path(rpc.__file__).parent, tmp_path / "made.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={made}"]
    subprocess.run([*protoc, "aggregators.proto"], cwd=source, check=True)
    assert made.read_bytes() == (source / "aggregators.binpb").read_bytes()


def test_a_helper_sums_only_what_it_has_verified_for_this_round(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    round_, (peer,) = bench.round(), bench.leader.peers
    with bench.aggregators():
        assert bench.tally(
            round_, [bench.forged(round_, 0, bench.home("device-1").keys.signing, 2**30)]
        ).rejected
        vouchers = bench.tally(round_, bench.answers(round_)).vouchers[0]
        for other, given in ((bench.round(index=1), vouchers), (round_, vouchers | {2: vouchers[1]})):
            with pytest.raises(ReportError, match="not been verified"):
                peer.release(other, given)
        _, ends, joined = pack({0: vouchers[0], 1: vouchers[0], 2: vouchers[1]})
        monkeypatch.setattr(rpc, "pack", lambda _: [np.array([0, 0, 1]), ends, joined])
        with pytest.raises(RefusedError, match="needs reports from 3"):
            peer.release(round_, {})
    assert not bench.home("helper").ledger.charges


def test_a_helpers_challenge_is_the_same_after_a_restart_and_unknown_to_devices(tmp_path):
    bench = Bench(tmp_path)
    envelope, answers = bench.reports(bench.round())[0].envelopes, set()
    for _ in range(2):
        with bench.aggregators():
            answers.add(bench.leader.peers[0].verify(bench.round(), {0: envelope}, {}).answers[0])
    assert len(answers) == 1
    verify_key = bench.home("server").keys.verify.hex()
    assert not any(verify_key in path.read_text() for path in (bench.folder / "device-1").glob("*.json"))


def test_a_failed_call_is_not_a_rejected_report(tmp_path):
    bench = Bench(tmp_path)
    impatient = remote_leader(bench.home("server"), PATIENT.model_copy(update={"patience": 0}))
    tally = impatient.open(bench.round())
    with pytest.raises(UnreachableError, match="start the helper"):
        tally.add(bench.reports(bench.round()), CLIENTS)
    assert not tally.rejected


def test_only_the_federations_server_reaches_a_helper_and_only_its_helper_answers(tmp_path):
    ours, theirs = Bench(tmp_path / "ours"), Bench(tmp_path / "theirs")
    (card,), (their_card,) = ours.federation.aggregators, theirs.federation.aggregators
    with ours.aggregators():
        Remote(ours.home("server"), card).check_health()
        for stranger in (
            Remote(theirs.home("server"), card),
            Remote(ours.home("server"), their_card, card.address),
        ):
            with pytest.raises(UnreachableError):
                stranger.check(ours.round())
        with pytest.raises(UnreachableError, match="not this federation's helper"):
            Remote(ours.home("server"), their_card, card.address).check_health()
        with pytest.raises(SettingsError, match="address already in use"), ours.aggregators():
            pass
        options = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.enable_http_proxy", 0)]
        credentials = grpc.ssl_channel_credentials(card.certificate.encode())
        with (
            grpc.secure_channel(card.address, credentials, options) as anonymous,
            pytest.raises(grpc.RpcError) as error,
        ):
            anonymous.unary_unary("/grpc.health.v1.Health/Check")(b"", 10)
        assert error.value.code() == grpc.StatusCode.UNAVAILABLE
