"""A model in one file, with an option of its own, in every place where a built-in model works."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from parties import PATIENT, ROOT, Parties

import veilrec
from veilrec import plugins
from veilrec.client.screening import Screen
from veilrec.client.store import Store
from veilrec.data.load import load
from veilrec.errors import RefusedError, SettingsError
from veilrec.models.registry import MODELS, TRAINERS
from veilrec.models.validation import Vote
from veilrec.server.jobs import train
from veilrec.storage import pack_arrays

SOURCE = (ROOT / "examples/plugins/neighbours.py").read_text()
DATA = "synthetic:users=300,items=40,rows=4000"
QUICK = {"model": "neighbours", "seed": 0, "sums": "direct", "workers": 1, "quiet": True}


@pytest.fixture(autouse=True)
def install(tmp_path):
    """Loads the example, or a changed copy."""

    def install(source=SOURCE):
        (tmp_path / "plugin.py").write_text(source)
        plugins.load(tmp_path / "plugin.py")

    with mock.patch.dict(MODELS), mock.patch.dict(TRAINERS), mock.patch.dict(plugins._loaded, clear=True):
        install()
        yield install


def test_its_option_is_checked_used_and_stored():
    usual, undamped = (veilrec.train(DATA, **QUICK, **own) for own in ({}, {"damping": 0}))
    assert [run.result["settings"]["damping"] for run in (usual, undamped)] == [0.5, 0]
    assert undamped.model.similarity.max() > 2 * usual.model.similarity.max()
    with pytest.raises(SettingsError, match="damping cannot be 2"):
        veilrec.train(DATA, damping=2, **QUICK)
    with pytest.raises(SettingsError, match="--damping has no meaning for mf"):
        veilrec.train(DATA, damping=1)


def test_its_plan_foretells_its_training():
    planned = veilrec.plan(300, 40, model="neighbours", head=20, damping=1)
    cost = veilrec.train(DATA, head=20, **QUICK).result["cost"]
    assert planned["head"] == 20
    assert (planned["rounds"], planned["bytes_up_per_client"]) == (2, cost["bytes_up_per_client"])


def test_a_study_sweeps_its_option(tmp_path):
    (tmp_path / "study.toml").write_text(
        f'data = "{DATA}"\nplugins = ["plugin.py"]\nmodel = "neighbours"\nseeds = 1\nreferences = []\n'
        "[sweep]\ndamping = [0.0, 1.0]\n"
    )
    cells = veilrec.study(tmp_path / "study.toml", tmp_path / "out", workers=1, quiet=True).cells
    assert sorted(cells["damping"]) == [0, 1] and cells["ndcg@10"].n_unique() == 2


def test_a_federation_trains_it_with_the_pinned_file_alone(tmp_path, install):
    few = load("synthetic:users=6,items=16,rows=42")
    parties = Parties(tmp_path / "federation", few, nodes=2, model="neighbours", damping=0.25)
    assert parties.federation.training["plugin"] == plugins.loaded()[0].digest
    with parties.aggregators(), parties.devices():
        run = train(parties.home("server"), tmp_path / "run", PATIENT)
    device = parties.home("device-1")
    assert run.result["settings"]["damping"] == 0.25 and len(device.ledger.charges) == 2
    assert not device.log.read("zeros", "declined")
    assert np.array_equal(Store(device).model().similarity, run.model.similarity)
    with pytest.raises(RefusedError, match="similarity"):
        Store(device).keep_model(pack_arrays(run.model.state() | {"similarity": np.ones((2, 2))}))
    with pytest.raises(RefusedError, match="not of a kind"):
        Screen.of(parties.federation).decode(parties.query.encode())
    later = Vote([run.model.state()], run.model.state())
    assert type(Screen.of(parties.federation).decode(later.encode())) is Vote

    install(SOURCE + "# changed\n")
    for start in (
        lambda: parties.ask("device-1", parties.round()),
        lambda: train(parties.home("server"), tmp_path / "other", PATIENT.model_copy(update={"wait": 0})),
    ):
        with pytest.raises(SettingsError, match="name that very file"):
            start()


def test_a_later_job_follows_a_grown_catalogue_with_a_field_for_each_item(tmp_path, install):
    field = '    table: Annotated[np.ndarray, reals("rank", "items")]\n    similarity:'
    source = SOURCE.replace("    similarity:", field).replace(
        "head, similarity)", "head, counts[None], similarity)"
    )
    install(source)
    parties = Parties(tmp_path / "federation", nodes=1, model="neighbours", total_epsilon=9)
    (tmp_path / "items.csv").write_text("\n".join(["item", *parties.federation.items, "new"]))
    with parties.aggregators(), parties.devices():
        train(parties.home("server"), tmp_path / "first", PATIENT)
        veilrec.deploy.catalogue(parties.folder / "server", tmp_path / "items.csv")
        run = train(parties.home("server"), tmp_path / "second", PATIENT)
    device = parties.home("device-1")
    assert device.ledger.releases[-1].name == "validation" and not device.log.read("zeros", "declined")
    assert run.model.table.shape == Store(device).model().table.shape == (1, 17)


def test_a_federation_trains_a_torch_module_and_devices_check_it(tmp_path, install):
    install((ROOT / "examples/plugins/fedmf.py").read_text())
    few = load("synthetic:users=4,items=16,rows=28")
    parties = Parties(tmp_path / "federation", few, nodes=1, model="fedmf", rank=2, rounds=1, fit_steps=1)
    with parties.aggregators(), parties.devices():
        run = train(parties.home("server"), tmp_path / "run", PATIENT)
    device, state = parties.home("device-1"), run.model.state()
    assert "module update" in [release.name for release in device.ledger.releases]
    assert not device.log.read("zeros", "declined")
    assert pack_arrays(Store(device).model().state()) == pack_arrays(state)
    for change in (
        {"settings": state["settings"] | {"fit_steps": 1000}},
        {"weights": state["weights"] | {"user": np.zeros((9, 2), np.float32)}},
        {"tables": ["user"]},
    ):
        with pytest.raises(RefusedError, match="outside the federation's terms"):
            Store(device).keep_model(pack_arrays(state | change))


def test_init_refuses_a_plugin_that_devices_would(tmp_path, install):
    install(SOURCE.replace("queries=[Histories], ", ""))
    with pytest.raises(SettingsError, match="devices would refuse"):
        Parties(tmp_path / "federation", model="neighbours")
    assert not (tmp_path / "federation").exists()


def test_a_model_with_a_head_may_still_subclass_model(install):
    expected = veilrec.train(DATA, **QUICK).result["metrics"]
    install(SOURCE.replace("HeadModel", "Model"))
    assert veilrec.train(DATA, **QUICK).result["metrics"] == expected


def test_scoring_imports_no_training_and_a_device_no_torch(tmp_path):
    parties = Parties(tmp_path / "federation", nodes=1)
    code = f"""
import pathlib, sys
from veilrec.models.registry import model_class
model_class("mf"), model_class("mult-vae")
heavy = ("veilrec.crypto", "veilrec.training", "veilrec.privacy.query", "veilrec.models.spectral", "torch")
assert not [name for name in sys.modules if name.startswith(heavy)]
from veilrec.client.store import PartyFolder, Store
store = Store(PartyFolder(pathlib.Path({str(parties.folder / "device-1")!r})))
store.screen.decode({parties.query.encode()!r})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
