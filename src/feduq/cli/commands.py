"""The commands. Each imports the library when it runs, so that --help is quick."""

import gc
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from feduq.atomic_write import check_folder, check_free, staged
from feduq.cli.checkpoint_cleanup import checkpointed
from feduq.cli.flags import basic, flags, merged
from feduq.cli.printing import print_results, print_validation, say
from feduq.config.parsers import words
from feduq.config.settings import CALIBRATE_SETTINGS, DESCRIBE_SETTINGS, READING
from feduq.errors import FeduqError

if TYPE_CHECKING:
    FitFlags = Any
    CompareFlags = Any
    ReadingFlags = Any
    EvaluateFlags = Any
    ValidateFlags = Any
    CalibrateFlags = Any
    DescribeFlags = Any
else:
    _COMPARING = ("methods", "repeats", "test_share", "fgsm", "show_images")
    FitFlags, CompareFlags = flags(*_COMPARING, "folds"), flags("method", "folds")
    ValidateFlags, CalibrateFlags = flags(*_COMPARING, "epsilon", "delta"), flags(only=CALIBRATE_SETTINGS)
    DescribeFlags = flags(only=(*DESCRIBE_SETTINGS, "epsilon"))
    _READ = ("columns", "missing", "decimal", "date_order")
    ReadingFlags, EvaluateFlags = (
        flags(only=_READ),
        flags(only=(*_READ, "fgsm", "show_images", "sites", "min_workers", "round_timeout", "secure")),
    )

Train = Annotated[list[str] | None, basic("Training rows. One is split among --workers; several are one worker each.")]
Sites = Annotated[str | None, basic("The folder that feduq deploy init made, to use its real sites' rows.")]
Test = Annotated[list[str] | None, basic("Test rows. Repeat it for several sets.")]
Ood = Annotated[list[str] | None, basic("Unfamiliar input, which needs no labels. Repeat it for several sets.")]
Results = Annotated[Path, basic("The folder for report.html and the results.")]
Config = Annotated[Path | None, basic("A TOML file with any of these settings. Flags win.")]
StartFrom = Annotated[str | None, basic("A saved model or a safetensors file to begin from.")]
Overwrite = Annotated[bool, basic("Replace the output if it exists.")]
Resume = Annotated[bool | None, basic("Go on from the checkpoint that a stopped run left in OUT.checkpoint.")]
Saved = Annotated[Path, basic("The folder that fit wrote.", name="MODEL")]
OwnModel = Annotated[str | None, basic("file.py:factory, if the model is your own.")]
MovedBackbone = Annotated[str | None, basic("A folder or name that holds the model's backbone, if it has moved.")]
Device = Annotated[str, basic("A torch device. Default: CUDA where there is one, but not for a small table model.")]

DEMO = {"ood_classes": [8, 9], "workers": 8, "partition": "dirichlet:1", "test_share": 0.3, "rounds": 40, "repeats": 3}


def demo(*, out: Results = Path("feduq-demo"), overwrite: Overwrite = False) -> None:
    """Compare all methods on scikit-learn's digits, with 8 and 9 as unfamiliar input."""
    _compare({"train": ["digits"], "show_images": True, **DEMO}, out, overwrite)


def describe(
    *,
    train: Annotated[list[str] | None, basic("A site's table. Repeat it for several sites.")] = None,
    federation: Sites = None,
    out: Annotated[Path, basic("The folder for report.html and describe.json.")],
    config: Config = None,
    overwrite: Overwrite = False,
    settings: DescribeFlags = None,
) -> None:
    """Write the cohort table: the rows, the outcome and each column, for each site and for all."""
    values = merged(config, settings, train=train, federation=federation)
    if not (values.get("train") or "federation" in values):
        raise FeduqError("There is nothing to describe. Pass --train or --federation, or set one in the config.")
    check_folder(out, overwrite, "results.json", "model.json", "monitor.json")
    from feduq import api

    used = {name: values.get(name) for name in (*DESCRIBE_SETTINGS, "epsilon", "federation")}
    api.describe(_training_data(values), **used).save(out, overwrite)
    say(f"Report: {out / 'report.html'}")


def compare(
    *,
    train: Train = None,
    federation: Sites = None,
    test: Test = None,
    ood: Ood = None,
    out: Results,
    config: Config = None,
    start_from: StartFrom = None,
    overwrite: Overwrite = False,
    resume: Resume = None,
    settings: CompareFlags = None,
) -> None:
    """Train several methods, judge them on the same rows, and write a report."""
    rows = {"train": train, "federation": federation, "test": test, "ood": ood}
    _compare(merged(config, settings, **rows, start_from=start_from, resume=resume), out, overwrite)


def fit(
    *,
    train: Train = None,
    federation: Sites = None,
    out: Annotated[Path, basic("The folder for the model.")],
    config: Config = None,
    start_from: StartFrom = None,
    overwrite: Overwrite = False,
    resume: Resume = None,
    settings: FitFlags = None,
) -> None:
    """Train one method and save the model."""
    values = merged(config, settings, train=train, federation=federation, start_from=start_from, resume=resume)
    values = {name: value for name, value in values.items() if name not in ("test", "ood", "methods")}
    data = _training_data(values)
    check_folder(out, overwrite, "results.json")
    if "start_from" in values and Path(values["start_from"]).resolve() == out.resolve():
        raise FeduqError(f"{out} is the model to start from, which the new one's config names. Choose another --out.")
    from feduq import api

    with checkpointed(out, values.pop("resume", False), overwrite) as folder:
        api.fit(values.pop("model", None), data, resume=folder, **values).save(out, overwrite)
    say(f"Model: {out}")


def validate(
    *,
    train: Train = None,
    federation: Sites = None,
    out: Results,
    config: Config = None,
    overwrite: Overwrite = False,
    settings: ValidateFlags = None,
) -> None:
    """Leave each worker out in turn, judge the others' model on its rows, and write a report."""
    values = merged(config, settings, train=train, federation=federation)
    values = {
        name: value for name, value in values.items() if name not in ("test", "ood", "methods", "repeats", "resume")
    }
    data = _training_data(values)
    check_folder(out, overwrite, "model.json")
    from feduq import api

    validation = api.validate(values.pop("model", None), data, **values)
    validation.save(out, overwrite)
    print_validation(validation, out)


def calibrate(
    saved: Saved,
    /,
    *,
    data: Annotated[str, basic("One site's labelled rows. None is scored by weights that it may have trained.")],
    out: Annotated[Path, basic("The folder for the calibrated model.")],
    model: OwnModel = None,
    backbone: MovedBackbone = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    settings: CalibrateFlags = None,
) -> None:
    """Adapt a saved model's probabilities and thresholds to one site's rows, and save it as a new model."""
    check_folder(out, overwrite, "results.json")
    from feduq import api

    api.calibrate(api.load(saved, model, device=device, backbone=backbone), data, **merged(None, settings)).save(
        out, overwrite
    )
    say(f"Model: {out}")


def predict(
    saved: Saved,
    source: Annotated[str, basic("The rows to answer for.", name="SRC")],
    /,
    *,
    out: Annotated[Path | None, basic("A file that ends in .csv or .parquet. Default: CSV on standard output.")] = None,
    keep: Annotated[list[str] | None, basic("Columns to copy into the output, such as an identifier.")] = None,
    explain: Annotated[bool, basic("Add the columns that raised or lowered each answer, and by how much.")] = False,
    model: OwnModel = None,
    backbone: MovedBackbone = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    settings: ReadingFlags = None,
) -> None:
    """Write the answer and the uncertainty for each row, as CSV or Parquet."""
    if out is not None:
        if out.exists() and (out.resolve() == Path(source).resolve() or out.resolve().parent == saved.resolve()):
            raise FeduqError(f"{out} is part of the input. Choose another --out.")
        if out.suffix.lower() in (".xlsx", ".xls", ".npz", ".gz"):
            raise FeduqError(f"predict writes plain CSV or Parquet. End the name {out} in .csv or .parquet.")
        check_free(out, overwrite, folder=False)
    with _importing():
        from feduq.inference.answer_tables import answer_tables, write_parquet
        from feduq.inference.csv_output import write_csv
        from feduq.inference.model_files import load_model

    trained = load_model(saved, model, device, {}, backbone=backbone)
    columns, reading = [word for item in keep or () for word in words(item)], trained.reading(merged(None, settings))
    parquet = out is not None and out.suffix.lower() == ".parquet"
    tables = answer_tables(trained, source, columns, reading, stored_types=parquet, explain=explain)
    with closing(tables):
        if out is None:
            write_csv(tables, trained.schema.classes, sys.stdout)
            return
        with staged(out, overwrite, folder=False) as stage:
            if parquet:
                write_parquet(tables, stage)
            else:
                with stage.open("w", encoding="utf-8", newline="") as file:
                    write_csv(tables, trained.schema.classes, file)


def evaluate(
    saved: Saved,
    /,
    *,
    test: Test = None,
    federation: Sites = None,
    ood: Ood = None,
    out: Results,
    config: Annotated[Path | None, basic("A TOML file that names the test and unfamiliar sets.")] = None,
    model: OwnModel = None,
    backbone: MovedBackbone = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    settings: EvaluateFlags = None,
) -> None:
    """Judge a saved model, and write a report."""
    values = merged(config, settings, test=test, ood=ood)
    federation = federation or (None if values.get("test") else values.get("federation"))
    if federation and test:
        raise FeduqError("--federation judges the model on the sites' test rows. Pass it or --test, not both.")
    if settings and settings.sites and not federation:
        raise FeduqError("--sites chooses among real sites. Pass --federation, or leave it out.")
    if not (values.get("test") or federation):
        raise FeduqError("There is nothing to judge the model on. Pass --test or --federation.")
    check_folder(out, overwrite, "model.json")
    from feduq import api
    from feduq.inference.model_files import load_model
    from feduq.jobs.evaluate import evaluate_at_sites, evaluate_here

    trained, reading = (
        load_model(saved, model, device, {}, backbone=backbone),
        {name: values.get(name) for name in (*READING, "fgsm", "show_images")},
    )
    if federation:
        waiting = {name: values.get(name) for name in ("sites", "min_workers", "round_timeout", "secure")}
        results = evaluate_at_sites(trained, Path(federation), values.get("ood"), reading | waiting)
    else:
        results = evaluate_here(trained, values["test"], values.get("ood"), reading)
    comparison = api.Comparison(results)
    comparison.save(out, overwrite)
    print_results(comparison, out)


def export(
    saved: Saved,
    /,
    *,
    out: Annotated[Path, basic("The ONNX file.")],
    data: Annotated[str | None, basic("Rows to check the file on, besides made-up ones. They need no labels.")] = None,
    model: OwnModel = None,
    backbone: MovedBackbone = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a saved model as one ONNX file, which gives the whole answer without Python."""
    if out.suffix.lower() != ".onnx":
        raise FeduqError(f"export writes ONNX, which {out} would belie. End the name in .onnx.")
    check_free(out, overwrite, folder=False)
    from feduq import api

    api.load(saved, model, device="cpu", backbone=backbone).export(out, overwrite, data=data)
    say(f"ONNX file: {out}")


def _compare(values: dict[str, Any], out: Path, overwrite: bool) -> None:
    """Run a comparison with checkpoints, save its results in `out`, and print them."""
    data = _training_data(values)
    values.pop("method", None)
    check_folder(out, overwrite, "model.json")
    from feduq import api

    with checkpointed(out, values.pop("resume", False), overwrite) as folder:
        comparison = api.compare(values.pop("model", None), data, resume=folder, **values)
        comparison.save(out, overwrite)
    print_results(comparison, out)


def _training_data(values: dict[str, Any]) -> Any:
    """Take the training sources out of the values. Return the only one, a list of several, or None for real sites."""
    train = values.pop("train", None)
    if not train and "federation" not in values:
        raise FeduqError("There is nothing to train on. Pass --train or --federation, or set one in the config.")
    return train[0] if train and len(train) == 1 else train or None


@contextmanager
def _importing() -> Iterator[None]:
    """Keep the garbage collector from what the first import of torch makes. Looking through it takes half a second."""
    first = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
        gc.enable()
