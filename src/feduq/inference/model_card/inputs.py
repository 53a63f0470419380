"""The model card's section on what the model predicts, and from which input."""

from dataclasses import replace

import numpy as np

from feduq.calibration.mahalanobis import Distance
from feduq.calibration.projection import WIDEST
from feduq.calibration.statuses import Calibrated
from feduq.data.codes import unpadded
from feduq.data.rows import Array
from feduq.data.tables.column_names import is_digest
from feduq.encoders.feature import OPEN, Feature, rounded_range, shown
from feduq.errors import listing
from feduq.inference.model_card.markdown import quoted, table, text
from feduq.inference.trained_model import Record

_MOST_NAMED = 12  # values of a column
_CODE_WIDTH = 0.25  # of the cell by which a code such as 999 is known


def prediction_section(record: Record, calibrated: Calibrated) -> list[str]:
    """Say what the model answers, and from which input."""
    schema, config = record.setup.schema, record.config
    target = f"the column {quoted(record.target)}" if record.target else "a row's target"
    sentences = [f"The model predicts {target} as {schema.task.answer_kind(quoted)}."]
    if classes := schema.task.define_classes(config, quoted, sum(record.workers.values())):
        sentences.append(classes)
    if unseen := config.get("ood_classes"):
        sentences.append(f"Rows of {listing(map(quoted, unseen), 30)} were kept out of training.")
    sentences += schema.encoder.describe(quoted)
    columns = [*schema.features, *(own for own in schema.encoder.inputs_of if own.kind == "text")]
    sentences.append(f"It takes {text(schema.encoder)}{', and reads these columns' if columns else ''}.")
    if not columns:
        return [" ".join(sentences)]
    shares = category_shares(record, calibrated.distance)
    flags_numbers = calibrated.calibration and any(calibrated.calibration.flags_novel[2:])
    cells = {
        "Column": [text(own.name) for own in columns],
        "Kind": ["time" if own.clock else own.kind for own in columns],
        "Usual values": [_values(own, shares.get(own)) for own in columns],
        "Possible values": [*map(_possible, columns)] if flags_numbers and any(own.possible for own in columns) else [],
        "Gaps expected": ["yes" if own.missing or own.admits_gaps else "no" for own in columns],
    }
    cells = {heading: own for heading, own in cells.items() if own}
    notes = ["A column's commonest categories come first."] if shares else []
    if any(own.usual for own in columns):
        notes.append("A usual range holds about 95% of the values, or less where the rows were few.")
    if "Possible values" in cells:
        notes.append("A value that is not among the possible ones makes its row unfamiliar.")
    if marks := config.get("missing"):
        notes.append(f"These count as gaps, in all columns or as column:value: {listing(map(quoted, marks), 30)}.")
    if record.names_path("schema") or record.names_path("start_from"):
        notes.append("The table may come from a declared schema or an earlier model, and not from these rows.")
    return [" ".join(sentences), table([*cells], zip(*cells.values(), strict=True)), " ".join(notes)]


def category_shares(record: Record, distance: Distance | None) -> dict[Feature, Array]:
    """Return the shares of each column's categories among the training rows, where the model holds them."""
    encoder = record.setup.schema.encoder
    if shares := {own: np.array(own.shares) for own in encoder.table_features if own.categories and own.shares}:
        return shares
    if distance is None or record.setup.private or not encoder.table_features:
        return {}
    # The distance adds further inputs onto the first `WIDEST`, and then has no means of single ones.
    if not 0 < (inputs := encoder.distance_inputs) <= WIDEST or distance.class_rows is None:
        return {}
    means = distance.mean_inputs(inputs).numpy()
    return {own: means[place] for own, place in encoder.inputs_of.items() if own.kind == "category"}


def _values(feature: Feature, shares: Array | None = None) -> str:
    """Return a number's or a date's usual range or a category's values, as far as the model knows them."""
    if feature.kind == "category":
        return _categories(feature, shares)
    if feature.part:
        return f"any, of which the model reads the {listing(own.part for own in (feature, *feature.parts))}"
    if feature.kind == "date" or feature.clock:
        return " to ".join(shown(feature, end) for end in feature.usual) or f"around {shown(feature, feature.mean)}"
    if not feature.usual:
        return "not recorded"
    return " to ".join(f"{end:z,.15g}" for end in rounded_range(feature.usual[0], feature.usual[1], 3))


def _possible(feature: Feature) -> str:
    """Return the values that do not by themselves make a row unfamiliar."""
    if feature.kind == "category" and not feature.expects_unlisted:
        return "the known ones"

    def word(end: float) -> str:
        if feature.kind == "date" or feature.clock:
            return shown(replace(feature, part=None), end)
        return f"{end:z,.6g}" if abs(end) < 1e5 else f"{end:,.0f}"

    def words(low: float, high: float) -> str:
        if max(-low, high) >= OPEN:
            return f"{word(high)} or less" if high < OPEN else f"{word(low)} or more"
        is_code = len(feature.possible) > 1 and low and low % 1 == 0 and high - low <= _CODE_WIDTH
        return word(low) if is_code or low == high else f"{word(low)} to {word(high)}"

    return "; ".join(words(*span) for span in feature.possible) or "any"


def _categories(feature: Feature, shares: Array | None) -> str:
    """Name the categories, the commonest first if their `shares` are known, and count those that have no name."""
    names = list(feature.categories)
    if shares is not None:
        names = [names[at] for at in np.argsort(-shares[: len(names)], kind="stable")]
    written = {unpadded(name): name for name in feature.with_zeros}
    named = [text(written.get(name, name)) for name in names if not is_digest(name)]
    hashed = len(names) - len(named)
    unnamed = f"{hashed:,} value{'s' * (hashed > 1)} that the model knows only by a hash" if hashed else ""
    return ", ".join(filter(None, (listing(named, _MOST_NAMED), unnamed, "rarer ones" * feature.rare)))
