"""A trained Mult-VAE. It scores from the latent mean, so it needs neither torch nor the variance layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.errors import RefusedError
from veilrec.models.base import HeadModel
from veilrec.models.factors import unit_rows
from veilrec.privacy.fields import (
    Allowed,
    Reals,
    Text,
    pinned,
    require,
)
from veilrec.privacy.groups import Attributes, group_places

Layer = Annotated[Sequence[Reals], Field(min_length=2, max_length=2)]


@dataclass(frozen=True, eq=False)
class MultVae(HeadModel):
    """Each half is a list of layers, with tanh between them. A layer is [inputs x outputs matrix, bias].

    A user whose `column` is one of `groups` ends the encoder with their own of `group_layers`, in place of
    its last layer.
    """

    kind: ClassVar[str] = "mult-vae"

    encoder: Annotated[Sequence[Layer], Field(min_length=1)]
    decoder: Sequence[Layer]
    column: Annotated[str, pinned("adversary_column")] | None = None
    groups: Sequence[Text] = ()
    group_layers: Sequence[Layer] = ()

    def __post_init__(self) -> None:
        # A layer that failed for one group alone would show its sender who is in that group.
        usual = [(array.shape, array.dtype) for array in self.encoder[-1]]
        layouts = [[(array.shape, array.dtype) for array in layer] for layer in self.group_layers]
        if layouts != [usual] * len(self.groups):
            raise RefusedError("the model's layers for groups do not fit its encoder")

    def check_fields(self, allowed: Allowed) -> None:
        require(
            allowed.fits("rank", self.rank) and len(self.groups) <= len(allowed.settings["adversary_groups"])
        )
        widths = [len(self.head), *allowed.settings["hidden"], self.rank]
        for layers, own in ((self.encoder, widths), (self.decoder, widths[::-1])):
            shapes = [(matrix.shape, bias.shape) for matrix, bias in layers]
            require(shapes == [(pair, pair[1:]) for pair in pairwise(own)])

    @property
    def rank(self) -> int:
        return self.encoder[-1][1].size

    @property
    def attribute(self) -> str | None:
        return self.column

    def groups_of(self, attributes: Attributes | None, users: int) -> np.ndarray:
        return group_places(attributes or {}, users, self.column, self.groups)

    def for_group(self, group: int) -> Self:
        return self if group < 0 else replace(self, encoder=[*self.encoder[:-1], self.group_layers[group]])

    def user_vectors(self, histories: csr_array) -> np.ndarray:
        return _through(self.encoder, unit_rows(histories[:, self.head]))

    def head_scores(self, histories: csr_array) -> np.ndarray:
        return _through(self.decoder, self.user_vectors(histories))


def _through(layers: Sequence[Sequence[np.ndarray]], inputs: np.ndarray | csr_array) -> np.ndarray:
    (matrix, bias), *later = layers
    values = inputs @ matrix + bias
    for matrix, bias in later:
        values = np.tanh(values) @ matrix + bias
    return values
