import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets named by VEILREC_DATA."""
    folder = os.environ.get("VEILREC_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("VEILREC_DATA does not name a folder")
    return Path(folder)
