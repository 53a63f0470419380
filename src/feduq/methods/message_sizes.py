"""Finding out before training whether a method's weights fit in the messages to and from real sites."""

from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import LARGEST_MESSAGE, LARGEST_POSTERIOR

_SPARE = 2**20  # bytes of a message that are left for all but its weights


def round_obstacle(coordinator: Coordinator, members: int = 1, moments: bool = False) -> str | None:
    """Return why a round in which a site trains that many members cannot travel, or None.

    With `moments`, the site also uploads a variance.
    """
    state = coordinator.network.sample_state
    variances = coordinator.network.layout.trainable if moments else 0
    size = members * (state.nbytes + 4 * variances)
    if coordinator.settings.secure:  # a weight is one word, and a variance two
        size = members * 8 * (len(state.floats) + len(state.integers) + 2 * variances)
    if coordinator.simulated or size + _SPARE <= LARGEST_MESSAGE:
        return None
    advice = "fewer members, or a smaller model" if members > 1 else "a smaller model"
    advice += ", or pass --no-secure, which halves it" * bool(coordinator.settings.secure)
    return f"a site would upload {_gib(size)} in a round, and a message may have {_gib(LARGEST_MESSAGE)}; use {advice}"


def posterior_obstacle(coordinator: Coordinator, networks: int, fewer: str) -> str | None:
    """Return why a posterior of that many networks cannot travel, or None. `fewer` names what to have fewer of."""
    size = networks * coordinator.network.sample_state.nbytes
    if coordinator.simulated or size + _SPARE <= LARGEST_POSTERIOR:
        return None
    return (
        f"its {networks:,} networks have {_gib(size)}, and a site takes {_gib(LARGEST_POSTERIOR)}; "
        f"use fewer {fewer}, or a smaller model"
    )


def draws_obstacle(coordinator: Coordinator) -> str | None:
    """Return why one member with its draws cannot travel, or None."""
    return posterior_obstacle(coordinator, 1 + coordinator.settings.samples, "samples")


def members_obstacle(coordinator: Coordinator) -> str | None:
    """Return why the members of an ensemble cannot travel, or None."""
    return posterior_obstacle(coordinator, coordinator.settings.members, "members")


def _gib(size: int) -> str:
    return f"{size / 2**30:.3g} GiB"
