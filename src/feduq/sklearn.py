"""scikit-learn estimators that train with `feduq.fit`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar, Unpack

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from feduq import api
from feduq.config.keywords import Keywords
from feduq.config.settings import FIELDS
from feduq.data.arrays import one_each
from feduq.data.labels import Label, distinct, places, plain, positions
from feduq.data.rows import Array
from feduq.errors import FeduqError, listing, nearest
from feduq.inference.model_files import load_model
from feduq.inference.predictor import Predictor, unwrap
from feduq.jobs.fit import fit_one
from feduq.models.architectures import BUILT_IN
from feduq.planning.arguments import check_arguments
from feduq.seeds import seeded
from feduq.tasks.prediction import Prediction, present

__all__ = ["FederatedClassifier", "FederatedRegressor"]

# The settings that an estimator lacks, each with the reason or the remedy.
_LEFT_OUT = {
    **dict.fromkeys(("target", "ood_classes", "event"), "It learns y as it is given"),
    **dict.fromkeys(("methods", "repeats", "test_share", "folds", "fgsm"), "It fits one model, and judges none"),
    **dict.fromkeys(("columns", "image_size"), "It reads no files"),
    **dict.fromkeys(("window", "stride", "horizon"), "It gives one answer for each row"),
    **dict.fromkeys(("sites", "min_workers", "round_timeout"), "It runs in simulation"),
    "task": "Its class says the task",
    "random_state": "Use seed",
}
_Init = TypeVar("_Init", bound=Callable[..., None])
_OWN_CODE = ("method", "start_from", "loss", "scores", "on_round")
_SETTINGS = tuple(name for name in FIELDS if name not in (*_LEFT_OUT, *_OWN_CODE, "model"))


def _naming_settings(init: _Init) -> _Init:
    """Put each setting into the constructor's signature, which is where scikit-learn looks for parameters."""
    *named, _ = inspect.signature(init).parameters.values()
    settings = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _SETTINGS]
    init.__signature__ = inspect.Signature([*named, *settings])  # type: ignore[attr-defined]
    return init


class _FederatedEstimator(BaseEstimator):
    """What the classifier and the regressor share: the settings, the checks of X, training and pickling."""

    @_naming_settings
    def __init__(
        self,
        model: api.Model = "auto",
        *,
        method: str | api.Method | None = None,
        start_from: api.Start | None = None,
        loss: Any = None,
        scores: Any = None,
        on_round: Callable[[api.RoundInfo], object] | None = None,
        **settings: Unpack[Keywords],
    ) -> None:
        for name in settings.keys() - _SETTINGS:
            why = f"{_LEFT_OUT[name]}." if name in _LEFT_OUT else nearest(name, (*_SETTINGS, *_OWN_CODE))
            raise FeduqError(f'{type(self).__name__} has no setting "{name}". {why}')
        self.model, self.method, self.start_from = model, method, start_from
        self.loss, self.scores, self.on_round = loss, scores, on_round
        for name in _SETTINGS:
            setattr(self, name, settings.get(name))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "predictor_")

    def __getstate__(self) -> dict[str, Any]:
        """Hold each predictor as the files of a saved model, which open on any device and in later releases."""
        state = dict(super().__getstate__())
        held = [name for name, value in state.items() if isinstance(value, Predictor)]
        saved = {name: _packed(state.pop(name)) for name in held}
        return state | {"_saved": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        for name, packed in state.pop("_saved").items():
            state[name] = _unpacked(packed, state["scores"] if name == "predictor_" else None)
        super().__setstate__(state)

    def _fit(self, X: Any, y: Array, target: object, workers: Any, task: str) -> None:
        """Train on X and a checked y, whose name is `target` if it had one, and keep the predictor."""
        self.__dict__.pop("predictor_", None)  # a fit that fails must not leave the old one with the new columns
        self._columns = [str(name) for name in X.columns] if isinstance(X, pd.DataFrame) else None
        self._built_in = self.model in (None, "auto", *BUILT_IN)
        x = self._input(X, reset=True)
        check_consistent_length(x, y)
        settings = {name: value for name, value in self.get_params(deep=False).items() if value is not None}
        settings.pop("model", None)
        if np.ndim(settings.get("workers", 0)):
            raise FeduqError(
                "The setting workers is a number. For each row's worker, pass it to fit: fit(X, y, workers=…)."
            )
        positive = _positive(settings.pop("positive"), y) if "positive" in settings else None
        labels = pd.Series(y, name=target) if isinstance(target, str) else y
        data: Any = (x, labels)
        if isinstance(workers, int | np.integer):
            settings["workers"] = workers
        elif workers is not None:
            data = {name: (x[mask], labels[mask]) for name, mask in _masks(workers, len(y)).items()}
            settings |= {"workers": None, "partition": None}
        with seeded(0):  # as in `feduq.fit`, whose own `positive` would turn the labels into 0 and 1
            arguments = check_arguments("fit", self.model, data, settings | {"task": task})
            self.predictor_ = fit_one(replace(arguments, positive=positive), data)

    def _input(self, X: Any, reset: bool) -> Any:
        """Check X, and return it in the form that the model was trained on: a table or an array."""
        if self._columns is None:
            x = validate_data(self, X, reset=reset, allow_nd=True, ensure_min_samples=2 if reset else 1)
            # feduq takes whole numbers for pixels or tokens, which those of a matrix are only to a user's own model.
            return x.astype(np.float32) if x.ndim == 2 and x.dtype.kind != "f" and self._built_in else x
        if not isinstance(X, pd.DataFrame):
            X = check_array(X, dtype=None, ensure_all_finite=False)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return pd.DataFrame(X).infer_objects().set_axis(self._columns, axis=1)

    def _predict(self, X: Any) -> Prediction:
        check_is_fitted(self)
        trained = unwrap(self.predictor_)
        return trained.predict(trained.read(self._input(X, reset=False)))

    def _target(self, y: Any, dtype: type | None) -> Array:
        """Check y, and return it as an array [N]."""
        if y is None:
            raise FeduqError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return np.asarray(column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True))


class FederatedClassifier(ClassifierMixin, _FederatedEstimator):
    """A classifier that simulated workers train together. Its keywords are those of `feduq.fit`.

    Here `positive` only names the class that `sensitivity` is about. The labels stay those of y.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        predictor_: The `feduq.Predictor`, which also gives sets and statuses, and saves the model.
    """

    def fit(self, X: Any, y: Any, workers: Any = None) -> Self:
        """Train and calibrate the model. `workers` holds each row's worker, or says among how many X is split."""
        target = getattr(y, "name", None)
        check_classification_targets(y := self._target(y, None))
        if len(found := np.unique(y)) < 2:
            raise FeduqError(f'y has only one class, "{found[0]}". At least two are needed.')
        self._fit(X, y, target, workers, "classification")
        known = self.predictor_.classes  # a schema or a model to start from may bring more
        if len(set(places(distinct(found)[0], known)) - {-1}) < len(found):
            del self.predictor_
            raise FeduqError("feduq ignores the case and a final dot of the labels in y. Rename them.")
        self.classes_ = found if len(found) == len(known) else np.array(known)
        return self

    def predict(self, X: Any) -> Array:
        """Give each row's label, `[N]`. It is the likeliest, unless `class_weight` or `sensitivity` is set."""
        labels = positions(present(self._predict(X).labels), self.predictor_.classes)
        return np.asarray(self.classes_[np.argsort(self._places())[labels]])

    def predict_proba(self, X: Any) -> Array:
        """Give the calibrated probabilities, `[N, K]`, in the order of `classes_`."""
        return present(self._predict(X).probabilities)[:, self._places()]

    def _places(self) -> Array:
        """Return the index of each of `classes_` among the predictor's classes, [K]."""
        return positions(self.classes_, self.predictor_.classes)


class FederatedRegressor(RegressorMixin, _FederatedEstimator):
    """A regressor that simulated workers train together. Its keywords are those of `feduq.fit`.

    Attributes:
        predictor_: The `feduq.Predictor`, which also gives intervals and statuses, and saves the model.
    """

    def fit(self, X: Any, y: Any, workers: Any = None) -> Self:
        """Train and calibrate the model. `workers` holds each row's worker, or says among how many X is split."""
        if self.get_params(deep=False)["positive"] is not None:
            raise FeduqError("positive names a class, and a regressor has none.")
        self._fit(X, self._target(y, np.float64), getattr(y, "name", None), workers, "regression")
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Give each row's predicted value, `[N]`, and with `return_std` also its standard deviation."""
        prediction = self._predict(X)
        return (present(prediction.mean), present(prediction.std)) if return_std else present(prediction.mean)


def _packed(predictor: Predictor) -> dict[str, Any]:
    """Return a predictor's saved files, with the user's code that it takes to open them."""
    with TemporaryDirectory() as folder:
        predictor.save(folder)
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    trained, name = unwrap(predictor), predictor.config["model"]
    place = name.rpartition(":")[0]
    in_file = place.endswith(".py") and Path(place).is_file()  # another process could not import its factory
    device = "cpu" if trained.network.device.type == "cpu" else "auto"
    model = name if in_file else trained.factory
    return {"files": files, "model": model, "link": trained.network.own_link, "device": device}


def _unpacked(packed: dict[str, Any], scores: Any) -> Predictor:
    """Open the predictor that `_packed` gave."""
    with TemporaryDirectory() as folder:
        for name, content in packed["files"].items():
            Path(folder, name).write_bytes(content)
        return Predictor(load_model(Path(folder), packed["model"], packed["device"], scores or {}, packed["link"]))


def _positive(given: Any, y: Array) -> Label:
    """Return the label of y that the setting `positive` names."""
    labels, named = distinct(y)[0], [plain(label) for label in np.ravel(given)]
    if len(named) != 1 or (place := places(named, labels)[0]) < 0:
        raise FeduqError(f"positive must be one label of y, but is {given!r}. Choose from: {listing(labels)}.")
    return labels[place]


def _masks(workers: Any, rows: int) -> dict[str, Array]:
    """Return a mask [rows] of each worker's rows, by its name. `workers` [rows] holds each row's."""
    if isinstance(workers, str):
        raise FeduqError(f'workers takes one value for each row. For a column of X, set worker_column="{workers}".')
    names = one_each("fit", "workers", workers, rows).astype(str)
    return {str(name): names == name for name in np.unique(names)}
