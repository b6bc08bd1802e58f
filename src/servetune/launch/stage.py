"""Gets a host ready for a configuration: its source patched and built, and its JIT caches homed."""

from servetune.engines import JitHome, home_jit_caches
from servetune.hosts import Host
from servetune.launch.rig import Rig
from servetune.patches import Tree, build
from servetune.session import Session
from servetune.variants import Config


class Stage:
    def __init__(self, session: Session, rig: Rig) -> None:
        self.session, self.rig = session, rig
        self._homes: dict[tuple[str, tuple[str, ...]], JitHome] = {}

    def build(self, tree: Tree, host: Host) -> None:
        """Raises PatchError. A build of the same source on the same host is reused."""
        server, secrets = self.session.spec.server, self.session.secrets
        log = self.session.folder / "builds" / f"{tree.digest}.log"
        argv = [secrets.unseal(word) for word in server.build]
        env = {name: secrets.unseal(value) for name, value in server.env.items()}
        try:
            build(tree, host, argv, self.session.seconds_for(server.build_timeout_s), log, env)
        finally:
            secrets.scrub_file(log)

    def jit_home(self, config: Config, host: Host) -> JitHome:
        if (key := (host.name, config.patches)) not in self._homes:
            folder, state = self.session.jit_folder, ",".join(config.patches)
            self._homes[key] = home_jit_caches(host, self.rig.engine, folder, config.env, state, self.rig.python)
            for warning in self._homes[key].warnings:
                self.session.warn(warning)
        return self._homes[key]
