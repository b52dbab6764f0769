"""Tests logins, host keys and jump hosts against a real SSH server."""

import base64
import contextlib
import getpass
import hmac
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dlctl.backends.connector import Connector
from dlctl.errors import HostError
from dlctl.hosts.bootstrap import open_channel
from dlctl.spec.cluster.config import ClusterConfig, HostSettings
from tests.support import wait_until
from tests.support.sshd import OPENSSH, free_port, make_key
from tests.transport.logins import configure, run_on_host

needs_openssh = pytest.mark.skipif(not OPENSSH, reason="needs OpenSSH")


@pytest.fixture
def agent(tmp_path_factory, monkeypatch):
    if not shutil.which("ssh-agent"):
        pytest.skip("needs OpenSSH's client")
    socket = tmp_path_factory.mktemp("a") / "s"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as process:
        wait_until(socket.exists)
        yield socket
        process.kill()


def test_an_alias_with_and_without_openssh_to_resolve_it(monkeypatch):
    assert run_on_host() == b"hello\n"
    monkeypatch.setenv("PATH", "/nowhere")
    assert run_on_host() == b"hello\n"


@pytest.mark.parametrize("kind", ["rsa", "ecdsa"])
def test_settings_from_the_spec_and_other_kinds_of_key(server, ssh, kind):
    with server.authorized_keys.open("a") as authorized:
        authorized.write(make_key(ssh / "other", kind) + "\n")
    (ssh / "id_ed25519").unlink()
    (ssh / "config").unlink()
    (ssh / "known_hosts").write_text(f"{server.known_as} {server.host_keys[kind]}\n")
    assert (
        run_on_host("127.0.0.1", ssh_port=server.port, identity_file="~/.ssh/other") == b"hello\n"
    )


def test_hashed_and_wildcard_entries_are_found_among_invalid_lines(server, ssh):
    key, salt = server.host_keys["ed25519"], os.urandom(20)
    digest = hmac.digest(salt, server.known_as.encode(), "sha1")
    hashed = f"|1|{base64.b64encode(salt).decode()}|{base64.b64encode(digest).decode()}"
    others = f"# note\n\n@cert-authority * {key}\n* ssh-rsa not*base64\n|1|torn a b\n"
    for name in (hashed, "x,[127.0.0.?]:*", "127.0.0.1"):
        (ssh / "known_hosts").write_text(f"{others}{name} {key} comment\n")
        assert run_on_host() == b"hello\n"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("", "host key is unknown"),
        ("*,!*127.0.0.1* {key}", "host key is unknown"),
        (
            "# old\n{name} {other}",
            r"(?s)has changed(;| from the one in .*known_hosts:2).*ssh-keygen",
        ),
        ("{name} {key}\n@revoked * {key}", "is revoked"),
    ],
)
def test_an_untrusted_host_is_never_logged_in_to(server, ssh, lines, expected, transport):
    configure(ssh, "")
    values = {"key": server.host_keys["ed25519"], "other": make_key(ssh / "x")}
    (ssh / "known_hosts").write_text(lines.format(name=server.known_as, **values))
    logins = server.logins
    with pytest.raises(HostError, match=expected):
        run_on_host(
            transport=transport, connector=Connector(accept_new_keys="unknown" not in expected)
        )
    assert server.logins == logins


@pytest.mark.parametrize("how", ["flag", "accept-new", "no"])
def test_a_new_key_is_added_where_that_is_allowed_and_a_changed_one_never(
    server, ssh, how, transport
):
    checking = "" if how == "flag" else f"StrictHostKeyChecking {how}"
    configure(ssh, f"Host h1\n  HashKnownHosts yes\n  {checking}")
    (ssh / "known_hosts").write_text("# mine" + "\n" * (transport == "openssh"))
    assert (
        run_on_host(transport=transport, connector=Connector(accept_new_keys=how == "flag"))
        == b"hello\n"
    )
    assert (ssh / "known_hosts").read_text().startswith("# mine\n|1|")
    find = ["ssh-keygen", "-F", server.known_as, "-f", ssh / "known_hosts"]
    assert server.host_keys["ed25519"] in subprocess.check_output(find, text=True)
    (ssh / "known_hosts").write_text(f"{server.known_as} {make_key(ssh / 'old')}\n")
    with pytest.raises(HostError, match="has changed"):
        run_on_host(transport=transport, connector=Connector(accept_new_keys=how == "flag"))


@needs_openssh
def test_include_match_and_a_user_in_the_spec(server, ssh, transport):
    (ssh / "more").write_text(
        f"Host short\n  HostName 127.0.0.1 # a remark\n  User nobody-at-all\n"
        f"Match host 127.0.0.1 originalhost short\n  Port {server.port}\nMatch final all\n"
    )
    configure(ssh, f"Include {ssh}/more")
    cluster = ClusterConfig(jobs={"worker": [f"{getpass.getuser()}@short"]})
    user = cluster.host_settings()["short"].user
    assert run_on_host("short", user=user, transport=transport) == b"hello\n"
    with pytest.raises(HostError, match=r"refused the keys for nobody-at-all|Permission denied"):
        run_on_host("short", transport=transport)


def test_a_refused_key_says_what_was_tried(ssh):
    make_key(ssh / "id_ed25519")
    make_key(ssh / "id_ecdsa", "ecdsa", passphrase="open sesame")
    with pytest.raises(HostError) as caught:
        run_on_host()
    assert "h1: refused the keys" in caught.value.message
    assert caught.value.hints[0] == f"tried {ssh}/id_ed25519"
    assert "id_ecdsa has a passphrase" in caught.value.hints[1]


def test_the_agents_keys_come_after_the_configured_one(ssh, agent, monkeypatch):
    subprocess.run(["ssh-add", "-q", ssh / "id_ed25519"], check=True)
    (ssh / "id_ed25519").rename(ssh / "aside")
    assert run_on_host() == b"hello\n"
    with monkeypatch.context() as elsewhere:
        elsewhere.delenv("SSH_AUTH_SOCK")
        configure(ssh, f"IdentityAgent {agent}")
        assert run_on_host() == b"hello\n"
    subprocess.run(["ssh-add", "-qD"], check=True)
    for number in range(8):
        make_key(ssh / f"unrelated{number}")
        subprocess.run(["ssh-add", "-q", ssh / f"unrelated{number}"], check=True)
    assert run_on_host(identity_file=str(ssh / "aside")) == b"hello\n"


@pytest.mark.parametrize("kind", ["ed25519", "rsa", "ecdsa"])
def test_a_user_certificate_in_a_file_and_in_the_agent(server, ssh, agent, kind):
    with server.authorized_keys.open("a") as authorized:
        authorized.write(f"cert-authority {make_key(ssh / 'authority')}\n")
    make_key(key := ssh / "id_ed25519", kind)
    with pytest.raises(HostError, match="refused the keys"):
        run_on_host()
    sign = ["ssh-keygen", "-qs", ssh / "authority", "-I", "test", "-n", getpass.getuser()]
    subprocess.run([*sign, f"{key}.pub"], check=True)
    assert run_on_host() == b"hello\n"
    subprocess.run(["ssh-add", "-q", key], check=True)
    (ssh / "id_ed25519-cert.pub").rename(ssh / "elsewhere")
    for path in ssh.glob("id_*"):
        path.rename(ssh / f"aside-{path.name}")
    assert run_on_host() == b"hello\n"
    agent.unlink()
    configure(ssh, f"CertificateFile {ssh}/elsewhere")
    assert run_on_host(identity_file=str(ssh / "aside-id_ed25519")) == b"hello\n"


def test_a_host_certificate_is_checked_by_the_systems_ssh(ssh_lab, ssh, monkeypatch):
    authority, host_key = make_key(ssh / "authority"), ssh / "host"
    make_key(host_key)
    subprocess.run(["ssh-keygen", "-qhs", ssh / "authority", "-I", "h", host_key], check=True)
    settings = [f"HostKey {host_key}", f"HostCertificate {host_key}-cert.pub"]
    port = ssh_lab.add_host("certified", known=False, settings=settings).port
    (ssh / "known_hosts").write_text(f"@cert-authority * {authority}\n")
    configure(ssh, "")
    assert run_on_host("127.0.0.1", ssh_port=port) == b"hello\n"
    assert run_on_host("127.0.0.1", ssh_port=port, transport="openssh") == b"hello\n"
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(HostError, match=r"@cert-authority .* needs the system's ssh"):
        run_on_host("127.0.0.1", ssh_port=port)


def test_many_connections_at_once_to_one_server():
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(lambda _: run_on_host(), range(24))) == [b"hello\n"] * 24


def test_unread_stderr_does_not_block():
    assert run_on_host(command="head -c 12000000 /dev/zero >&2; echo hello") == b"hello\n"


@needs_openssh
@pytest.mark.parametrize(
    "lines",
    [
        "Host h1\n  ProxyJump outer,inner",
        "Host h1\n  ProxyJump {user}@127.0.0.1:{port}\nHost 127.0.0.1\n  ProxyJump outer",
    ],
)
def test_a_chain_of_jump_hosts(ssh_lab, ssh, lines, transport):
    jumps = [ssh_lab.servers[name] for name in ("outer", "inner")]
    configure(ssh, lines.format(user=getpass.getuser(), port=jumps[1].port))
    before = [jump.tunnels + 1 for jump in jumps]
    assert run_on_host(transport=transport) == b"hello\n"
    assert [jump.tunnels for jump in jumps] == before
    (ssh / "known_hosts").write_text("")
    with pytest.raises(HostError, match=r"jump host.* unknown"):
        run_on_host(transport=transport)
    assert run_on_host(transport=transport, connector=Connector(accept_new_keys=True)) == b"hello\n"


@needs_openssh
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("Host h1\n  ProxyJump 127.0.0.1:{closed}", "h1: its jump host .* refused the connection"),
        ("Host h1\n  ProxyJump outer\n  Port {closed}", "h1: outer cannot reach port"),
        ("Host *\n  ProxyJump outer", "circle|jumphost loop"),
        ("Host h1\n  ProxyCommand sh -c 'echo no route >&2'", "ProxyCommand ended: no route"),
    ],
)
def test_a_broken_route_is_reported_and_not_bypassed(ssh, lines, expected):
    configure(ssh, lines.format(closed=free_port()))
    with pytest.raises(HostError, match=expected):
        run_on_host()


@needs_openssh
def test_a_proxy_command(ssh_lab, ssh, transport):
    configure(ssh, f"Host h1\n  ProxyCommand ssh -F {ssh}/config -W %h:%p outer")
    before = ssh_lab.servers["outer"].tunnels
    assert run_on_host(transport=transport) == b"hello\n"
    assert ssh_lab.servers["outer"].tunnels == before + 1


@pytest.mark.parametrize(
    ("shell", "file"),
    [("tcsh", ".cshrc"), ("fish", ".config/fish/config.fish"), ("zsh", ".zshenv")],
)
def test_other_login_shells(ssh_lab, ssh, shell, file, transport):
    if not (path := shutil.which(shell)):
        pytest.skip(f"needs {shell}")
    forced = [f'ForceCommand exec {path} -c "$SSH_ORIGINAL_COMMAND"']
    server = ssh_lab.add_host(shell + transport, settings=forced, variables={"SHELL": path})
    (server.home / file).parent.mkdir(parents=True, exist_ok=True)
    (server.home / file).write_text(f"echo -n Welcome\ntouch {server.home}/read\n")
    (ssh / "known_hosts").write_text(ssh_lab.known_hosts.read_text())
    configure(ssh, "")
    settings = HostSettings(ssh_port=server.port, transport=transport, python="python3")
    open_channel(Connector(), "127.0.0.1", settings, "shells", create=True).close()
    assert (server.home / "read").exists()
    assert (server.home / ".cache/dlctl/agents/shells").exists()


def test_the_agent_starts_behind_noisy_rc_files_and_a_broken_python_is_named(server, tmp_path):
    (server.home / ".bashrc").write_text("printf 'Welcome'; echo careful >&2")
    try:
        stream = open_channel(
            Connector(), "h1", HostSettings(), f"noisy-{time.time_ns()}", create=True
        )
        stream.close()
        broken = tmp_path / "python"
        broken.write_text("#!/bin/sh\necho 'libpython.so: cannot open' >&2; exit 127")
        broken.chmod(0o755)
        with pytest.raises(HostError, match=r"h1: .*python did not start: libpython"):
            open_channel(Connector(), "h1", HostSettings(python=str(broken)), "broken", create=True)
    finally:
        (server.home / ".bashrc").unlink()


@needs_openssh
def test_a_send_that_races_with_a_tunnels_close_does_not_break_other_tunnels(
    ssh_lab, ssh, monkeypatch
):
    configure(ssh, "Host h1\n  ProxyJump outer")
    connector, jump = Connector(), ssh_lab.servers["outer"]
    staying, leaving = (connector.open("h1", HostSettings(), "cat") for _ in range(2))
    tunnel, logins = leaving._channel.transport.sock, jump.logins
    send = tunnel.transport._send_user_message

    def overtaken(message):
        monkeypatch.delattr(tunnel.transport, "_send_user_message")
        tunnel.close()
        wait_until(lambda: tunnel.transport._channels.get(tunnel.chanid) is None)
        send(message)

    monkeypatch.setattr(tunnel.transport, "_send_user_message", overtaken)
    tunnel.send(b"late")
    leaving.close()
    with contextlib.closing(staying):
        staying.send(b"?")
        assert staying.receive(1) == b"?"
        assert run_on_host(connector=connector) == b"hello\n", (
            "a new tunnel takes the old one's number"
        )
        assert jump.logins == logins
