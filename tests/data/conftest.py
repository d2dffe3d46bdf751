import pytest


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write


@pytest.fixture(scope="session")
def pairs():
    def pairs(dataset, matrix=None):
        rows, columns = (dataset.matrix if matrix is None else matrix).nonzero()
        ids = dict(enumerate(dataset.catalogue.ids))
        return {(dataset.users[row], ids.get(column)) for row, column in zip(rows, columns, strict=True)}

    return pairs
