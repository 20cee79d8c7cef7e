"""What the engine needs of a decoder. It takes embeddings, and never learns which of them came from pictures."""

from typing import Any, Literal, Protocol

import openvino as ov
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from ..kernels import library
from ..kernels.calls import Kernels
from .attention import Attention
from .delta_rule import Recurrence
from .layers import Node
from .rotary import Rotary
from .weights import Weights


class DecoderConfig(BaseModel, frozen=True):
    """Published configs leave out values that equal transformers' defaults, so Llama's stand here."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_scaling: Rotary
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _gather_rope_parameters(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 saves them together, and 4 apart."""
        theta = {"rope_theta": config["rope_theta"]} if "rope_theta" in config else {}
        rope = theta | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
        return config | {"rope_scaling": rope}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class Decoder(Protocol):
    """A family's layers, and what they remember of a sequence: KV for each token, a recurrent state, or both."""

    weights: Weights
    # An embedding holds this many more hidden states, added after the first layers. They are zero for text.
    deep_features: int

    @property
    def config(self) -> DecoderConfig: ...

    @property
    def input_width(self) -> int: ...

    @property
    def token_embeddings(self) -> NDArray[Any]: ...

    @property
    def kv_layers(self) -> int:
        """How many of its layers have attention."""

    @property
    def state_floats(self) -> int:
        """The size of one sequence's state in all recurrent layers, which is 0 if it has none."""

    def digest(self) -> str:
        """A digest of all that decides KV, states and logits."""

    def convert(self) -> None:
        """Brings its matrices into the format that was asked for. It comes before the rest of these."""

    def graph(self, attention: Attention, recurrence: Recurrence) -> ov.Model:
        """Packed [tokens, 1, input_width] embeddings to the final hidden states of `rows`, and what attention adds."""

    def packed_layers(self, kernels: Kernels) -> list[library.Layer]:
        """The same layers, for our own kernels."""

    def final_norm(self, x: Node) -> Node: ...

    def head_graph(self, kernels: Kernels | None = None) -> ov.Model:
        """[rows, hidden] to [rows, vocabulary] logits."""
