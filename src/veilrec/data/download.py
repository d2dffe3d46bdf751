"""Public data sets by name, downloaded once into a cache and checked against their published bytes."""

import os
from pathlib import Path
from typing import Any

from veilrec.errors import DataError

BASE_URL = "https://files.grouplens.org/datasets/movielens/"
SILENCE_SECONDS = 30
SHA256 = {
    "ml-100k": "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
    "ml-1m": "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
    "ml-10m": "813c411ccb6122564edfe752e7f80c4dcc5aa25fa94c93622f6877a7ba252862",
    "ml-20m": "96f243c338a8665f6bcc89c53edf6ee39162a846940de6b7c8c48aeada765ff3",
    "ml-25m": "8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa",
    "ml-32m": "e4a68655d7386b8f95f2f2424b2ff975dfdd15ffd59e0d864a14dca43e99d6ee",
    "ml-latest-small": "696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436",
}


def fetch(name: str) -> Path:
    """The archive of a known data set. The network is used only if the cache has no intact copy."""
    import pooch
    from urllib3.exceptions import HTTPError

    url = f"{BASE_URL}{name}.zip"
    cache = Path(os.environ.get("VEILREC_CACHE") or pooch.os_cache("veilrec"))
    downloader: Any = pooch.HTTPDownloader(timeout=SILENCE_SECONDS, chunk_size=1 << 16)
    try:
        return Path(
            pooch.retrieve(url, f"sha256:{SHA256[name]}", f"{name}.zip", cache, downloader=downloader)
        )
    except (OSError, ValueError, HTTPError) as error:
        raise DataError(
            f"cannot download {url}: {_cause(error, cache)}; or download it yourself and give its path"
        ) from error


def _cause(error: BaseException, cache: Path) -> str:
    """What went wrong and what to try. It never quotes a proxy's address, which may hold a password."""
    from requests import exceptions
    from urllib3.exceptions import HTTPError

    root = error
    while earlier := root.__cause__ or root.__context__:
        root = earlier
    reason = getattr(root, "strerror", None) or str(root)
    match error:
        case exceptions.InvalidSchema() if "SOCKS" in str(error):
            return "your proxy is a SOCKS proxy, which needs PySocks; run: pip install pysocks"
        case exceptions.InvalidURL() | exceptions.InvalidSchema() | HTTPError():
            return "the address of your proxy is not valid; check HTTPS_PROXY and ALL_PROXY"
        case exceptions.ProxyError():
            return f"your proxy failed ({reason}); check HTTPS_PROXY and ALL_PROXY"
        case exceptions.HTTPError(response=response) if response is not None:
            return f"the server answered {response.status_code} {response.reason}; try again later"
        case _ if isinstance(root, TimeoutError):
            return f"nothing arrived for {SILENCE_SECONDS:g} seconds; try again"
        case exceptions.SSLError():
            return f"TLS failed ({reason}); set REQUESTS_CA_BUNDLE if your network has its own certificates"
        case exceptions.RequestException():
            return f"the connection failed ({reason}); try again"
        case OSError(errno=int()) | PermissionError():
            return f"cannot write in {cache} ({reason}); set VEILREC_CACHE to another folder"
        case ValueError() if "hash of downloaded file" in str(error):
            return "it does not match its known checksum, so it was discarded; try again"
    return reason
