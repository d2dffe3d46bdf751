"""The empirical lower bound on epsilon for each trainer, sound and deliberately broken, on MovieLens-1M."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
from common import data_folder
from scipy.sparse import diags_array

import veilrec
from veilrec.data.load import load
from veilrec.privacy import query
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.rounds import Round

TRAINERS = {
    "blend": {},
    "spectral": {"trainer": "spectral"},
    "mf by dp-sgd": {"trainer": "dp-sgd"},
    "mult-vae": {"model": "mult-vae", "trainer": "dp-sgd"},
}
NOISE = Round.noise


def unclipped(contribution, bounds, weights):
    scale = diags_array(weights * bounds.norm)
    lefts = [(scale @ term.left).astype(np.int64).astype(float) for term in contribution]
    rights = [np.ones((lefts[0].shape[0], 1)) if term.right is None else term.right for term in contribution]
    return Clipped(bounds, lefts, rights)


# Verification would reject unclipped reports, so that fault also turns the defence off.
FAULTS = {
    "sound": (nullcontext(), {}),
    "noise at a tenth": (mock.patch.object(Round, "noise", lambda *args: NOISE(*args) // 10), {}),
    "clipping off": (mock.patch.object(query, "clip", unclipped), {"defense": "none"}),
}


def main():
    data = load(data_folder() / "ml-1m")
    for trainer, choice in TRAINERS.items():
        for fault, (patch, extra) in FAULTS.items():
            with patch:
                found = veilrec.privacy_audit(data, sums="direct", workers=1, quiet=True, **choice, **extra)
            print(
                f"{trainer:<14}{fault:<18}claimed 4, at least {found['epsilon_lower_bound']:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
