"""Three sites behind the fixture `nearby`, which gives their files."""

import numpy as np
from samples import blobs, patients

from feduq.deploy.folders import FederationFolder, SiteFolder


def tables(nearby, change=lambda frame: frame, sizes=(120, 90, 100), **policy):
    paths = [nearby.home / f"{name}.csv" for name in "abc"]
    for seed, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        change(patients(size, seed)).to_csv(path, index=False)
        nearby.add(path.stem, path, path, **{"min_rows": 1} | policy)
    return paths


def arrays(nearby, make=blobs, **policy):
    (nearby.home / "classes.toml").write_text("classes = [0, 1, 2]")
    paths = [nearby.home / f"{name}.npz" for name in "abc"]
    for seed, path in enumerate(paths):
        x, y = make(70 + seed, seed=seed)
        np.savez(path, x=x, y=y)
        nearby.add(path.stem, path, path, **{"min_rows": 1} | policy)
    return paths


def enrolled(nearby):
    """Enrol the sites in the coordinator's folder, so that a job is masked by default, and return that folder."""
    for name in nearby.members:
        FederationFolder(nearby.home / "fed").enroll(SiteFolder(nearby.home / name).key.public_key(), name)
    return nearby.home / "fed"
