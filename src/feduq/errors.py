"""The errors and warnings by which feduq tells the user that something is wrong, and helpers that word them."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Literal

# As in pyproject.toml. The installed metadata would be stale in a checkout that has been updated since.
EXTRAS = {
    "hf": ["datasets>=3"],
    "spss": ["pyreadstat>=1.3"],
    "deploy": ["flwr==1.42.0", "httpx[socks]"],
    "pretrained": ["transformers>=5.27", "peft>=0.22", "platformdirs>=4"],
    "privacy": ["opacus>=1.6"],
    "export": ["onnx>=1.24", "onnxscript>=0.7", "onnxruntime>=1.32"],
}


class FeduqError(ValueError):
    """A mistake that the user can correct. The message names the cause."""


class Diverged(FeduqError):
    """An error which says that training ruined the weights, so that a checkpoint of them is of no use."""


class JobError(FeduqError):
    """An error that would hit every method alike. It stops a comparison, where others cost only their method's run."""


class Refusal(FeduqError):
    """An error with a form that holds nothing of the rows, and so may leave a real site. Other errors stay there."""

    def __init__(self, message: str, shareable: str | None = None) -> None:
        super().__init__(message)
        self.shareable = shareable or message


class FeduqWarning(UserWarning):
    """Something that the user should know, although the work goes on."""


# What a warning on the model card says: that the training rows look wrong, that the rows of calibration may have
# trained the model, that a promise may not hold, or that one is kept only in part or by giving no clear answer.
Topic = Literal["data", "seen_rows", "doubt", "shortfall"]

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)
_for_card: ContextVar[dict[str, list[str]] | None] = ContextVar("for_card", default=None)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that also gets the block's warnings, for a report that is read away from the terminal."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


@contextmanager
def collect_for_card() -> Iterator[dict[str, list[str]]]:
    """Yield a dict that gets the block's sentences for the model card, by their `Topic`."""
    sentences: dict[str, list[str]] = {}
    token = _for_card.set(sentences)
    try:
        yield sentences
    finally:
        _for_card.reset(token)


def note_for_card(topic: Topic, sentence: str) -> None:
    """Keep a sentence for the model card. A card is passed to others, so it must hold no path and no cell."""
    if (sentences := _for_card.get()) is not None and sentence not in sentences.setdefault(topic, []):
        sentences[topic].append(sentence)


def warn_on_card(topic: Topic, message: str, shareable: str | None = None) -> None:
    """Warn of something that the model's card repeats.

    A message with a path, a cell or one site's figures needs a `shareable` form.
    """
    note_for_card(topic, shareable or message)
    warn(message)


def warn_of_data(message: str, shareable: str | None = None) -> None:
    """Warn of something in the training rows, as `warn_on_card` does."""
    warn_on_card("data", message, shareable)


def warn(message: str) -> None:
    """Issue a `FeduqWarning`, and add it to the list of `collect_warnings` if one is open."""
    if (messages := _collected.get()) is not None and message not in messages:
        messages.append(message)
    warnings.warn(message, FeduqWarning, stacklevel=2)


@contextmanager
def calling_user_code(failure: str, kind: type[FeduqError] = FeduqError) -> Iterator[None]:
    """Turn an exception of the user's own function into an error that says which one failed, and why."""
    try:
        yield
    except FeduqError:
        raise
    except Exception as error:
        raise kind(f"{failure} ({cause(error)}).") from error


def need_extra(extra: str, module: str, who: str) -> None:
    """Raise an error if the module of an optional extra is missing. `who` opens the message, and ends in its verb."""
    if find_spec(module) is None:
        raise missing_extra(extra, who)


def missing_extra(extra: str, who: str) -> FeduqError:
    """Return the error for a missing extra. It names the packages, since that is right however feduq was installed."""
    packages = " ".join(f'"{package}"' for package in EXTRAS[extra])
    return FeduqError(f"{who} the extra {extra}. Install its packages with: pip install {packages}")


def nearest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known word, or lists them where none is close."""
    words = list(known)
    close = get_close_matches(word, words, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Choose from: {listing(words, 15)}."


def check_known(setting: str, name: str, known: Collection[str]) -> None:
    """Refuse a name that a registry lacks."""
    if name not in known:
        raise FeduqError(f'There is no {setting} "{name}". {nearest(name, known)}')


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first `most` items with commas, and say how many more there are."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def cause(error: BaseException) -> str:
    """Return the type and the first line of another library's error."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def warn_of_withheld(withheld: Mapping[str, Iterable[str]]) -> None:
    """Warn of all that each site withheld, in one sentence that gives each reason once."""
    for site, things in withheld.items():
        by_reason: dict[str, list[str]] = {}
        for what, over, rows in (thing.partition(", over ") for thing in things):
            by_reason.setdefault(over + rows, []).append(what)
        if by_reason:
            warn(f"{site} withheld {'; '.join('; '.join(own) + reason for reason, own in by_reason.items())}.")
