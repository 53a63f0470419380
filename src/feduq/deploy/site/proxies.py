"""The proxy, if any, through which the environment tells a site to reach its coordinator."""

from urllib.request import getproxies, proxy_bypass

import httpx

from feduq.deploy import keys
from feduq.deploy.folders import Invitation
from feduq.errors import FeduqError


def proxy_for(coordinator: Invitation) -> str | None:
    """Return the URL of the proxy, or None. A proxy would take a loopback address for its own, so that gets none."""
    proxies, number = getproxies(), keys.as_number(coordinator.host)
    local = number.is_loopback if number else coordinator.host.lower() == "localhost"
    proxy = proxies.get("https") or proxies.get("all")
    if not proxy or local or proxy_bypass(coordinator.address) or proxy_bypass(coordinator.host):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    try:
        httpx.Proxy(proxy)
    except (ValueError, httpx.InvalidURL):  # their text would show the proxy's password
        raise FeduqError(
            "HTTPS_PROXY or ALL_PROXY names no http, https or socks5 proxy. Correct it, or add "
            f"{coordinator.host} to NO_PROXY."
        ) from None
    return proxy
