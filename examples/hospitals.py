"""The first half of docs/tutorial.md: three spreadsheets, saved in three ways, from the command line."""

import subprocess
import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer

cancer = load_breast_cancer(as_frame=True)
table = cancer.data.iloc[:, :10].assign(diagnosis=cancer.target_names[cancer.target]).sample(frac=1, random_state=0)
table.insert(0, "patient id", [f"P{number:04}" for number in range(len(table))])

table[:250].to_csv("north.csv", index=False)
table[250:420].rename(columns=str.upper).to_csv("south.csv", index=False, sep=";", decimal=",", encoding="utf-16")
table[420:560].iloc[:, ::-1].to_excel("west.xlsx", index=False, startrow=2)

new = table[560:].drop(columns="diagnosis")
new.iloc[2, new.columns.get_loc("mean radius")] *= 10  # a slipped decimal point
new.to_csv("new.csv", index=False)


def feduq(*arguments):
    print(
        subprocess.run(
            [sys.executable, "-m", "feduq", *arguments], check=True, stdout=subprocess.PIPE, text=True
        ).stdout
    )


sites = ["--train", "north.csv", "--train", "south.csv", "--train", "west.xlsx", "--target", "diagnosis"]
feduq("compare", *sites, "--methods", "global,swag,pooled", "--repeats", "5", "--out", "results", "--overwrite")
feduq("fit", *sites, "--method", "swag", "--out", "model", "--overwrite")
feduq("predict", "model", "new.csv", "--keep", "patient id", "--out", "answers.csv", "--overwrite")
print(Path("answers.csv").read_text(encoding="utf-8"))
