"""How a text encoder reads a text: its prefix, its length and its pooling, as sentence-transformers stores them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch import Tensor

Pooling = Literal["mean", "cls", "max", "lasttoken", "weightedmean"]
_SWITCHES = {"cls_token": "cls", "max_tokens": "max", "lasttoken": "lasttoken", "weightedmean_tokens": "weightedmean"}
_SWITCHES |= {"mean_tokens": "mean", "mean_sqrt_len_tokens": "mean"}  # which differ only in their length
_FEWEST_TOKENS, _LONGEST_PREFIX = 4, 1000


@dataclass(frozen=True)
class TextReading:
    """The defaults are for an encoder that says nothing of its own."""

    pooling: Pooling = "mean"
    tokens: int | None = None  # that a text is cut to, where the encoder could take more
    prefix: str = ""  # goes before every text
    pools_prefix: bool = True

    def __post_init__(self) -> None:
        if self.tokens is not None and self.tokens < _FEWEST_TOKENS:
            raise ValueError(f"it reads fewer than {_FEWEST_TOKENS} tokens of a text")
        if len(self.prefix) > _LONGEST_PREFIX:
            raise ValueError(f"its prompt has more than {_LONGEST_PREFIX:,} characters")

    @staticmethod
    def from_files(read: Callable[[str], Mapping[str, Any]]) -> "TextReading":
        """Return what an encoder's files say. `read` gives a JSON file's values, or none if there is no such file."""
        pool, prompts = read("1_Pooling/config.json"), read("config_sentence_transformers.json")
        modes = pool.get("pooling_mode") or [mode for key, mode in _SWITCHES.items() if pool.get(f"pooling_mode_{key}")]
        mode: Any = modes[0] if len(modes) == 1 else modes
        return TextReading(
            mode if mode in get_args(Pooling) else "mean",
            read("sentence_bert_config.json").get("max_seq_length"),
            (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or "",
            bool(pool.get("include_prompt", True)),
        )

    def pool(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """Return a vector [N, D] of any length for each row, from the states [N, L, D] that the mask [N, L] marks."""
        if self.pooling == "cls":
            return hidden[:, 0]
        if self.pooling == "max":
            return hidden.masked_fill(mask[..., None] == 0, -1e9).amax(1)
        if self.pooling == "lasttoken":
            mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
        if self.pooling == "weightedmean":  # by position
            mask = mask * (mask >= 0).cumsum(1)
        return (hidden * mask[..., None]).sum(1)
