"""Judging a finished model, on rows that are here or on the sites' own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feduq.data import sources
from feduq.errors import FeduqError, collect_warnings, warn, warn_of_withheld
from feduq.evaluation.evaluate import evaluate_model, origin
from feduq.evaluation.fgsm import check_attack
from feduq.evaluation.results import Results
from feduq.evaluation.tallies import figures_from, largest_tenth
from feduq.experiment.calibration_split import warn_of_doubt
from feduq.experiment.datasets import read_evaluation_sets
from feduq.experiment.workers import real_sites
from feduq.federation.protocol import MeasureRequest, Statistic
from feduq.inference.prediction import joined
from feduq.inference.predictor import Predictor
from feduq.inference.scores import Score


def evaluate_here(
    predictor: Predictor, test: Any, ood: Any, scores: Mapping[str, Score], reading: Mapping[str, Any]
) -> Results:
    schema, record = predictor._schema, predictor._record
    config = {key: value for key, value in predictor.config.items() if key not in ("test", "ood")}
    config |= {name: value for name, value in reading.items() if value is not None}
    config |= {key: files for key, given in (("test", test), ("ood", ood)) if (files := sources.recorded(given))}
    with collect_warnings() as said:
        settings = predictor._reading(reading)
        sets = read_evaluation_sets(test, ood, settings, [feature.name for feature in schema.features], {})
        sets.check(schema)
        if settings.fgsm:
            check_attack(schema, sets, settings.fgsm)
        warn_if_seen(config)
        warn_of_doubt(record.setup.holdout)
        warn_of_withheld(record.remarks.get("withheld", {}))
        trial = evaluate_model(predictor, sets, scores, settings.fgsm)
    return Results(config, [trial.run], schema, sets, {predictor.method: trial}, record.workers, warnings=said)


def evaluate_at_sites(predictor: Predictor, federation: Path, ood: Any, given: Mapping[str, Any]) -> Results:
    """`given` holds settings for reading and for waiting. The unfamiliar sets are the coordinator's own."""
    schema, record, calibration = predictor._schema, predictor._record, predictor._calibrated.calibration
    settings = predictor._reading(given)
    if settings.fgsm:
        raise FeduqError("fgsm attacks test rows that are here. Pass --test in place of --federation.")
    config = {key: value for key, value in predictor.config.items() if key not in ("train", "test", "ood")}
    config |= {"federation": str(federation.absolute())} | ({"ood": files} if (files := sources.recorded(ood)) else {})
    with collect_warnings() as said:
        sets, strange = read_evaluation_sets(None, ood, settings, [feature.name for feature in schema.features], {}), {}
        for name, rows in sets.ood.items():
            schema.check(rows)
            strange[name] = joined(predictor._predictions(rows, {}), len(rows))
        warn_of_doubt(record.setup.holdout)
        warn_of_withheld(record.remarks.get("withheld", {}))
        with real_sites(federation, settings, lambda _: predictor._network) as sites:
            assert sites is not None

            def ask(largest: float) -> dict[str, Statistic]:
                model = {"posterior": predictor._posterior, "calibrated": predictor._calibrated}
                if not (
                    tallies := dict(sites.measure(MeasureRequest("exam", model | {"largest": largest}, record.setup)))
                ):
                    raise FeduqError("No site has enough test rows. Each site gives its worker --test.")
                return tallies

            tallies = ask(0.0)
            if schema.regression:  # which errors are the largest shows only from all sites together
                tallies = ask(min(largest_tenth(tallies), 1e300))
            absence = sites.remarks
    head, tail = origin(predictor)
    run = head | figures_from(tallies, schema, calibration, strange) | tail | absence
    return Results(config, [run], schema, sets, {}, record.workers, warnings=said)


def warn_if_seen(files: Mapping[str, Any]) -> None:
    if seen := set(files.get("train", ())) & set(files.get("test", ())):
        warn(f"{min(seen)} is both trained and tested on, so the figures are too good.")
