import os

import pytest

from feduq import FeduqError
from feduq.deploy.folders import FederationFolder, Invitation, SiteFolder
from feduq.deploy.site.connection import Connection, proxy_for


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return lambda values: [monkeypatch.setenv(name, value) for name, value in values.items()]


@pytest.mark.parametrize(
    ("values", "host", "proxy"),
    [
        ({"NO_PROXY": "[::1]"}, "hub.example", None),
        (
            {"NO_PROXY": "[::1],10.0.0.0/8", "HTTPS_PROXY": "gate.example:3128"},
            "hub.example",
            "http://gate.example:3128",
        ),
        ({"ALL_PROXY": "socks5://gate.example:1080"}, "hub.example", "socks5://gate.example:1080"),
        ({"ALL_PROXY": "socks5://gate.example:1080"}, "127.0.0.1", None),
        ({"ALL_PROXY": "socks4://gate.example", "no_proxy": ".example"}, "hub.example", None),
        ({"ALL_PROXY": "http://gate.example", "NO_PROXY": "[2001:db8::1]"}, "2001:db8::1", None),
    ],
)
def test_a_worker_starts_under_any_proxy_variables_and_takes_the_right_proxy(
    environment, tmp_path, values, host, proxy
):
    environment(values)
    FederationFolder.create(tmp_path / "fed", host, 8443, False)
    site = SiteFolder.create(tmp_path / "site", tmp_path / "fed/invitation.toml", False)
    Connection(site, list)  # it makes its clients, and connects only in `serve`
    assert proxy_for(site.invitation) == proxy


def test_a_proxy_of_an_unknown_kind_is_refused_without_its_password(environment):
    environment({"ALL_PROXY": "socks4://user:hunter2@gate.example"})
    with pytest.raises(FeduqError, match="names no http") as error:
        proxy_for(Invitation("hub.example", 8443, ""))
    assert "hunter2" not in str(error.value)
