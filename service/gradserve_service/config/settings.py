"""The settings that an operator can change. Each field with a help text becomes a flag."""

from dataclasses import dataclass, field
from typing import Any

GIB = 2**30


class StartError(Exception):
    """The service cannot start as it was asked to."""


def _setting(default: object, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Settings:
    """These settings apply to a single server and to each replica of a cluster."""

    device: str = _setting("auto", "auto, cpu, cuda or cuda:N. Only auto falls back to the CPU.")
    warm: str = _setting("float32,float64", "The dtypes to compile for at the start, or none.")
    max_request_bytes: int = _setting(2 * GIB, "The largest request body.")
    max_reply_bytes: int = _setting(2 * GIB, "The most tensor bytes in a reply.")
    max_json_bytes: int = _setting(16 * 2**20, "The most JSON, or number lists.")
    # Sizes that are left at 0 are set from the machine when the device is opened.
    max_host_bytes: int = _setting(0, "For bodies and replies. [default: a quarter of memory]")
    max_device_bytes: int = _setting(0, "For computing. [default: 80% of the GPU's free memory]")
    max_in_flight: int = _setting(256, "The most requests that are served or wait at once.")
    max_steps: int = _setting(131072, "The most steps in a graph.")
    max_store_bytes: int = _setting(0, "For resident tensors. [default: half of the device's]")
    max_key_bytes: int = _setting(0, "One key's share, if unnamed. [default: an equal share]")
    max_key_refs: int = _setting(65536, "The most unnamed tensors of one key.")
    data_dir: str = _setting("", "Named tensors are kept here. [default: ~/.local/share/gradserve]")
    max_key_disk_bytes: int = _setting(
        0, "One key's share of it. [default: keys share half a disk]"
    )
    max_key_names: int = _setting(65536, "The most named tensors of one key.")
    max_key_programs: int = _setting(256, "The most prepared programs of one key.")
    max_program_bytes: int = _setting(GIB // 2, "For prepared programs; keys share it equally.")
    cache_dir: str = _setting("", "Compiled programs are kept here. [default: ~/.cache/gradserve]")
    max_cache_bytes: int = _setting(GIB, "For that folder; keys share it equally.")
    ttl_seconds: float = _setting(3600.0, "A tensor or a program is freed after this long unused.")
    queue_seconds: float = _setting(10.0, "The longest wait for memory.")
    deadline_seconds: float = _setting(300.0, "A job is stopped once it has run this long.")
    stall_seconds: float = _setting(30.0, "How long a transfer may barely move.")
    trim_seconds: float = _setting(60.0, "How often to give unneeded cached memory back.")
    drain_seconds: float = _setting(20.0, "Exit at most this long after SIGTERM.")
    log_level: str = _setting("info", "debug, info, warning or error.")
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    # This pairs some of those keys with the owners that the operator has given them.
    key_owners: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    @property
    def key_count(self) -> int:
        """Without keys, all callers are one."""
        return max(1, len(set(self.api_keys)))

    @property
    def limits(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name.startswith("max_")}


@dataclass(frozen=True)
class Listening:
    """These settings say where and how the service listens for requests."""

    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: int = _setting(8000, "The port to listen on; 0 takes a free one.")
    uds: str = _setting("", "Listen on this Unix socket instead.")
    allow_no_keys: bool = _setting(False, "Listen beyond loopback without GRADSERVE_API_KEYS.")
    tls_cert: str = _setting("", "Speak HTTPS, with this PEM certificate chain.")
    tls_key: str = _setting("", "Its private key, if that is in another file.")
    tls_client_ca: str = _setting("", "Admit only clients certified by these PEM authorities.")
    # This is longer than clients and proxies keep an idle connection, so that they close it first.
    keep_alive_seconds: float = _setting(75.0, "Close a connection that is idle this long.")


@dataclass(frozen=True)
class Scaling:
    """These settings apply only to a cluster."""

    min_replicas: int = _setting(0, "Never fewer. [default: one for each GPU, or else each node]")
    max_replicas: int = _setting(0, "Never more. [default: the same]")
    ingress: str = _setting("direct", "How Ray takes requests in: direct is faster, proxy has TLS.")
