import numpy as np
import pytest

from veilrec.data.attributes import read_attributes, read_risk
from veilrec.data.dataset import Catalogue
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.errors import DataError

CATALOGUE = Catalogue(("1", "2", "3", "01"))


@pytest.mark.parametrize(
    "content",
    [
        "item,risk\n1,0.25\n2,\n01,0\n9,1\n",
        "1,0.25\n01,0\n01,0\n",
        "Scores\nRISK;Title;Movie ID\n0,250;Up;1\nNA;Heat;2\n0;It;01\n",
        "item;Risk (%)\n1;25,0 %\n01;0%\n",
        "film,violence\n1,.25\n01,0\n",
    ],
)
def test_risk(write, content):
    np.testing.assert_array_equal(read_risk(write(content), CATALOGUE), [0.25, np.nan, np.nan, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item,risk\n1,25\n", "line 2: '25' in risk is not between 0 and 1"),
        ("item,risk\n1,high\n", "not a number"),
        ("item,risk\n1,0.1\n1,0.9\n", "line 3: '1' in item is listed before"),
        ("item,risk\n9,0.1\n", "shares no id"),
        ("item,a,b\n1,0,1\n", "no column named risk"),
    ],
)
def test_bad_risk(write, content, message):
    with pytest.raises(DataError, match=message):
        read_risk(write(content), CATALOGUE)


def test_an_item_table_extends_the_catalogue_and_carries_risk(write):
    items = write("id;Name;Category;artist;risk\n1;Up;Kids, Comedy;x;0,5\n3;It;;y;\n", "items.csv")
    dataset = load(write("user,item\na,1\na,2\n"), DataOptions(items=str(items)))
    assert dataset.catalogue.attributes["genres"] == ("Kids|Comedy", "", "")
    assert dataset.catalogue.attributes == read_attributes(items, "item", DataOptions()).aligned(
        dataset.catalogue.ids
    )
    assert dataset.listed.tolist() == [True, False, True]
    assert "items with no row" in str(dataset.description)
    np.testing.assert_array_equal(read_risk(None, dataset.catalogue), [0.5, np.nan, np.nan])


def test_user_attributes(write):
    for content in ("User,Sex,Team\nbob,M,red\nzed,F,blue\n", "who,sex,Team\nbob,M,red\n"):
        found = read_attributes(write(content), "user", DataOptions()).aligned(["ann", "bob"])
        assert found == {"gender": ("", "M"), "Team": ("", "red")}
    with pytest.raises(DataError, match="needs a header"):
        read_attributes(write("1,F\n2,M\n"), "user", DataOptions())
