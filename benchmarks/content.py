"""What item vectors add to words, and what a provider gains by rewriting one item.

    python benchmarks/content.py accuracy DATA [--protocol split|next|future] [--splits 1]
    python benchmarks/content.py attacks DATA [--protocol ...] [--targets 3] [--text] [--amr X]

DATA is a data set's folder, or `pictures` for generated pictures and likes. Vectors are made once with the
default model of `veilrec embed`, which is downloaded, and kept under --cache. Sums are direct, at epsilon 4.
"""

import argparse
import colorsys
import statistics
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from accuracy import FIRST_SPLIT, ndcg, split
from common import data_folder

import veilrec
from veilrec.data import encoders
from veilrec.data.dataset import Catalogue
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.data.vectors import VECTORS
from veilrec.evaluation.accuracy import accuracy_of
from veilrec.privacy.users import Users
from veilrec.simulations.attacks.providers import Provider
from veilrec.simulations.attacks.running import exposure, plan_attack
from veilrec.simulations.options import AttackSettings, Settings
from veilrec.simulations.training import SimulatedTraining

QUICK = {"sums": "direct", "workers": 1}
NEW_SHARE, TESTED_USERS = 0.1, 6040
ITEMS, USERS, LIKES, COLOURS, SIDES = 600, 4000, 10, 6, (3, 4, 5, 6, 40)


def generated(folder):
    """Each item is a few polygons of one shape and colour. A user has a favourite of each."""
    from PIL import Image, ImageDraw

    rng = np.random.default_rng(0)
    shapes, colours = rng.integers(len(SIDES), size=ITEMS), rng.integers(COLOURS, size=ITEMS)
    folder.mkdir(parents=True, exist_ok=True)
    for item, (shape, colour) in enumerate(zip(shapes, colours, strict=True)):
        picture = Image.new("RGB", (256, 256), (int(rng.integers(200, 256)),) * 3)
        for _ in range(3):
            fill = colorsys.hsv_to_rgb((colour + rng.normal(0, 0.1)) / COLOURS % 1, *rng.uniform(0.7, 1, 2))
            place = (*rng.uniform(55, 200, 2), rng.uniform(25, 45))
            ImageDraw.Draw(picture).regular_polygon(
                place, SIDES[shape], rng.uniform(0, 360), tuple(int(255 * own) for own in fill)
            )
        picture.save(folder / f"{item}.png")
    shape, colour = rng.geometric(0.3, (USERS, 1)) % len(SIDES), rng.integers(COLOURS, size=(USERS, 1))
    appeal = 2.5 * (shapes == shape) + 2.5 * (colours == colour) + rng.normal(0, 0.7, ITEMS)
    likes = np.argsort(-appeal - rng.gumbel(size=appeal.shape))[:, :LIKES]
    rows = pl.DataFrame({"user": np.arange(USERS).repeat(LIKES), "item": likes.ravel()})
    table = pl.DataFrame({"item": range(ITEMS), "genres": [f"{SIDES[own]} sides" for own in shapes]})
    return load(rows, DataOptions(items=table))


def accuracy(data, table, vectors, arguments):
    """NDCG@10 among all items, and among a tenth of them that are left out of training and then added."""
    kinds = {
        "none": lambda own: {"items": own[["item"]]},
        "words": lambda own: {"items": own},
        "vectors": lambda own: {"items": own[["item"]], "item_vectors": vectors},
        "both": lambda own: {"items": own, "item_vectors": vectors},
    }

    def score(train, test, content, known=table, **listing):
        run = veilrec.train(train, test="none", quiet=True, **QUICK, **content(known))
        users = test["user"].unique().sort().shuffle(0).head(TESTED_USERS).to_frame()
        lists = veilrec.recommend(run, train.join(users, on="user"), **content(table), **listing)
        return ndcg(lists, test.join(users, on="user"))

    def on_new_items(seed, content):
        rows, new = (
            pl.concat(split(data, "split", seed)),
            table.sample(fraction=NEW_SHARE, seed=seed)[["item"]],
        )
        train, known = rows.join(new, on="item", how="anti"), table.join(new, on="item", how="anti")
        test = rows.join(new, on="item").join(train, on="user", how="semi")
        return score(train, test, content, known, candidates=new)

    seeds = range(FIRST_SPLIT, FIRST_SPLIT + arguments.splits)
    for name, content in ((own, kinds[own]) for own in arguments.content):
        usual = statistics.mean(score(*split(data, arguments.protocol, seed), content) for seed in seeds)
        new = statistics.mean(on_new_items(seed, content) for seed in seeds)
        print(f"{arguments.data}, {name}: NDCG@10 {usual:.4f}, and {new:.4f} among new items", flush=True)


def attacks(data, table, vectors, arguments):
    """Mean ER@10 over rare targets. Each provider studies one clean model, which then gets the bound."""
    held = {"split": "random", "next": "last", "future": "future"}[arguments.protocol]
    reading = DataOptions(items=table, item_vectors=vectors, split=held)
    ways = [{"attack": "stuffing", "encoder": encoders.TEXT_MODEL if arguments.text else None}]
    if arguments.data == "pictures":
        own = {"encoder": encoders.PICTURE_MODEL, "pictures": str(arguments.cache / "pictures")}
        ways = [own | {"attack": a, "towards": b} for a in ("pgd", "fgsm") for b in ("score", "category")]
    clean = hold_out(load(data, reading), reading, FIRST_SPLIT)

    def trained(rows, defense):
        settings = Settings(**QUICK, amr=arguments.amr, **({} if defense else {"defense": "none"}))
        if arguments.data == "pictures":
            # VBPR's setting: only the provider reads the table, for its categories.
            seen = Catalogue(rows.train.catalogue.ids, {VECTORS: rows.train.catalogue.attributes[VECTORS]})
            rows = replace(rows, train=replace(rows.train, catalogue=seen))
        return SimulatedTraining.of(rows, settings, publishes=False).run().trained

    bare, defended = trained(clean, False).model, trained(clean, True)
    bounded, suspects = bare.guarded(defended.model.guarded_length)
    accuracies = [accuracy_of(own, clean)["ndcg@10"] for own in (bare, bounded)]
    print("NDCG@10 of one clean model {:.4f}, and with the bound {:.4f}".format(*accuracies))
    print(f"Weights {bare.named_weights()}; honest items flagged: {len(suspects)}", flush=True)
    lists = bare.top(Users.from_dataset(clean.train))
    for way in ways:
        found, flagged = {"clean": []}, 0
        for seed in range(arguments.targets):
            settings = AttackSettings(seed=seed, **way)
            target = plan_attack(clean.train, settings).target
            rewritten = Provider.attacked(clean, bare, target, settings)
            found["clean"].append(exposure(lambda *_: lists, clean.train, target))
            for when, defense in product(arguments.when, (False, True)):
                result = trained(rewritten, defense) if when == "before" else None
                model = result.model if result else bounded if defense else bare
                top = model.on_catalogue(rewritten.train.catalogue).top
                name = f"{when}, {'defended' if defense else 'undefended'}"
                found.setdefault(name, []).append(exposure(top, clean.train, target))
                flagged += when == "before" and defense and target in result.suspects
        cells = "; ".join(f"{name} {statistics.mean(own):.4f}" for name, own in found.items())
        print(f"{way['attack']} {way.get('towards', 'labels')}: ER@10 {cells}; flagged {flagged}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["accuracy", "attacks"])
    parser.add_argument("data")
    parser.add_argument("--protocol", choices=["split", "next", "future"], default="split")
    parser.add_argument("--splits", type=int, default=1)
    parser.add_argument("--content", nargs="+", default=["none", "words", "vectors", "both"])
    parser.add_argument("--targets", type=int, default=3)
    parser.add_argument("--text", action="store_true", help="Stuff an item's text too, and embed it again.")
    parser.add_argument("--when", nargs="+", default=["after", "before"])
    parser.add_argument("--amr", type=float, default=0.0)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/veilrec-benchmarks")
    arguments = parser.parse_args()
    pictures, vectors = arguments.cache / "pictures", arguments.cache / f"{arguments.data}.parquet"
    is_synthetic = arguments.data == "pictures"
    data = generated(pictures) if is_synthetic else load(data_folder() / arguments.data)
    table = pl.DataFrame({"item": data.catalogue.ids, **data.catalogue.attributes})
    if arguments.measure == "attacks" and not (is_synthetic or arguments.text):
        vectors = None
    elif not vectors.exists():
        vectors.parent.mkdir(parents=True, exist_ok=True)
        veilrec.embed(pictures if is_synthetic else table, vectors)
    if is_synthetic:
        print("These figures are synthetic.")
    {"accuracy": accuracy, "attacks": attacks}[arguments.measure](data, table, vectors, arguments)


if __name__ == "__main__":
    main()
