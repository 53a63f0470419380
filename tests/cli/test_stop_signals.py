import signal

from feduq.deploy.site import request_handler


def test_a_worker_starts_and_stops_on_a_system_without_sighup(cli, monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP", raising=False)
    monkeypatch.setattr(request_handler, "work", lambda *_: signal.raise_signal(signal.SIGTERM))
    cli("deploy init fed --host localhost --port 8443")
    cli("deploy key site --invitation fed/invitation.toml")
    status, printed, said = cli("deploy worker site --train rows.csv")
    assert (status, printed, said.partition(" ")[2]) == (0, "", "Stopped.\n")
