"""What was made for one federation is worth nothing in another, even to a party with the same keys."""

import hashlib
import json
import math
import shutil

import numpy as np
import pytest
from cluster import free_address
from parties import PATIENT, Parties, paid

from veilrec.aggregators.leader import CkksLeader, SharesLeader
from veilrec.aggregators.rpc import aggregator_in
from veilrec.client.clients import Sealer
from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError, ReportError, StorageError
from veilrec.privacy.rounds import Round
from veilrec.protocol.federation import FEDERATION
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import CARD, ENROLMENT, new_aggregator
from veilrec.protocol.reports import check_round_key
from veilrec.server.jobs import train
from veilrec.server.rounds import DurableCollector


def rewrite(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def two_federations(folder, aggregation="shares", **second):
    """Their aggregators have the same keys, and both count the first one's devices."""
    new_aggregator(folder / "keys", free_address())
    made = []
    for name, settings in (("first", {}), ("second", second)):
        parties = Parties(
            folder / name, aggregation=aggregation, card=[str(folder / "keys" / CARD)], **settings
        )
        own = shutil.copytree(folder / "keys", parties.folder / "aggregator")
        for file in (FEDERATION, ENROLMENT):
            shutil.copy(parties.folder / file, own)
        nodes = json.loads((folder / "first" / ENROLMENT).read_text())["nodes"]
        rewrite(own / ENROLMENT, lambda fields, nodes=nodes: fields | {"nodes": nodes})
        made += [parties, aggregator_in(PartyFolder(own))]
    return made


def test_a_helper_answers_no_second_challenge_on_another_federations_report(tmp_path):
    """Both answers have the same blind, so their difference would show the history, at no charge."""
    first, helper, second, same_keys = two_federations(tmp_path)
    envelope = first.reports(first.round())[0].envelopes
    assert helper.verify(first.round(), {0: envelope}, {}).answers
    assert same_keys.verify(second.round(), {0: envelope}, {}) == ({}, {})
    with pytest.raises(RefusedError):
        same_keys.verify(first.round(), {0: envelope}, {})


def test_a_voucher_buys_no_sum_under_another_federations_budget(tmp_path):
    first, helper, second, same_keys = two_federations(tmp_path, total_epsilon=math.inf)
    tally = SharesLeader(Randomness.secure(), first.home("server").keys.verify, [helper]).open(first.round())
    tally.add(first.reports(tally.round), range(3))
    (vouchers,) = tally.vouchers
    assert helper.release(tally.round, vouchers).any()
    for round_ in (tally.round, second.round(release=tally.round.release)):
        with pytest.raises((RefusedError, ReportError)):
            same_keys.release(round_, vouchers)


def test_a_device_takes_no_round_key_that_was_signed_for_another_federation(tmp_path):
    first, _, second, same_keys = two_federations(tmp_path, "ckks")
    key = same_keys.round_key(second.round())
    assert check_round_key(key, second.round())
    for round_ in (first.round(), second.round()):
        assert first.ask("device-1", round_, round_key=key).error.reason == "refused"
    with pytest.raises(RefusedError):
        same_keys.round_key(first.round())


def test_a_helper_answers_nothing_about_a_report_that_names_no_federation(tmp_path):
    parties = Parties(tmp_path / "federation")
    helper, bound, old = aggregator_in(parties.home("helper")), parties.round(), parties.round()
    vars(old)["digest"] = old.unbound_digest
    sealer = Sealer(old, b"", Randomness.secure(), parties.home("device-1").keys.signing)
    envelope = sealer.vector(0, np.zeros(old.shape.size, np.int64)).envelopes
    assert helper.verify(bound, {0: envelope}, {}) == ({}, {})
    with pytest.raises(RefusedError):
        helper.verify(parties.round(protocol=bound.protocol.model_copy(update={"federation": ""})), {}, {})


def test_a_verify_key_or_an_enrolment_serves_one_federation(tmp_path):
    first, _, second, _ = two_federations(tmp_path)
    own = second.folder / "aggregator"
    for change in ({}, {"format": 1}):
        shutil.copy(first.folder / ENROLMENT, own)
        rewrite(own / ENROLMENT, lambda fields, change=change: fields | change)
        with pytest.raises(StorageError, match="another federation's"):
            PartyFolder(own).enrolment()
    sealed = [key.hex() for key in first.federation.verify_keys]
    rewrite(own / FEDERATION, lambda fields: fields | {"verify_keys": sealed})
    (own / "pin.json").unlink()
    with pytest.raises(StorageError, match="made for other terms"):
        aggregator_in(PartyFolder(own))


def test_a_file_cannot_claim_another_federations_fingerprint(tmp_path):
    first, _, second, _ = two_federations(tmp_path)
    own, claim = second.folder / "device-1", {"federation": first.federation.fingerprint}
    rewrite(own / FEDERATION, lambda fields: fields | {"protocol": fields["protocol"] | claim})
    (own / "pin.json").unlink()
    assert (
        PartyFolder(own).federation.protocol.federation
        == hashlib.sha256((own / FEDERATION).read_bytes()).hexdigest()
    )


@pytest.mark.parametrize("aggregation", ["shares", "ckks"])
@pytest.mark.parametrize("stage", ["answered", "closed", "released"])
def test_a_round_that_an_upgrade_cut_off_is_finished_and_paid_once(tmp_path, monkeypatch, aggregation, stage):
    parties = Parties(tmp_path / "federation", aggregation=aggregation, rounds=0)
    kind = SharesLeader if aggregation == "shares" else CkksLeader
    finish, gather = kind.finish, DurableCollector._gather

    def cut(*arguments):
        if stage == "released":
            finish(*arguments)
        raise InterruptedError

    def old_gather(*arguments):
        return {name: value for name, value in gather(*arguments).items() if name != "federation"}

    with monkeypatch.context() as old, parties.aggregators(), parties.devices():
        old.setattr(Round, "digest", Round.unbound_digest)
        old.setattr(DurableCollector, "_gather", old_gather)
        old.setattr(kind, "close" if stage == "answered" else "finish", cut)
        with pytest.raises(InterruptedError):
            train(parties.home("server"), tmp_path / "run", PATIENT)
        markers = {path: json.loads(path.read_text()) for path in parties.folder.glob("*/round.json")}
        outboxes = [shutil.copytree(path.with_name("outbox"), path.with_name("kept")) for path in markers]
    for database in parties.folder.glob("server/rounds/*.sqlite*"):
        database.unlink()
    for (path, fields), outbox in zip(markers.items(), outboxes, strict=True):
        path.write_text(json.dumps({"format": 1, "round": fields["round"], "request": fields["request"]}))
        outbox.rename(path.with_name("outbox"))
    with parties.aggregators(), parties.devices():
        run = train(parties.home("server"), tmp_path / "run", PATIENT)
    homes = [PartyFolder(path.parent) for path in parties.folder.glob("*/keys.json")]
    assert all(paid(home.ledger) == paid(run.ledger) for home in homes)
    (aggregator,) = (home for home in homes if home.keys.role == "aggregator")
    assert len({entry["digest"] for entry in aggregator.log.read("released")}) == len(run.ledger.charges)


def test_a_report_with_its_own_noise_is_never_made_again_after_an_upgrade(tmp_path):
    parties = Parties(tmp_path / "federation", noise_at="device")
    assert parties.ask("device-1", parties.round()).has_content()
    rewrite(parties.folder / "device-1/round.json", lambda fields: fields | {"format": 1})
    assert parties.ask("device-1", parties.round()).error.reason == "refused"
    assert parties.ask("device-1", parties.round(index=1)).has_content()
