import pytest

from veilrec.data.options import DataOptions
from veilrec.errors import SettingsError
from veilrec.options import parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_editors_save_them(write, encoding):
    path = write('min-rating = 3\r\nitem_column = "Größe"\r\n', "a.toml", encoding)
    assert parse(DataOptions, {}, path) == DataOptions(min_rating=3, item_column="Größe")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("holdout = 7\nMin_Ratings = 3", "no setting 'Min_Ratings'; did you mean 'min_rating'"),
        ("[data]\nmin_rating = 3", r"remove the line \[data\]"),
        ("holdout = 0,3", "not valid TOML.*line 1"),
        ('split = "times"', "split cannot be 'times'"),
        ("# Größe".encode("cp1252"), "save it as UTF-8"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nested"),
        pytest.param("#" * 2**21, "over the limit", id="large"),
    ],
)
def test_mistakes_are_named(write, content, message):
    with pytest.raises(SettingsError, match=message):
        parse(DataOptions, {}, write(content, "a.toml"))
