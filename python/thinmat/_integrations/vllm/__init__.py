"""The plug-in with which vLLM loads and runs a checkpoint (docs/guides/serving.md)."""

import logging
import re

from thinmat._checkpoint.packed import METHOD, PARTS_PATTERN


def register() -> None:
    """vLLM calls this in each of its processes, through the entry-point group vllm.general_plugins."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from thinmat._integrations.vllm.config import ThinmatConfig

    register_quantization_config(METHOD)(ThinmatConfig)
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_about_other_tensors)


def _is_about_other_tensors(record: logging.LogRecord) -> bool:
    """vLLM warns of each tensor whose type is not its parameter's, and ours take any type (loading.py)."""
    return not (
        isinstance(record.args, tuple) and record.args and re.search(PARTS_PATTERN, str(record.args[0]))
    )
