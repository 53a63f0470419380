"""The commands. Each imports the library when it runs, so that --help is quick."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from feduq.cli.flags import basic, flags, merged
from feduq.cli.printing import print_results, say
from feduq.errors import FeduqError
from feduq.output import check_free, staged

if TYPE_CHECKING:
    FitFlags = Any
    CompareFlags = Any
else:
    FitFlags, CompareFlags = flags("methods", "repeats", "test_share"), flags("method")

Train = Annotated[list[str] | None, basic("Training rows. One is split among --workers; several are one worker each.")]
Test = Annotated[list[str] | None, basic("Test rows. Repeat it for several sets.")]
Ood = Annotated[list[str] | None, basic("Unfamiliar input, which needs no labels. Repeat it for several sets.")]
Results = Annotated[Path, basic("The folder for report.html and the results.")]
Config = Annotated[Path | None, basic("A TOML file with any of these settings. Flags win.")]
StartFrom = Annotated[str | None, basic("A saved model or a safetensors file to begin from.")]
Overwrite = Annotated[bool, basic("Replace the output if it exists.")]
Saved = Annotated[Path, basic("The folder that fit wrote.", name="MODEL")]
OwnModel = Annotated[str | None, basic("file.py:factory, if the model is your own.")]
Device = Annotated[str, basic("A torch device. Default: CUDA where there is one.")]

DEMO = {"ood_classes": [8, 9], "workers": 8, "partition": "dirichlet:1", "test_share": 0.3, "rounds": 40, "repeats": 3}


def demo(*, out: Results = Path("feduq-demo"), overwrite: Overwrite = False) -> None:
    """Compare all methods on scikit-learn's digits, with 8 and 9 as unfamiliar input."""
    _compare({"train": ["digits"], **DEMO}, out, overwrite)


def compare(
    *,
    train: Train = None,
    test: Test = None,
    ood: Ood = None,
    out: Results,
    config: Config = None,
    start_from: StartFrom = None,
    overwrite: Overwrite = False,
    settings: CompareFlags = None,
) -> None:
    """Train several methods, judge them on the same rows, and write a report."""
    _compare(merged(config, settings, train=train, test=test, ood=ood, start_from=start_from), out, overwrite)


def fit(
    *,
    train: Train = None,
    out: Annotated[Path, basic("The folder for the model.")],
    config: Config = None,
    start_from: StartFrom = None,
    overwrite: Overwrite = False,
    settings: FitFlags = None,
) -> None:
    """Train one method and save the model."""
    values = merged(config, settings, train=train, start_from=start_from)
    values = {name: value for name, value in values.items() if name not in ("test", "ood")}
    data = _training_data(values)
    check_free(out, overwrite)
    from feduq import api

    api.fit(values.pop("model", None), data, **values).save(out, overwrite)
    say(f"Model: {out}")


def predict(
    saved: Saved,
    source: Annotated[str, basic("The rows to answer for.", name="SRC")],
    /,
    *,
    out: Annotated[Path | None, basic("A CSV file. Default: standard output.")] = None,
    model: OwnModel = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write the answer and the uncertainty for each row as CSV."""
    if out is not None:
        check_free(out, overwrite, folder=False)
    from feduq import api
    from feduq.predictor.export import export

    predictor = api.load(saved, model, device=device)
    if out is None:
        export(predictor, source, sys.stdout)
        return
    with staged(out, overwrite, folder=False) as stage, stage.open("w", encoding="utf-8", newline="") as file:
        export(predictor, source, file)


def evaluate(
    saved: Saved,
    /,
    *,
    test: Annotated[list[str], basic("Test rows. Repeat it for several sets.")],
    ood: Ood = None,
    out: Results,
    model: OwnModel = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Judge a saved model, and write a report."""
    check_free(out, overwrite)
    from feduq import api
    from feduq.pipeline.study import examine

    comparison = api.Comparison(examine(api.load(saved, model, device=device), test, ood, {}))
    comparison.save(out, overwrite)
    print_results(comparison, out)


def _compare(values: dict[str, Any], out: Path, overwrite: bool) -> None:
    data = _training_data(values)
    check_free(out, overwrite)
    from feduq import api

    comparison = api.compare(values.pop("model", None), data, **values)
    comparison.save(out, overwrite)
    print_results(comparison, out)


def _training_data(values: dict[str, Any]) -> Any:
    train = values.pop("train", None)
    if not train:
        raise FeduqError("There is nothing to train on. Pass --train, or set train in the config.")
    return train[0] if len(train) == 1 else train
