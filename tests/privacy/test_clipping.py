import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.sparse import csr_array

from veilrec.privacy.clipping import Bounds, clip
from veilrec.privacy.contribution import BLOCKS, Shape, Term
from veilrec.privacy.rounds import PRECISION
from veilrec.protocol.reports import factor_bytes, pack_factors, unpack_factors

caps = st.sampled_from([None, 0.125, 0.3, 1.0, 1e-9]) | st.floats(0, 1, exclude_min=True)
numbers = st.floats(-2, 2) | st.floats()


@st.composite
def contributions(draw):
    square = draw(st.booleans())
    sizes = st.tuples(st.integers(2, 150), st.just(1) if square else st.integers(1, 4))
    terms = draw(st.lists(sizes, min_size=1, max_size=1 if square else 3))
    made = []
    for rows, columns in terms:
        left = draw(arrays(float, (3, rows), elements=numbers))
        right = None if square else draw(arrays(float, (3, columns), elements=numbers))
        made.append(Term(csr_array(left) if draw(st.booleans()) else left, right))
    return made, Bounds(
        Shape(terms=terms, cap=draw(caps), square=square), draw(st.sampled_from([1 << 12, 12345, PRECISION]))
    )


def vectors(clipped):
    dense = clipped.dense()
    return [dense.vector(user, np.zeros(clipped.bounds.shape.size, np.int64)) for user in range(len(clipped))]


@given(contributions())
def test_any_input_is_clipped_to_the_exact_integer_bound(case):
    contribution, bounds = case
    clipped = clip(contribution, bounds)
    assert clipped.within_bounds().all()
    for vector in vectors(clipped):
        assert sum(int(entry) ** 2 for entry in vector) <= bounds.limit**2
        assert bounds.shape.square or bounds.admits(vector)


@given(contributions())
def test_a_batch_total_is_exactly_the_sum_of_its_users(case):
    clipped = clip(*case)
    assert np.array_equal(clipped.total(), np.sum(vectors(clipped), axis=0))


@given(contributions())
def test_factors_survive_a_plain_report(case):
    clipped = clip(*case)
    bodies = pack_factors(clipped)
    assert {len(body) for body in bodies} == {factor_bytes(case[1].shape)}
    assert np.array_equal(unpack_factors(bodies, case[1]).total(), clipped.total())


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 5)), min_size=1, max_size=3), caps)
def test_unflatten_undoes_flatten(terms, cap):
    shape = Shape(terms=terms, cap=cap)
    parts = [np.random.default_rng(0).normal(size=term) for term in terms]
    for part, back in zip(parts, shape.unflatten(shape.flatten(parts)), strict=True):
        assert np.array_equal(part.ravel(), back.ravel())


def test_a_contribution_inside_the_bound_keeps_its_value():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(1, 500)) / 50, rng.normal(size=(1, 16)) / 5
    bounds = Bounds(Shape(terms=((500, 16),)), PRECISION)
    (found,) = bounds.shape.unflatten(clip([Term(left, right)], bounds).total() / bounds.unit)
    assert np.linalg.norm(found - left.T @ right) < 0.02 * np.linalg.norm(left.T @ right)


def test_a_cap_holds_one_item_to_its_share():
    left = np.zeros((1, 2 * BLOCKS))
    left[0, 70], left[0, 1] = 5.0, 0.1
    bounds = Bounds(Shape.vector(2 * BLOCKS, cap=0.25), PRECISION)
    (found,) = bounds.shape.unflatten(clip([Term(left)], bounds).total() / bounds.unit)
    assert found[[70, 1]] == pytest.approx([0.25, 0.1], abs=1e-5)


def test_a_nan_silences_its_own_user_only():
    left = np.array([[np.nan, 1.0], [0.6, 0.0]])
    bounds = Bounds(Shape.vector(2), PRECISION)
    assert clip([Term(left)], bounds).total()[:2] / bounds.unit == pytest.approx([0.6, 0], abs=1e-5)
