from typing import Any

import veilrec
from veilrec.cli.output import check_new_file, given
from veilrec.cli.parameters import Config, Data, JsonOut, OverwriteOut, Quiet, with_options
from veilrec.errors import VeilrecError
from veilrec.simulations.canaries.options import CanarySettings


@with_options(
    CanarySettings, without=("test", "split", "holdout", "silos", "silo_skew", "silo_column", "dropout")
)
def privacy_audit(
    data: Data,
    out: JsonOut = None,
    config: Config = None,
    overwrite: OverwriteOut = False,
    quiet: Quiet = False,
    **settings: Any,
) -> None:
    """Test the claimed epsilon: plant users in a training, and try to tell which took part.

    For example: veilrec privacy-audit synthetic --sums direct
    """
    from veilrec.privacy.guarantee import sentence
    from veilrec.storage import write_json

    if out:
        check_new_file(out, [data, *given(config, settings)], overwrite=overwrite)
    found = veilrec.privacy_audit(data, config=config, quiet=quiet, **settings)
    print(f"Claimed:  {sentence(found['claimed'])}")
    print(
        f"Measured: epsilon is at least {found['epsilon_lower_bound']:.2f}, "
        f"with {found['confidence']:.0%} confidence. "
        f"{found['canaries']:,} canaries could show at most {found['best_possible_bound']:.2f}."
    )
    if found["best_possible_bound"] <= float(found["claimed"]["epsilon"]):
        print("That is below the claim, so this audit could not have refuted it.")
    if out:
        write_json(out, found, secret=True)
    if found["refuted"]:
        raise VeilrecError("the measured bound is above the claim: this set-up leaks more than it says")
