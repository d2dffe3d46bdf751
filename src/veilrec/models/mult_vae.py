"""A trained Mult-VAE. It scores from the latent mean, so it needs neither torch nor the variance layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from veilrec.models.base import Model
from veilrec.models.factors import unit_rows


@dataclass(frozen=True, eq=False)
class MultVae(Model):
    """Each half is a list of layers, with tanh between them. A layer is [inputs x outputs matrix, bias]."""

    kind: ClassVar[str] = "mult-vae"

    encoder: Sequence[Sequence[np.ndarray]]
    decoder: Sequence[Sequence[np.ndarray]]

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
