"""Pretrained models that turn an item's text or picture into a vector. Only the operator runs them."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from veilrec.data.dataset import Attributes
from veilrec.data.vectors import VECTORS
from veilrec.errors import DataError, SettingsError, require_extra

TEXT_MODEL, PICTURE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
MOST_TOKENS = 256
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_SUFFIXES = {".jpg", ".tif", *(f".{own.lower()}" for own in _FORMATS)}


def item_texts(attributes: Attributes) -> list[str]:
    """Each item's columns as one text, less those with no words, such as prices."""
    worded = [
        column
        for name, column in attributes.items()
        if name not in (VECTORS, "risk") and any(letter.isalpha() for text in column for letter in text)
    ]
    return [". ".join(filter(None, row)).replace("|", ", ") for row in zip(*worded, strict=True)]


def item_pictures(folder: Path) -> dict[str, Path]:
    """By id, which is a file's name less its suffix."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        is_picture = path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")
        if is_picture and (other := found.setdefault(path.stem, path)) != path:
            raise DataError(f"{other} and {path.name} are both pictures of item {path.stem!r}; keep one")
    return found


@contextmanager
def _loading(model: str, kind: str) -> Iterator[Any]:
    """The `transformers` module, set to tell the hub nothing but which files it wants."""
    require_extra("embed", "a pretrained model")
    # The second stops a request that the hub convert a model's pickles, and the third a download of code.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DISABLE_SAFETENSORS_CONVERSION="1", USE_HUB_KERNELS="NO")
    import huggingface_hub
    import transformers

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # Each library under it raises its own kinds.
        reason = str(error).strip().partition("\n")[0][:200].rstrip(". ")
        raise SettingsError(
            f"cannot use {model!r} as a model of {kind}: {reason}; "
            "give a name on the hub or a folder, with safetensors weights and no code of its own"
        ) from error


def _network(library: Any, model: str) -> tuple[Any, bool]:
    """And whether its pooling layer was stored. The library fills any layer that was not with noise."""
    # A model's own settings could name a pickle as its weights, or code on the hub as its attention.
    config = library.AutoConfig.from_pretrained(model, trust_remote_code=False)
    config.transformers_weights = None
    index = library.utils.cached_file(
        model, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False
    )
    for name in json.loads(Path(index).read_bytes())["weight_map"].values() if index else ():
        if not name.endswith(".safetensors"):
            raise ValueError(f"its weights are in {name}")
    network, loaded = library.AutoModel.from_pretrained(
        model,
        config=config,
        use_safetensors=True,
        trust_remote_code=False,
        attn_implementation=None,
        experts_implementation=None,
        dtype="float32",
        output_loading_info=True,
    )
    if lacking := [name for name in loaded["missing_keys"] if "pooler" not in name]:
        raise ValueError(f"it has no weights for {min(lacking)}")
    return network.eval().requires_grad_(False), not loaded["missing_keys"]


class TextEncoder:
    """A text's vector is the mean over its tokens, or its first token where the model was trained so."""

    def __init__(self, model: str) -> None:
        with _loading(model, "text") as library:
            self._network = _network(library, model)[0]
            self._tokenizer = library.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
            pooling = library.utils.cached_file(
                model, "1_Pooling/config.json", _raise_exceptions_for_missing_entries=False
            )
            self._is_first = pooling and json.loads(Path(pooling).read_bytes()).get("pooling_mode_cls_token")
            self._most = min(
                MOST_TOKENS, getattr(self._network.config, "max_position_embeddings", MOST_TOKENS)
            )
            self(["a trial"])

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        tokens = self._tokenizer(
            list(texts), padding=True, truncation=True, max_length=self._most, return_tensors="pt"
        )
        states, mask = self._network(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        return (states[:, 0] if self._is_first else (states * mask).sum(1) / mask.sum(1).clamp(min=1)).numpy()


class PictureEncoder:
    def __init__(self, model: str) -> None:
        with _loading(model, "pictures") as library:
            from PIL import Image

            network, self._pools = _network(library, model)
            # A model of both texts and pictures, such as CLIP, has a part for each.
            self._network = getattr(network, "vision_model", network)
            self._processor = library.AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
            self.vectors(self._prepared([Image.new("RGB", (64, 64))]))

    def __call__(self, paths: Sequence[Path]) -> np.ndarray:
        return self.vectors(self.pixels(paths)).numpy()

    def pixels(self, paths: Sequence[Path]) -> Any:
        """A tensor of the pictures at the model's size, with values from 0 to 1."""
        return self._prepared([_upright(path) for path in paths])

    def vectors(self, pixels: Any) -> Any:
        if self._processor.do_normalize:
            mean, spread = self._processor.image_mean, self._processor.image_std
            pixels = (pixels - pixels.new_tensor(mean).view(-1, 1, 1)) / pixels.new_tensor(spread).view(
                -1, 1, 1
            )
        found = self._network(pixel_values=pixels)
        is_pooled = self._pools and found.get("pooler_output") is not None
        return found.pooler_output.flatten(1) if is_pooled else found.last_hidden_state[:, 0]

    def _prepared(self, pictures: list[Any]) -> Any:
        return self._processor(pictures, do_normalize=False, return_tensors="pt")["pixel_values"]


def _upright(path: Path) -> Any:
    """As a viewer shows it: turned as the camera was, and on white where it is transparent."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=_FORMATS) as file:
            picture = ImageOps.exif_transpose(file).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read the picture {path}: {error}") from error
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
