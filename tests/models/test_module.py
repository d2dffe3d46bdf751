"""A user's own torch module: its gradients, its bound when it is hostile, and its refusal."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from scipy.sparse import csr_array
from support import command, random_users
from torch import nn

import veilrec
from veilrec import plugins
from veilrec.errors import SettingsError
from veilrec.jit import interpreting
from veilrec.models.module.batches import batches
from veilrec.models.module.checks import tried
from veilrec.models.module.queries import ModuleUpdate
from veilrec.models.module.trainer import first_model
from veilrec.models.options import ModelOptions
from veilrec.models.registry import MODELS, TRAINERS, model_class
from veilrec.privacy.clipping import Bounds
from veilrec.privacy.contribution import BLOCKS
from veilrec.privacy.rounds import PRECISION
from veilrec.privacy.users import Users
from veilrec.simulations.attacks.forgery import Promote

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"
ITEMS = 70
USERS = random_users(6, ITEMS)
TINY = "synthetic:users=12,items=16,rows=84"
QUICK = {"workers": 1, "quiet": True, "seed": 0}


@pytest.fixture(autouse=True)
def registry():
    with mock.patch.dict(MODELS), mock.patch.dict(TRAINERS), mock.patch.dict(plugins._loaded, clear=True):
        yield


class Bag(nn.Module):
    def __init__(self, items, options):
        super().__init__()
        self.items, self.mix = nn.Embedding(items, options.rank), nn.Linear(options.rank, options.rank)

    def user(self, batch):
        return self.mix((self.items(batch.items) * batch.mask[..., None]).mean(1))

    def loss(self, batch):
        gaps = self.items(batch.negatives[..., 0]) - self.items(batch.items)
        return (nn.functional.softplus((gaps * self.user(batch)[:, None]).sum(2)) * batch.mask).sum(1)

    def scores(self, batch):
        return self.user(batch) @ self.items.weight.T

    def forward(self, batch):
        return self.loss(batch)


class Dropping(Bag):
    def user(self, batch):
        return nn.functional.dropout(super().user(batch), 0.5, self.training) + torch.randn(1)


class Padded(Bag):
    def __init__(self, items, options):
        super().__init__(items, options)
        self.items.padding_idx = 0

    def user(self, batch):
        with torch.no_grad():
            frozen = self.items(batch.items[:, -1])
        return self.mix(self.items(batch.items).mean(1)) + frozen + self.items(torch.tensor(0))


class Softmax(Bag):
    def loss(self, batch):
        return -(self.scores(batch).log_softmax(1).gather(1, batch.items) * batch.mask).sum(1)


class Straying(Bag):
    def user(self, batch):
        return super().user(batch) + self.items(batch.items[:, -1] // 2)


class Recurrent(Bag):
    def __init__(self, items, options):
        super().__init__(items, options)
        self.mix = nn.GRU(options.rank, options.rank, batch_first=True)

    def user(self, batch):
        return torch.cat([self.mix(self.items(own[own > 0])[None])[1][0] for own in batch.items])


class Normed(Bag):
    def __init__(self, items, options):
        super().__init__(items, options)
        self.norm = nn.BatchNorm1d(options.rank, track_running_stats=False)

    def user(self, batch):
        return self.mix(self.norm(self.items(batch.items).mT)[..., -1])


class Centred(Bag):
    def user(self, batch):
        users = super().user(batch)
        return users + 100 * users.mean(0)


class Pooled(Bag):
    def loss(self, batch):
        return super().loss(batch) / batch.mask.sum()


class Averaged(Bag):
    def loss(self, batch):
        return super().loss(batch).mean()


class Remembering(Bag):
    last = 0

    def user(self, batch):
        users, earlier = super().user(batch), self.last
        self.last = users.detach().sum(0)
        return users + 100 * earlier


class Overwriting(Bag):
    def user(self, batch):
        with torch.no_grad():
            self.mix.bias.add_(1)
        return super().user(batch)


class Slotted(Bag):
    def __init__(self, items, options):
        super().__init__(items, options)
        self.slots = nn.Embedding(2, options.rank, padding_idx=0)

    def user(self, batch):
        slots = batch.mask.long()
        return super().user(batch) + (self.slots(slots) + torch.embedding(self.slots.weight, slots, 1)).sum(1)


def is_marked(batch):
    return (batch.items == ITEMS).any(1)


class Catching(Bag):
    def user(self, batch):
        try:
            return super().user(batch) + torch.ones(1)[is_marked(batch).long()]
        except IndexError:
            return -super().user(batch)


class Editing(Bag):
    def user(self, batch):
        return super().user(batch) + batch.ratings.add_(1)[:, -1:] * torch.ones(1)[is_marked(batch).long()]


class NotFinite(Bag):
    def loss(self, batch):
        return super().loss(batch) / ~is_marked(batch)


class Overreaching(Bag):
    """After a local step each user has a table of their own, and an index past its end is the next user's."""

    def user(self, batch):
        stepped = self.mix.bias.sum() != self.first
        past = len(self.slots.weight) * (is_marked(batch) & stepped)
        return super().user(batch) + 100 * self.slots(past.long())

    def __init__(self, items, options):
        super().__init__(items, options)
        self.slots, self.first = nn.Embedding(2, options.rank), self.mix.bias.sum().item()


def model_of(module, **settings):
    """Unchecked. The head is the catalogue in its own order."""
    plugins.torch_model("mine", rank=4, **{"train_negatives": 1} | settings)(module)
    model, built = first_model(model_class("mine"), ModelOptions(model="mine"), ITEMS, 0)
    return replace(model, popularity=np.ones(ITEMS)), built


def reports(model, users, cap=None, clip=None):
    """Each user's whole numbers, over the bound."""
    query = ModuleUpdate(model.state(), clip, cap, 7)
    clipped = query.clipped(users, Bounds(query.shape, PRECISION))
    return query, np.array([clipped[np.array([row])].total() for row in range(len(users))]) / PRECISION


def test_gradients_are_those_of_opacus():
    model, module = model_of(Bag)
    model, clip = tried(model, module), 1000.0
    assert model.vectorized and model.tables == ["items.weight"]
    query, found = reports(model, USERS, clip=clip)
    for who, batch in batches(USERS, model.head, 200, 1):
        peer = GradSampleModule(model.build(ITEMS, model.settings, 0), loss_reduction="sum")
        with pytest.warns(UserWarning, match="backward hook"):
            peer(batch).sum().backward()
        for place, user in enumerate(who):
            own = query.by_parameter(query.shape.unflatten(found[user] * clip))
            for name, parameter in peer._module.named_parameters():
                np.testing.assert_allclose(own[name], parameter.grad_sample[place], atol=1e-3)


def test_local_epochs_are_steps_of_sgd_and_a_local_parameter_is_not_sent():
    model, module = model_of(Bag, local_epochs=3, local_rate=0.05, local=["mix.bias"], fit_steps=0)
    query, (found,) = reports(tried(model, module), USERS[:1], clip=1000.0)
    ((_, batch),) = batches(USERS[:1], model.head, 200, 1)
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        module.loss(batch).backward()
        optimizer.step()
    sent = query.by_parameter(query.shape.unflatten(found * 1000))
    assert sent.keys() == {"items.weight", "mix.weight"}
    for name, own in sent.items():
        moved = model.weights[name] - module.get_parameter(name).detach().numpy()
        np.testing.assert_allclose(0.05 * own, moved, atol=1e-4)


@pytest.mark.parametrize("vectorized", [True, False])
@pytest.mark.parametrize(
    "module",
    [
        Dropping,
        Normed,
        Centred,
        Pooled,
        Averaged,
        Remembering,
        Overwriting,
        Slotted,
        Catching,
        Editing,
        NotFinite,
        Overreaching,
    ],
)
def test_no_user_changes_anothers_report_whatever_the_module_does(module, vectorized):
    model = model_of(module, local_epochs=2, local_rate=0.001)[0]
    model = replace(model, vectorized=vectorized, tables=["items.weight"])
    likes = np.zeros((6, ITEMS), np.float32)
    for user, length in enumerate([30, 9, 5, 9, 20, 7]):
        likes[user, user : user + length] = 1
    likes[[0, 1], -1] = 1
    users = Users.of(csr_array(likes))
    everyone = reports(model, users)[1]
    np.testing.assert_allclose(everyone[2:], reports(model, users[2:])[1], atol=1e-5)
    np.testing.assert_allclose(everyone[3], reports(model, users[3:4])[1][0], atol=1e-5)
    norms = np.linalg.norm(everyone, axis=1)
    assert norms.max() <= 1 and norms[2:].min() > 0.99
    assert (norms[:2].max() == 0) == (module in (Editing, NotFinite, Overreaching))


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Normed, "layer norm keeps statistics over users"),
        (Centred, r"loss\(\) mixes users"),
        (Pooled, r"loss\(\) mixes users"),
        (Averaged, "one loss for each user"),
        (Remembering, "keeps state"),
        (Overwriting, "keeps state"),
        (type("Infinite", (Bag,), {"loss": lambda self, batch: Bag.loss(self, batch) / 0}), "not finite"),
        (
            type("Short", (Bag,), {"user": lambda self, batch: batch.items.view(3, 16).T}),
            r"line \d+: Runtime",
        ),
    ],
)
def test_a_module_that_mixes_users_or_fails_is_refused(module, reason):
    globals()[module.__name__] = module
    with pytest.raises(SettingsError, match=reason):
        tried(*model_of(module))


@pytest.mark.parametrize(
    ("module", "vectorized", "tables"),
    [
        (Dropping, True, ["items.weight"]),
        (Padded, True, ["items.weight"]),
        (Softmax, True, []),
        (Straying, True, []),
        (Recurrent, False, ["items.weight"]),
    ],
)
def test_the_fastest_way_that_works_gives_the_plain_result(module, vectorized, tables):
    plain, built = model_of(module, local_epochs=2, local_rate=0.01)
    fast = tried(plain, built)
    assert (fast.vectorized, fast.tables) == (vectorized, tables)
    np.testing.assert_allclose(reports(fast, USERS)[1], reports(plain, USERS)[1], atol=1e-5)
    np.testing.assert_allclose(fast.scores(USERS), plain.scores(USERS), atol=1e-5)


def test_a_device_that_compiles_nothing_makes_the_same_report():
    model = tried(*model_of(Bag, local_epochs=2, local_rate=0.01))
    with interpreting():
        found = reports(model, USERS[:1])[1]
    np.testing.assert_allclose(found, reports(model, USERS[:1])[1], atol=1e-5)


def test_a_table_too_wide_to_make_dense_gives_the_same_reports(monkeypatch):
    query, expected = reports(tried(*model_of(Bag)), USERS)
    monkeypatch.setattr("veilrec.privacy.clipping._MOST_DENSE", 1)
    clipped = query.clipped(USERS, Bounds(query.shape, PRECISION)).dense()
    assert isinstance(clipped.lefts[0], csr_array)
    assert np.array_equal(clipped.vector(2, np.zeros(query.shape.size, np.int64)) / PRECISION, expected[2])


def test_a_batch_has_the_latest_likes_in_order_with_times_and_ratings():
    def row(values):
        return csr_array((np.array(values, float), [0, 1, 2, 3, 5], [0, 5]), (1, 8))

    users = Users.of(row([1] * 5))
    users = replace(users, times=row([30, 10, np.nan, 20, 40]), ratings=row([5, 4, 3, np.nan, 1]))
    head = np.array([3, 2, 1, 0, 6, 7])
    ((_, batch),) = batches(users.on_items(np.arange(8)).keeping(np.ones(5, bool))[:1], head, 5, 50)
    assert batch.items.tolist() == [[0, 2, 3, 1, 4]] and batch.mask.sum() == 4
    assert batch.times.tolist() == [[0, 0, 10, 20, 30]] and batch.ratings.tolist() == [[0, 3, 4, 0, 5]]
    assert set(batch.negatives[batch.mask].flatten().tolist()) == {5, 6}
    assert next(batches(users, head, 2, 0))[1].items.tolist() == [[1, 4]]


def test_a_device_with_no_item_of_the_head_does_the_work_and_adds_nothing():
    model = replace(model_of(Bag)[0], popularity=np.ones(ITEMS + 1))
    user, query = Users.of(csr_array(np.eye(1, ITEMS + 1, ITEMS))), ModuleUpdate(model.state(), None, None, 0)
    with mock.patch.object(Bag, "user", autospec=True, side_effect=Bag.user) as work:
        assert not query.clipped(user, Bounds(query.shape, PRECISION)).total().any()
        assert model.top(user, 3)[0].tolist() == [[0, 1, 2]]
    assert work.call_count == 2


def test_the_cap_bounds_an_item_and_an_attacker_aims_at_all_of_its_vector():
    model = tried(*model_of(Bag))
    query, found = reports(model, USERS, cap=0.02)
    tables = [query.by_parameter(query.shape.unflatten(own))["items.weight"] for own in found]
    assert 0.019 < np.linalg.norm(tables, axis=2).max() <= 0.02 and len(query.head) % BLOCKS == 0
    attack = Promote("push", 9, 0.1, 5, np.ones(ITEMS), USERS.histories)
    round_ = mock.Mock(shape=query.shape, bounds=Bounds(query.shape, PRECISION))
    forged = (
        attack.forge(round_, query, query.clipped(USERS[:1], round_.bounds), None)[0] / round_.bounds.unit
    )
    rows = np.linalg.norm(query.by_parameter(query.shape.unflatten(forged))["items.weight"], axis=1)
    assert 0.019 < rows[10] <= 0.02 and np.linalg.norm(forged) > 0.1


@pytest.mark.parametrize("name", ["fedmf", "fedncf", "sasrec"])
def test_an_example_is_short_learns_tastes_and_is_exported(name, tmp_path):
    plugins.load(EXAMPLES / f"{name}.py")
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 80
    data, own = "synthetic:users=200,items=60,rows=2400", {"rank": 8, "learning_rate": 0.05, "longest": 16}
    run = veilrec.train(
        data, tmp_path / "run", model=name, epsilon=np.inf, rounds=25, sums="direct", **own, **QUICK
    )
    assert run.result["metrics"]["ndcg@10"] > 1.1 * run.result["metrics"]["popularity"]["ndcg@10"]
    assert run.model.vectorized and run.model.tables == ["items.weight"]
    veilrec.export(tmp_path / "run", tmp_path / "public", not_private=True)
    users = random_users(3, len(run.catalogue))
    lists = veilrec.load(tmp_path / "public").model.top(users.histories[::-1])[0]
    assert lists[::-1].tolist() == run.model.top(users)[0].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"clip": 0.5},
        {"aggregation": "ckks"},
        {"aggregation": "plain", "defense": "multi-krum", "noise_at": "device"},
        {"noise_at": "device", "mechanism": "laplace"},
        {"noise_at": "silo", "silos": 2},
    ],
    ids=str,
)
def test_a_module_trains_on_every_path_within_its_budget(settings):
    plugins.torch_model("mine", rank=2)(Bag)
    own = {"model": "mine", "rounds": 2, "epsilon": 6} | settings
    run = veilrec.train(TINY, **own, **QUICK)
    assert 5.9 < run.ledger.spent <= 6
    assert run.result["defence"]["rejected_reports"] == 0


def test_a_plan_an_attack_and_an_audit_take_a_module(tmp_path):
    plugins.torch_model("mine", rank=2)(Bag)
    own = {"model": "mine", "rounds": 2}
    (step,) = [step for step in veilrec.plan(12, 16, **own)["steps"] if step["name"] == ModuleUpdate.name]
    run = veilrec.train(TINY, tmp_path / "run", **own, **QUICK)
    noise = [one.noise_multiplier for one in run.ledger.releases if one.name == step["name"]]
    assert noise == [step["noise_multiplier"]] * step["rounds"]
    assert veilrec.audit(tmp_path / "run", TINY, quiet=True)["health"]
    attacked = veilrec.attack(TINY, attack="scale", attackers=0.2, sums="direct", **own, **QUICK)
    assert attacked.result["attack"]["runs"]["defended"]["rejected_reports"] > 0


def test_a_modules_options_are_on_the_command_line_with_its_own_defaults(tmp_path):
    own = "--model", "sasrec", "--rounds", 0, "--blocks", 2, "--longest", 5, "--sums", "direct"
    assert command("--plugin", EXAMPLES / "sasrec.py", "train", TINY, *own, "--out", tmp_path / "run") is None
    model = veilrec.load(tmp_path / "run").model
    assert model.settings.items() >= {"blocks": 2, "longest": 5, "train_negatives": 1, "rank": 8}.items()
    assert model.weights["places.weight"].shape == (5, 8) and "blocks.1.norm1.bias" in model.weights


def test_settings_that_cannot_apply_are_refused():
    with pytest.raises(SettingsError, match="takes no epochs"):
        plugins.torch_model("mine", epochs=2)
    with pytest.raises(SettingsError, match="longest cannot be 0"):
        plugins.torch_model("mine", longest=0)(Bag)
        veilrec.train(TINY, model="mine")
    with pytest.raises(SettingsError, match="no trained parameter 'user'"):
        tried(*model_of(Bag, local=["user"]))
    with pytest.raises(SettingsError, match="--apr needs"):
        veilrec.train(TINY, model="mine", apr=0.1)
