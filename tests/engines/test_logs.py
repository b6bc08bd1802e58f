"""vLLM's and SGLang's settings, from real logs and scrapes and from the forms that their sources print."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from servetune.common.errors import LaunchError
from servetune.engines import Installed, engine_named, engine_of_log, profiled
from servetune.engines.readback import CacheCounters
from support import sample
from support.effects import took_effect

VLLM, SGLANG = engine_named("vllm"), engine_named("sglang")
RADIX_OFF = "sglang_qwen35_radix_off.log"
AGENTX = "vllm_mi355x_agentx_conc1.log"
DEAD = "vllm_dsv4_cache_off_engine_dead.log"


def real_log(name):
    return sample(f"server_logs/{name}").read_bytes().decode(errors="replace")


@contextmanager
def answering(pages):
    """Stands in for a GPU server's endpoints. It yields its URL and the requests that it got."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            asked.append((self.command, self.path, self.headers["Authorization"]))
            self.send_response(200 if self.path in pages else 404)
            self.end_headers()
            self.wfile.write(pages.get(self.path, "").encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("name", "engine", "cache", "version"),
    [(RADIX_OFF, SGLANG, False, None), (AGENTX, VLLM, True, "0.24.0"), (DEAD, VLLM, False, "0.20.0")],
)
def test_a_real_log_names_its_engine_and_cache(name, engine, cache, version):
    log = real_log(name)
    settings = engine.settings(None, log)
    assert (engine_of_log(log), settings.prefix_cache, settings.version) == (engine, cache, version)
    assert engine.settings(None, "\ufeff" + log.replace("\n", "\r\n")) == settings


@pytest.mark.parametrize(
    ("name", "added", "removed", "answer"),
    [
        (RADIX_OFF, "--tp 8 --mem-fraction-static=0.80 --attention-backend aiter --disable-radix-cache", "", "yes"),
        (RADIX_OFF, "", "--disable-radix-cache", "no"),
        (RADIX_OFF, "--max-running-requests 64", "", "no"),
        (RADIX_OFF, "--kv-cache-dtype fp8_e4m3", "", "no"),
        (RADIX_OFF, "--chunked-prefill-size 131072", "", "unknown"),
        (RADIX_OFF, "--tp 8 --no-such-flag", "", "unknown"),
        (AGENTX, "-tp 4 --dtype bfloat16", "--no-enable-prefix-caching", "yes"),
        (AGENTX, "--enforce-eager", "", "no"),
        (AGENTX, "--max-num-seqs 1", "", "unknown"),
        (DEAD, "--kv_cache_dtype fp8 --max-model-len 9472 --no-enable-prefix-caching", "", "yes"),
        (DEAD, '-sc {"method":"mtp","num_speculative_tokens":1} -cc.cudagraph_mode FULL_DECODE_ONLY', "", "yes"),
        (DEAD, "-cc.mode 0", "", "unknown"),
        (DEAD, "--quantization fp8", "", "unknown"),
    ],
)
def test_flags_are_read_back_from_a_real_log(name, added, removed, answer):
    engine = engine_of_log(log := real_log(name))
    assert took_effect(engine, added.split(), removed.split(), engine.settings(None, log), [], port=1).answer == answer


def test_what_vllm_says_it_was_asked_for_outweighs_the_command_line():
    settings, lines = VLLM.settings(None, real_log(AGENTX)), [["vllm", "serve", "m", "--port", "8889"]]
    assert took_effect(VLLM, ["--max-num-seqs", "1"], [], settings, lines, port=8889).answer == "unknown"
    assert took_effect(VLLM, ["--max-num-seqs", "2"], [], settings, lines, port=8889).answer == "no"


@pytest.mark.parametrize(
    "fields",
    [
        "ServerArgs(path='a, (b', api_key='hunter2', graph=Graph(bs=[1, 2], on=True), disable_radix_cache=False)",
        "{'path': 'a, (b', 'api_key': 'hunter2', 'graph': {'bs': [1, 2], 'on': True}, 'disable_radix_cache': False}",
    ],
)
def test_both_forms_of_sglangs_line(fields):
    log = f"50%\r\x1b[32m[2026-01-01 00:00:00 TP0] server_args={fields}\x1b[0m\nlater\n"
    settings = engine_of_log(log).settings(None, log)
    assert settings.prefix_cache is True
    assert settings.values == {
        "path": "a, (b",
        "api_key": "[redacted]",
        "graph.bs": "[1, 2]",
        "graph.on": "true",
        "disable_radix_cache": "false",
    }


def test_a_line_cut_anywhere_gives_no_wrong_value():
    line = "server_args=ServerArgs(name='a, b=1', size=16384, graph=Graph(bs=[1, 2]), disable_radix_cache=True)"
    whole = SGLANG.settings(None, line).values.items()
    assert len(whole) == 4
    assert all(SGLANG.settings(None, line[:end]).values.items() <= whole for end in range(len(line)))


def test_what_vllm_was_asked_for_can_show_the_cache_off_but_not_on():
    line = "INFO [utils.py:233] non-default args: {{'enable_prefix_caching': {}}}"
    assert [VLLM.settings(None, line.format(on)).prefix_cache for on in (False, True)] == [False, None]


@pytest.mark.parametrize("path", ["/server_info", "/get_server_info"])
def test_the_server_outranks_its_log_and_keeps_its_secrets(path):
    info = {
        "disable_radix_cache": True,
        "version": "1.0.1",
        "admin_api_key": "hunter3",
        "launch_command": "sglang serve --api-key hunter2",
        "internal_states": [{"api_key": "hunter2"}],
        "model_loader_extra_config": '{"secret_access_key": "hunter4"}',
        "download_dir": "s3://me:hunter5@bucket",
        "max_total_tokens": 9,
    }
    with answering({path: json.dumps(info)}) as (url, asked):
        settings = SGLANG.settings(url, "server_args=ServerArgs(disable_radix_cache=False, page_size=1)", "hunter2")
    assert (settings.prefix_cache, settings.version) == (False, "1.0.1")
    assert (settings.values["page_size"], settings.values["max_total_tokens"]) == ("1", "9")
    assert "hunter" not in settings.model_dump_json()
    assert {authorization for _, _, authorization in asked} == {"Bearer hunter2"}


def test_a_real_scrape_shows_vllms_cache_without_dev_mode():
    with answering({"/metrics": sample("prometheus/vllm_minimax_metrics.txt").read_text()}) as (url, _):
        settings = VLLM.settings(url, "")
        assert VLLM.cache_counters(url) == CacheCounters(cached=0, total=0)
    assert (settings.prefix_cache, settings.values["kv_cache_dtype"]) == (False, "fp8")


def test_sglangs_counters_are_summed_and_its_gauge_is_ignored():
    scrape = """sglang:cache_hit_rate 0.0
sglang:prompt_tokens_total{is_streaming="true"} 900.0
sglang:prompt_tokens_total{is_streaming="false"} 100.0
sglang:cached_tokens_total{cache_source="device"} 7e2
sglang:cached_tokens_total{cache_source="host"} 50.0"""
    with answering({"/metrics": scrape}) as (url, _):
        assert SGLANG.cache_counters(url) == CacheCounters(cached=750, total=1000)


def test_a_garbled_scrape_is_unknown_and_not_zero():
    with answering({"/metrics": 'sglang:prompt_tokens_total{a="b"} lots'}) as (url, _):
        assert SGLANG.cache_counters(url) is None


def test_measuring_asks_only_for_what_is_accepted_and_safe():
    assert SGLANG.measuring(Installed(flags={"--enable-metrics"})).args == ("--enable-metrics",)
    assert VLLM.measuring(Installed()).env == {"VLLM_SERVER_DEV_MODE": "1"}
    assert VLLM.measuring(Installed(), loopback=False).env == {}


def test_the_profilers_folder_survives_a_scripts_word_splitting():
    flag, config = " ".join(VLLM.profiling("/my traces/é", Installed()).args).split()
    assert (flag, json.loads(config)["torch_profiler_dir"]) == ("--profiler-config", "/my traces/é")
    assert VLLM.profiling("/t", Installed(flags={"--port"})).env == {"VLLM_TORCH_PROFILER_DIR": "/t"}
    assert SGLANG.profiling("/t", Installed()).env["SGLANG_TORCH_PROFILER_DIR"] == "/t"
    assert engine_named("llama.cpp").profiling("/t", Installed()) is None


def test_a_profiler_that_does_not_stop_is_an_error():
    with answering({"/start_profile": ""}) as (url, asked), pytest.raises(LaunchError, match="no trace"), profiled(url):
        assert asked == [("POST", "/start_profile", None)]
