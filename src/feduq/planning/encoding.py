"""Finding a job's schema: learnt from the rows with the encoding that suits its model, or taken as it is given."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feduq.config.settings import Settings
from feduq.data.rows import Rows
from feduq.data.tables.column_names import key
from feduq.data.tables.recordings import series_columns
from feduq.errors import FeduqError, listing, warn
from feduq.federation.protocol import Workers
from feduq.inference.trained_model import TrainedModel
from feduq.planning.arguments import Arguments
from feduq.planning.start_from import with_wider_scales
from feduq.planning.units import fixed_inputs
from feduq.preprocessing.admission import admitting
from feduq.preprocessing.encoder_choice import derived_encoder
from feduq.preprocessing.public_schema import public_schema
from feduq.preprocessing.schema_inference import DataSummary, Encoding, infer_schema
from feduq.preprocessing.wild_values import warn_of_wild_values
from feduq.preprocessing.window_encoding import learnt_from_windows
from feduq.schema.fingerprint import encoded_fingerprint
from feduq.schema.schema import Schema
from feduq.schema.schema_file import Declaration

_MOST_HASHED = 200  # workers; hashing more would slow the set-up down


def find_schema(
    arguments: Arguments, settings: Settings, workers: Workers, worker_rows: Mapping[str, Rows]
) -> DataSummary:
    """Infer the schema, or take it as declared."""
    encoding, given = _encoding(arguments, settings), arguments.schema
    if isinstance(given, Schema):
        given = _for_this_job(given, settings)
    elif given and not arguments.rules.possible_values:
        given = replace(given, features=tuple(replace(own, possible=(), declared=False) for own in given.features))
    if settings.epsilon or settings.schema:
        summary = public_schema(workers, settings, encoding.standardise, given, bool(arguments.federation))
        given = summary.schema
    if settings.epsilon:
        _check_labels(worker_rows, summary.schema)
    else:
        assert not isinstance(given, Declaration)
        summary = infer_schema(workers, settings, encoding, given)
        warn_of_wild_values(summary.wild, worker_rows.values(), encoding.binned)
        if isinstance(arguments.start, TrainedModel) and settings.rounds != 0 and arguments.rules.wider_scales:
            summary = replace(summary, schema=with_wider_scales(summary.schema, workers, settings.min_rows))
        if isinstance(arguments.start, TrainedModel) and summary.caution:
            rows = sum(summary.row_counts.values())
            encoder = admitting(summary.schema.encoder, workers, rows, summary.caution, trains=True)
            summary = replace(summary, schema=replace(summary.schema, encoder=encoder))
    if not isinstance(arguments.schema, Schema):
        encoder = derived_encoder(summary.schema.encoder, settings, arguments.backbone, summary.text)
        if not settings.epsilon and arguments.rules.usual_windows:
            encoder = learnt_from_windows(encoder, workers, summary.order, settings.false_alarms)
        summary = replace(summary, schema=replace(summary.schema, encoder=encoder))
    if isinstance(arguments.start, Mapping):
        summary = replace(summary, schema=_as_weights_had_it(summary.schema, arguments.start, settings))
    return summary


def with_rows_checked(summary: DataSummary, settings: Settings, worker_rows: Mapping[str, Rows]) -> DataSummary:
    """Check the rows that are in this process against the schema, and return the summary with their hashes."""
    for rows in worker_rows.values():
        summary.schema.check(rows)
    # A hash has no noise, and made-up workers have no rows of their own.
    if settings.epsilon or settings.partition or len(worker_rows) > _MOST_HASHED:
        return summary
    hashes = {name: encoded_fingerprint(summary.schema, rows) for name, rows in worker_rows.items()}
    return replace(summary, worker_fingerprints={name: own for name, own in hashes.items() if own})


def with_encoding(settings: Settings, schema: Schema) -> Settings:
    """Return the settings with `task`, `numbers` and `target_scale` as the schema has them, and refuse others."""
    fixed = schema.encoder.settings | schema.task.settings
    found: dict[str, Any] = {name: fixed.get(name) for name in ("numbers", "target_scale")}
    if settings.numbers == "bins" and not found["numbers"]:
        raise FeduqError(f"numbers is for the columns of a table, but the data is {schema.encoder}.")
    if settings.target_scale == "log" and not found["target_scale"]:
        raise FeduqError(f"target_scale is for a quantity, but the task is {schema.task.name}. Pass task regression.")
    if settings.class_weight and not schema.task.label_classes:
        raise FeduqError(f"class_weight needs classes as labels, but the task is {schema.task.name}.")
    for name, value in found.items():
        if value and getattr(settings, name) not in (None, value):
            raise FeduqError(
                f"{name} is {getattr(settings, name)}, but the schema or the model to start from has {value}. Leave "
                f"{name} out, or train a new model without those."
            )
    return replace(settings, task=schema.task.name, **schema.task.settings | found)


def may_take_cnn1d(arguments: Arguments, settings: Settings) -> bool:
    """Whether signals would go to `cnn1d`. The weights of an `mlp` keep the `mlp`."""
    weights = arguments.start.values() if isinstance(arguments.start, Mapping) else None
    fits = arguments.rules.signals and (weights is None or any(len(getattr(own, "shape", ())) > 2 for own in weights))
    return settings.model == "cnn1d" or (settings.model == "auto" and not settings.hidden and fits)


def _for_this_job(schema: Schema, settings: Settings) -> Schema:
    """Return a saved model's schema with its windows ending at this job's groups and workers.

    The settings decide how rows are cut and trained on, so those that differ from the schema's are refused.
    """
    encoder = schema.encoder
    saved = encoder.settings | schema.task.settings | {"lora": encoder.pretrained and encoder.pretrained.lora}
    for name in ("text", "window", "horizon", "lora"):
        if key(str(getattr(settings, name) or "")) != key(str((value := saved.get(name)) or "")):
            advice = f"Set {name} to {value}" if value else f"Leave {name} out"
            raise FeduqError(f"{name} must be as in the model that gives the schema. {advice}.")
    return replace(schema, encoder=encoder.with_series(series_columns(settings)))


def _encoding(arguments: Arguments, settings: Settings) -> Encoding:
    """Return the choices of encoding for the job's model."""
    built_in, rules = arguments.factory is None, arguments.rules
    # A kernel's widths are made for standardised numbers.
    binned = settings.numbers == "bins" or (not settings.numbers and built_in and settings.model != "kernel")
    binned = _takes_summaries(arguments, settings) if settings.window else binned
    own_outputs = not built_in or arguments.user_code.loss or (arguments.variant and arguments.variant.link)
    # On the log scale, a linear model would no longer fit a straight line. A backbone's head may be `one-round`.
    line = "one-round" in (settings.method, *(settings.methods or ())) or settings.backbone
    # A forecast is a change from the last known value.
    scale = "linear" if own_outputs or settings.model in ("linear", "kernel") or line or settings.rows_ahead else None
    return Encoding(
        standardise=built_in and not (settings.backbone and not settings.text),  # a backbone scales images itself
        signals=may_take_cnn1d(arguments, settings),
        binned=binned,
        deep_images=rules.robust_encoding,
        robust_target=rules.robust_encoding,
        target_scale=settings.target_scale or scale,
        thin_is_rare=rules.thin_is_rare,
        yes_words=rules.yes_words,
        all_quantities=rules.all_quantities,
        # A simulation has looked before it dealt.
        fixed_inputs=fixed_inputs(arguments) if arguments.federation else None,
        possible_values=rules.possible_values,
        absent_as_gaps=rules.absent_as_gaps,
        huge_tables=rules.huge_tables,
    )


def _takes_summaries(arguments: Arguments, settings: Settings) -> bool:
    """Whether windows go to a `cnn1d` with summaries. The weights of one without them keep that."""
    start = arguments.start
    fits = not isinstance(start, Mapping) or any(name.startswith("summaries.") for name in start)
    return arguments.factory is None and may_take_cnn1d(arguments, settings) and arguments.rules.usual_windows and fits


def _as_weights_had_it(schema: Schema, weights: Mapping[str, Any], settings: Settings) -> Schema:
    """Return the schema without bins or a log scale, where the state_dict in `start_from` shows no sign of them."""
    encoder, task = schema.encoder, schema.task
    width = next((own.shape[1] for own in weights.values() if len(getattr(own, "shape", ())) == 2), None)
    if encoder.settings.get("numbers") == "bins" and not settings.numbers and encoder.module_shape != (width,):
        encoder = encoder.without_bins()
    if not settings.target_scale and task != task.on_linear_scale():
        warn("The weights in start_from are taken to predict on the linear scale. If not, set target_scale to log.")
        task = task.on_linear_scale()
    return Schema(encoder, task)


def _check_labels(worker_rows: Mapping[str, Rows], schema: Schema) -> None:
    """Refuse labels that the schema does not declare, in a simulation. A real site may not say, and skips them."""
    for rows in worker_rows.values():
        if len(strange := schema.task.unknown_labels(rows.labels, rows.origin)):
            labels = listing(sorted(set(map(str, strange))))
            hint = "With positive, the classes are 0 and 1."
            raise FeduqError(f"{rows.origin} has labels that the schema does not declare: {labels}. {hint}")
