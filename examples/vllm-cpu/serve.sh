#!/usr/bin/env bash
# Starts vLLM on the CPU as a throughput script would: with the prefix cache off and the context capped.
# For an agentic workload, servetune patches its own copy of this file so that neither applies.
set -euo pipefail

python=${PYTHON:-$(dirname "$0")/.venv/bin/python}

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
# Without an address of its own, vLLM probes a public one.
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_CPU_KVCACHE_SPACE=${VLLM_CPU_KVCACHE_SPACE:-1}

# $SOURCE is the session's copy of the source, with its patches. It holds the vllm package.
[[ -z ${SOURCE:-} ]] || export PYTHONPATH=$SOURCE${PYTHONPATH:+:$PYTHONPATH}

# float32, because a CPU without AVX-512 multiplies bfloat16 several times more slowly.
exec "$python" -P -m vllm.entrypoints.openai.api_server \
  --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
  --host 127.0.0.1 --port "${PORT:-8000}" \
  --enforce-eager --dtype float32 \
  --enable-prompt-tokens-details \
  --max-model-len 4096 \
  --no-enable-prefix-caching \
  ${EXTRA_VLLM_ARGS:-}
