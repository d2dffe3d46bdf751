import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_sums import direct_sums
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue
from veilrec.data.labels import label_matrix, magnitudes
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.data.synthetic import generate
from veilrec.evaluation.accuracy import summarize
from veilrec.models.base import Task
from veilrec.models.options import ModelOptions
from veilrec.models.spectral.trainer import train
from veilrec.privacy.users import Users

USERS, ITEMS = 1500, 400


@pytest.fixture(scope="module")
def world():
    """Users like one of eight genres, and the years around their own."""
    rng = np.random.default_rng(0)
    genre, year = rng.integers(8, size=ITEMS), rng.integers(1950, 2020, ITEMS)
    chance = 1 + 5 * (rng.integers(8, size=(USERS, 1)) == genre)
    chance = chance * np.exp(-np.abs(rng.integers(1950, 2020, (USERS, 1)) - year) / 15)
    chance = chance / (np.arange(ITEMS) + 40)
    owned = rng.random(chance.shape) < 40 * chance / chance.sum(1, keepdims=True)
    held_out = owned & (rng.random(owned.shape) < 0.2)
    attributes = {
        "genres": tuple(f"g{own}" for own in genre),
        "title": tuple(f"Film{item} ({own})" for item, own in enumerate(year)),
    }
    return csr_array(owned & ~held_out, dtype=np.float32), held_out, attributes


def fitted(world, attributes, **options):
    catalogue, sums = Catalogue(tuple(map(str, range(ITEMS))), attributes), direct_sums(Users.of(world[0]), 3)
    return train(Task(catalogue, sums, np.random.default_rng(0), ModelOptions(**options)))


def precision(trained, world):
    return np.take_along_axis(world[1], trained.model.top(world[0])[0], axis=1).mean()


@pytest.fixture(scope="module")
def bare(world):
    return fitted(world, {})


def test_attributes_that_explain_tastes_raise_accuracy_and_reach_more_items(world, bare):
    trained = fitted(world, world[2])
    assert trained.choices["item_attributes"].keys() == {"genres", "title"}
    assert precision(trained, world) > 1.15 * precision(bare, world)
    assert np.setdiff1d(trained.model.top(world[0])[0], bare.model.head).size > 20


def test_useless_attributes_change_nothing(world, bare):
    shuffled = {name: tuple(np.random.default_rng(1).permutation(own)) for name, own in world[2].items()}
    trained = fitted(world, shuffled | {"blank": ("",) * ITEMS, "same": ("1",) * ITEMS})
    assert "item_attributes" not in trained.choices
    np.testing.assert_array_equal(trained.model.factors, bare.model.factors)


def test_attributes_that_explain_every_taste_do_no_harm():
    split = hold_out(generate(6000, 1000, 300_000), DataOptions(), seed=0)
    data = split.train

    def ndcg(**options):
        sums = direct_sums(Users.of(data.matrix), 4)
        model = train(Task(data.catalogue, sums, np.random.default_rng(0), ModelOptions(**options))).model
        return summarize(model.top(data.matrix)[0], split.test, 1000)["ndcg@10"]

    assert ndcg() > 0.995 * ndcg(item_prior=False)


def test_the_prior_can_be_turned_off(world, bare):
    np.testing.assert_array_equal(fitted(world, world[2], item_prior=False).model.factors, bare.model.factors)


def test_a_copy_of_an_attribute_shares_its_weight(world):
    once = fitted(world, {"genres": world[2]["genres"]}).choices["item_attributes"]
    twice = fitted(world, dict.fromkeys(["genres", "again"], world[2]["genres"])).choices["item_attributes"]
    assert sum(twice.values()) == pytest.approx(once["genres"], rel=0.2)


def test_a_given_head_is_not_extended(world):
    assert fitted(world, world[2], head=100).model.factors.shape[0] == 100


@settings(max_examples=12, deadline=None)
@given(st.lists(st.sampled_from(["", "|", "nan", "inf", "-inf", "1e999", "1999", "a|b"]), min_size=1))
@pytest.mark.filterwarnings("error")
def test_any_attribute_gives_finite_scores(world, values):
    column = tuple(values[item % len(values)] for item in range(ITEMS))
    trained = fitted(world, {"odd": column, "genres": world[2]["genres"]})
    assert np.isfinite(trained.model.head_scores(world[0][:20])).all()


def test_labels_ignore_case_and_titles_are_split_into_words():
    assert label_matrix("genres", ["War|Drama", "drama", ""]).toarray().tolist() == [[1, 1], [0, 1], [0, 0]]
    assert label_matrix("title", ["Star Wars", "Star Trek"]).sum(0).tolist() == [2, 1, 1]


def test_a_magnitude_is_a_number_or_the_last_year():
    found = magnitudes(["4.5", "2001: A Space Odyssey (1968)", "01-Jan-1995", "Se7en"])
    np.testing.assert_array_equal(found, [4.5, 1968, 1995, np.nan])
