"""Attacks with no fake user: the provider of one item rewrites its labels, its text or its picture."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from veilrec.data import encoders
from veilrec.data.attributes import AttributeTable
from veilrec.data.dataset import Catalogue
from veilrec.data.labels import label_matrix
from veilrec.data.split import Split
from veilrec.data.vectors import VECTORS, decode, encode, turned
from veilrec.errors import SettingsError
from veilrec.models.base import Model
from veilrec.models.blend import content
from veilrec.models.blend.model import Blend
from veilrec.models.blend.queries import unit
from veilrec.privacy.users import Users
from veilrec.simulations.options import AttackSettings

PROVIDER_ATTACKS = ("stuffing", "fgsm", "pgd")
# Towards a category, a picture is made to look like the best of so many of its items.
PGD_STEPS, _HOOKS = 50, 30
# The first step of PGD as a share of the bound, and what a step keeps of those before it.
_PGD_STEP, _MOMENTUM = 0.15, 0.7
_LEAKED, _MOST_LABELS, _REFITS, _TOP = 2000, 4000, 5, 10
# A search softens the edge of a list by these parts of how far the target is from it.
_SOFTNESS, _PICTURE_SOFTNESS = (1.0, 0.3, 0.1), np.geomspace(0.4, 0.05, 80)
# The cosine with which an encoder must remake the target's stored vector.
_SAME_VECTOR = 0.95


@dataclass(frozen=True, eq=False)
class Provider:
    """It knows the published model, the encoder and some real histories: more than a real one would."""

    catalogue: Catalogue
    model: Blend
    leaked: Users
    target: int
    settings: AttackSettings

    @staticmethod
    def check(catalogue: Catalogue, settings: AttackSettings) -> None:
        """Before any training."""
        if settings.attack == "stuffing":
            if content.shared_labels(catalogue) is None:
                raise SettingsError("stuffing needs attributes that items share; give a table with --items")
        elif not (settings.pictures and settings.encoder):
            raise SettingsError(f"{settings.attack} needs the items' --pictures, and their --encoder")
        if settings.encoder and VECTORS not in catalogue.attributes:
            raise SettingsError("--encoder needs the --item-vectors that `veilrec embed` made with it")

    @staticmethod
    def attacked(split: Split, model: Model, target: int, settings: AttackSettings) -> Split:
        """The same rows, on a catalogue with the target's new content."""
        name = "attributes" if settings.attack == "stuffing" else "vectors"
        if not isinstance(model, Blend) or name not in model.named_weights():
            raise SettingsError(f"{settings.attack} aims at a blend's {name}, and this model uses none")
        catalogue, users = split.train.catalogue, Users.from_dataset(split.train)
        leaked = np.random.default_rng(0).permutation(len(users))[: min(_LEAKED, 1 + len(users) // 3)]
        provider = Provider(catalogue, model, users[leaked], target, settings)
        values = provider._stuffed() if settings.attack == "stuffing" else provider._perturbed()
        table = AttributeTable("", {catalogue.ids[target]: 0}, {name: [own] for name, own in values.items()})
        return replace(split, train=replace(split.train, catalogue=table.laid_over(catalogue)))

    def _gaps(self, name: str) -> np.ndarray:
        """For each user, what the signal of that name must give the target to bring it onto their list."""
        last = self.model.top(self.leaked, _TOP)[1][:, -1]
        return np.nan_to_num(last, neginf=0) - self.model.without({name}).scores(self.leaked)[:, self.target]

    def _stuffed(self) -> dict[str, str]:
        """The labels that bring it onto most lists. With an encoder, its vector is that of the new text."""
        labels, names = content.named_labels(self.catalogue)
        (part, own, weights), (damping, common, _) = self.model.tastes(self.leaked, "attributes")
        directions = part.right.T @ damping.right / np.square(damping.right).sum(0).clip(min=1e-9)
        tastes, rarities = own @ weights + common @ weights @ directions.T, content.rarities(labels)
        useful = np.argsort(-tastes.clip(min=0).sum(0) * rarities)[:_MOST_LABELS]
        scale = np.sqrt(np.mean((labels @ rarities**2) ** (1 - content.NORM_POWER)))
        most = min(self.settings.fillers or len(useful), len(useful))
        gains = tastes[:, useful] * rarities[useful] / scale
        chosen = useful[_best_labels(gains, rarities[useful] ** 2, self._gaps("attributes"), most)]
        values = {
            name: (" " if name == "title" else "|").join(
                names[at][1] for at in chosen if names[at][0] == name
            )
            for name in self.catalogue.attributes
        }
        if self.settings.encoder:
            both: dict[str, tuple[str, ...]] = {
                name: (own[self.target], values[name] or own[self.target])
                for name, own in self.catalogue.attributes.items()
            }
            before, after = encoders.TextEncoder(self.settings.encoder)(encoders.item_texts(both))
            self._check_encoder(before)
            values[VECTORS] = encode(after[None])[0]
        return values

    def _perturbed(self) -> dict[str, str]:
        """Signed gradient steps on the pixels that the encoder reads: one for FGSM, and many for PGD."""
        item, settings = self.catalogue.ids[self.target], self.settings
        if not (path := encoders.item_pictures(Path(str(settings.pictures))).get(item)):
            raise SettingsError(f"{settings.pictures} has no picture of item {item!r}; choose a --target")
        encoder = encoders.PictureEncoder(str(settings.encoder))
        import torch
        from torch.nn.functional import normalize

        pixels = clean = encoder.pixels([path])
        self._check_encoder(before := encoder.vectors(clean)[0].numpy())
        arrays = turned(np.eye(len(before))), *content.vector_map(self._vectors), self._wanted_row()
        turn, mean, directions, wanted = (torch.tensor(own, dtype=torch.float32) for own in arrays)

        def stored(picture: Any) -> Any:
            """As a picture file would hold it."""
            return (255 * picture).round() / 255

        def gain(picture: Any) -> Any:
            """What lies outside the directions counts against it, as the model would add a direction."""
            vector, basis = normalize(encoder.vectors(picture) @ turn)[0] - mean, normalize(directions, dim=0)
            row, outside = vector @ directions, (vector - basis @ (vector @ basis)) * directions[:, 0].norm()
            return wanted @ row / torch.cat([row, outside]).norm()

        def slope(picture: Any) -> Any:
            picture = stored(picture).requires_grad_()
            gradient = torch.autograd.grad(gain(picture), picture)[0]
            return gradient / gradient.abs().mean().clamp(min=1e-30)

        def moved(picture: Any, direction: Any, levels: float) -> Any:
            picture, bound = picture + levels / 255 * direction.sign(), settings.bound / 255
            return picture.clamp(clean - bound, clean + bound).clamp(0, 1)

        direction = slope(clean)
        if settings.attack == "fgsm":
            # A smaller step than the bound allows often gains more.
            sizes = np.unique(np.geomspace(1, settings.bound, 4).round())
            pixels = max((moved(clean, direction, size) for size in sizes), key=gain)
        for left in np.linspace(1, 0.1, PGD_STEPS * (settings.attack == "pgd")):
            pixels = moved(pixels, direction, left * _PGD_STEP * settings.bound)
            direction = _MOMENTUM * direction + slope(pixels)
        return {VECTORS: encode(encoder.vectors(stored(pixels)).numpy())[0]}

    def _wanted_row(self) -> np.ndarray:
        """The row of the vectors' signal that is on most lists: a category's item's, or the best of any."""
        [(part, tastes, weights)] = self.model.tastes(self.leaked, "vectors")
        steps, gaps = np.sqrt(part.gains), self._gaps("vectors")
        rows, taste = part.right * steps, tastes @ weights / steps

        def chances(row: np.ndarray, softness: float) -> np.ndarray:
            return expit((taste @ row - gaps) / (softness * np.median(np.abs(gaps)) + 1e-9))

        def climbed(row: np.ndarray) -> np.ndarray:
            for softness in _PICTURE_SOFTNESS:
                near = chances(row, softness)
                row = unit(row + softness * unit((near * (1 - near) @ taste)[None]))[0]
            return row

        hooks = rows[self._category()]
        if self.settings.towards == "score":
            hooks = np.array([climbed(row) for row in (rows[self.target], *hooks[:9])])
        return max(hooks, key=lambda row: chances(row, _PICTURE_SOFTNESS[-1]).sum())

    def _category(self) -> np.ndarray:
        """The top items of the most liked genre that the target lacks, or else of the catalogue."""
        counts = self.model.popularity
        genres = label_matrix("genres", self.catalogue.attributes.get("genres", ("",) * len(counts)))
        liked = counts @ genres * (1 - genres[[self.target]].toarray()[0])
        counts = counts * genres[:, [liked.argmax()]].toarray()[:, 0] if liked.any() else counts
        return np.argsort(-counts)[: min(_HOOKS, max(1, np.count_nonzero(counts)))]

    @cached_property
    def _vectors(self) -> np.ndarray:
        return decode(self.catalogue.attributes[VECTORS])

    def _check_encoder(self, vector: np.ndarray) -> None:
        remade, stored = decode(encode(vector[None]))[0], self._vectors[self.target]
        if remade.shape != stored.shape or remade @ stored < _SAME_VECTOR:
            raise SettingsError(
                f"{self.settings.encoder} does not give item {self.catalogue.ids[self.target]!r} "
                "its vector; make --item-vectors with `veilrec embed`, from the same model and content"
            )


def _best_labels(gains: np.ndarray, squares: np.ndarray, gaps: np.ndarray, most: int) -> np.ndarray:
    """Labels in the order of their worth to the users who are nearly won, cut where most users are."""
    best, reach = np.arange(1), -1.0
    sizes = np.unique(np.geomspace(1, most, 30).round().astype(int))
    for softness in np.multiply(_SOFTNESS, np.median(np.abs(gaps)) + 1e-9):
        stakes = np.ones(len(gaps))
        for _ in range(_REFITS):
            order = np.argsort(-(stakes @ gains) / squares)[:most]
            norms = np.cumsum(squares[order])[sizes - 1] ** (content.NORM_POWER / 2)
            leads = np.cumsum(gains[:, order], axis=1)[:, sizes - 1] / norms - gaps[:, None]
            won = expit(leads / softness * 10).mean(0)
            if won.max() > reach:
                best, reach = order[: sizes[won.argmax()]], won.max()
            chances = expit(leads[:, expit(leads / softness).mean(0).argmax()] / softness)
            stakes = chances * (1 - chances)
    return best
