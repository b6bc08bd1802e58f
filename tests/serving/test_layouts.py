import os
import subprocess
from contextlib import closing, nullcontext
from dataclasses import replace

import httpx
import psutil
import pytest

from servetune.common.clock import Clock
from servetune.common.errors import HostError, LaunchError, StartError
from servetune.common.secrets import Secrets
from servetune.hosts import Command, LocalHost
from servetune.ledger.records.session import Hardware
from servetune.serving.commands import CommandBuilder, baseline_config
from servetune.serving.layouts import measured_layout
from servetune.serving.nodes import Node
from servetune.serving.running import listed_models, serving
from servetune.spec.model import Spec
from support.fake import FAKE_COMMAND, FAKE_ROUTER, json_lines
from support.project import wait_for
from support.serving import gone
from support.winners import Won

ASK = {"prompt": "hello", "max_tokens": 2}


@pytest.fixture
def host():
    with closing(LocalHost()) as host:
        yield host


@pytest.fixture
def eight_gpus(monkeypatch):
    monkeypatch.setattr("servetune.serving.layouts.hardware", lambda _: Hardware(accelerator="cuda", device_count=8))
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def planned(folder, host, layout, **server):
    spec = Spec.model_validate({"server": {"model": "fake"} | server, "layout": layout})
    commands = CommandBuilder(spec, folder, Secrets())
    return measured_layout(commands, baseline_config(spec), None, host, folder), commands


def fake(folder):
    return {"engine": "custom", "command": [*FAKE_COMMAND, "--port", "{port}", "--journal", str(folder / "journal")]}


def started(folder):
    return [psutil.Process(each["pid"]) for each in json_lines(folder / "journal") if each["event"] == "start"]


def devices(layout):
    return [each.command.env.get("CUDA_VISIBLE_DEVICES") for each in layout]


@pytest.mark.usefixtures("eight_gpus")
def test_devices_are_shared_out_from_those_that_the_server_may_use(tmp_path, host):
    two = {"replicas": 2, "router": "vllm-router"}
    assert devices(planned(tmp_path, host, two, engine="vllm", args="-tp 2")[0]) == ["0,1", "2,3", None]
    assert devices(planned(tmp_path, host, two, engine="llama.cpp")[0]) == ["0,1,2,3", "4,5,6,7", None]
    with closing(LocalHost(devices=["5", "3"])) as lane:
        assert devices(planned(tmp_path, lane, two, engine="vllm")[0]) == ["5", "3", None]
    with pytest.raises(LaunchError, match="ask for 4 devices, and they may use 3"):
        planned(tmp_path, host, two, engine="vllm", args="-tp 2", env={"CUDA_VISIBLE_DEVICES": "1,2,3"})


@pytest.mark.usefixtures("eight_gpus")
def test_vllm_roles_get_their_connector_unless_the_user_gave_one(tmp_path, host):
    own = '{"kv_connector":"Mine"}'
    roles = {"prefill": {"args": "-tp 4"}, "decode": {"replicas": 2, "args": ["--kv-transfer-config", own]}}
    layout, _ = planned(tmp_path, host, roles | {"router": "vllm-router", "policy": "random"}, engine="vllm")
    prefill, decode, other, router = (" ".join(each.command.argv) for each in layout)
    urls = [f"http://127.0.0.1:{each.port}" for each in layout]

    assert devices(layout) == ["0,1,2,3", "4", "5", None]
    assert "kv_producer" in prefill
    assert all(own in each and "Nixl" not in each for each in (decode, other))
    assert len({each.command.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] for each in layout[:3]}) == 3
    assert f"--vllm-pd-disaggregation --prefill {urls[0]} --decode {urls[1]} --decode {urls[2]} --policy ra" in router
    assert all(flag in router for flag in ("--disable-retries", "--host 127.0.0.1", "--prometheus-host 127.0.0.1"))


def test_sglangs_router_is_found_beside_its_python_and_told_the_bootstrap_port(tmp_path, host):
    server = {"engine": "sglang", "python": str(tmp_path / "python")}
    with closing(LocalHost({"PATH": os.defpath})) as bare, pytest.raises(LaunchError, match="install sglang-router"):
        planned(tmp_path, bare, {"replicas": 2}, **server)
    (tmp_path / "sglang-router").touch(0o755)
    (prefill, decode, router), _ = planned(tmp_path, host, {"decode": {"replicas": 1}}, **server)

    port = prefill.command.argv[prefill.command.argv.index("--disaggregation-bootstrap-port") + 1]
    assert "--disaggregation-mode decode" in " ".join(decode.command.argv)
    assert router.command.argv[:2] == [str(tmp_path / "sglang-router"), "launch"]
    assert f"--pd-disaggregation --prefill http://127.0.0.1:{prefill.port} {port} " in " ".join(router.command.argv)


def test_a_worker_that_dies_unnoticed_is_named_and_nothing_is_left(tmp_path, host):
    layout, commands = planned(tmp_path, host, {"replicas": 2, "router": FAKE_ROUTER}, **fake(tmp_path))
    workers = []

    def launch():
        with serving(layout, commands, host, Clock(None, 0), tmp_path, None) as server:
            workers.extend(started(tmp_path))
            assert [listed_models(each) for each in server.workers] == [["fake"]] * 2
            assert httpx.post(f"{server.url}/v1/completions", json=ASK, trust_env=False).is_success
            next(each for each in workers if str(layout[1].port) in each.cmdline()).kill()
            wait_for(server.started.processes["replica-2"].exit_code)

    with pytest.raises(LaunchError, match="replica-2 died, by signal 9"):
        launch()
    assert f":{layout[1].port}" in (tmp_path / "server.log").read_text()
    assert gone(workers)


def test_a_tunnel_that_breaks_during_the_start_is_a_lost_host_at_once(tmp_path, host, monkeypatch):
    layout, commands = planned(tmp_path, host, {}, **fake(tmp_path), start_timeout_s=30)
    monkeypatch.setattr(host, "remote", True)
    monkeypatch.setattr(host, "reach", lambda _: nullcontext(f"http://127.0.0.1:{host.free_port()}"))
    with pytest.raises(HostError, match="tunnel"), serving(layout, commands, host, Clock(None, 0), tmp_path, None):
        pass


def test_a_router_that_does_not_start_is_named_with_its_log(tmp_path, host):
    router = ["sh", "-c", "echo no such policy; exit 3", "{port}", "{workers}"]
    layout, commands = planned(tmp_path, host, {"replicas": 2, "router": router}, **fake(tmp_path))
    launch = serving(layout, commands, host, Clock(None, 0), tmp_path, None)

    with pytest.raises(StartError, match="the router exited at the start, with exit code 3"), launch:
        pass
    assert "no such policy" in (tmp_path / "server.log").read_text()
    assert [each["event"] for each in json_lines(tmp_path / "journal")].count("stop") == 2


def answers(port):
    try:
        return httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=ASK, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.mark.parametrize("kind", ["session", "export", "export of a script"])
def test_launch_sh_starts_the_whole_layout_and_ends_it_as_one(tmp_path, host, kind):
    (home := tmp_path / "home").mkdir()
    server = fake(tmp_path)
    if "script" in kind:
        line = " ".join(server.pop("command")).replace("{port}", '"$PORT"')
        (home / "serve.sh").write_text(f"#!/bin/sh\n{line} $EXTRA_ARGS\n")
        server["script"] = "serve.sh"
    won = Won(home, server=server, layout={"replicas": 2, "router": FAKE_ROUTER})
    script = won.launch_script() if kind == "session" else won.export(tmp_path / "out").folder / "launch.sh"
    port = host.free_port()

    with subprocess.Popen(["sh", script], env=os.environ | {"PORT": str(port)}, stderr=subprocess.PIPE) as process:
        try:
            wait_for(lambda: answers(port) and answers(port))
            family, workers = psutil.Process(process.pid).children(recursive=True), started(tmp_path)
            assert {port + 20, port + 40} == {int(w.cmdline()[w.cmdline().index("--port") + 1]) for w in workers}
            workers[0].kill() if kind == "session" else process.terminate()
            said = process.communicate(timeout=60)[1]
        finally:
            process.terminate()
    assert (b"has ended, so the others are stopped" in said) == (kind == "session")
    assert wait_for(lambda: gone(family))
    assert json_lines(tmp_path / "journal")[-1]["event"] == "stop"


def test_a_server_across_nodes_meets_on_loopback_and_a_lost_node_is_named(tmp_path, host):
    spec = Spec.model_validate({"server": fake(tmp_path) | {"engine": "vllm", "model": "fake"}, "layout": {"nodes": 2}})
    commands = CommandBuilder(spec, tmp_path, Secrets())
    with closing(LocalHost()) as other:
        layout = measured_layout(commands, baseline_config(spec), None, host, tmp_path, [Node(other, {"OWN": "1"})])
        peer, head = (each.command for each in layout)
        with serving(layout, commands, host, Clock(None, 0), tmp_path, None) as server:
            assert listed_models(server) == ["fake"]
        assert (peer.env["OWN"], peer.env["VLLM_HOST_IP"], peer.env["GLOO_SOCKET_IFNAME"]) == ("1", "127.0.0.1", "lo")
        assert ("--headless" in peer.argv, "--headless" in head.argv, "OWN" in head.env) == (True, False, False)

        dying = (replace(layout[0], command=Command(["sh", "-c", "echo no route; exit 4"])), layout[1])
        launch = serving(dying, commands, host, Clock(None, 0), tmp_path, None)
        with pytest.raises(LaunchError, match=r"node-2 .*, with exit code 4"), launch as server:
            wait_for(server.started.processes["node-2"].exit_code)
    assert "no route" in (tmp_path / "server.log").read_text()
