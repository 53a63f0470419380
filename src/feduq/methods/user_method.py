"""`feduq.Method`: a method of the user's own, made of the same parts as the built-in ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from torch import Tensor

from feduq.config.keywords import MethodKeywords
from feduq.config.settings import METHOD_SETTINGS, OWN, Settings, as_config, parse_settings
from feduq.errors import FeduqError, check_known
from feduq.methods.ensembles import coordinators_obstacle, local_obstacle, moving_obstacle
from feduq.methods.laplace import laplace_obstacle
from feduq.methods.method_spec import MethodSpec
from feduq.methods.posterior_draws import dropout_obstacle
from feduq.methods.registry import METHODS
from feduq.methods.user_posterior import TrainedMembers, user_posterior
from feduq.methods.user_schedule import UserSchedule, checked_schedule

_LONGEST_NAME = 40


class Method:
    """A method of your own. It stands in `method=` or `methods=[...]` like a built-in's name.

    It is the built-in method `base`, with the parts and the settings that you give in place of that one's. It gets
    repeats, calibration, statuses, traffic and checkpoints like any other. Across real sites, only `compare` takes
    one, and only with `base` and settings.

    Args:
        name: Its name in the results.
        base: The name of the built-in method that gives whatever you leave out.
        schedule: Who trains what. It gets the `Participants`, and yields a list for each round. An item
            `(worker, member)` has that worker train that member. With `(worker, member, into)`, the result is averaged
            into another member. Members go from 0 to `members` - 1, and those that nobody trains are left out.
            The setting `participation` takes its share of each round's workers.
        loss: A function from the outputs `[N, K]` and the targets `[N]` to each row's loss, `[N]`. In regression
            the outputs are the mean and the log-variance of the standardised target.
        link: A function from the outputs `[N, K]` to probabilities `[N, K]`, in place of the softmax. In regression
            it gives the mean and the standard deviation of the standardised target. It works on tensors.
        posterior: A function from the `TrainedMembers` to the trainable weights that predict, `[S, P]`. BatchNorm's
            statistics are measured anew for each. torch's generator is seeded while it runs.
        settings: Settings of the model's size, training, averaging and uncertainty that differ from the job's.
    """

    def __init__(
        self,
        name: str,
        base: str = "global",
        *,
        schedule: UserSchedule | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        link: Callable[[Tensor], Tensor] | None = None,
        posterior: Callable[[TrainedMembers], Tensor] | None = None,
        **settings: Unpack[MethodKeywords],
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > _LONGEST_NAME:
            raise FeduqError(f"A method's name is a line of up to {_LONGEST_NAME} characters.")
        if name in (*METHODS, "auto"):
            raise FeduqError(
                f'The method "{name}" is built in. To change it, write Method("my-{name}", "{name}", ...).'
            )
        check_known("built-in method", str(base), METHODS)
        parts = {"schedule": schedule, "loss": loss, "link": link, "posterior": posterior}
        if wrong := [part for part, function in parts.items() if not (function is None or callable(function))]:
            raise FeduqError(f'The {wrong[0]} of "{name}" must be a function.')
        changes: dict[str, Any] = {key: value for key, value in settings.items() if value is not None}
        for key in changes.keys() - vars(Settings()).keys():
            check_known("setting of a method", key, METHOD_SETTINGS)
        plain = as_config(
            parse_settings(
                {
                    key: value
                    for key, value in changes.items()
                    if not (callable(value) and key in ("optimizer", "aggregator"))
                }
            )
        )
        if fixed := [key for key in changes if key not in METHOD_SETTINGS]:
            raise FeduqError(f"{fixed[0]} is the same for all methods of a job. Pass it to fit or compare.")
        definition = {"base": base} | {
            key: OWN if callable(value) else plain.get(key, [])
            for key, value in (changes | parts).items()
            if value is not None
        }
        spec = replace(METHODS[base], name=name, link=link, definition=definition)
        if spec.cross and (schedule or posterior):
            raise FeduqError(f"{base} is calibrated by which member saw which row, so its schedule and posterior stay.")
        if "members" in changes and not (schedule or spec.schedule or spec.train):
            raise FeduqError(f"{base} trains one member. For more, take an ensemble as the base, or give a schedule.")
        if schedule:
            one_member = base if not posterior and spec.posterior is not MethodSpec.posterior else None
            kept = (obstacle for obstacle in spec.obstacles if obstacle not in (coordinators_obstacle, local_obstacle))
            spec = replace(
                spec, schedule=partial(checked_schedule, schedule, one_member), obstacles=(moving_obstacle, *kept)
            )
        if posterior:
            kept = (obstacle for obstacle in spec.obstacles if obstacle not in (dropout_obstacle, laplace_obstacle))
            spec = replace(spec, posterior=partial(user_posterior, name, posterior), obstacles=tuple(kept))
        self._spec, self._keywords = spec, changes | ({"loss": loss} if loss else {})
        self._arguments = {"name": name, "base": base, **parts, **changes}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the arguments, since the parts of a built-in method do not pickle."""
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Method.__init__(self, **arguments)

    @property
    def name(self) -> str:
        """Its name in the results."""
        return self._spec.name

    def __repr__(self) -> str:
        return f"<Method {self.name}: {self._spec.definition}>"


def parts_of(method: Method) -> tuple[MethodSpec, dict[str, Any]]:
    """Return the method's parts, and the keywords of the job that it replaces, for feduq's own code."""
    return method._spec, method._keywords
