"""Loading a Hugging Face text or image encoder, preparing its input, and pooling its output into features.

What is done here to a row belongs to the saved-model format.
"""

import copy
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from feduq.data.rows import Array
from feduq.errors import FeduqError, cause, listing, need_extra
from feduq.pretrained.text_reading import TextReading

_MOST_TOKENS = 512
# What a config can change in the features while the weights stay the same.
_OF_CONFIG = ("model_type", "num_attention_heads", "hidden_act", "layer_norm_eps")
Inputs = dict[str, Tensor]


class PretrainedModel(ABC):
    """A frozen encoder in evaluation mode, with its preprocessing."""

    reading = TextReading()  # a model that is trained on it stores this, so the checksum leaves it out
    revision: str | None = None  # its commit, if it is from the hub

    def __init__(self, module: Any) -> None:
        self.module = module.eval().requires_grad_(False)

    def with_reading(self, reading: TextReading) -> Self:
        """Return an encoder with the same weights that reads texts in that way."""
        other = copy.copy(self)
        other.reading = reading
        return other

    @abstractmethod
    def pool(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        """Return one vector for each row, [N, D], from the last hidden states."""

    @abstractmethod
    def example(self) -> Inputs:
        """Return the input for one made-up row."""

    @abstractmethod
    def preprocessing(self) -> object:
        """Return the facts of the preprocessing that the checksum covers, as JSON values."""

    def features(self, inputs: Inputs, module: Any = None) -> Tensor:
        """Return the rows' features [N, D], each of length 1. `module` runs in the frozen one's place."""
        return F.normalize(self.pool((module or self.module)(**inputs).last_hidden_state, inputs).float(), dim=1)

    @torch.no_grad()
    def frozen_features(self, inputs: Inputs) -> Tensor:
        """Return `features` on the CPU, for inputs on any device."""
        return self.features({name: tensor.to(self.module.device) for name, tensor in inputs.items()}).cpu()

    @property
    def flaw(self) -> str | None:
        """Why no new model may be trained on it, if there is a reason. A saved one still opens."""
        inputs = {name: tensor.to(self.module.device) for name, tensor in self.example().items()}
        with torch.no_grad(), torch.random.fork_rng([]):
            same = torch.allclose(self.features(inputs), self.features(inputs), atol=1e-4)
        return None if same else "it draws random numbers, and so gives one row other features each time"

    @cached_property
    def width(self) -> int:
        return self.frozen_features(self.example()).shape[1]

    @cached_property
    def checksum(self) -> str:
        """A hash of the loaded weights and not of their files, so that a copy in another folder has the same."""
        config = [str(getattr(self.module.config, name, None)) for name in _OF_CONFIG]
        hashed = sha256(json.dumps([config, self.preprocessing()], sort_keys=True).encode())
        for weight in self.module.state_dict().values():
            hashed.update(weight.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return hashed.hexdigest()


class TextModel(PretrainedModel):
    """A text encoder. A text's features are pooled from its tokens' last hidden states."""

    def __init__(self, module: Any, tokenizer: Any) -> None:
        super().__init__(module)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes such a one up where it finds no files
            raise ValueError("it has no tokenizer")
        self._tokenizer, positions = tokenizer, getattr(module.config, "max_position_embeddings", _MOST_TOKENS)
        self._capacity: int = min(_MOST_TOKENS, tokenizer.model_max_length, positions)
        self._embedded: int = getattr(module.config, "vocab_size", None) or len(tokenizer)  # ids that have weights
        self.legibility = _legibility(tokenizer, self._embedded)

    @property
    def flaw(self) -> str | None:
        # Published tokenizers often have a special token to spare, which no plain text is given.
        spare = {*self._tokenizer.all_special_ids} - {*self._tokenizer("")["input_ids"]}
        if lacking := [at for at in self._tokenizer.get_vocab().values() if at >= self._embedded and at not in spare]:
            return (
                f"its weights lack {len(lacking):,} of its tokenizer's tokens. "
                "Resize its embeddings and train them, or put back the tokenizer that it was trained with"
            )
        return super().flaw

    @property
    def frame(self) -> tuple[int, int]:
        """The number and the summed `legibility` of the tokens that every text gets: special ones and the prefix."""
        ids = self._tokenizer(self.reading.prefix.rstrip())["input_ids"]  # a space may join the text's first token
        ids = [at for at in ids if at < self._embedded]
        return len(ids), int(self.legibility[ids].sum())

    def unreadable(self, texts: Sequence[str], most: int) -> Array:
        """Return a mask of the texts that have more unknown tokens than tokens with a letter, or no token at all."""
        (count, balance), legibility = self.frame, self.legibility
        ids, _ = self.tokens(texts, most)
        return np.array([len(own) <= count or legibility[own].sum() < balance for own in ids], bool)

    @property
    def most_tokens(self) -> int:
        return min(self._capacity, self.reading.tokens or self._capacity)

    def tokens(self, texts: Sequence[str], most: int) -> tuple[list[list[int]], int]:
        """Return the token ids of each text after the prefix, cut to `most`, and how many texts were cut."""
        if not texts:
            return [], 0
        texts = [self.reading.prefix + text for text in texts]
        ids = self._tokenizer(texts, truncation=True, max_length=most + 1)["input_ids"]
        cut = [at for at, own in enumerate(ids) if len(own) > most]
        for at in cut:
            ids[at] = self._tokenizer(texts[at], truncation=True, max_length=most)["input_ids"]
        if len(self._tokenizer) > self._embedded:  # a token without weights is an unknown one
            ids = [[at if at < self._embedded else self._filler("unk") for at in own] for own in ids]
        return ids, len(cut)

    def _filler(self, kind: str) -> int:
        """Return the id of that special token, or 0 if there is none with weights."""
        at: int = getattr(self._tokenizer, f"{kind}_token_id") or 0
        return at if at < self._embedded else 0

    def inputs(self, ids: Tensor) -> Inputs:
        """Return the input for token ids [N, L], which are padded at the end with -1."""
        ids = ids[:, : max(1, int((ids >= 0).sum(1).max()))]
        return {
            "input_ids": ids.where(ids >= 0, self._filler("pad")),
            "attention_mask": (ids >= 0).long(),
        }

    def pool(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        mask = inputs["attention_mask"]
        if self.reading.prefix and not self.reading.pools_prefix:
            ids = self._tokenizer(self.reading.prefix)["input_ids"]
            mask = mask * (mask.cumsum(1) > len(ids) - (ids[-1] in self._tokenizer.all_special_ids))
        return self.reading.pool(hidden, mask)

    def example(self) -> Inputs:
        return self.inputs(padded(self.tokens(["a b"], self.most_tokens)[0]))

    def preprocessing(self) -> object:
        plain = self.with_reading(TextReading())
        return self._tokenizer.get_vocab(), plain.tokens(["Éa B, c"], self._capacity), self._capacity


class ImageModel(PretrainedModel):
    """An image encoder. A transformer's features are its class token joined with its mean patch token."""

    def __init__(self, module: Any, processor: Any) -> None:
        super().__init__(module)
        self._processor = processor
        self.unmasked = module.config.model_type == "vit_mae"  # which would hide patches at random
        if self.unmasked:
            module.config.mask_ratio = 0.0

    def pixels(self, images: Sequence[Image.Image], side: int | None = None) -> Tensor:
        """Return the images as the encoder wants them sized, [N, 3, H, W] in bytes, or else as squares of `side`."""
        if side:
            squares = [np.asarray(image.resize((side, side), Image.Resampling.BICUBIC)) for image in images]
            return torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2)
        sized = self._processor(images=list(images), do_rescale=False, do_normalize=False, return_tensors="pt")
        return sized["pixel_values"].round().clamp(0, 255).to(torch.uint8)

    def inputs(self, pixels: Tensor) -> Inputs:
        """Return the input for images [N, 3, H, W] from 0 to 255."""
        own, x = self._processor, pixels.float()
        x = x * own.rescale_factor if own.do_rescale else x
        if own.do_normalize:
            x = (x - x.new_tensor(own.image_mean).view(-1, 1, 1)) / x.new_tensor(own.image_std).view(-1, 1, 1)
        if self.unmasked:  # it shuffles the patches by this
            order = torch.arange(self.module.embeddings.patch_embeddings.num_patches, dtype=x.dtype, device=x.device)
            return {"pixel_values": x, "noise": order.expand(x.shape[0], -1)}
        return {"pixel_values": x}

    def pool(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        return hidden.mean((2, 3)) if hidden.ndim == 4 else torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1)

    def example(self) -> Inputs:
        return self.inputs(self.pixels([Image.new("RGB", (32, 32), (200, 120, 40))]))

    def preprocessing(self) -> object:
        pixels, size = self.example()["pixel_values"], dict(getattr(self._processor, "size", None) or {})
        edges = sorted(edge for edge in size.values() if edge)  # before any crop
        return list(pixels.shape), edges, [round(value, 4) for value in pixels[0, :, 0, 0].tolist()]


def _legibility(tokenizer: Any, count: int) -> Array:
    """Return for each of the first ids 1 if its token has a letter, -1 for the unknown token, and 0 for any other."""
    result, special, unknown = np.zeros(count, np.int64), {*tokenizer.all_special_ids}, tokenizer.unk_token_id
    for word, at in tokenizer.get_vocab().items():
        if at < count:
            result[at] = -1 if at == unknown else at not in special and any(map(str.isalpha, word))
    return result


def padded(ids: Sequence[Sequence[int]], length: int | None = None) -> Tensor:
    """Return rows of token ids as one tensor [N, length], with -1 after the end of each."""
    result = np.full((len(ids), length or max(map(len, ids))), -1)
    for row, own in zip(result, ids, strict=True):
        row[: len(own)] = own
    return torch.from_numpy(result)


def load_pretrained(name: str, device: str, download: bool, revision: str | None = None) -> PretrainedModel:
    """Load the encoder in a folder or of that name on the hub. Its own code is never run, and no pickle is read.

    Without `download`, or from a folder, the hub is not called at all.
    """
    need_extra("pretrained", "transformers", "backbone needs")
    import transformers

    offline = not download or Path(name).is_dir()
    source: Mapping[str, Any] = {"local_files_only": offline, "revision": revision or "main"}
    safe: Mapping[str, Any] = {"trust_remote_code": False, **source}
    try:
        with _quiet(transformers.logging), _no_pickles(), _offline(offline):
            # A config can have kernels fetched from the hub, by its quantisation or by naming an implementation.
            if getattr(transformers.AutoConfig.from_pretrained(name, **safe), "quantization_config", None):
                raise ValueError("its weights are quantised")
            built_in: Mapping[str, Any] = {"attn_implementation": None, "experts_implementation": None}
            module, report = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **built_in, **safe
            )
            module = _encoder_alone(module, report["missing_keys"]).to(device)
            model: PretrainedModel
            if module.main_input_name == "pixel_values":
                model = ImageModel(module, transformers.AutoImageProcessor.from_pretrained(name, **safe))
            else:
                model = TextModel(module, transformers.AutoTokenizer.from_pretrained(name, **safe))
                model.reading = TextReading.from_files(partial(_json_file, name, source))
            if not Path(name).is_dir():  # the cache names a snapshot's folder after its commit
                model.revision = Path(transformers.utils.cached_file(name, "config.json", **source) or "").parent.name
            _ = model.width  # tries the model out
    except Exception as error:  # of many libraries
        where = "a folder or a model on the Hugging Face hub" if download else "a folder or in the Hugging Face cache"
        raise FeduqError(
            f"The backbone {name} cannot be opened ({cause(error)[:300]}). It must be a text or image encoder "
            f"in {where}, with weights in safetensors and no code of its own."
        ) from error
    return model


def _json_file(name: str, source: Mapping[str, Any], file: str) -> dict[str, Any]:
    """Return the values in one of an encoder's JSON files, or none if it has no such file."""
    from transformers.utils import cached_file

    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = cached_file(name, file, **optional, **source)
    return dict(json.loads(Path(path).read_bytes())) if path else {}


def _encoder_alone(module: Any, missing: Sequence[str]) -> nn.Module:
    """Return the module without a decoder or a learnt pooler, and refuse one whose other weights would be random."""
    if lacking := sorted(name for name in missing if not name.startswith(("pooler.", "decoder."))):
        raise ValueError(f"its files lack the weights {listing(lacking, 2)}")
    if getattr(module, "pooler", None) is not None and list(module.pooler.parameters()):
        module.pooler = None
    return module.get_encoder() if module.config.is_encoder_decoder else module


@contextmanager
def _offline(offline: bool) -> Iterator[None]:
    """Put the hub's client into offline mode, if asked. With `local_files_only` alone, it still makes calls."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE or offline
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@contextmanager
def _no_pickles() -> Iterator[None]:
    """Make `torch.load` fail. Despite `use_safetensors`, transformers reads a pickle that a config or index names."""

    def refuse(*_: Any, **__: Any) -> Any:
        raise ValueError("its weights are a pickle")

    load, torch.load = torch.load, refuse
    try:
        yield
    finally:
        torch.load = load


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Hide transformers' list of unused weights, such as a head's, and its bars unless they reach a terminal."""
    before, bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(before)
        if bars:
            logging.enable_progress_bar()
