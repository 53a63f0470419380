"""A frozen backbone's features of texts and images, computed in batches and cached."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from PIL import Image
from torch import Tensor

from feduq.errors import warn
from feduq.pretrained.backbone import Backbone
from feduq.pretrained.feature_cache import cached_features
from feduq.pretrained.hugging_face import ImageModel, Inputs, TextModel, padded
from feduq.progress import bar

_TOKENS, _IMAGES = 1024, 8  # in a batch
_PADDED_TOKENS = 256  # a batch of this size is efficient already, so it is not padded for a longer text


def text_features(backbone: Backbone, texts: Sequence[str]) -> Tensor:
    """Return the features [N, D] of the texts. A batch holds texts of about one length, so that little is padding."""
    model = backbone.model
    assert isinstance(model, TextModel)

    def compute(places: list[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
        ids = dict(zip(places, model.tokens([texts[at] for at in places], model.most_tokens)[0], strict=True))
        batches: list[list[int]] = []
        for at in sorted(places, key=lambda at: len(ids[at])):
            longer = batches and len(ids[at]) > len(ids[batches[-1][-1]])
            if not batches or (len(batches[-1]) + 1) * len(ids[at]) > (_PADDED_TOKENS if longer else _TOKENS):
                batches.append([])
            batches[-1].append(at)
        return _run(backbone, batches, lambda batch: model.inputs(padded([ids[at] or [-1] for at in batch])))

    return cached_features(backbone, (text.encode() for text in texts), compute)


def warn_of_long_texts(model: TextModel, texts: Sequence[str], most: int, origin: str) -> None:
    """Warn if any text has more than `most` tokens."""
    if cut := model.tokens([text for text in texts if len((model.reading.prefix + text).encode()) > most - 4], most)[1]:
        warn(f"{origin}: {cut:,} of the texts are longer than {most} tokens, and only their beginning is read.")


def image_features(
    backbone: Backbone, contents: Iterable[bytes], image_at: Callable[[int], Image.Image], side: int | None
) -> Tensor:
    """Return the features [N, D] of the images with these contents. `image_at` decodes one, by its place."""
    model = backbone.model
    assert isinstance(model, ImageModel)

    def compute(places: list[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
        batches = [places[start : start + _IMAGES] for start in range(0, len(places), _IMAGES)]
        return _run(backbone, batches, lambda batch: model.inputs(model.pixels([*map(image_at, batch)], side)))

    way = f"{side} " + "unmasked " * model.unmasked
    return cached_features(backbone, (way.encode() + content for content in contents), compute)


def _run(
    backbone: Backbone, batches: list[list[int]], inputs_of: Callable[[list[int]], Inputs]
) -> Iterator[tuple[Sequence[int], Tensor]]:
    if batches:
        with bar("features", len(batches)) as advance:
            for batch in batches:
                yield batch, backbone.model.frozen_features(inputs_of(batch))
                advance("")
