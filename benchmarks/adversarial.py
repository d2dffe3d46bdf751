"""What the mitigations inside gradient training do on MovieLens-1M, with direct sums.

    python benchmarks/adversarial.py [gender] [apr] [popularity] [--epsilon inf]

gender: 70% of the users train the model. Fresh attackers learn gender from those users' latent vectors, and
are scored by balanced accuracy on the other 30%. They also try the 32 directions that matter most to
scores, and learning from users who did not train the model. It needs scikit-learn.
apr: NDCG@10 after every user's and item's vector is moved by a share of its norm, against the loss.
popularity: the popularity of what is recommended.
"""

import argparse
import math

import numpy as np
from common import data_folder
from memory_sums import direct_sums
from perturbation import perturbed
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight

from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.evaluation.accuracy import summarize
from veilrec.models.base import Task
from veilrec.models.gradient.erasure import score_metric
from veilrec.models.gradient.plan import RECIPES
from veilrec.models.gradient.trainer import train
from veilrec.models.options import ModelOptions
from veilrec.privacy.users import Users

ADVERSARY = {"adversary_column": "gender", "adversary_groups": ("F", "M")}
PERTURBATIONS = (0.1, 0.2)
USEFUL_DIRECTIONS = 32


def trained(split, epsilon, rows=slice(None), **options):
    sums = direct_sums(Users.from_dataset(split.train)[rows], epsilon)
    # A mitigation's default, so that the model without it trains for as long.
    recipe = RECIPES["spectral"]
    settings = ModelOptions(
        trainer="dp-sgd", rounds=recipe.private_rounds if sums.is_private else recipe.open_rounds, **options
    )
    return train(Task(split.train.catalogue, sums, np.random.default_rng(0), settings)).model


def measures(model, split, attributes=None):
    histories = split.train.matrix
    return summarize(model.top(Users.of(histories, attributes))[0], split.test, histories.shape[1])


def attacks(latent, labels, known):
    latent, weights = StandardScaler().fit_transform(latent), compute_sample_weight("balanced", labels[known])
    attackers = {
        "linear": LogisticRegression(max_iter=1000),
        "kernel": SVC(),
        "network": MLPClassifier(early_stopping=True, random_state=0),
    }
    for name, attacker in attackers.items():
        attacker.fit(latent[known], labels[known], sample_weight=weights)
        yield name, balanced_accuracy_score(labels[~known], attacker.predict(latent[~known]))


def latent_vectors(model, histories, attributes):
    groups = model.groups_of(attributes, histories.shape[0])
    latent = model.user_vectors(histories)
    for group in np.unique(groups):
        latent[groups == group] = model.for_group(group).user_vectors(histories[groups == group])
    return latent


def most_useful(latent, model, known):
    """The whitened directions that move scores most, so that weak ones cannot distract an attacker."""
    centred = latent - latent[known].mean(0)
    variances, axes = np.linalg.eigh(np.cov(centred[known].T))
    kept = variances > 1e-8 * variances[-1]
    deviations, axes = np.sqrt(variances[kept]), axes[:, kept]
    _, turned = np.linalg.eigh((axes * deviations).T @ score_metric(model) @ (axes * deviations))
    return centred @ (axes / deviations) @ turned[:, -USEFUL_DIRECTIONS:]


def report(name, model, split, attributes, labels, known):
    latent = latent_vectors(model, split.train.matrix, attributes)
    useful, learned = most_useful(latent, model, known), np.random.default_rng(1).random((~known).sum()) < 0.7
    views = {
        "whole vector": (latent, labels, known),
        "useful directions": (useful, labels, known),
        "new users, whole vector": (latent[~known], labels[~known], learned),
        "new users, useful directions": (useful[~known], labels[~known], learned),
    }
    found = {view: dict(attacks(*given)) for view, given in views.items()}
    worst = max(max(own.values()) for own in found.values())
    print(f"{name}: NDCG@10 {measures(model, split, attributes)['ndcg@10']:.4f}, worst {worst:.3f}")
    for view, own in found.items():
        print(
            f"  {view}:", ", ".join(f"{attacker} {score:.3f}" for attacker, score in own.items()), flush=True
        )


def gender(split, epsilon):
    labels = np.array(split.train.user_attributes["gender"]) == "F"
    known = np.random.default_rng(0).random(len(labels)) < 0.7
    for name, options in {"no adversary": {}, "adversary": ADVERSARY}.items():
        model = trained(split, epsilon, np.flatnonzero(known), model="mult-vae", **options)
        report(name, model, split, split.train.user_attributes, labels, known)
        if model.attribute:
            report(f"{name}, attribute-blind", model, split, None, labels, known)


def apr(split, epsilon):
    for size in (0, 0.1):
        model = trained(split, epsilon, apr=size)
        moved = {by: measures(perturbed(model, split.train.matrix, by), split) for by in (0, *PERTURBATIONS)}
        print(f"--apr {size}:", ", ".join(f"{each['ndcg@10']:.4f} at {by}" for by, each in moved.items()))


def popularity(split, epsilon):
    counts = split.train.matrix.sum(0)
    for weight in (0, 0.3, 1):
        model = trained(split, epsilon, model="mult-vae", popularity_penalty=weight)
        found, users = measures(model, split), counts[model.top(split.train.matrix)[0]].mean()
        print(
            f"--popularity-penalty {weight}: NDCG@10 {found['ndcg@10']:.4f}, "
            f"coverage {found['coverage@10']:.3f}, {users:,.0f} users for the mean recommended item"
        )


def main():
    parts = {part.__name__: part for part in (gender, apr, popularity)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--epsilon", type=float, default=math.inf)
    arguments = parser.parse_args()
    split = hold_out(load(data_folder() / "ml-1m"), DataOptions(), seed=0)
    for name in arguments.parts:
        parts[name](split, arguments.epsilon)


if __name__ == "__main__":
    main()
