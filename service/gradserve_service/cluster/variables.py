"""The environment variables that Ray needs. Each of its processes reads them on importing Ray."""

_COMMON = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}
BY_INGRESS = {
    "proxy": _COMMON | {"RAY_SERVE_ENABLE_HA_PROXY": "0"},
    "direct": {
        **_COMMON,
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        # HAProxy falls back to round robin for requests without the header.
        "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": "hdr(x-session-id)",
        "RAY_SERVE_HAPROXY_TUNE_BUFSIZE": "262144",
        "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": "75",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
    },
}
# The direct ingress listens on these ports as well as on --port. The values are Ray's defaults.
HAPROXY_PORTS = {"RAY_SERVE_HAPROXY_METRICS_PORT": 9101, "RAY_SERVE_HAPROXY_STATS_PORT": 8404}
# Despite its name, this keeps a single-machine Ray on loopback on every system.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
