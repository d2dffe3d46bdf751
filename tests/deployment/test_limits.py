"""Sizes past the stated limits are refused, and before they have taken much memory."""

import json
import tracemalloc
from functools import partial

import grpc
import pytest
from parties import PATIENT, Parties

from veilrec import deploy
from veilrec.aggregators import rpc
from veilrec.aggregators.rpc import Remote
from veilrec.client.screening import Screen
from veilrec.data.dataset import Catalogue
from veilrec.data.load import load
from veilrec.errors import DataError, RefusedError, SettingsError, StorageError
from veilrec.models.registry import trainer_for
from veilrec.privacy.contribution import Shape
from veilrec.protocol.federation import FRAMING_BYTES, MAX_TEXT_BYTES
from veilrec.protocol.keys import ENROLMENT
from veilrec.protocol.reports import report_bytes
from veilrec.server import sizing
from veilrec.server.founding import enrol
from veilrec.server.jobs import train
from veilrec.server.options import FoundingSettings
from veilrec.server.sizing import message_mb
from veilrec.storage import pack_arrays


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    return Parties(tmp_path_factory.mktemp("limits") / "federation")


@pytest.mark.parametrize("aggregation", ["shares", "ckks"])
@pytest.mark.parametrize(
    ("sizes", "items"),
    [
        ({}, 4000),
        ({"head": 5000}, 5000),
        ({}, 2_000_000),
        ({"trainer": "dp-sgd", "head": 9000, "rank": 512, "start": "random"}, 9000),
    ],
    ids=str,
)
def test_the_default_message_size_holds_the_largest_report(tmp_path, aggregation, sizes, items):
    settings = FoundingSettings(aggregation=aggregation, **sizes)
    most, parties = (
        trainer_for(settings).limits(settings, items),
        Parties(tmp_path / "f", nodes=1, aggregation=aggregation),
    )
    own = (
        Shape(terms=((most.head, most.rank),) * 2 + ((most.head, 1),), cap=1)
        if "rank" in sizes
        else Shape.square_of(most.head, 0.25)
    )
    largest = max(report_bytes(parties.round(shape=shape)) for shape in (own, Shape.vector(items, 0.25)))
    assert largest + FRAMING_BYTES < message_mb(settings, Catalogue(range(items))) << 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainer": "spectral", "head": 6000}, "a report could have"),
        ({"trainer": "dp-sgd", "start": "random", "head": 20_000, "rank": 512}, "a report could have"),
        ({"head": 5000, "rank": 512, "rounds": 16}, "a message could take"),
    ],
)
def test_a_model_past_the_limits_is_refused_in_advance(settings, message):
    with pytest.raises(SettingsError, match=message):
        message_mb(FoundingSettings(**settings), Catalogue(range(3_000_000)))


def test_labels_that_no_message_could_hold_are_refused_before_any_job(tmp_path, monkeypatch):
    parties, table = Parties(tmp_path / "federation", nodes=1, head=10), tmp_path / "items.csv"
    bare = sizing._needed_mb(FoundingSettings(head=10, item_prior=False), 6000)
    monkeypatch.setattr(sizing, "MAX_MESSAGE_MB", bare + 2)

    def list_items(labels):
        rows = (f"i{item},{'|'.join(f'{n}.{item % 9}' for n in range(labels))}\n" for item in range(6000))
        table.write_text("item,tags\n" + "".join(rows))
        return deploy.catalogue(parties.folder / "server", table)

    with pytest.raises(SettingsError, match="fewer columns"):
        list_items(40)
    assert "Version 1 is in force" in list_items(1)


def test_init_refuses_too_many_items_or_too_small_a_message(tmp_path, monkeypatch):
    with pytest.raises(SettingsError, match="--max-message-mb must be at least"):
        Parties(tmp_path / "federation", model="mult-vae", hidden=[1500, 1500], max_message_mb=16)
    monkeypatch.setattr("veilrec.server.founding.MAX_ITEMS", 15)
    with pytest.raises(DataError, match="lists 16 items"):
        Parties(tmp_path / "federation")
    assert not (tmp_path / "federation").exists()


def test_an_enrolment_cannot_claim_too_many_clients(tmp_path):
    parties = Parties(tmp_path / "federation", delta=1e-9)
    with pytest.raises(SettingsError, match="over the limit of 1,000,000"):
        enrol(parties.folder, ["crowd"], 999_998)
    path = parties.folder / "helper" / ENROLMENT
    fields = json.loads(path.read_text())
    fields["nodes"][-1]["users"] = 999_999
    path.write_text(json.dumps(fields))
    with pytest.raises(StorageError, match="over 1,000,000 clients"):
        parties.home("helper").enrolment()


def test_long_text_is_refused_unparsed(parties):
    blob, screen = pack_arrays({"round": "", "kind": [[]] * MAX_TEXT_BYTES}), Screen.of(parties.federation)
    request = rpc.SERVICES["Helper"].methods_by_name["Check"].input_type
    call = rpc.encode(request, json.dumps([[]] * MAX_TEXT_BYTES))
    for read, content in ((screen.decode, blob), (partial(rpc.decode, request), call)):
        tracemalloc.start()
        with pytest.raises(RefusedError, match="bytes of text"):
            read(content)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2 * len(content)


def test_a_helper_unpacks_no_compressed_call(parties):
    channel, frame = Remote(parties.home("server"), parties.federation.aggregators[0]), bytes(1 << 20)
    with parties.aggregators():
        call = channel._channel.unary_unary("/veilrec.v2.Helper/Check")
        with pytest.raises(grpc.RpcError) as error:
            call(frame, 60, compression=grpc.Compression.Gzip)
    assert error.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_hosts_reports_may_together_pass_the_largest_message(tmp_path):
    data = load("synthetic:users=30,items=500,rows=600")
    parties = Parties(tmp_path / "federation", data, nodes=1, trainer="spectral", head=500, rounds=1)
    with parties.aggregators(), parties.devices():
        cost = train(parties.home("server"), tmp_path / "run", PATIENT).result["cost"]
    assert 30 * cost["bytes_up_per_client"] > parties.federation.max_message_bytes
    assert cost["reports"] == 30 * cost["rounds"]
