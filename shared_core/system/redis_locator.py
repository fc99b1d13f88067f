"""Finds the Redis to write to: one server, the primary that Sentinel names, or a cluster."""

from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

from shared_core.api.errors import BundleError
from shared_core.api.extras import require

_URL_FORMS = "redis://HOST:PORT/0, or redis+sentinel://HOST:PORT,HOST:PORT/NAME/0"


class RedisServer(NamedTuple):
    """Two clients of one primary, or of one cluster. They close when they are freed."""

    address: str
    client: Any
    quick_client: Any
    """It has a shorter timeout, for calls that are not worth waiting for."""
    is_cluster: bool

    def get_many(self, keys: list[bytes]) -> Any:
        """Return the values of some keys, through `quick_client`."""
        quick = self.quick_client
        return quick.mget_nonatomic(keys) if self.is_cluster else quick.mget(keys)

    def memory_shares(self) -> list[float]:
        """Return the share of `maxmemory` that is used, on each primary that has that limit."""
        nodes = [self.client]
        if self.is_cluster:
            nodes = list(map(self.client.get_redis_connection, self.client.get_primaries()))
        infos = [_info(node, "memory") for node in nodes]
        return [info["used_memory"] / info["maxmemory"] for info in infos if info.get("maxmemory")]

    def probe(self) -> None:
        """Raise unless Redis accepts a write. A full or read-only server still answers a ping."""
        if self.is_cluster:
            self.client.ping(target_nodes=self.client.PRIMARIES)
        self.client.set("laya:probe", 1, px=1000)


class RedisLocator:
    """Reads a `redis_url`, and connects to the server that takes its writes at that moment.

    Raises:
        BundleError: The URL is malformed.
    """

    def __init__(self, url: str, timeout_seconds: float, quick_timeout_seconds: float) -> None:
        require("redis", "redis")
        import redis

        self._redis: Any = redis
        self.errors = redis.RedisError, redis.exceptions.RedisClusterException, OSError
        self._timeouts = timeout_seconds, quick_timeout_seconds
        scheme, _, rest = url.partition("://")
        rest, _, query = rest.partition("?")
        authority, slash, path = rest.partition("/")
        credentials, at, addresses = authority.rpartition("@")
        self._scheme, self._addresses = scheme.removesuffix("+sentinel"), addresses.split(",")
        self._credentials, self._options = credentials + at, dict(parse_qsl(query))
        self._options.pop("decode_responses", None)
        self._sentinels: list[Any] = []
        try:
            if scheme != self._scheme:
                self._primary_name, _, path = path.partition("/")
                if not self._primary_name or self._primary_name.isdecimal():
                    raise ValueError
                self._sentinels = self._sentinel_clients()
            self._path = slash + path
            for address in self._addresses:  # check the options, without connecting
                self._client(address, timeout_seconds).connection_pool.make_connection()
        except (ValueError, TypeError):  # not quoted, because it could contain the password
            raise BundleError(f"setting redis_url: write it as {_URL_FORMS}") from None

    @property
    def has_sentinels(self) -> bool:
        return bool(self._sentinels)

    def connect(self) -> RedisServer:
        """Return a server that has just accepted a write, or raise one of `errors`.

        Host names are resolved again, so a name that now has another address is followed.
        """
        addresses = [self.ask_sentinels()] if self._sentinels else self._addresses
        for address in addresses[:-1]:
            try:
                return self._connect(address)
            except self.errors:
                continue
        return self._connect(addresses[-1])

    def ask_sentinels(self) -> str:
        """Return the primary's address from the first Sentinel that knows it, or raise."""
        name, problem = unquote(self._primary_name), "none of them knows that name"
        for _ in range(len(self._sentinels)):
            try:
                asked = self._sentinels[0]
                if reply := asked.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name):
                    return _address(*reply)
            except self.errors as error:
                problem = str(error)
            self._sentinels.append(self._sentinels.pop(0))
        raise self._redis.ConnectionError(f"no Sentinel names a primary for {name!r}: {problem}")

    def _connect(self, address: str) -> RedisServer:
        info = _info(self._client(address, self._timeouts[0]))
        if info.get("redis_mode") == "sentinel":
            raise self._redis.ConnectionError(f"{address} is a Sentinel; write {_URL_FORMS}")
        is_cluster = bool(info.get("cluster_enabled"))
        if not is_cluster and info.get("master_link_status") == "up":  # it has become a replica
            address = _address(info["master_host"], info["master_port"])
        client, quick_client = (self._client(address, t, is_cluster) for t in self._timeouts)
        server = RedisServer(address, client, quick_client, is_cluster)
        server.probe()
        return server

    def _client(self, address: str, timeout: float, is_cluster: bool = False) -> Any:
        url = f"{self._scheme}://{self._credentials}{address}{self._path}"
        client_class = self._redis.RedisCluster if is_cluster else self._redis.Redis
        return client_class.from_url(f"{url}?{urlencode(self._options)}", **_options(timeout))

    def _sentinel_clients(self) -> list[Any]:
        login = {
            key: self._options.pop(f"sentinel_{key}", None) for key in ("username", "password")
        }
        options = _options(self._timeouts[0]) | login | {"decode_responses": True}
        query = urlencode({key: value for key, value in self._options.items() if key != "db"})
        return [
            self._redis.Redis.from_url(f"{self._scheme}://{address}?{query}", **options)
            for address in self._addresses
        ]


def _options(timeout: float) -> dict[str, Any]:
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    return {**timeouts, "retry": Retry(NoBackoff(), 0), "protocol": 2}


def _info(client: Any, *sections: str) -> dict[str, Any]:
    """Return the reply to INFO, or nothing if this user is denied that command."""
    [info] = client.pipeline(transaction=False).info(*sections).execute(raise_on_error=False)
    return info if isinstance(info, dict) else {}


def _address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
