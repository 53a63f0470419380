"""docs/logs.md: the remaining life of a fleet's pumps, from two plants' logs to an ONNX file."""

import numpy as np
import onnxruntime
import pandas as pd

import feduq

rng = np.random.default_rng(0)


def pump(name):
    """One pump's daily readings until it fails. Its load changes every day, and moves the sensors more than wear."""
    day = np.arange(life := rng.integers(90, 150))
    wear, load = np.exp((day - life) / 30), rng.uniform(0, 10, life)
    sensors = {"heat": 60 + 4 * load + 5 * wear, "flow": 20 + 3 * load - 3 * wear, "shake": 1 + load / 2 + wear}
    log = pd.DataFrame(sensors) + rng.normal(0, 0.2, (life, 3))
    return log.assign(pump=name, day=day, days_left=np.minimum(life - day, 60))


for plant in ("north", "south"):
    pd.concat(pump(f"{plant}-{number}") for number in range(12)).to_csv(f"{plant}.csv", index=False)

# Fewer rounds than the default keep this example quick.
settings = {"target": "days_left", "window": 20, "group": "pump", "rounds": 20, "local_steps": 8}
model = feduq.fit("auto", ["north.csv", "south.csv"], **settings)

new = pump("new")
broken = new.assign(heat=new["heat"].where(new["day"] < 60))  # its thermometer dies
answers, doubts = model.predict(new), model.predict(broken)
for row in (5, -40, -5):
    print(f"{new['days_left'].iloc[row]} days left: {answers.lower[row]:.0f} to {answers.upper[row]:.0f},", end=" ")
    print(answers.status[row], answers.reasons[row])
print("With a dead sensor:", doubts.status[-5], doubts.reasons[-5])

model.export("pumps.onnx")
session = onnxruntime.InferenceSession("pumps.onnx")
latest = {own.name: new[own.name].to_numpy(float)[None, -20:] for own in session.get_inputs()}
exported, status = session.run(["prediction", "status"], latest)
print(f"On the last day, the file answers {exported[0]:.1f}, {status[0]}.")
