"""What Ray must find in the environment. Each of its processes reads that as it is imported."""

_COMMON = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}
BY_INGRESS = {
    "proxy": _COMMON | {"RAY_SERVE_ENABLE_HA_PROXY": "0"},
    "direct": {
        **_COMMON,
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        # HAProxy takes turns for requests without the header.
        "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": "hdr(x-session-id)",
        "RAY_SERVE_HAPROXY_TUNE_BUFSIZE": "262144",
        "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": "75",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
    },
}
# What the direct ingress listens on beside --port, with Ray's defaults.
HAPROXY_PORTS = {"RAY_SERVE_HAPROXY_METRICS_PORT": 9101, "RAY_SERVE_HAPROXY_STATS_PORT": 8404}
# Despite its name, this keeps a Ray of one machine on loopback on every system.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
