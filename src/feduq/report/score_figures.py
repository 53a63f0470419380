"""Figures on how well the scores and probabilities of the first repeat can be trusted."""

import numpy as np
from sklearn.metrics import roc_curve

from feduq.data.rows import Array
from feduq.evaluation.findings import Findings
from feduq.evaluation.trials import Trial
from feduq.metrics import _reliability
from feduq.report.canvas import Picture, colours, panels, picture, short

_GRID = np.linspace(0, 1, 401)


def roc_curves(findings: Findings) -> Picture | None:
    sets = list(findings.exam.ood)
    figure, axes = panels(len(sets) + 1)
    for (name, trial), colour in zip(findings.trials.items(), colours(findings.trials).values(), strict=True):
        score, right = trial.test.scores["entropy"], _right(findings, trial)
        pairs = [(score, trial.ood[key].scores["entropy"]) for key in sets] + [(score[right], score[~right])]
        for ax, (negatives, positives) in zip(axes, pairs, strict=True):
            if len(negatives) and len(positives):
                truth = np.arange(len(negatives) + len(positives)) >= len(negatives)
                false, true, _ = roc_curve(truth, np.concatenate([negatives, positives]))
                ax.plot([0, *_GRID], [0, *np.interp(_GRID, false, true)], color=colour, label=name)
    titles = [(f"Unfamiliar: {short(key)}", "test rows", "unfamiliar rows") for key in sets]
    for ax, (title, x, y) in zip(axes, [*titles, ("Wrong answers", "right answers", "wrong answers")], strict=True):
        ax.plot([0, 1], [0, 1], ":", color="#999999")
        ax.set(title=title, xlabel=f"share of {x} flagged", ylabel=f"share of {y} flagged")
    caption = "Flagging rows by entropy, at every threshold. The top left is perfect, and the diagonal is chance."
    return picture("ROC curves", caption, figure)


def histograms(findings: Findings) -> Picture | None:
    figure, axes = panels(len(findings.trials), across=4, height=2.2, sharey=True)
    for ax, (name, trial) in zip(axes, findings.trials.items(), strict=True):
        score, right = trial.test.scores["entropy"], _right(findings, trial)
        groups = {"right answers": score[right], "wrong answers": score[~right]}
        groups |= {f"unfamiliar: {key}": strange.scores["entropy"] for key, strange in trial.ood.items()}
        edges = np.linspace(0, np.log(findings.schema.outputs) + 1e-9, 25)
        for (label, values), colour in zip(groups.items(), colours(groups).values(), strict=True):
            shares = np.histogram(values, edges)[0] / max(1, len(values))
            ax.stairs(shares, edges, fill=True, alpha=0.45, color=colour, label=label)
        ax.set(title=short(name), xlabel="entropy")
    axes[0].set_ylabel("share of the group")
    return picture("Score histograms", "The less the groups overlap, the better a threshold parts them.", figure)


def reliability(findings: Findings) -> Picture | None:
    figure, axes = panels(len(findings.trials), across=4, height=2.4, sharex=True, sharey=True)
    for ax, (name, colour) in zip(axes, colours(findings.trials).items(), strict=True):
        trial = findings.trials[name]
        assert trial.test.probabilities is not None
        rows, confidence, accuracy = _reliability(trial.test.probabilities.max(1), _right(findings, trial), 15)
        ax.plot([0, 1], [0, 1], ":", color="#999999")
        ax.plot(confidence, accuracy, color=colour, linewidth=0.7)
        ax.scatter(confidence, accuracy, 4 + 90 * np.sqrt(rows / rows.sum()), color=colour, clip_on=False)
        ax.set(title=f"{short(name)}, ECE {trial.run['ece']:.3f}", xlabel="confidence")
    axes[0].set_ylabel("accuracy")
    caption = "Below the diagonal a model is too sure, and above it too modest. A larger dot holds more rows."
    return picture("Reliability", caption, figure)


def retention(findings: Findings) -> Picture | None:
    figure, (ax,) = panels(1)
    for name, colour in colours(findings.trials).items():
        trial = findings.trials[name]
        right = _right(findings, trial)[np.argsort(trial.test.scores["entropy"], kind="stable")]
        kept = np.unique(np.ceil(_GRID[20:] * len(right)).astype(int))
        ax.plot(100 * kept / len(right), 100 * np.cumsum(right)[kept - 1] / kept, color=colour, label=name)
    ax.set(xlabel="answers kept, %", ylabel="accuracy of those kept, %")
    caption = "The answers of lowest entropy are kept, and the rest handed to a person."
    return picture("Accuracy against the share of answers kept", caption, figure)


def _right(findings: Findings, trial: Trial) -> Array:
    assert trial.test.probabilities is not None
    return trial.test.probabilities.argmax(1) == findings.exam.truth(findings.schema.classes)
