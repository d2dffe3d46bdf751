import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilrec.data.attributes import read_risk
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.data.synthetic import generate
from veilrec.errors import DataError


@given(st.integers(1, 40), st.integers(2, 60), st.data())
def test_any_size_is_met_exactly(users, items, data):
    rows = data.draw(st.integers(users, users * (items // 2)))
    matrix = generate(users, items, rows).matrix
    assert (matrix.shape, matrix.nnz) == ((users, items), rows)
    assert matrix.has_canonical_format
    assert np.diff(matrix.indptr).min() >= 1


def test_by_name():
    dataset = load("synthetic:users=50,items=30,rows=400,seed=2")
    assert dataset.synthetic
    assert "synthetic" in str(dataset.description)
    assert dataset.fingerprint() == generate(50, 30, 400, 2).fingerprint()
    assert dataset.fingerprint() != generate(50, 30, 400, 3).fingerprint()


@pytest.mark.parametrize("settings", ["people=5", "users=-1", "users=0", "rows=1", "items=999999999"])
def test_impossible_settings(settings):
    with pytest.raises(DataError):
        load(f"synthetic:{settings}")


def test_tastes_can_be_learnt_through_noise():
    split = hold_out(generate(), DataOptions(), 0)
    train, test = split.train.matrix.toarray(), split.test.toarray()
    unit = train / np.linalg.norm(train, axis=1, keepdims=True)
    noise = np.random.default_rng(0).normal(scale=1.5, size=(400, 400))
    factors = np.linalg.eigh(unit.T @ unit + (noise + noise.T) / 2)[1][:, -10:]

    def hits(scores):
        return np.take_along_axis(test, np.argsort(1e9 * train - scores)[:, :10], axis=1).sum()

    assert hits(train @ factors @ factors.T) > 2 * hits(train.sum(axis=0))


def test_tail_groups_and_risk():
    dataset = load("synthetic")
    counts = np.sort(dataset.matrix.sum(axis=0))
    assert counts[-80:].sum() > 3 * counts[:80].sum()
    minority = np.array(dataset.user_attributes["group"]) == "B"
    assert 0.25 < minority.mean() < 0.35
    genres = np.array(dataset.catalogue.attributes["genres"])
    horror = dataset.matrix @ (genres == "Horror")
    assert horror[~minority].mean() > 1.5 * horror[minority].mean()
    risk = read_risk(None, dataset.catalogue)
    assert 0 < np.isnan(risk).mean() < 0.3
    assert np.nanmean(risk[genres == "Horror"]) > np.nanmean(risk[genres == "Family"]) + 0.5
