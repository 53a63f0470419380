"""Print the tables of docs/reference/cifar10.md from the files in benchmarks/results."""

import json
from pathlib import Path

RESULTS = Path(__file__).parents[1] / "results"
FILES = {"cifar10-no-dropout.json": ", no dropout", "cifar10.json": ""}
# Linsner's accuracy, SVHN by entropy and by variance, and errors by entropy and by variance
PUBLISHED = {
    "`global`, no dropout": (77.88, 0.742, None, 0.838, None),
    "`global`": (86.58, 0.924, None, 0.888, None),
    "`local-ensemble`": (72.65, 0.679, 0.689, 0.788, 0.687),
    "`global-ensemble`": (89.00, 0.937, 0.804, 0.891, 0.868),
    "`coordinators-fixed`": (83.43, 0.860, 0.740, 0.858, 0.815),
    "`coordinators-random`": (86.72, 0.920, 0.750, 0.887, 0.861),
    "`mc-dropout`": (86.32, 0.913, 0.714, 0.880, 0.849),
    "`swag`": (87.14, 0.924, 0.807, 0.892, 0.856),
}


def read(path):
    """rows.py states the precision in each row, and `feduq compare` in the config."""
    results = json.loads(path.read_text())
    return [run | {"precision": run.get("machine", results["config"])["precision"]} for run in results["runs"]]


def shown(figure):
    return "–" if figure is None else f"{figure:.2f}" if figure > 1 else f"{figure:.3f}".removeprefix("0")


def auroc(scores, name):
    return scores.get(name, {}).get("auroc")


def beside(run, published):
    sets = run["ood"]["svhn_test"], run["errors"]
    ours = [100 * run["accuracy"], *(auroc(scores, name) for scores in sets for name in ("entropy", "variance"))]
    return [shown(a) + ("" if b is None else f" ({shown(b)})") for a, b in zip(ours, published, strict=True)]


def further(run):
    svhn, cifar100 = run["ood"]["svhn_test"], run["ood"]["cifar100_test"]
    aurocs = auroc(svhn, "distance"), auroc(cifar100, "entropy"), auroc(cifar100, "distance")
    gigabytes = (run["bytes_up"] + run["bytes_down"]) / 1e9
    return [*map(shown, aurocs), f"{gigabytes:.1f}", f"{run['train_seconds'] / 60:.0f}", run["precision"]]


def table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


if __name__ == "__main__":
    runs = {f"`{run['method']}`{remark}": run for file, remark in FILES.items() for run in read(RESULTS / file)}
    names = list(PUBLISHED | runs)
    table(
        ["Method", "Accuracy %", "SVHN by entropy", "SVHN by variance", "Errors by entropy", "Errors by variance"],
        [[name, *beside(runs[name], PUBLISHED.get(name, [None] * 5))] for name in names],
    )
    table(
        ["Method", "SVHN by distance", "CIFAR-100 by entropy", "CIFAR-100 by distance", "GB", "Minutes", "Precision"],
        [[name, *further(runs[name])] for name in names],
    )
