"""Text that a causal language model of transformers writes itself."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from thinmat._backend.devices import free_bytes, keeping_random_state
from thinmat._compress.batches import device_of, inferring
from thinmat._compress.decoding import Decoder, cache_bytes_per_token
from thinmat._compress.openings import Openings

MOST_ROWS = 4096
CPU_BYTES = 2**30
GPU_SHARE = 0.7  # of the free memory
GROUP = 256  # a token is drawn in two stages, since a running sum over a whole vocabulary is slow


def writes_text(model: Any) -> bool:
    """Whether it is a language model of transformers that predicts each next token from ids alone."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return False
    if not model.can_generate() or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return False
    with contextlib.suppress(NotImplementedError):
        if isinstance(model.get_input_embeddings(), torch.nn.ModuleList):  # several codebooks, as for music
            return False
    # BERT and its kin have a causal class, which looks ahead unless the config says otherwise.
    config = model.config.get_text_config()
    if getattr(config, "attn_type", None) == "bi" or getattr(config, "is_causal", None) is False:
        return False
    has_encoder_form = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return not has_encoder_form or bool(getattr(config, "is_decoder", False))


def context_of(model: Any, most: int) -> int:
    """`most` tokens, or the model's context if that is shorter."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    # RoBERTa and its kin count positions from past their padding token's.
    tables = (each for name, each in model.named_modules() if name.endswith("position_embeddings"))
    paddings = (getattr(each, "padding_idx", None) for each in tables)
    unused = max((each + 1 for each in paddings if each is not None), default=0)
    return min(most, context - unused) if context > 1 else most


def tokenizer_of(model: Any) -> Any:
    """The tokenizer that was stored with the model, or None. Nothing is downloaded."""
    import transformers

    if not model.name_or_path:
        return None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model.name_or_path, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # of many kinds, where a folder has none
        return None
    return tokenizer if len(tokenizer) > 2 * len(tokenizer.all_special_ids) + 16 else None


def draw(logits: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """The token, [rows, 1], at which each row's running sum of probabilities passes `uniform`, in [0, 1)."""
    chances = logits.softmax(-1, dtype=torch.float32)
    if spare := -chances.shape[1] % GROUP:
        chances = F.pad(chances, (0, spare))
    groups = chances.unflatten(1, (-1, GROUP))

    def passing(masses: torch.Tensor, share: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ends = masses.cumsum(1)
        target = share.clamp(0, 1 - 1e-6) * ends[:, -1:]
        index = (ends[:, :-1] <= target).sum(1, keepdim=True)
        return index, 1 - (ends.gather(1, index) - target) / masses.gather(1, index)

    group, rest = passing(groups.sum(2), uniform)
    within, _ = passing(groups.gather(1, group[..., None].expand(-1, 1, GROUP))[:, 0], rest)
    return (group * GROUP + within).clamp(max=logits.shape[1] - 1)


class Writer:
    """Writes numbered windows at temperature 1. A window depends on the seed and its number alone, rounding
    aside, so processes can share the work. Use it in a `with`, which frees its cache."""

    def __init__(self, model: Any, length: int, tokenizer: Any = None, seed: int = 0) -> None:
        if not writes_text(model):
            raise TypeError(f"a {type(model).__name__} is not a causal language model of transformers")
        if not 2 <= length <= context_of(model, length):
            raise ValueError(f"a window of {length} tokens is under 2, or longer than the model's context")
        self.model, self.length, self.seed, self.device = model, length, seed, device_of(model)
        tokenizer = tokenizer_of(model) if tokenizer is None else tokenizer
        self.openings = None if tokenizer is None else Openings(tokenizer)
        self.config = model.config.get_text_config()
        self.vocabulary = min(self.config.vocab_size, sys.maxsize if tokenizer is None else len(tokenizer))
        ends = [getattr(each, "eos_token_id", None) for each in (self.config, model.generation_config)]
        ids = {one for each in ends for one in (each if isinstance(each, list) else [each])}
        self.ends = torch.tensor(
            sorted(each for each in ids if each is not None and 0 <= each < self.vocabulary), dtype=torch.long
        ).to(self.device)
        self.decoder: Decoder | None = None
        with self._undisturbed():
            self.cache_bytes = cache_bytes_per_token(model, self.vocabulary, length)
        self.most_rows = self._rows_that_fit()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        if self.decoder:
            self.decoder.close()
        self.decoder = None

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Some architectures draw random numbers even in evaluation."""
        with inferring(self.model), keeping_random_state(self.device):
            yield

    def _rows_that_fit(self) -> int:
        free = GPU_SHARE * free_bytes(self.device) if self.device.type == "cuda" else CPU_BYTES
        size = getattr(self.config, "hidden_size", 4096) * getattr(self.config, "num_hidden_layers", 32)
        cache = self.length * (self.cache_bytes or 8 * size)
        logits = 24 * self.config.vocab_size
        return max(1, min(MOST_ROWS, int(free // (cache + logits))))

    def _plan(self, number: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A window's opening, followed by -1s; its uniform numbers; and what is added to an end's logit."""
        chance = random.Random(f"{self.seed} {number}")
        ids, is_chat = self.openings.tokens(chance) if self.openings else ([], False)
        if not ids or max(ids) >= self.vocabulary:
            start = getattr(self.config, "bos_token_id", None)
            starts = isinstance(start, int) and 0 <= start < self.vocabulary
            starts = starts and (not self.openings or self.openings.tokenizer("a").input_ids[0] == start)
            ids = [*([start] if starts else []), chance.randrange(self.vocabulary)]  # type: ignore[list-item]
        ids = ids[: self.length // 2]
        uniform = torch.rand(self.length, generator=torch.Generator().manual_seed(chance.getrandbits(63)))
        # A document may not end, or a chat model would go on with chat whatever the opening was.
        bar = torch.tensor([0.0 if is_chat else -1e4])
        return F.pad(torch.tensor(ids), (0, self.length - len(ids)), value=-1), uniform, bar

    def _choose(self, logits: torch.Tensor, place: torch.Tensor) -> torch.Tensor:
        given, uniform, bar = self.plan
        logits = logits.to(self.device)
        if len(self.ends):
            logits.index_copy_(1, self.ends, logits.index_select(1, self.ends) + bar.to(logits.dtype))
        forced = given.index_select(1, place)
        return torch.where(
            forced < 0, draw(logits[:, : self.vocabulary], uniform.index_select(1, place)), forced
        )

    def write(self, numbers: Sequence[int]) -> torch.Tensor:
        """[len(numbers), length] token ids, on the CPU."""
        rounds = -(-len(numbers) // self.most_rows)
        rows, parts = -(-len(numbers) // rounds), []
        with self._undisturbed():
            for start in range(0, len(numbers), rows):
                some = [numbers[min(start + each, len(numbers) - 1)] for each in range(rows)]
                plan = [
                    torch.stack(each).to(self.device) for each in zip(*map(self._plan, some), strict=True)
                ]
                parts.append(
                    (self._decode if self.cache_bytes else self._generate)(plan).to("cpu", copy=True)
                )
        return torch.cat(parts)[: len(numbers)]

    def _decode(self, plan: list[torch.Tensor]) -> torch.Tensor:
        if self.decoder is None or len(self.decoder.tokens) != len(plan[0]):
            self.__exit__()
            self.plan, self.decoder = plan, Decoder(self.model, plan[0].clone(), self._choose)
        for kept, new in zip([*self.plan, self.decoder.tokens], [*plan, plan[0]], strict=True):
            kept.copy_(new)
        self.decoder.run()
        return self.decoder.tokens

    def _generate(self, plan: list[torch.Tensor]) -> torch.Tensor:
        """Any architecture, with its own kind of cache. Greedy search is left one token to choose."""
        import transformers

        def only_the_drawn(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            token = self._choose(scores, ids.new_tensor([ids.shape[1]]))
            return torch.full_like(scores, -torch.inf).scatter_(1, token, 0)

        self.plan, settings, first = plan, self.model.generation_config, plan[0][:, :1]
        self.model.generation_config = transformers.GenerationConfig(max_length=self.length, use_cache=True)
        try:
            tokens: torch.Tensor = self.model.generate(
                input_ids=first,
                attention_mask=torch.ones_like(first),
                logits_processor=transformers.LogitsProcessorList([only_the_drawn]),
            )
        finally:
            self.model.generation_config = settings
        return tokens


def sample_text(model: Any, count: int, length: int, *, tokenizer: Any = None, seed: int = 0) -> torch.Tensor:
    """[count, length] token ids on the CPU, which the model writes where it is.

    Without `tokenizer`, the one stored with the model is used. If there is none, each window starts from a
    random token. The model and the global random state are left as they were.
    """
    if count < 1:
        raise ValueError(f"count is {count}; expected at least one window")
    with Writer(model, length, tokenizer, seed) as writer:
        return writer.write(range(count))
