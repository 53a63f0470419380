"""Reading image files and folders of them. An image is decoded and resized only when its row is needed."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence
from PIL.TiffImagePlugin import SAMPLEFORMAT

from feduq.data.limits import check_limit
from feduq.data.rows import Array, Index, Rows, RowSelection
from feduq.errors import FeduqError, cause, listing, warn

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".avif"}
_LITTER = {"thumbs.db", "desktop.ini", "__macosx"}
_LARGEST_DEFAULT = 64

File = tuple[str, Path | bytes]  # its name for messages, and its path or its content


@dataclass(frozen=True)
class ImageFiles(RowSelection):
    """A selection of image files, one for each row."""

    files: Sequence[File]
    rows: Index
    shape: tuple[int, int, int]  # channels, height and width that suit these files
    dtype: str = "uint8"  # float32 if any has more than 8 bits a pixel

    def as_given(self) -> Array:
        """Return the images in their default shape, for the user's own functions."""
        return self.load(self.shape, "uint8")

    def contents(self) -> Iterator[bytes]:
        """Yield the bytes of each file."""
        return (file_content(self.files[row]) for row in self.rows.tolist())

    def in_colour(self, place: int) -> Image.Image:
        """Decode one of the images at its own size, in RGB of 8 bits."""
        with _opened(self.files[self.rows[place]]) as image:
            return _eight_bit(ImageOps.exif_transpose(image)).convert("RGB")

    def load(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Decode the images at `shape` (channels, height, width), and return [N, height, width, channels].

        White is 255 in either `dtype`. In float32, deeper pixels keep their precision and their sign.
        """
        channels, height, width = shape
        x = np.empty((len(self), height, width, channels), dtype)
        for place, row in enumerate(self.rows.tolist()):
            with _opened(self.files[row]) as image:
                image.draft(None, (2 * max(height, width),) * 2)  # lets JPEG skip detail that would be lost
                upright = ImageOps.exif_transpose(image)
                if x.dtype != np.uint8 and _is_deep(image):
                    pixels = _as_floats(upright, signed=_is_signed(image))
                else:
                    pixels = _eight_bit(upright).convert(("L", "LA", "RGB", "RGBA")[channels - 1])
                resized = np.asarray(pixels.resize((width, height), Image.Resampling.BILINEAR))
                x[place] = resized.reshape(height, width, -1)
        return x


def file_content(file: File) -> bytes:
    """Return the bytes of a file, from the disk unless they are held in memory."""
    return file[1] if isinstance(file[1], bytes) else file[1].read_bytes()


def holds_images(folder: Path) -> bool:
    """Whether there is an image anywhere under the folder."""
    return any(path.suffix.lower() in _SUFFIXES for path in _files(folder))


def read_folder(folder: Path, size: int | None, labelled: bool) -> Rows:
    """Read a folder of images as a data set. If it is `labelled`, each folder inside it is a class."""
    found = sorted(_files(folder))
    paths = [path for path in found if path.suffix.lower() in _SUFFIXES]
    if not paths:
        raise FeduqError(f"{folder} holds no images. If it holds tables or .npz files, name each with its own option.")
    if others := [path.name for path in found if path.suffix.lower() not in _SUFFIXES]:
        warn(f"{folder}: left out, since feduq does not read them as images: {listing(others, 4)}.")
    relative_paths = [path.relative_to(folder) for path in paths]
    if labelled and (loose := [path for path in relative_paths if len(path.parts) == 1]):
        raise FeduqError(f"{folder / loose[0]} has no label. Put each image into a folder named after its class.")
    labels = [path.parts[0] for path in relative_paths]
    inner = {
        label: frozenset(p.parts[1] for p in relative_paths if p.parts[0] == label and len(p.parts) > 2)
        for label in (labels[0], labels[-1])
    }
    if labelled and len(set(inner.values())) == 1 and len(inner[labels[0]]) > 1:
        warn(f"The classes of {folder} are {listing(sorted(set(labels)), 4)}. If those are sites, name each by itself.")
    numbered = all(label.isdecimal() and label == str(int(label)) for label in labels)
    y = np.array(labels, int if numbered else str) if labelled else None
    return Rows(str(folder), image_files([(str(path), path) for path in paths], size), y)


def image_files(files: Sequence[File], size: int | None) -> ImageFiles:
    """Choose a common shape for the files, reading only their headers.

    Images take the most common size, unless that is large or `size` gives the side of a square. They have three
    channels if any is in colour.
    """
    files_by_size: Counter[tuple[int, int]] = Counter()
    colour = deep = False
    for file in files:
        with _opened(file) as image:
            files_by_size[image.height, image.width] += 1
            colour |= Image.getmodebase(image.mode) != "L"
            deep |= _is_deep(image)
            _check_pages(file[0], image)
    height, width = files_by_size.most_common(1)[0][0]
    if size is not None or max(height, width) > _LARGEST_DEFAULT:
        height = width = size or _LARGEST_DEFAULT
    return ImageFiles(files, np.arange(len(files)), (3 if colour else 1, height, width), "float32" if deep else "uint8")


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield all files under a folder but hidden and system ones. Links are followed, unless they lead back up."""
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name.lower() in _LITTER:
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from _files(path, above | {folder.resolve()})


@contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    name, content = file
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content) if isinstance(content, bytes) else content)
        with image:
            check_limit("pixels", image.width * image.height, name)
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise FeduqError(f"{name} cannot be read as an image ({cause(error)}). Replace or remove it.") from error


def _check_pages(name: str, image: Image.Image) -> None:
    """Refuse a stack of images in one TIFF file, and warn of an animation. Smaller pages are only previews."""
    if not getattr(image, "is_animated", False) or image.format == "MPO":  # a camera's JPEG with a preview
        return
    if image.format != "TIFF":
        warn("Some images are animations, and only their first frame is read.")
        return
    first, *others = (page.size for page in ImageSequence.Iterator(image))
    if first in others:
        raise FeduqError(
            f"{name} has {1 + len(others):,} pages, and feduq would read only the first. Save each page as a file of "
            "its own, or all stacks in an .npz file with the pages as channels."
        )


def _is_deep(image: Image.Image) -> bool:
    """Return whether an image has pixels that unsigned bytes cannot hold."""
    return image.mode.startswith(("I", "F")) or _is_signed(image)


def _is_signed(image: Image.Image) -> bool:
    return getattr(image, "tag_v2", {}).get(SAMPLEFORMAT) == (2,)


def _as_floats(image: Image.Image, signed: bool) -> Image.Image:
    """Convert deep pixels to floats, by one factor for all files: 65,535 becomes 255. So all workers scale alike."""
    pixels = np.asarray(image)
    if image.mode == "L":  # Pillow reads signed bytes as unsigned ones
        return Image.fromarray(pixels.view(np.int8).astype(np.float32))
    if pixels.dtype == np.int32 and not signed:  # and unsigned 32 bits as signed ones
        pixels = pixels.view(np.uint32)
    if not np.isfinite(pixels).all():
        raise OSError("some of its pixels are NaN or infinite")
    return Image.fromarray((pixels / 257).astype(np.float32))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Convert an image to 8 bits a channel, on a white background.

    Pillow's own conversion would clip 16-bit values to white, and show what lies under transparent pixels.
    """
    if image.mode == "F":
        raise OSError("its pixels are floats, but the model is for 8-bit images")
    if image.mode.startswith("I"):
        pixels = np.asarray(image).clip(0, 65535)
        if 0 < pixels.max() < 4096:
            warn("Some 16-bit images use only 12 bits, and a model of 8-bit images reads them as nearly black.")
        return Image.fromarray((pixels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
