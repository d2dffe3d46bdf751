"""Public data sets by name, downloaded once into a cache and checked against their published bytes."""

import os
from pathlib import Path

from veilrec.errors import DataError

BASE_URL = "https://files.grouplens.org/datasets/movielens/"
SHA256 = {
    "ml-100k": "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
    "ml-1m": "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
    "ml-20m": "96f243c338a8665f6bcc89c53edf6ee39162a846940de6b7c8c48aeada765ff3",
    "ml-25m": "8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa",
    "ml-latest-small": "696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436",
}


def fetch(name: str) -> Path:
    """The archive of a known data set. The network is used only if the cache has no intact copy."""
    import pooch

    url = f"{BASE_URL}{name}.zip"
    cache = Path(os.environ.get("VEILREC_CACHE") or pooch.os_cache("veilrec"))
    try:
        return Path(pooch.retrieve(url, f"sha256:{SHA256[name]}", fname=f"{name}.zip", path=cache))
    except ValueError as error:
        raise DataError(
            f"{url} does not match its known checksum, so it was discarded; "
            "try again, or download it yourself and give its path"
        ) from error
    except OSError as error:
        raise DataError(
            f"cannot download {url} into {cache} ({error.strerror or type(error).__name__}); "
            "download it yourself and give its path"
        ) from error
