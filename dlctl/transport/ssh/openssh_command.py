"""Builds the command line with which the system's ssh logs in to a host."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass

from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.ssh.config import is_home_overridden
from dlctl.transport.ssh.destination import Destination
from dlctl.transport.ssh.known_hosts import has_revoked_keys

# With these, the session is a plain byte stream and ssh's errors can be read.
_PLAIN_SESSION = (
    *("ClearAllForwardings=yes", "RemoteCommand=none", "ForwardX11=no"),
    *("PermitLocalCommand=no", "LogLevel=INFO"),
)
# OpenSSH before 8.7 refuses these keywords, so each is passed only if `ssh -G` lists it.
_NEWER_OPTIONS = {"SessionType": "default", "StdinNull": "no", "ForkAfterAuthentication": "no"}


@dataclass(frozen=True)
class SshCommand:
    """The ssh command for one host, with a nested one for each jump host that needs options."""

    destination: Destination
    settings: HostSettings
    accept_new_keys: bool

    def arguments(self, command: str, *, interactive: bool) -> list[str]:
        """Return the command line that runs `command`. If `interactive`, ssh may prompt."""
        host = self.destination
        options = [
            *_PLAIN_SESSION,
            *(f"{k}={v}" for k, v in _NEWER_OPTIONS.items() if host.option(k)),
        ]
        # With prompts, the timeout would run while the user answers a jump host.
        if not interactive:
            options += ["BatchMode=yes", f"ConnectTimeout={host.connect_seconds}"]
        key = ["-i", str(host.identity_files[0])] if self.settings.identity_file else []
        flags = [*key, *(f"-o{option}" for option in options)]
        return [*self._ssh(host, flags), command]

    def _ssh(self, host: Destination, flags: list[str]) -> list[str]:
        options = [*self._key_options(host), *self._proxy_options(host)]
        return ["ssh", "-T", *host.arguments, *flags, *(f"-o{o}" for o in options), "--", host.name]

    def _key_options(self, host: Destination) -> list[str]:
        options = []
        # StrictHostKeyChecking=no would let a changed or @revoked key through.
        if self.accept_new_keys or host.new_key_policy == "accept":
            options.append("StrictHostKeyChecking=accept-new")
        # With either of these, ssh may accept a key without reading known_hosts.
        shortcuts = ("NoHostAuthenticationForLocalhost", "VerifyHostKeyDNS")
        enabled = [keyword for keyword in shortcuts if host.option(keyword) in ("yes", "true")]
        if enabled and has_revoked_keys(host):
            options += [f"{keyword}=no" for keyword in enabled]
        # After a fallback from paramiko, ssh must read the files that paramiko would have read.
        if self.settings.transport != "openssh" and is_home_overridden():
            files = " ".join(map(_quoted, host.known_hosts_files))
            options += [f"UserKnownHostsFile={files}"] if files else []
            keys = filter(os.path.isfile, host.identity_files)
            options += [f"IdentityFile={_quoted(key)}" for key in keys]
        return options

    def _proxy_options(self, host: Destination) -> list[str]:
        """Replace ProxyJump where needed, as ssh passes no -o option on to a jump host."""
        if not host.jump or not any(
            self._key_options(hop)
            or hop.option("RevokedHostKeys")
            or hop.option("LogLevel") != "INFO"
            for hop in host.hops
        ):
            return []
        jump = self._ssh(host.jump, ["-oLogLevel=INFO", "-W", f"[{host.hostname}]:{host.port}"])
        options = [f"ProxyCommand={shlex.join(jump).replace('%', '%%')}"]
        if path := host.option("ControlPath"):  # its %C may depend on ProxyJump
            options.append(f"ControlPath={_quoted(path)}")
        return options


def _quoted(path: object) -> str:
    """Quote a path as an option's value, so that ssh neither splits it nor expands its tokens."""
    return '"{}"'.format(str(path).replace("%", "%%").replace('"', '\\"'))
