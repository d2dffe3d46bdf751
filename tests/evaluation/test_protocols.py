import json
import math
import os
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array
from scipy.stats import ttest_rel
from typer.testing import CliRunner

import veilrec
from veilrec.cli import app
from veilrec.data.options import DataOptions
from veilrec.data.split import Split, hold_out
from veilrec.data.synthetic import generate
from veilrec.errors import SettingsError, StorageError
from veilrec.evaluation.accuracy import accuracy, scores_of
from veilrec.evaluation.fairness import matched_recgap
from veilrec.evaluation.figures import Figure
from veilrec.evaluation.options import MetricOptions
from veilrec.evaluation.significance import contrasts, paired
from veilrec.models.base import Popularity
from veilrec.models.references.base import Reference
from veilrec.report.page import interval, number
from veilrec.report.study.output import latex_table
from veilrec.report.study.summary import Row, Summary

SMALL = "synthetic:users=150,items=60,rows=2000"


@pytest.fixture(scope="module")
def split():
    return hold_out(generate(users=600, items=300, rows=9000), DataOptions(), 0)


def test_mrr_is_one_over_the_first_hits_rank():
    held_out = csr_array(np.array([[0, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]]))
    assert np.array_equal(
        accuracy(np.tile([0, 1, 2, 3], (3, 1)), held_out, 3)["mrr@3"], [0.5, 0, np.nan], equal_nan=True
    )


def test_a_scorer_that_knows_nothing_gets_chance_among_sampled_negatives(split):
    constant = Reference.of_all(300, lambda rows: np.zeros(rows.shape, np.float32))
    metrics = scores_of(constant, split, MetricOptions(negatives=99)).metrics
    assert metrics["sampled_hit_rate@10"] == pytest.approx(0.1, abs=0.025)


def test_sampling_every_negative_is_full_ranking(split):
    first = split.test.indptr[:-1][np.diff(split.test.indptr) > 0]
    one = split.test.copy()
    one.data[np.setdiff1d(np.arange(one.nnz), first)] = 0
    one.eliminate_zeros()
    counts = np.random.default_rng(0).permutation(300)
    for named in (None, counts % 3 > 0):
        model = Popularity.of(counts if named is None else counts[named])
        options = MetricOptions(negatives=1000, cutoff=(50,))
        each = scores_of(model, Split(split.train, one), options, named).by_user
        assert np.nanmean(each["ndcg@50"]) > 0.01
        for name in ("ndcg@50", "mrr@10", "hit_rate@50"):
            assert each[f"sampled_{name}"] == pytest.approx(each[name], nan_ok=True)


@pytest.mark.parametrize("kind", ["random", "last"])
def test_a_model_sees_the_order_only_if_the_test_rows_come_later(kind):
    data, seen = generate(users=20, items=30, rows=200), []

    class Watching(Popularity):
        def personal_scores(self, users):
            seen.append(users.times is not None)
            return super().personal_scores(users)

    split = hold_out(replace(data, times=np.arange(float(data.matrix.nnz))), DataOptions(split=kind), 0)
    scores_of(Watching.of(np.ones(len(split.train.catalogue))), split, MetricOptions(negatives=5))
    assert seen == [kind == "last"] * 2


def test_one_seed_gives_the_usual_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 50))
    first[0] = np.nan
    expected = ttest_rel(first[1:], second[1:]).pvalue
    assert paired({0: first}, {0: second, 1: first}) == pytest.approx((np.nanmean(first - second), expected))
    assert paired({0: second}, {0: second})[1] == paired({0: first}, {1: second})[1] == 1


def test_noise_that_moves_a_whole_training_is_not_taken_for_a_difference():
    rng = np.random.default_rng(0)

    def runs():
        return {seed: rng.normal(rng.normal(0, 0.05), 0.1, 500) for seed in range(3)}

    assert np.mean([paired(runs(), runs())[1] < 0.05 for _ in range(200)]) < 0.1


def test_holms_correction_counts_the_whole_family():
    noise = np.random.default_rng(0).normal(size=100)
    samples = {gap: {0: (noise - noise.mean()) * bool(gap) + gap} for gap in (0, 0.2, 0.201, 0.3)}
    clear, middle, last = contrasts(samples, [(0.2, 0), (0.3, 0), (0.201, 0)], 6)
    assert (clear.first, clear.corrected_p) == (0.3, 6 * clear.p)
    assert middle.corrected_p == last.corrected_p == 5 * middle.p


def test_the_latex_table_marks_the_best_and_what_is_clearly_below_it():
    rng, labels = np.random.default_rng(0), {"unit": "user", "delta_spent": 1e-5, "trust": "nobody"}

    def row(name, mean):
        values = rng.normal(0, 0.01, 400)
        figures = {"ndcg@10": Figure(mean, math.nan, math.nan)}
        by_user = {0: values - values.mean() + mean}
        return Row("", name, "", False, {"epsilon": 4.0}, 1, figures, labels, by_user=by_user)

    rows = [row("best", 0.00912), row("near", 0.009), row("far", 0.004)]
    rows.append(replace(row("central", 0.001), reference=True))
    table = latex_table(Summary("Title", "epsilon", 10, ("epsilon", "ndcg"), rows))
    for cell in (r"& \textbf{0.00912}", "& 0.00900", r"& \textdagger{}0.00400", "& 0.00100", "Holm"):
        assert cell in table


def test_small_figures_get_more_decimals():
    assert [number(own) for own in (0.399, 0.0612, 0.00713, 0, 1e-9)] == [
        *("0.399", "0.0612", "0.00713", "0.000", "0.00000")
    ]
    assert interval(Figure(0.007, 0.005, 0.012)) == "0.00500 to 0.01200"


def test_train_and_compare_measure_alike_and_write_each_users_metrics(tmp_path):
    files = tmp_path / "run" / "users.csv", tmp_path / "users.parquet"
    shared = [SMALL, "--seed", "1", "--cutoff", "5", "--cutoff", "20", "--negatives", "30", "--quiet"]
    train = ["train", "--out", str(tmp_path / "run"), "--sums", "direct", "--rounds", "0", "--workers", "1"]
    compare = ["compare", "--reference", "popularity", "--reference", "ease", "--reference", "random"]
    for command, file in zip((train, compare), files, strict=True):
        shown = CliRunner().invoke(app, [*command, *shared, "--per-user", str(file)]).stdout
        assert "30 SAMPLED negatives" in shown and "Cut-off" in shown
        assert os.name == "nt" or file.stat().st_mode & 0o777 == 0o600
    assert "against ease, with Holm's" in shown and "<0.001" in shown
    metrics = json.loads((tmp_path / "run" / "result.json").read_text())["metrics"]["popularity"]
    for frame in (pl.read_csv(files[0]), pl.read_parquet(files[1])):
        own = frame.filter(method="popularity")
        assert own["user"].n_unique() == len(own) == metrics["test_users"]
        for name in ("ndcg@5", "mrr@20", "sampled_hit_rate@10"):
            assert own[name].mean() == pytest.approx(metrics[name])
    with pytest.raises(StorageError, match="choose another --per-user"):
        veilrec.compare(SMALL, per_user=files[1])


def test_a_per_user_file_is_refused_before_the_work(tmp_path):
    with pytest.raises(SettingsError, match=r"\.csv or \.parquet"):
        veilrec.train(SMALL, tmp_path / "run", per_user=tmp_path / "run" / "result.json")
    with pytest.raises(SettingsError, match="needs test rows"):
        veilrec.train(SMALL, test="none", per_user=tmp_path / "users.csv")
    assert not any(tmp_path.iterdir())


def cells(counts, means):
    counts, means = np.array(counts, float), np.array(means)
    return np.array([counts @ means / counts.sum()]), np.append(counts * means, counts * (1 - means))[None]


def test_the_matched_gap_is_what_activity_does_not_explain():
    light = cells([80, 20, 0], [0.1, 0.5, 0])
    assert matched_recgap([light, cells([20, 80, 0], [0.1, 0.5, 0])]).value == pytest.approx(0, abs=1e-6)
    assert matched_recgap([light, cells([20, 70, 10], [0.15, 0.55, 0.9])]).value == pytest.approx(0.05)
    assert np.isnan(matched_recgap([light, cells([0, 0, 50], [0, 0, 0.9])]).value)
