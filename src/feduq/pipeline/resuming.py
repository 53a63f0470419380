"""What a run must share with a checkpoint to go on from it."""

from hashlib import sha256

from feduq.config.settings import as_config
from feduq.data.digests import digest
from feduq.pipeline.arguments import Arguments
from feduq.pipeline.checkpoints import Checkpoints
from feduq.pipeline.rows import Material
from feduq.predictor.predictor import Predictor


def open_checkpoints(arguments: Arguments, material: Material) -> Checkpoints | None:
    if arguments.checkpoints is None:
        return None
    parts = {"training": material.train, "test": material.tests, "unfamiliar": material.ood}
    digests = {
        f"the {use} set {'' if material.split and use == 'training' else name}".strip(): digest(rows)
        for use, sets in parts.items()
        for name, rows in sets.items()
    }
    if (start := arguments.start) is not None:
        tensors = [start._posterior.members.floats] if isinstance(start, Predictor) else start.values()
        content = (tensor.detach().cpu().double().numpy().tobytes() for tensor in tensors if hasattr(tensor, "numpy"))
        digests["start_from"] = sha256(b"".join(content)).hexdigest()
    # A run may move to another device or folder.
    settings = as_config(arguments.settings) | {"model": arguments.settings.model.rpartition("/")[2], "device": ""}
    own = {name: "own" for name, function in vars(arguments.extensions).items() if function}
    return Checkpoints(arguments.checkpoints, settings | own, digests)
