"""Writes a sample of describe.json, unless its format has one.

Run it from the folder `tests`, as `python -m formats.describe_sample`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from feduq.cohort.figures import FORMAT
from feduq.jobs.describe import describe_all


def hospital(name, rows):
    at = np.arange(rows)
    columns = {"patient id": [f"{name}{own}" for own in at], "age": np.where(at % 9, 30 + at * 7 % 53, np.nan)}
    columns |= {"ward": np.where(at % 40, np.where(at % 3, "east", "west"), "annex"), "smoker": at % 4 // 3}
    return pd.DataFrame(columns | {"days": at * 37 % 401 * 2.5, "died": at % 5 > 1})


def hospitals():
    return {"north": hospital("n", 120), "south": hospital("s", 80)}


def described():
    return describe_all(hospitals(), {"target": "days", "event": "died"})


if __name__ == "__main__" and not (sample := Path(__file__).parent / f"describe-{FORMAT}.json").exists():
    sample.write_text(json.dumps(described()))
