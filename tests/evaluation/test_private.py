from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from audit_support import model, prepared
from memory_sums import direct_sums
from scipy.sparse import csr_array

from veilrec.client.ranking import RerankedAudit
from veilrec.evaluation.exact import exact_audit
from veilrec.evaluation.figures import Figure
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import measure
from veilrec.evaluation.private import private_audit
from veilrec.evaluation.query import AuditQuery
from veilrec.evaluation.summary import check_limits
from veilrec.privacy.query import decode_query


def flat(tree, path=()):
    if isinstance(tree, dict):
        return {key: own for name, branch in tree.items() for key, own in flat(branch, (*path, name)).items()}
    return {path: tree} if isinstance(tree, Figure) else {}


def covers(figure, exact):
    return figure.low - 1e-3 <= exact.value <= figure.high + 1e-3


def emptied(users, rows):
    kept = ~np.isin(np.arange(len(users)), rows)[:, None]
    histories, held_out = (csr_array(own.toarray() * kept) for own in (users.histories, users.held_out))
    return replace(users, histories=histories, held_out=held_out)


@pytest.mark.parametrize("options", [{}, {"risk_cap": 0.4, "discover": 0.1, "alpha": 0.5}])
def test_without_noise_the_private_audit_is_the_exact_one(options):
    ranker, plan, users = prepared(**options)
    users = emptied(users, range(100))
    ask = partial(RerankedAudit, ranker=ranker.state())
    private = flat(private_audit(direct_sums(users, np.inf), model(), plan, ask))
    exact = flat(exact_audit(users, ranker.top, plan))
    assert private.keys() == exact.keys() and len(exact) > 50
    for path, figure in private.items():
        assert covers(figure, exact[path]), path
        if not {"popularity", "var", "gini"} & set(path):
            assert figure.value == pytest.approx(
                exact[path].value, rel=1e-3, abs=0.02 if "cvar" in path else 1e-4
            )


def test_intervals_cover_the_exact_figures_and_the_budget_is_spent():
    ranker, plan, users = prepared()
    exact, covered, errors = flat(exact_audit(users, ranker.top, plan)), [], []
    for seed in range(5):
        sums = direct_sums(users, 4, seed=seed)
        private = flat(private_audit(sums, model(), plan))
        covered += [
            covers(figure, exact[path]) for path, figure in private.items() if not np.isnan(figure.value)
        ]
        errors.append(abs(private["accuracy", "ndcg@10"].value - exact["accuracy", "ndcg@10"].value))
        assert sums.ledger.spent == pytest.approx(4, rel=1e-4)
    assert len(covered) > 250 and 0.92 < np.mean(covered) < 1
    assert 1e-4 < np.mean(errors) < 0.02


@pytest.mark.parametrize("thresholds", [None, np.full((1, 3), 0.5)])
def test_a_contribution_needs_no_clipping_and_depends_on_its_user_alone(thresholds):
    ranker, plan, users = prepared(discover=0.15, calibrate=0.3, risk_cap=0.5)
    users = replace(users[:40], held_out=None)
    query = decode_query(RerankedAudit(model().state(), plan.state(), thresholds, ranker.state()).encode())
    rows = query.contribute(users)[0].left.toarray()
    assert rows.shape[1] == query.shape.terms[0][0]
    assert 0.5 < np.linalg.norm(rows, axis=1).max() <= 1 + 1e-9
    assert query.contribute(users[7:8])[0].left.toarray()[0] == pytest.approx(rows[7])


@pytest.mark.parametrize("thresholds", [None, np.full((1, 3), 0.5)])
@pytest.mark.parametrize(("brief", "has_tests"), [(False, True), (False, False), (True, True)])
def test_emptying_a_user_leaves_the_sum_of_the_others(thresholds, brief, has_tests):
    _, plan, users = prepared()
    query = AuditQuery(model().state(), replace(plan, brief=brief).state(), thresholds)

    def total(users):
        users = users if has_tests else replace(users, held_out=None)
        return direct_sums(users, np.inf)(query, 1.0).parts[0]

    whole, neighbour, others = total(users[:20]), total(emptied(users[:20], [19])), total(users[:19])
    assert np.array_equal(neighbour, others)
    assert 0.3 < np.linalg.norm(whole - neighbour) <= 1


def test_a_device_without_the_attribute_answers_like_any_other():
    _, plan, users = prepared()
    query = AuditQuery(model().state(), plan.state(), None)
    rows = query.contribute(replace(users[:5], attributes={}))[0].left.toarray()
    assert rows[:, :50].any(1).all() and not rows[:, 50:].any()


def test_a_small_group_is_named_as_such_and_cannot_pass_a_limit():
    ranker, plan, users = prepared()
    users = replace(users, attributes={"group": np.array(["B"] * 4 + ["A"] * (len(users) - 4), object)})
    private = private_audit(direct_sums(users, 1), model(), plan)
    for tree in (private, exact_audit(users, ranker.top, plan)):
        assert (list(tree["fairness"]["groups"]), tree["fairness"]["too_small"]) == (["A"], ["B"])
        assert list(tree["health"]["groups"]) == ["A"]
    verdict = check_limits(private, plan, LimitOptions(max_recgap=1))
    assert not verdict["passed"] and verdict["checks"][0]["status"] == "unsure"


@pytest.mark.parametrize("label", ["C", ""])
def test_one_user_apart_neither_decides_the_gap_nor_follows_by_subtraction(label):
    ranker, plan, users = prepared()
    plan, groups = replace(plan, group_names=[*plan.group_names, "C"]), users.attributes["group"].copy()
    groups[0] = label
    apart = exact_audit(replace(users, attributes={"group": groups}), ranker.top, plan)
    assert apart["fairness"]["some_left_out"]
    np.testing.assert_equal(flat(apart), flat(exact_audit(users[1:], ranker.top, plan)))


def test_a_group_with_one_tested_user_shows_no_accuracy():
    ranker, plan, users = prepared()
    plan, groups = replace(plan, group_names=[*plan.group_names, "C"]), users.attributes["group"].copy()
    groups[:20] = "C"
    held_out = emptied(users, range(1, 20)).held_out
    assert held_out[[0]].nnz
    tree = exact_audit(replace(users, attributes={"group": groups}, held_out=held_out), ranker.top, plan)
    others = exact_audit(users[20:], ranker.top, plan)
    assert np.isnan(tree["fairness"]["groups"]["C"]["ndcg@10"].value)
    assert (tree["accuracy"], tree["fairness"]["recgap"]) == (
        others["accuracy"],
        others["fairness"]["recgap"],
    )


def test_groups_drawn_at_random_are_seldom_said_to_differ_and_a_real_gap_is():
    ranker, plan, users = prepared()
    plan, rng = replace(plan, group_names=list("ABCD"), risk=None), np.random.default_rng(0)

    def gaps(groups):
        grouped = replace(users, attributes={"group": groups})
        private = private_audit(direct_sums(grouped, 50), model(), plan)
        return [tree["beyond_chance"]["gap"] for tree in (exact_audit(grouped, ranker.top, plan), private)]

    claims = [gap for _ in range(10) for gap in gaps(rng.choice(plan.group_names, len(users)))]
    assert sum(map(bool, claims)) <= 2
    missed = measure(plan, ranker.top, users)[0]["ndcg@10"] == 0
    assert gaps(np.where(missed, "B", "A")) == [["B", "A"]] * 2


def test_a_gain_over_popularity_is_claimed_from_many_users_and_not_from_few():
    ranker, plan, users = prepared()
    own = measure(plan, ranker.top, users)[0]
    gains = own["ndcg@10"] - own["popular ndcg@10"]
    lucky = np.concatenate(
        [np.flatnonzero(gains > 0.3)[:4], np.flatnonzero(own["tested"] & (gains == 0))[:20]]
    )
    for some, is_clear in ((users, True), (users[lucky], False)):
        private = private_audit(direct_sums(some, np.inf), model(), plan)
        for tree in (exact_audit(some, ranker.top, plan), private):
            low, high = tree["beyond_chance"]["gain"]
            gain = tree["accuracy"]["ndcg@10"].value - tree["popularity_baseline"]["ndcg@10"].value
            assert (low + high) / 2 == pytest.approx(gain, abs=1e-4) and gain > 0.05 and (low > 0) is is_clear


@pytest.mark.parametrize(("limit", "status"), [(0.3, "broken"), (0.55, "unsure"), (0.6, "met")])
def test_a_limit_is_met_only_by_the_whole_interval(limit, status):
    tree = {"health": {"cvar": {"0.95": Figure(0.5, 0.4, 0.6)}}}
    verdict = check_limits(tree, prepared()[1], LimitOptions(max_cvar=limit))
    assert (verdict["checks"][0]["status"], verdict["passed"]) == (status, status == "met")
