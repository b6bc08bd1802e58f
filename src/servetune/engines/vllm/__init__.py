"""The vLLM engine: its flags' spellings, and how its settings, metrics and traces are read."""

import json
import re
from collections.abc import Sequence

from servetune.common.flags import Dialect
from servetune.common.secrets import redact_settings
from servetune.engines.base import (
    AMD_CACHES,
    Engine,
    Installed,
    JitCache,
    StepLabel,
    TransferMetric,
    ranks_per_node,
    token_class,
    torch_caches,
)
from servetune.engines.python_servers import PythonServer, logged_after
from servetune.engines.readback import boolean, fetch, flatten, metric_lines, output_of, samples
from servetune.hosts.base import Command, Host
from servetune.ledger.records.candidates import Change
from servetune.ledger.records.evidence import StepPhase
from servetune.ledger.records.layouts import WorkerRole
from servetune.ledger.records.readback import Settings

_MODULE = "vllm.entrypoints.openai.api_server"
# Prints the `vllm` command of the interpreter that runs it. The one on PATH may be another installation's.
_OWN_COMMAND = """import os, shutil, sys, sysconfig
folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts")]
own = shutil.which("vllm", path=os.pathsep.join([*folders, sysconfig.get_path("scripts", "posix_user")]))
if own: print("command:", "vllm" if own == shutil.which("vllm") else own)"""
# Without a host address, vLLM finds its own by opening a socket towards a public one.
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_ENGINE_LINE = r"Initializing an? (?:V[01] )?LLM engine \(v([^)\s]+)\) with config: "
# The fields of these sections have flags of their own. The other sections are given whole, as JSON.
_SECTION = re.compile(r"^(model|cache|scheduler|parallel|load|observability)_config\.")
_STEP = re.compile(
    r"^execute_(?:\d+_)?(?!context_0\(.*_generation_0\()"
    r"context_(\d+)\((?:sq)?(\d+).*?\)_generation_(\d+)\((?:sq)?(\d+)"
)
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_FLAG_NAMES = {
    "cache_dtype": "kv_cache_dtype",
    "max_seq_len": "max_model_len",
    "policy": "scheduling_policy",
    "attention_config.backend": "attention_backend",
    "speculative_config.num_spec_tokens": "speculative_config.num_speculative_tokens",
}


class Vllm(PythonServer):
    """vLLM's OpenAI-compatible server."""

    name = "vllm"
    dialect = Dialect.of_engine(__name__)
    extra_args_variable = "EXTRA_VLLM_ARGS"
    quiet_env = dict(Engine.quiet_env) | _QUIET
    cache_off_flags = ("--no-enable-prefix-caching",)
    adjusted = frozenset({"block_size", "max_num_batched_tokens", "max_model_len", "quantization", "served_model_name"})
    jit_caches = (
        JitCache("VLLM_CACHE_ROOT", default="{cache}/vllm"),
        *torch_caches(follows="VLLM_CACHE_ROOT"),
        *AMD_CACHES,
    )
    version_argument, help_flag = "--version", "--help=all"
    log_patterns = {
        "server.out_of_memory": r"No available memory for the cache blocks|larger than the available KV cache"
        r"|is less than desired [GC]PU memory",
        "engine.timeout": r"RPC call to \w+ timed out",
        "engine.dead": r"EngineDeadError|EngineCore (?:failed to start|encountered a fatal error)",
        "engine.adjusted_settings": r"Reducing Torch parallelism",
        "jit.late_compile": r"JIT compilation during inference",
    }
    metric_prefix = "vllm:"
    cache_metrics = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")
    load_metrics = {
        "queue": "vllm:num_requests_waiting",
        "kv_use": "vllm:kv_cache_usage_perc",
        "preemptions": "vllm:num_preemptions_total",
        "drafted": "vllm:spec_decode_num_draft_tokens_total",
        "accepted": "vllm:spec_decode_num_accepted_tokens_total",
    }
    token_metrics = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    transfer_metric = TransferMetric("decode", "vllm:prompt_tokens_by_source_total", "external_kv_transfer")
    address_variable = "VLLM_HOST_IP"
    routers = ("vllm-router",)
    step_annotation = _STEP.pattern

    def command(self, python: str) -> list[str]:
        return [python, "-m", _MODULE, "--model", "{model}", "--host", "127.0.0.1", "--port", "{port}"]

    def launcher(self, host: Host, command: Command, program: Sequence[str]) -> tuple[str, ...]:
        if list(program[1:]) != ["-m", _MODULE]:
            return ()
        found = re.search(r"^command: (.+)", output_of(host, command, [program[0], "-c", _OWN_COMMAND]), re.MULTILINE)
        return (found[1], "serve") if found else ()

    def launched(self, argv: Sequence[str], installed: Installed) -> list[str]:
        if not installed.launcher:
            return list(argv)
        args = argv[len(self.program(argv)) :]
        model = self.dialect.values(args, "--model")[-1:]
        return [*installed.launcher, *model, *self.dialect.without(args, ["--model"])]

    def measuring(self, installed: Installed, *, loopback: bool = True) -> Change:
        # Dev mode adds /server_info, and also endpoints that nobody else should be able to reach.
        env = {"VLLM_SERVER_DEV_MODE": "1"} if loopback else {}
        return Change(args=installed.accepted("--enable-prompt-tokens-details"), env=env)

    def in_role(self, role: WorkerRole, transfer_port: str, *, on_cpu: bool) -> Change:
        config = {"kv_connector": "NixlConnector", "kv_role": "kv_producer" if role == "prefill" else "kv_consumer"}
        config |= {"kv_buffer_device": "cpu"} if on_cpu else {}
        env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": transfer_port}
        env |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"} if on_cpu else {}
        return Change(args=("--kv-transfer-config", json.dumps(config, separators=(",", ":"))), env=env)

    def on_node(self, rank: str, head: str, port: str) -> tuple[str, ...]:
        meeting = ("--master-addr", head, "--master-port", port, "--distributed-executor-backend", "mp")
        return ("--node-rank", rank, *meeting, *(() if rank == "0" else ("--headless",)))

    def one_node_only(self, argv: Sequence[str]) -> str | None:
        return f"only `vllm serve` can span nodes, and the server starts as {_MODULE}" if _MODULE in argv else None

    def wrote(self, log_text: str) -> bool:
        return re.search(rf"{_ENGINE_LINE}|\] non-default args: |vLLM API server version", log_text) is not None

    def settings(self, url: str | None, log_text: str, api_key: str | None = None) -> Settings:
        requested = flatten(logged_after(r"non-default args: \{", log_text))
        values = _by_flag(flatten(logged_after(_ENGINE_LINE, log_text)))
        values |= self.scraped_settings(metric_lines(url, api_key)).values
        info = fetch(url, "/server_info?config_format=json", api_key)
        values |= _by_flag({key.partition(".")[2]: info[key] for key in info if key.startswith("vllm_config.")})
        cache = boolean(values.get("enable_prefix_caching"))
        if cache is None and requested.get("enable_prefix_caching") == "false":
            cache = False  # vLLM may turn the cache off by itself, and never turns it on
        logged = re.search(_ENGINE_LINE, log_text)
        return Settings(
            values=redact_settings(values, api_key),
            requested=redact_settings(requested, api_key),
            prefix_cache=cache,
            version=fetch(url, "/version", api_key).get("version") or (logged[1] if logged else None),
        )

    def scraped_settings(self, lines: Sequence[str]) -> Settings:
        labels = next((labels for labels, _ in samples(lines, "vllm:cache_config_info")), {})
        values = _by_flag({name: _PYTHON.get(value, value) for name, value in labels.items() if name != "engine"})
        return Settings(values=values, prefix_cache=boolean(values.get("enable_prefix_caching")))

    def devices(self, args: Sequence[str]) -> int | None:
        given = self.dialect.canonical(args)
        backends = given.get("--distributed-executor-backend", []) + given.get("--data-parallel-backend", [])
        if any("ray" in use for use in backends) or any(name.endswith(("-lb", "-parallel-rank")) for name in given):
            return None  # the ranks may lie on other machines
        replicas = "--data-parallel-size-local" if "--data-parallel-size-local" in given else "--data-parallel-size"
        sizes = ["--tensor-parallel-size", "--pipeline-parallel-size", "--prefill-context-parallel-size", replicas]
        return ranks_per_node(self.dialect, args, sizes)

    def weight_shards(self, args: Sequence[str], moe: bool) -> int:
        # Data-parallel ranks share out the experts, which are nearly all of the weights.
        return (moe and self.devices(args)) or super().weight_shards(args, moe)

    def profiling(self, folder: str, installed: Installed) -> Change | None:
        if not installed.accepted("--profiler-config"):
            return Change(env={"VLLM_TORCH_PROFILER_DIR": folder})
        config = {"profiler": "torch", "torch_profiler_dir": folder, "torch_profiler_record_shapes": True}
        config["torch_profiler_with_stack"] = True  # names the function that holds a chain of small operators
        config["torch_profiler_dump_cuda_time_total"] = False  # vLLM's own summary takes minutes and gigabytes
        # A launch script splits its extra arguments at spaces.
        return Change(args=("--profiler-config", json.dumps(config, separators=(",", ":")).replace(" ", r"\u0020")))

    def step_label(self, annotation: str) -> StepLabel:
        prefills, prefill_tokens, decodes, decode_tokens = map(int, _STEP.findall(annotation)[0])
        if not prefills:
            return f"DECODE bs={decodes}", StepPhase.DECODE
        phase = StepPhase.MIXED if decodes else StepPhase.PREFILL
        return f"{phase.upper()} {token_class(prefill_tokens + decode_tokens)}", phase


def _by_flag(values: dict[str, str]) -> dict[str, str]:
    lifted = {_SECTION.sub("", name): value for name, value in values.items()}
    return {_FLAG_NAMES.get(name, name): value for name, value in lifted.items() if name.count(".") <= 2}


ENGINE = Vllm()
