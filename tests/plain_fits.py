"""A made-up cohort with three kinds of outcome, and its coefficients by statsmodels."""

import numpy as np
import pandas as pd
import statsmodels.api as sm


def cohort(seed=0, rows=450):
    rng = np.random.default_rng(seed)
    age, chol, family = rng.integers(30, 80, rows), rng.normal(240, 45, rows).round(), rng.integers(0, 90, rows)
    ward = rng.choice([*"abc"], rows, p=[0.25, 0.5, 0.25])
    risk = (age - 55) / 20 + (chol - 240) / 100 + (ward == "a") + rng.normal(0, 0.5, 90)[family]
    times, ends = rng.exponential(300 * np.exp(-risk / 2)).round() + 1, rng.integers(100, 900, rows)
    frame = pd.DataFrame({"age": age, "chol": np.where(rng.random(rows) < 0.15, np.nan, chol), "ward": ward})
    return frame.assign(
        family=family,
        ill=np.where(risk + rng.logistic(size=rows) > 0, "yes", "no"),
        cost=5000 + 900 * (risk + rng.normal(size=rows)),
        days=np.minimum(times, ends),
        died=1 * (times <= ends),
    )


def expected_coefficients(frame, x, target, cuts=None, grouped=False):
    shown = [*x.columns] if cuts else ["(intercept)", *x.columns]
    if cuts:  # a row for each interval that it reaches
        ends = zip(cuts[:-1], [*cuts[1:-1], np.inf], strict=True)
        frame = pd.concat(frame[frame.days > start].assign(start=start, end=end) for start, end in ends)
        x = np.column_stack([x.loc[frame.index], pd.get_dummies(frame.start, dtype=float)])
        spent, events = np.minimum(frame.days, frame.end) - frame.start, frame.died * (frame.days <= frame.end)
        model = sm.GLM(events.to_numpy(), x, sm.families.Poisson(), exposure=spent.to_numpy())
    else:
        x = np.column_stack([np.ones(len(x)), x])
        model = sm.Logit((frame.ill == "yes").to_numpy(), x) if target == "ill" else sm.OLS(frame.cost.to_numpy(), x)
    fit = model.fit(**{"cov_type": "cluster", "cov_kwds": {"groups": frame.family.to_numpy()}} if grouped else {})
    table = np.column_stack([fit.params, fit.conf_int(), fit.pvalues])[: len(shown)]
    return pd.DataFrame(table, shown, ["estimate", "lower", "upper", "p_value"])
