"""Finding, among a site's rows, those that a model did not train on.

A model knows each worker's name and number of rows and, from a simulation, one hash of all its rows together. Where
the rows are a worker's, the rule that held some out gives the same ones again. A site with a roster draws them in
secret, and finds them in its own copy of the model.
"""

from collections.abc import Mapping

import numpy as np

from feduq.config.settings import Settings
from feduq.data.checksums import fingerprint, joint_fingerprint
from feduq.data.holdout import draw_lots
from feduq.data.rows import Rows
from feduq.data.tables.column_names import category
from feduq.errors import FeduqError, listing, warn_on_card
from feduq.inference.trained_model import Record
from feduq.planning.datasets import Datasets, by_owner, split_rows
from feduq.planning.holdout import warn_of_doubt
from feduq.progress import log
from feduq.schema.fingerprint import encoded_fingerprint, unsealed


def unseen_rows(record: Record, name: str, rows: Rows, settings: Settings) -> list[Rows]:
    """Return the rows that may calibrate the model, in parts, and say how they were chosen.

    `name` is that of their file, and `settings` are those of the model's training.
    """
    parts: Mapping[str, Rows] = {name: rows} if rows.owners is None else by_owner({name: rows})
    if settings.partition and len(rows) == sum(record.workers.values()):
        dealt = split_rows(Datasets({name: rows}, True, {}, {}), settings, False)[0]
        parts = dealt if _are_all_workers(record, dealt) else parts
    whole, holdout = _are_all_workers(record, parts), record.setup.holdout
    result, trained, unknown = [], [], []
    for owner, own in parts.items():
        if (worker := owner if whole else _worker_of(record, owner, own)) is None:
            result.append(own)
            unknown += [] if rows.owners is not None and _is_new(record, owner) else [owner]
        elif not holdout.share:
            raise FeduqError(f"These are the rows of {worker}, and the model trained on all of them. Pass new rows.")
        elif holdout.secret:
            raise FeduqError(
                f"These are the rows of {worker}, and with epsilon it is a secret which trained. Pass new rows."
            )
        elif worker in record.remarks.get("pinned", ()):
            if (held_out := unsealed(record.setup.schema, own, record.sealed_split)) is None:
                raise FeduqError(
                    f"These are the rows of {worker}, which has a roster and keeps it a secret which trained. Pass "
                    "new rows, or the copy of the model that is under models/ in that site's folder."
                )
            result.append(own.take(held_out))
            trained.append(worker)
        elif settings.group and own.groups is None:
            raise FeduqError(
                f'These are the rows of {worker}. To find the held-out ones, they need "{settings.group}".'
            )
        else:
            result.append(own.take(np.flatnonzero(draw_lots(worker, own, holdout) < holdout.share)))
            trained.append(worker)
    if trained:
        log.info(f"The model trained on rows of {listing(trained)}, so only those that it held out are used.")
        warn_of_doubt(holdout)
    if unknown:
        warn_on_card(
            "seen_rows",
            f"feduq cannot tell whether the model trained on rows of {listing(unknown)}, since they are not one "
            "worker's rows as it had them. All are used. If any of them trained the model, no promise holds.",
            "feduq cannot tell whether the model trained on the rows that the site calibrated it on. If any of them "
            "trained it, no promise holds.",
        )
    return result


def _is_new(record: Record, owner: str) -> bool:
    """Return whether no row with this value in `worker_column` can have trained the model or its start."""
    # Where several files share a value, a worker's name has the file's in front.
    names = map(category, record.workers)
    return not record.setup.holdout.doubt and not any(f"/{name}".endswith(f"/{category(owner)}") for name in names)


def _are_all_workers(record: Record, parts: Mapping[str, Rows]) -> bool:
    """Return whether these are the very rows of all the model's workers."""
    if parts.keys() != record.workers.keys():
        return False
    return joint_fingerprint({name: fingerprint(parts[name]) for name in sorted(parts)}) == record.fingerprint


def _worker_of(record: Record, name: str, rows: Rows) -> str | None:
    """Return the worker that had these rows, or None. Where no hash can tell, it goes by their number, and warns."""
    as_many = [worker for worker, count in record.workers.items() if count == len(rows)]
    own = encoded_fingerprint(record.setup.schema, rows) if as_many else None
    for worker in as_many:
        if own and record.worker_fingerprints.get(worker) == own:
            return worker
    if name in as_many and name in record.worker_fingerprints:
        raise FeduqError(
            f"{name} trained the model with as many rows as these, but in another order or with other values, so its "
            "held-out rows cannot be found. Pass its rows as they were, or only new ones."
        )
    likely = [name] if name in as_many else [worker for worker in as_many if worker not in record.worker_fingerprints]
    if likely and (record.setup.holdout.secret or set(likely) <= set(record.remarks.get("pinned", ()))):
        return likely[0]  # whichever of them it is, its held-out rows cannot be found
    if likely != [name] and (len(likely) != 1 or rows.owners is not None or "partition" in record.config):
        return None
    warn_on_card(
        "seen_rows",
        f"These {len(rows):,} rows are taken to be those that {likely[0]} trained with, since they are as many. "
        "feduq cannot check that: unless they are in the same order, some that trained the model are used.",
        f"The site's rows were taken to be those of {likely[0]}, since they are as many. Unless they were in the same "
        "order, some that trained the model also calibrated it, and no promise holds.",
    )
    return likely[0]
