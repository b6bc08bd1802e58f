"""servetune makes an LLM inference server faster, and proves it."""
