"""The configuration of nginx, which stands between the sites and the SuperLink.

nginx adds the SuperLink's password, which also opens its control API, so only the calls that sites need may pass.
"""

from feduq.deploy.folders import HEADER, Access, FederationFolder

# Not among them: registering a key, and fetching an app bundle.
_CALLS = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "pull-messages", "push-messages"),
    *("pull-object", "push-object", "confirm-message-received"),
)

# Paths count from the federation's folder. The test is on the request as it was sent, so nothing that nginx or the
# link would decode or resolve gets through. Nothing is buffered on disk, where a root nginx's worker cannot write.
_TEMPLATE = """\
# Written anew by feduq deploy coordinator each time it starts.
daemon off;
error_log stderr;
pid run/nginx.pid;
worker_processes 1;
worker_rlimit_nofile 8192;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path run/body;
    proxy_temp_path run/body;
    fastcgi_temp_path run/body;
    uwsgi_temp_path run/body;
    scgi_temp_path run/body;
    upstream link {{ server 127.0.0.1:{link.port}; keepalive 64; keepalive_timeout 2s; }}
    server {{
        listen {listen} ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.3;
        client_max_body_size 5m;
        error_page 400 405 497 =403 /refused;
        if ($request !~ "^POST /v1/fleet/({calls}) HTTP/1\\.[01]$") {{ return 403; }}
        location /v1/fleet/ {{
            proxy_pass https://link;
            proxy_ssl_protocols TLSv1.3;
            proxy_ssl_verify on;
            proxy_ssl_trusted_certificate ca.pem;
            proxy_ssl_name "feduq link";
            proxy_http_version 1.1;
            proxy_set_header {header} {link.password};
            proxy_set_header Connection "";
            proxy_request_buffering off;
            proxy_buffering off;
            proxy_buffer_size 128k;
            proxy_buffers 4 128k;
            client_body_buffer_size 128k;
        }}
        location / {{ return 403; }}
    }}
}}
"""


def nginx_config(folder: FederationFolder, link: Access) -> str:
    """Return the text of nginx.conf. It holds the SuperLink's password."""
    host = f"[{folder.listen}]" if ":" in folder.listen else folder.listen
    return _TEMPLATE.format(link=link, header=HEADER, listen=f"{host}:{folder.port}", calls="|".join(_CALLS))
