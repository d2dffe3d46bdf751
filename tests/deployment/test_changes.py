"""Terms change only as their signers allow, and no change or old copy gives anyone a second budget."""

import json
import shutil
import time
import zipfile

import numpy as np
import polars as pl
import pytest
from cluster import free_address
from hypothesis import given, settings
from hypothesis import strategies as st
from parties import Parties

from veilrec import deploy
from veilrec.aggregators.leader import SharesLeader
from veilrec.aggregators.rpc import aggregator_in
from veilrec.client.store import Store
from veilrec.crypto.randomness import Randomness
from veilrec.data.vectors import VECTORS, encode
from veilrec.errors import RefusedError, ReportError, SettingsError, StorageError
from veilrec.models.base import Popularity
from veilrec.privacy.guarantee import guarantee, sentence
from veilrec.protocol import joining
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import Card
from veilrec.protocol.updates import Chain, KeyChange, Terms, Update
from veilrec.server.changes import Proposal
from veilrec.storage import pack_arrays

DAY = 86_400


class Changing(Parties):
    def path(self, name):
        return self.folder / name

    def spread(self, *names):
        """What the server's next contact with each party does."""
        server = self.home("server")
        self.federation = server.federation
        return [self.home(name).update(server.terms(0)) for name in names or self.names]

    def list_items(self, ids, **columns):
        pl.DataFrame({"item": ids, **columns}).write_csv(self.path("items.csv"))
        return deploy.catalogue(self.path("server"), self.path("items.csv"))

    def newcomer(self, name="new"):
        return deploy.keys(self.path(name), free_address())

    def propose(self, **options):
        deploy.propose(self.path("server"), self.path("proposal.json"), **options)

    def accept(self, *names, **options):
        for name in names:
            deploy.accept(self.path(name), self.path("proposal.json"), **options)

    def release(self, round_, helper="helper"):
        """The round's tally, once the helper has released its sum."""
        server = self.home("server")
        leader = SharesLeader(Randomness.secure(), server.keys.verify, [aggregator_in(self.home(helper))])
        tally = leader.open(round_)
        tally.add(self.reports(round_), range(3))
        leader.release(tally)
        assert len(tally.accepted) == 3
        return tally

    def refusal(self, round_, name="device-1"):
        reply = self.ask(name, round_)
        return reply.error.reason if reply.has_error() else None

    def join(self, name, invitation=None, **options):
        server = self.home("server")
        return joining.join(self.path(name), invitation or joining.invite(server), server.terms(), **options)


@pytest.fixture
def parties(tmp_path):
    return Changing(tmp_path / "federation")


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    parties = Changing(tmp_path_factory.mktemp("joined") / "federation")
    parties.list_items(["a", *parties.federation.items])
    return parties, parties.join("phone")


def liked(store, period=None):
    ids = store.home.federation.items
    return {ids[at] for at in store.users(period).histories.indices}


def test_an_item_counts_once_the_catalogue_has_it_and_the_old_model_still_ranks(parties):
    old, phone = parties.federation.items, parties.join("phone")
    store = Store(phone)
    store.keep_model(pack_arrays(Popularity.of(np.arange(16, 0, -1)).state()))
    assert "kept until the catalogue has them: 1" in deploy.add(phone.path, items=["new", old[5]])
    assert liked(store) == {old[5]} and set(deploy.export(phone.path)["item"]) == {"new", old[5]}

    assert "2 added, 1 retired" in parties.list_items(["new", "0a", *old[1:]], genres=["x", *[""] * 16])
    assert phone.update(parties.home("server").terms(0)) and not phone.update(parties.home("server").terms(0))
    assert (
        phone.federation.items == (*old, "0a", "new")
        and phone.federation.item_attributes["genres"][17] == "x"
    )
    assert liked(store) == {"new", old[5]}
    assert deploy.recommend(phone.path, top=2)["item"].to_list() == list(old[1:3])

    assert "1 brought back" in parties.list_items(["new", "0a", *old])
    assert "already" in parties.list_items([*old, "new", "0a"])
    parties.spread("phone")
    assert deploy.recommend(phone.path, top=1)["item"].to_list() == [old[0]]


def test_erasing_a_user_erases_the_unknown_ids_that_only_they_had(tmp_path):
    parties = Changing(tmp_path / "federation", nodes=1)
    host, (first, second, _) = parties.path("device-1"), parties.data.users
    (tmp_path / "more.csv").write_text(f"user,item\n{first},private-thing\n{second},other-thing\n")
    deploy.add(host, tmp_path / "more.csv")
    deploy.erase(host, user=first)
    stored = (host / "personal/history.safetensors").read_bytes()
    assert b"other-thing" in stored and b"private-thing" not in stored


def test_a_report_serves_one_version_and_the_ledger_all_of_them(parties):
    before = parties.round(share=0.6)
    envelope = parties.reports(before)[0].envelopes
    parties.list_items(parties.federation.items[1:])
    parties.spread("helper", *parties.names)
    helper, after = aggregator_in(parties.home("helper")), parties.round(share=0.6)
    assert helper.verify(after, {0: envelope}, {}) == ({}, {})
    with pytest.raises(RefusedError):
        helper.verify(before, {0: envelope}, {})
    assert parties.refusal(before) == parties.refusal(after) == "refused"
    assert parties.refusal(parties.round(share=0.6, task="b")) == "over budget"
    parties.release(parties.round(share=0.3, task="b"))


def test_a_party_neither_goes_back_nor_follows_a_fork(parties):
    items, twin = parties.federation.items, shutil.copytree(parties.path("server"), parties.path("twin"))
    parties.list_items(items[1:])
    parties.spread()
    device = parties.home("device-1")
    assert not device.update(PartyFolder(twin).terms(0))
    for ids in (items[2:], items[3:]):
        pl.DataFrame({"item": ids}).write_csv(twin / "items.csv")
        deploy.catalogue(twin, twin / "items.csv")
    for since in (0, 1, 2):
        with pytest.raises(RefusedError):
            device.update(PartyFolder(twin).terms(since))
    assert parties.home("device-1").federation.retired == (0,)


def test_the_server_alone_cannot_swap_a_helper(parties):
    parties.propose(card=parties.newcomer())
    with pytest.raises(RefusedError, match="--successor"):
        parties.accept("helper")
    with pytest.raises(RefusedError, match="lacks the signature"):
        parties.accept("new")
    parties.accept("server", lost=True)
    for name in ("device-1", "helper"):
        with pytest.raises(RefusedError, match="lacks the signature"):
            parties.spread(name)
    # Nor does it help to sign in the helper's place, or to claim in the file that somebody has vouched.
    proposal = Proposal.read(parties.path("proposal.json"))
    (update,) = proposal.updates
    forged = update.signed(1, update.signatures[0])
    proposal.model_copy(update={"updates": (forged,), "vouched": (forged.digest,)}).write(
        parties.path("proposal.json")
    )
    parties.accept("device-1")
    assert parties.home("device-1").federation.version == 0


def test_a_folder_from_the_operator_cannot_vouch_for_a_later_update(parties):
    parties.propose(card=parties.newcomer())
    (swap,) = Proposal.read(parties.path("proposal.json")).updates
    Chain(vouched=(swap.digest,)).write(parties.path("device-1") / "updates.json")
    with pytest.raises(RefusedError, match="lacks the signature"):
        parties.home("device-1").update(Terms(updates=(swap,)).model_dump_json().encode())


def test_a_helper_takes_no_second_place_for_which_its_signature_would_count(parties):
    old = parties.federation
    change = KeyChange(server=old.aggregators[0], aggregators=old.aggregators, verify_keys=old.verify_keys)
    update = Update.of(old, change)
    signed = update.signed(0, parties.home("server").sign(update.message))
    Proposal(updates=(signed,)).write(parties.path("proposal.json"))
    with pytest.raises(RefusedError, match="two places"):
        parties.accept("helper")


def test_no_update_can_touch_the_budget(parties):
    parties.list_items(parties.federation.items[1:])
    server = parties.home("server")
    (update,) = server.chain.updates
    fields = json.loads(update.text)
    for changed in (
        fields | {"total_epsilon": 99},
        fields | {"what": fields["what"] | {"total_epsilon": 99}},
    ):
        raised = type(update)(text=json.dumps(changed))
        with pytest.raises(RefusedError):
            parties.home("device-1").take(Terms(updates=(raised.signed(0, server.sign(raised.message)),)))


@pytest.mark.parametrize("how", ["rotated", "replaced", "lost"])
def test_a_new_helper_has_the_old_ones_ledger_and_cannot_open_its_reports(parties, how):
    old = parties.release(parties.round(share=0.6))
    parties.home("server").ledger.charge(old.round.key, old.round.charge)
    name, lost = "helper" if how == "rotated" else "new", how == "lost"
    card = deploy.rotate(parties.path("helper")) if how == "rotated" else parties.newcomer()
    named = Card.read(card)
    parties.propose(card=card)
    if not lost:
        parties.accept("helper", successor=None if how == "rotated" else card)
    parties.accept("server", name, *parties.names, lost=lost)
    parties.spread()
    assert parties.federation.aggregators == (named,) and parties.federation.unsigned == (1,) * lost
    assert parties.federation.server != parties.federation.former[0]

    helper = aggregator_in(parties.home(name))
    assert helper.ledger.spent == parties.home("device-1").ledger.spent > 0
    with pytest.raises((RefusedError, ReportError)):
        helper.release(parties.round(share=0.3), old.vouchers[0])
    parties.release(parties.round(share=0.3, task="b"), name)
    assert parties.home(name).ledger.spent == parties.home("device-1").ledger.spent
    if how == "replaced":
        with pytest.raises(StorageError, match="replaced"), parties.home("helper").running():
            pass


def test_every_helper_must_sign_a_change_of_keys(tmp_path):
    parties = Changing(tmp_path / "federation", helpers=2)
    card = parties.newcomer()
    with pytest.raises(SettingsError, match="--replaces"):
        parties.propose(card=card)
    parties.propose(card=card, replaces=parties.federation.aggregators[1].address)
    with pytest.raises(RefusedError, match="under way"):
        parties.list_items(parties.federation.items[1:])
    parties.accept("helper-2", successor=card)
    parties.accept("server")
    assert parties.home("server").federation.version == 0
    parties.accept("helper-1", "server", "new")
    # It has signed too, but holds the old challenge key for as long as it runs.
    with pytest.raises(RefusedError, match="stop this helper"):
        parties.spread("helper-2")
    assert parties.spread() == [True] * 3 and parties.federation.aggregators[1] == Card.read(card)


def test_only_a_new_invitation_moves_a_device_past_a_lost_helper(parties):
    first = joining.invite(parties.home("server"))
    parties.join("phone", first).ledger.charge("a-0", parties.round().charge)
    keys = parties.home("phone").keys
    parties.propose(card=parties.newcomer())
    parties.accept("server", lost=True)
    for name in ("phone", "tablet"):
        with pytest.raises(RefusedError, match="lacks the signature"):
            parties.join(name, first)
    phone = parties.join("phone")
    assert (phone.federation.version, phone.keys, list(phone.ledger.charges)) == (1, keys, ["a-0"])
    # The token of the first invitation outlives the key that signed it.
    assert joining.check_record(phone.record, parties.home("server").federation).first == keys.first


def test_a_join_takes_no_other_federation_and_no_terms_before_its_invitation(parties, tmp_path):
    stale, other = parties.home("server").terms(), Changing(tmp_path / "other").home("server")
    parties.list_items(parties.federation.items[1:])
    invitation = joining.invite(parties.home("server"))
    assert len(invitation.model_dump_json()) < 1500
    for terms in (stale, other.terms(), b"{}", b"junk"):
        with pytest.raises(RefusedError):
            joining.join(tmp_path / "phone", invitation, terms)
    phone = joining.join(tmp_path / "phone", invitation, parties.home("server").terms())
    with pytest.raises(RefusedError):
        joining.check_record(phone.record, other.federation)
    with pytest.raises(StorageError, match="another federation"):
        joining.join(phone.path, joining.invite(other), other.terms())


def test_a_token_is_the_servers_and_a_rotated_device_keeps_its_id(parties):
    invitation, (token,) = (
        joining.invite(parties.home("server"), tokens=True),
        deploy.tokens(parties.path("server")),
    )
    with pytest.raises(SettingsError, match="--token"):
        parties.join("phone", invitation)
    with pytest.raises(RefusedError, match="token"):
        parties.join("phone", invitation, token=token.replace("token", "invitation"))
    before = joining.check_record(parties.join("phone", invitation, token=token).record, parties.federation)
    deploy.rotate(parties.path("phone"))
    after = joining.check_record(parties.home("phone").record, parties.federation)
    assert (after.first, after.token, after.earlier) == (
        before.first,
        token.split(".")[0],
        (before.signing_key,),
    )
    assert after.signing_key != before.signing_key


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 10_000), st.sampled_from(b'019af"{}[],x'))
def test_a_changed_record_or_update_is_refused_or_means_the_same(joined, at, byte):
    parties, phone = joined
    device = parties.home("device-1")
    for content, read in (
        (phone.record, lambda own: joining.check_record(own, phone.federation)),
        (phone.terms(0), lambda own: device.preview(Terms.parse(own)).head),
    ):
        changed = bytearray(content)
        changed[at % len(content)] = byte
        try:
            assert read(bytes(changed)) == read(content)
        except RefusedError:
            assert changed != content


@pytest.mark.parametrize("copy", ["backup", "snapshot"])
def test_a_restored_helper_cannot_release_a_round_again(parties, tmp_path, copy):
    folder, file = parties.path("helper"), tmp_path / "backup.zip"
    deploy.backup(folder, file)
    with zipfile.ZipFile(file) as archive:
        assert parties.home("helper").keys.sealing.hex().encode() not in archive.read("keys.json")
    snapshot = shutil.copytree(folder, tmp_path / "snapshot")
    tally = parties.release(parties.round(share=0.6))
    parties.home("server").ledger.charge(tally.round.key, tally.round.charge)
    shutil.rmtree(folder)
    if copy == "snapshot":
        snapshot.rename(folder)
    deploy.restore(folder, file if copy == "backup" else None)
    with pytest.raises(StorageError, match="restored"), parties.home("helper").running():
        pass
    with pytest.raises(StorageError):
        aggregator_in(parties.home("helper"))

    parties.propose(card=deploy.rotate(folder))
    parties.accept("helper", "server")
    parties.spread()
    with parties.home("helper").running():
        helper = aggregator_in(parties.home("helper"))
    for round_ in (tally.round, parties.round(share=0.3)):
        with pytest.raises((RefusedError, ReportError)):
            helper.release(round_, tally.vouchers[0])
    assert helper.ledger.spent == parties.home("device-1").ledger.spent > 0
    parties.release(parties.round(share=0.3, task="b"))


def test_a_restored_server_gets_back_its_updates_and_charges_and_no_report_twice(parties, tmp_path):
    server = parties.path("server")
    # The round is open, so the backup does not know who will pay for it.
    parties.home("server").ledger.charge("a-0", parties.round(share=0.6).charge.by([]))
    deploy.backup(server, tmp_path / "backup.zip")
    parties.list_items(parties.federation.items[1:])
    parties.spread("helper", *parties.names)
    parties.release(parties.round(share=0.6))
    shutil.rmtree(server)
    deploy.restore(server, tmp_path / "backup.zip")
    with pytest.raises(StorageError, match="restored"), parties.home("server").running():
        pass
    parties.propose()
    with pytest.raises(RefusedError, match=r"updates\.json"):
        parties.accept("helper")
    deploy.accept(server, parties.path("helper") / "updates.json")
    parties.propose()
    parties.accept("helper", "server")
    parties.spread()
    with parties.home("server").running():
        assert parties.home("server").ledger.spent == parties.home("device-1").ledger.spent > 0
    assert parties.refusal(parties.round(share=0.6)) == "refused"
    parties.release(parties.round(share=0.3, task="b"))


@pytest.mark.parametrize("kept", ["backup", "identity"])
def test_a_restored_device_counts_its_budget_as_spent(parties, tmp_path, kept):
    phone = parties.join("phone")
    deploy.add(phone.path, items=["1"])
    identity, last = joining.identity(phone), parties.round(share=0.05, task="c")
    assert parties.refusal(last, "phone") is None
    deploy.backup(phone.path, tmp_path / "backup.zip")
    assert parties.refusal(parties.round(share=0.9), "phone") is None
    shutil.rmtree(phone.path)
    if kept == "backup":
        deploy.restore(phone.path, tmp_path / "backup.zip")
        assert deploy.export(phone.path)["item"].to_list() == ["1"]
    else:
        parties.join("phone", identity=identity)
    for task in "ab":
        assert parties.refusal(parties.round(task=task), "phone") == "over budget"
    assert parties.refusal(last, "phone") in ("refused", "over budget")
    again = parties.home("phone")
    assert "each installation" in deploy.status(again.path)["privacy"]["adjacency"]
    assert again.keys == phone.keys and again.ledger.spent == 4 and "restored" in again.unit


def test_a_backup_or_a_proposal_replaces_no_other_file(parties, tmp_path):
    (other := tmp_path / "notes.txt").write_text("mine")
    for call in (deploy.backup, deploy.propose, deploy.restore):
        with pytest.raises(StorageError):
            call(parties.path("server"), other)
    for _ in range(2):
        deploy.backup(parties.path("server"), tmp_path / "backup.zip")
    with pytest.raises(StorageError, match="in the way"):
        deploy.restore(parties.path("server"), tmp_path / "backup.zip")
    assert other.read_text() == "mine" and not parties.home("server").is_restored


def test_each_period_has_a_budget_and_its_own_likes_alone(tmp_path, monkeypatch):
    parties = Changing(tmp_path / "federation", period_days=30)
    start, (a, b, c, d, *_) = parties.federation.started, parties.federation.items
    phone = parties.join("phone")

    def on(day):
        monkeypatch.setattr(time, "time", lambda: start + day * DAY)

    def round_for(period, task):
        protocol = parties.federation.protocol.model_copy(update={"period": period})
        return parties.round(share=0.9, task=task, protocol=protocol)

    def seen(period):
        users = Store(parties.home("phone")).users(period)
        return (
            users.histories.indices.tolist(),
            users.times.data.tolist(),
            users.unliked.nnz,
            users.attributes,
        )

    on(1)
    (tmp_path / "old.csv").write_text(f"item,timestamp\n{a},{int(start - 99 * DAY) * 1000}\n")
    deploy.add(phone.path, tmp_path / "old.csv")
    deploy.add(phone.path, items=[b], attributes=["gender=F"])
    first = seen(0)
    assert (first[0], *first[2:]) == ([0, 1], 0, {})
    assert parties.refusal(round_for(0, "a"), "phone") is None
    assert parties.refusal(round_for(0, "b"), "phone") == "over budget"
    assert (
        parties.refusal(round_for(1, "c"), "phone")
        == parties.refusal(round_for(None, "c"), "phone")
        == "refused"
    )

    on(31)
    deploy.add(phone.path, items=[b, c])
    (tmp_path / "untimed.csv").write_text(f"item,rating\n{a},1\n{d},5\n")
    assert "no clock time" in deploy.add(phone.path, tmp_path / "untimed.csv", min_rating=4)
    deploy.add(phone.path, tmp_path / "old.csv")
    assert seen(0) == first and seen(1)[0] == [1, 2] and seen(1)[2] == 0
    assert parties.refusal(round_for(1, "c"), "phone") is None
    home = parties.home("phone")
    assert 3.5 < home.ledger.spent < 4
    assert "per user and period of 30 days" in sentence(
        guarantee(home.ledger, home.federation.protocol, seeded=False)
    )
    assert [home.federation.protocol_at(start + day * DAY).period for day in (1, 59, 61)] == [0, 0, 1]

    identity = joining.identity(home)
    on(61)
    parties.join("again", identity=identity)
    on(91)
    assert [parties.refusal(round_for(period, "d"), "again") for period in (2, 3)] == ["over budget", None]


def test_devices_get_the_codes_of_item_vectors_and_a_change_carries_only_new_ones(tmp_path):
    vectors = pl.DataFrame({"item": ["a", "b", "c"], "vector": np.eye(3)})
    vectors[:2, ["item"]].write_csv(items := tmp_path / "items.csv")
    deploy.init(tmp_path / "fed", items, item_vectors=vectors)
    vectors[["item"]].write_csv(items)
    deploy.catalogue(tmp_path / "fed/server", items, item_vectors=vectors)
    server, codes = PartyFolder(tmp_path / "fed/server"), encode(np.eye(3))
    assert server.federation.catalogue.attributes == {VECTORS: tuple(codes)}
    assert server.chain.updates[-1].change.what.attributes == {VECTORS: {2: codes[2]}}
    vectors[1:, ["item"]].write_csv(items)
    for width, retired in ((3, codes[0]), (4, "")):
        newer = pl.DataFrame({"item": ["b", "c"], "vector": np.eye(2, width)})
        deploy.catalogue(tmp_path / "fed/server", items, item_vectors=newer)
        server.reload()
        assert server.federation.catalogue.attributes[VECTORS] == (retired, *encode(np.eye(2, width)))


@pytest.mark.parametrize("later", ["5,1", "1,1", "5,-1"], ids=["liked again", "disliked", "returned"])
def test_a_files_later_row_changes_no_earlier_period(tmp_path, later):
    parties = Changing(tmp_path / "federation", nodes=1, period_days=30, min_rating=4)
    start, item, seen = int(parties.federation.started), parties.federation.items[0], []
    rows = ["item,timestamp,rating,quantity", f"{item},{start + 40 * DAY},{later}", f"{item},{start},4,1"]
    for name, own in (("both", rows), ("first", rows[::2])):
        (tmp_path / "rows.csv").write_text("\n".join(own))
        deploy.add((phone := parties.join(name)).path, tmp_path / "rows.csv")
        users = Store(phone).users(0)
        seen.append((liked(Store(phone), 0), users.times.data.tolist(), users.unliked.nnz))
    assert seen == [({item}, [start], 0)] * 2
    both = Store(parties.home("both"))
    assert liked(both, 1) == ({item} if later == "5,1" else set()) and both.dataset().matrix.nnz == 1


@pytest.mark.parametrize(("aggregation", "stated"), [("plain", 6), ("shares", 0)])
def test_a_restored_server_that_nobody_can_remind_states_the_whole_budget(tmp_path, aggregation, stated):
    parties = Changing(tmp_path / "federation", nodes=1, aggregation=aggregation, total_epsilon=6)
    deploy.restore(parties.path("server"))
    for _ in range(2):
        parties.propose()
        parties.accept(*["helper"] * (aggregation == "shares"), "server")
        found = deploy.status(parties.path("server"))
        assert (found["privacy"]["epsilon"], "unknown" in found["unit"]) == (stated, stated > 0)
