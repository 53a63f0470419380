"""Keeping a command's checkpoint folder while it can be resumed from, and removing it afterwards."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from feduq.errors import Diverged, FeduqError
from feduq.locks import sole_use
from feduq.progress import log


@contextmanager
def checkpointed(out: Path, resume: bool, overwrite: bool) -> Iterator[Path]:
    """Yield the folder for a command's checkpoints, and remove it when they are of no more use.

    A second command with the same `out` is refused at once, since it would share them.
    """
    with sole_use(out), _cleaned_up(out, resume, overwrite) as folder:
        yield folder


@contextmanager
def _cleaned_up(out: Path, resume: bool, overwrite: bool) -> Iterator[Path]:
    folder = Path(f"{out.resolve()}.checkpoint")
    stopped = (folder / "checkpoint.json").exists()
    if stopped and not (resume or overwrite):
        raise FeduqError(f"A stopped run left {folder}. Pass --resume to go on, or --overwrite to start again.")
    if resume and not stopped:
        log.info(f"There is no checkpoint in {folder}, so the run starts from the beginning.")
    with _set_aside(folder) if stopped and not resume else nullcontext():
        try:
            yield folder
        except Diverged:
            if any(folder.glob("*-trial-*")):
                log.info(f"The finished methods stay in {folder}. --resume with fewer --methods reports them.")
            else:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        except KeyboardInterrupt:
            if folder.exists():
                log.info("The same command with --resume goes on from here.")
            raise
    shutil.rmtree(folder, ignore_errors=True)
    if Path(f"{folder}.old", "checkpoint.json").exists():  # set aside by a command that was killed
        shutil.rmtree(f"{folder}.old", ignore_errors=True)


@contextmanager
def _set_aside(folder: Path) -> Iterator[None]:
    """Move an old checkpoint out of the way, and bring it back if the new job leaves none.

    A job leaves none when its input is refused, for example.
    """
    aside = Path(f"{folder}.old")
    if (aside / "checkpoint.json").exists():
        shutil.rmtree(aside)
    folder.rename(aside)
    try:
        yield
    finally:
        if folder.exists():
            shutil.rmtree(aside)
        else:
            aside.rename(folder)
