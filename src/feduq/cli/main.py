"""The entry point of the command line.

It exits with 0 on success, with 2 and one message on a user's mistake, and with 3 if `monitor` finds drift or
`deploy status` a site that is down.
"""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from io import TextIOWrapper

from cyclopts import App, CycloptsError, UnusedCliTokensError

from feduq.cli import commands, deploy_commands
from feduq.cli.monitor_command import monitor
from feduq.cli.printing import say, talking
from feduq.cli.stop_signals import raising
from feduq.errors import FeduqError

app = App(
    name="feduq",
    help="Uncertainty estimation in federated deep learning. Begin with: feduq demo",
    version=lambda: version("feduq"),
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
for place, name in enumerate(
    ("demo", "describe", "compare", "validate", "fit", "calibrate", "predict", "evaluate", "export")
):
    app.command(getattr(commands, name), sort_key=place)
app.command(monitor, sort_key=place + 1)
app.command(deploy_commands.app)


def run(arguments: Sequence[str]) -> int:
    """Run the command that the arguments name, and return its exit status."""
    status = None
    try:
        with talking():
            status = app(list(arguments), exit_on_error=False, print_error=False)
            sys.stdout.flush()
    except UnusedCliTokensError as error:
        stray = " ".join(error.unused_tokens or ())
        say(f"Error: {stray} belongs to no option. Repeat an option for each file, and join other lists with commas.")
        return 2
    except (FeduqError, CycloptsError) as error:
        say(f"Error: {error}")
        return 2
    except KeyboardInterrupt:
        say("Stopped.")
        return 130
    except BrokenPipeError:  # as in `feduq predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status if isinstance(status, int) else 0


def main() -> None:
    """Run the command that the process was started with, and exit with its status."""
    if isinstance(sys.stdout, TextIOWrapper):
        # A terminal may lack a label's letters. Anything else gets UTF-8, since it may be the answers of `predict`.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    with raising(lambda number: SystemExit(128 + number)):
        sys.exit(run(sys.argv[1:]))
