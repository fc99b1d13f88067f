"""An operator's access to a running fleet. It goes through Redis, and loads no model."""

from shared_core.api.errors import BundleError
from shared_core.api.settings import ENV_PREFIX, Settings
from shared_core.bundle.folder import BundlePath, Folder
from shared_core.bundle.manifest_reader import read_manifest
from shared_core.runtime.lists.editor import ListEditor
from shared_core.runtime.lists.live_lists import LiveLists
from shared_core.runtime.rollouts.commands import reached
from shared_core.runtime.rollouts.fleet import Fleet
from shared_core.stages.parse.layout import build_fields
from shared_core.stages.rules.policy import Policy
from shared_core.system.redis_connection import RedisConnection


class Operator:
    """Reaches the replicas that serve a bundle of this one's name. Call `close` afterwards.

    Raises:
        BundleError: The bundle is invalid, or `redis_url` is not set.
        Unavailable: Redis cannot be reached.
    """

    def __init__(self, bundle: BundlePath, settings: Settings) -> None:
        self._folder, self._settings = Folder(bundle), settings
        self._manifest = read_manifest(self._folder)
        if not settings.redis_url:
            raise BundleError(
                f"this works through the replicas' Redis; set {ENV_PREFIX}REDIS_URL to it"
            )
        self._redis = RedisConnection(settings)
        self.name = self._manifest.name
        self.fleet = Fleet.in_redis(self._redis, self.name)
        self.state = reached(self.fleet.read())

    def list_editor(self, name: str) -> ListEditor:
        folder, manifest, settings = self._folder, self._manifest, self._settings
        fields = build_fields(manifest.features, folder, settings, manifest.model.path is None)
        lists = LiveLists(self.name, self._redis, trace=None)
        return ListEditor(lists, Policy(folder, manifest, fields, settings), name)

    def close(self) -> None:
        self._redis.close()
