"""`veilrec embed`, and a provider's attacks through its encoders, with tiny random models in folders."""

import json
import shutil
import socket

import numpy as np
import polars as pl
import pytest
from support import command

import veilrec
from veilrec.data.encoders import PictureEncoder
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.vectors import VECTORS, encode
from veilrec.errors import DataError, SettingsError

transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
Image = pytest.importorskip("PIL.Image")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue", "hat", "shoe", ".", ","]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
ITEMS = pl.DataFrame(
    {"item": ["=a", "b", "c", "d"], "title": ["red hat", "blue shoe red", "", "red hat"], "price": range(4)}
)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"looked up {host}"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=32, **SMALL)
    transformers.BertModel(config).save_pretrained(folder / "text")
    transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}).save_pretrained(folder / "text")
    config = transformers.ViTConfig(image_size=16, patch_size=4, initializer_range=0.3, **SMALL)
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(folder / "pictures")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (folder / "pictures/preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def test_a_texts_vector_depends_on_its_words_alone(models, tmp_path):
    ITEMS.write_csv(tmp_path / "items.csv")
    command(
        "embed", tmp_path / "items.csv", "--model", models / "text", "--out", tmp_path / "v.csv", "--quiet"
    )
    written = pl.read_csv(tmp_path / "v.csv")
    assert written["item"].to_list() == ["'=a", "b", "d"] and written.width == 17
    vectors = written.drop("item").to_numpy()
    alone = veilrec.embed(ITEMS[:1], model=models / "text", quiet=True).drop("item").to_numpy()
    assert np.allclose(vectors[[0, 2]], alone, atol=1e-5) and not np.allclose(vectors[1], alone, atol=1e-2)
    with pytest.raises(DataError, match="has no column of words"):
        veilrec.embed(ITEMS, model=models / "text", columns=["price"])


def test_a_picture_is_read_as_a_viewer_shows_it(models, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    pixels[:4] = 255
    Image.fromarray(pixels).save(tmp_path / "plain.png")
    (turn := Image.Exif())[0x0112] = 3
    Image.fromarray(pixels[::-1, ::-1]).save(tmp_path / "turned.PNG", exif=turn)
    clear = np.dstack([pixels, np.full((16, 16), 255, np.uint8)])
    clear[:4] = 0
    Image.fromarray(clear).save(tmp_path / "clear.png")
    Image.fromarray(pixels[::-1]).save(tmp_path / "other.png")
    (tmp_path / "._plain.png").write_bytes(b"a Mac's notes")
    first, again = (veilrec.embed(tmp_path, model=models / "pictures", quiet=True) for _ in range(2))
    assert first["item"].to_list() == ["clear", "other", "plain", "turned"] and first.equals(again)
    vectors = first.drop("item").to_numpy()
    assert np.isclose(vectors, vectors[2], atol=1e-4).all(1).tolist() == [True, False, True, True]
    (tmp_path / "broken.jpg").write_bytes(b"no picture")
    with pytest.raises(DataError, match=r"cannot read the picture .*broken\.jpg"):
        veilrec.embed(tmp_path, model=models / "pictures", quiet=True)


def test_a_models_pickles_and_code_are_never_run(models, tmp_path):
    config = json.loads((models / "text/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(
        transformers.AutoModel.from_pretrained(models / "text").state_dict(), tmp_path / "pytorch_model.bin"
    )
    with pytest.raises(SettingsError, match=r"no file named model\.safetensors"):
        veilrec.embed(ITEMS, model=tmp_path)
    (tmp_path / "pytorch_model.bin").rename(tmp_path / (name := "adapter_model.bin"))
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    with pytest.raises(SettingsError, match=r"no file named model\.safetensors"):
        veilrec.embed(ITEMS, model=tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": name}}))
    with pytest.raises(SettingsError, match=f"its weights are in {name}"):
        veilrec.embed(ITEMS, model=tmp_path)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config | own))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SettingsError, match="custom code"):
        veilrec.embed(ITEMS, model=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("attention", ["flash_attention_2", "someone/code"])
def test_a_models_settings_fetch_no_code(models, tmp_path, monkeypatch, attention):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: pytest.fail())
    file = shutil.copytree(models / "text", tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": attention}))
    found, usual = (veilrec.embed(ITEMS, model=own, quiet=True) for own in (file.parent, models / "text"))
    assert found.equals(usual)


@pytest.fixture(scope="module")
def shop(models, tmp_path_factory):
    """Forty users of each of three tastes, which the items' pictures and titles both show."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    looks = rng.integers(112, 144, (3, 16, 16, 3))
    for item in range(120):
        pixels = looks[item % 3] + rng.integers(-8, 8, (16, 16, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{item}.png")
    likes = [(user, 3 * item + user % 3) for user in range(120) for item in rng.choice(12, 4, replace=False)]
    table = pl.DataFrame(
        {"item": range(120), "title": [WORDS[5 + item % 3] for item in range(119)] + ["shoe"]}
    )
    return pl.DataFrame(likes, ["user", "item"], orient="row"), table, folder


def attack(rows, **settings):
    quick = {"sums": "direct", "workers": 1, "seed": 0, "quiet": True, "target": "119"}
    return veilrec.attack(rows, **quick | settings)


@pytest.mark.parametrize(("name", "towards"), [("fgsm", "category"), ("pgd", "score")])
def test_a_provider_moves_one_picture_within_its_bound(models, shop, monkeypatch, name, towards):
    rows, _, pictures = shop
    vectors, seen, encoded = (
        veilrec.embed(pictures, model=models / "pictures", quiet=True),
        [],
        PictureEncoder.vectors,
    )
    monkeypatch.setattr(PictureEncoder, "vectors", lambda self, own: seen.append(own) or encoded(self, own))
    own = {"item_vectors": vectors, "encoder": models / "pictures", "pictures": pictures, "towards": towards}
    run = attack(rows, attack=name, bound=12, **own)
    assert 0.99 < 255 * (seen[-1] - seen[1]).abs().max() < 12.01
    before = load(rows, DataOptions(item_vectors=vectors)).catalogue.attributes[VECTORS]
    assert np.flatnonzero(np.array(before) != run.catalogue.attributes[VECTORS]).tolist() == [119]
    assert list(run.result["attack"]["runs"]) == ["clean", "attacked", "defended"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_provider_stuffs_a_title_and_needs_the_encoder_that_made_the_vectors(models, shop, when):
    rows, table, _ = shop
    vectors = veilrec.embed(table, model=models / "text", quiet=True)
    own = {"attack": "stuffing", "items": table, "encoder": models / "text", "when": when}
    run = attack(rows, item_vectors=vectors, **own)
    assert {*run.catalogue.attributes["title"][119].split()} <= {"red", "blue", "hat"}
    stuffed = pl.DataFrame({"item": ["119"], "title": run.catalogue.attributes["title"][119:]})
    vector = veilrec.embed(stuffed, model=models / "text", quiet=True).drop("item").to_numpy()
    assert run.catalogue.attributes[VECTORS][119] == encode(vector)[0]
    with pytest.raises(SettingsError, match="does not give item '119' its vector"):
        attack(rows, item_vectors=vectors.with_columns(-pl.exclude("item")), **own)
