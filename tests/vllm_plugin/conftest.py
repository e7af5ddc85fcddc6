"""Importing vLLM patches torch, so these tests have a process of their own: `make test-vllm`."""

from vllm_plugin import stand_ins

stand_ins.install()
