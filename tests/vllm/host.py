"""Runs vLLM's own configs, models, weight loaders and compiler on the CPU.

Its wheel has no CPU kernels. So its layers run their plain PyTorch versions, and attention and routing
are replaced.
"""

import contextlib
import gc
import os

import torch
import vllm.platforms
from torch import nn
from torch._inductor import config as inductor_config
from vllm.platforms.interface import Platform, PlatformEnum

os.environ.update(
    GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1"
)
os.environ["VLLM_MLA_DISABLE"] = "1"  # so that DeepSeek's attention is one that can be replaced
# Inductor then calls PyTorch for each step, where building C++ would take most of a minute.
inductor_config.fallback_by_default, inductor_config.cpp.vec_isa_ok = True, False


class Host(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend, dispatch_key = "gloo", "CPU"

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.flex_attention.FlexAttentionBackend"

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "none"
        config.compilation_config.custom_ops = ["none"]
        config.compilation_config.compile_sizes = []


vllm.platforms._current_platform = Host()

from vllm import _custom_ops, distributed  # noqa: E402
from vllm.compilation.passes.pass_manager import FixFunctionalizationPass  # noqa: E402
from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again for each model
FixFunctionalizationPass.__call__ = lambda *_: None  # it is about the kernels that are missing
gc.freeze()  # vLLM collects garbage twice for each model


def topk_softmax(weights, ids, _, logits, renormalize=False, *__, **___):
    largest, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(largest / largest.sum(-1, keepdim=True) if renormalize else largest)
    ids.copy_(chosen)


_custom_ops.topk_softmax = topk_softmax


class CausalAttention(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.size, self.scale = original.head_size, original.impl.scale

    def forward(self, *qkv):
        q, k, v = (each.reshape(len(each), -1, self.size).transpose(0, 1) for each in qkv)
        k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
        scores = (q @ k.mT * self.scale).float()
        is_future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return (
            (scores.masked_fill(is_future, -torch.inf).softmax(-1).to(v.dtype) @ v).transpose(0, 1).flatten(1)
        )


def configure(folder, **options):
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64, "max_num_seqs": 4}
    defaults |= {"max_num_batched_tokens": 128, "use_tqdm_on_load": False}
    return EngineArgs(str(folder), **defaults | options).create_engine_config()


@contextlib.contextmanager
def world(store, size=1, rank=0):
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(size, rank, store.as_uri(), rank, "gloo")
        distributed.initialize_model_parallel(size)
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


class Served:
    def __init__(self, folder, **options):
        self.config = configure(folder, **options)
        with set_current_vllm_config(self.config):
            self.model = get_model(vllm_config=self.config)
        for name, module in list(self.model.named_modules()):
            if isinstance(module, Attention):
                self.model.set_submodule(name, CausalAttention(module))

    @torch.inference_mode()
    def logits(self, ids):
        with set_current_vllm_config(self.config), set_forward_context(None, self.config):
            return self.model.compute_logits(self.model(ids, torch.arange(len(ids)), None))
