"""Spoilt messages and files: each is taken or cleanly refused, and a refusal changes nothing."""

import contextlib
import json

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mutations import altered, spliced
from parties import PATIENT, Parties

from veilrec.aggregators import rpc
from veilrec.api import device
from veilrec.client.node import Participant
from veilrec.client.options import RecommendOptions
from veilrec.client.store import Store
from veilrec.errors import RefusedError, ReportError, UnreachableError, VeilrecError
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.query import AuditQuery
from veilrec.flower import Message
from veilrec.flower.messages import SUM, Request
from veilrec.models.factors import FactorModel
from veilrec.models.spectral.counts import ItemPairs
from veilrec.models.validation import Vote
from veilrec.protocol.calls import FILES, SYNC, File, Notice, Offer, authorization
from veilrec.server.jobs import Server, remote_leader
from veilrec.server.status import status
from veilrec.storage import pack_arrays, unpack_arrays

HEAD = np.arange(12)
STATE = FactorModel(np.ones(16), HEAD, np.ones((12, 2)), np.ones((12, 2)), np.ones(12)).state()
REFUSALS = {"RefusedError", "BudgetError", "ReportError"}


def files(folder):
    """What a party has stored, apart from its log and its members, whose files SQLite changes at will."""
    paths = (path for path in folder.rglob("*.*") if path.suffix not in (".jsonl", ".lock"))
    return {path: path.read_bytes() for path in paths if path.stem != "members"}


@contextlib.contextmanager
def restored(folder):
    before = files(folder)
    try:
        yield before
    finally:
        for path in files(folder).keys() - before.keys():
            path.unlink()
        for path, content in before.items():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)


def spoilt_arrays(blob):
    return spliced(blob) | altered(unpack_arrays(blob)).map(pack_arrays)


def spoilt_json(content):
    return spliced(content) | altered(json.loads(content)).map(lambda value: json.dumps(value).encode())


def spoilt_text(text):
    return spoilt_json(text.encode()).map(lambda content: content.decode(errors="replace"))


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    """Its first device has answered a round, and has a model."""
    parties = Parties(tmp_path_factory.mktemp("fuzzed") / "federation", reply_jitter=1e-6)
    parties.ask("device-1", parties.round())
    Store(parties.home("device-1")).keep_model(pack_arrays(STATE))
    return parties


def answer(parties, message):
    """The first device's reply, if it has not failed or changed anything in refusing."""
    with restored(parties.folder / "device-1") as before:
        own = Participant(parties.home("device-1"))
        own.folder.log = lambda event, **fields: events.append((event, fields.get("cause", "")))
        events = []
        reply = own.reply_to(message)
        assert not [event for event in events if event[0] == "zeros"]
        if reply.has_error():
            assert events[-1][1].partition(":")[0] in REFUSALS
            assert files(own.folder.path) == before
        else:
            device.recommend(own.store, RecommendOptions())
    return reply


@given(st.data())
def test_a_spoilt_query_or_round_is_answered_or_refused_unpaid(parties, data):
    plan = AuditPlan.of(parties.federation.catalogue, np.ones(16), LimitOptions()).state()
    queries = [
        parties.query,
        ItemPairs(HEAD, np.ones((12, 1)), np.ones(1), 0.5),
        Vote([STATE], STATE),
        AuditQuery(STATE, plan, np.zeros((1, 1))),
    ]
    query = data.draw(st.sampled_from(queries))
    terms, blob = parties.round(query=query, index=1).model_dump_json(), query.encode()
    terms, blob = data.draw(
        st.tuples(st.just(terms), spoilt_arrays(blob)) | st.tuples(spoilt_text(terms), st.just(blob))
    )
    answer(parties, Message(Request(terms, blob, b"", [0]).record(), 2, SUM))


@given(spoilt_arrays(pack_arrays(STATE)))
def test_a_spoilt_model_is_refused_or_can_rank(parties, packed):
    with restored(parties.folder / "device-1"), contextlib.suppress(RefusedError):
        (store := Store(parties.home("device-1"))).keep_model(packed)
        assert len(device.recommend(store, RecommendOptions()))


@given(st.data())
def test_a_spoilt_notice_does_not_stop_a_device(parties, data):
    query, model = parties.query.encode(), pack_arrays(STATE)
    offer = Offer(
        round=parties.round(index=1).model_dump_json(),
        query=File.of(query),
        round_key=File.of(b""),
        held={0: 0},
    )
    notice = data.draw(spoilt_json(Notice(offer=offer, model=File.of(model)).model_dump_json().encode()))

    def answer(request):
        bodies = {f"{FILES}/{File.of(own).digest}/0": own for own in (query, model)} | {SYNC: notice}
        return httpx.Response(200, stream=httpx.ByteStream(bodies.get(request.url.path, b"")))

    client = httpx.Client(base_url="https://127.0.0.1", transport=httpx.MockTransport(answer))
    with restored(parties.folder / "device-1"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("veilrec.client.node.https_client", lambda *_: client)
        try:
            assert Participant(parties.home("device-1")).sync().declined != "failed"
        except UnreachableError:
            pass
        except RefusedError as error:
            # The notice announced new terms, and this server has none. A running device calls again.
            if "terms" not in str(error):
                raise


@pytest.fixture(scope="module", params=["shares", "ckks"])
def calls(request, tmp_path_factory):
    """An aggregator that has not yet released its round, and a valid frame for each of its methods."""
    parties = Parties(tmp_path_factory.mktemp("calls") / "federation", aggregation=request.param)
    home, round_ = parties.home("helper" if request.param == "shares" else "key-holder"), parties.round()
    aggregator, seen = rpc.aggregator_in(home), {}
    methods = rpc.SERVICES[type(aggregator).__name__].methods_by_name

    def call(name, *values):
        seen[name] = methods[name], values
        with restored(home.path) if name == "Release" else contextlib.nullcontext():
            reply = rpc.answer(aggregator, methods[name], rpc.encode(methods[name].input_type, *values))
        return rpc.decode(methods[name].output_type, reply)

    leader = remote_leader(parties.home("server"), PATIENT)
    leader.peers[0]._call = call
    call("Check", round_)
    tally = leader.open(round_)
    tally.add(parties.reports(round_, leader.round_key(round_)), range(3))
    leader.release(tally)
    assert set(seen) == set(methods) - {"Update"}
    return home, seen


@given(st.data())
def test_a_spoilt_call_is_answered_or_refused_unpaid(calls, data):
    home, seen = calls
    method, (round_, *rest) = seen[data.draw(st.sampled_from(sorted(seen)))]
    other_round = spoilt_text(round_.model_dump_json()).map(
        lambda text: rpc.encode(method.input_type, text, *rest)
    )
    frame = data.draw(spliced(rpc.encode(method.input_type, round_, *rest)) | other_round)
    with restored(home.path) as before, home.running():
        try:
            rpc.answer(rpc.aggregator_in(home), method, frame)
        except (RefusedError, ReportError):
            # The key holder pays before it decrypts, and only then can tell that a sum is no ciphertext.
            assert files(home.path) == before or method.full_name.endswith("KeyHolder.Release")


@pytest.mark.parametrize("name", ["device-1", "helper", "server"])
@given(st.data())
def test_a_damaged_file_is_a_clear_error(parties, name, data):
    folder = parties.folder / name
    with restored(folder) as before, contextlib.suppress(VeilrecError):
        path = data.draw(st.sampled_from(sorted(path for path in before if path.suffix != ".pem")))
        path.write_bytes(data.draw((spoilt_json if path.suffix == ".json" else spoilt_arrays)(before[path])))
        if path.name == "federation.json":
            (folder / "pin.json").unlink()
        home = parties.home(name)
        status(home)
        if name == "device-1":
            device.recommend(Store(home), RecommendOptions())
            authorization(home.keys.signing, home.fingerprint, SYNC, b"")
            if parties.ask(name, parties.round()).has_error():
                cause = home.log.read("declined")[-1]["cause"].partition(":")[0]
                assert cause in {*REFUSALS, "StorageError"}
        elif name == "helper":
            rpc.aggregator_in(home).verify(parties.round(), {}, {})
        else:
            Server(home, PATIENT)
