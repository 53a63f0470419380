import signal
import time
from contextlib import suppress

import pytest

from feduq.cli import stop_signals
from feduq.deploy.site import request_handler


def test_a_worker_starts_and_stops_on_a_system_without_sighup(cli, monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP", raising=False)
    monkeypatch.setattr(request_handler, "work", lambda *_: signal.raise_signal(signal.SIGTERM))
    cli("deploy init fed --host localhost --port 8443")
    cli("deploy key site --invitation fed/invitation.toml")
    status, printed, said = cli("deploy worker site --train rows.csv")
    assert (status, printed, said.partition(" ")[2]) == (0, "", "Stopped.\n")


def test_a_stop_that_a_library_swallows_is_raised_again_but_spares_the_tidying(monkeypatch):
    monkeypatch.setattr(stop_signals, "_REPEAT_SECONDS", 0.01)
    tidied = []

    def work():
        with suppress(SystemExit):
            signal.raise_signal(signal.SIGTERM)
        try:
            for _ in range(500):
                time.sleep(0.01)
        finally:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.05)
            tidied.append(True)

    with pytest.raises(SystemExit), stop_signals.raising(SystemExit):
        work()
    assert tidied
