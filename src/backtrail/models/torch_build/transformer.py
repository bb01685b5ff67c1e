"""The causal transformer in PyTorch. Its config says what it computes."""

import torch
from torch import Tensor, nn

from backtrail.models.encoder_configs import TransformerConfig
from backtrail.models.head_configs import FORBIDDEN
from backtrail.models.layers import LAYER_NORM_EPSILON
from backtrail.models.torch_build.encoders import Build
from backtrail.models.torch_build.layers import linear
from backtrail.models.torch_build.model import Encoder, State, Tensors


class TransformerBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, size: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(size, LAYER_NORM_EPSILON)
        self.query_key_value, self.attention_output = linear(size, 3 * size), linear(size, size)
        self.feed_norm = nn.LayerNorm(size, LAYER_NORM_EPSILON)
        self.widen, self.narrow = linear(size, 2 * size), linear(2 * size, size)

    def forward(
        self, x: Tensor, keys: Tensor, values: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self.query_key_value(self.attention_norm(x)).chunk(3, dim=-1)
        keys, values = torch.cat([keys, key], dim=1), torch.cat([values, value], dim=1)
        heads = bias.shape[1]
        by_head = [part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (query, keys, values)]
        attended = nn.functional.scaled_dot_product_attention(*by_head, attn_mask=bias)
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return x + self.narrow(torch.relu(self.widen(self.feed_norm(x)))), keys, values


class TransformerEncoder(Encoder):
    def __init__(self, config: TransformerConfig, build: Build) -> None:
        super().__init__(config)
        self.tokenizer = build(config.tokens)
        self.embed = linear(config.tokens.latent, config.size)
        self.blocks = nn.ModuleList(TransformerBlock(config.size) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(config.size, LAYER_NORM_EPSILON)

    def encode(self, inputs: Tensors, state: State) -> tuple[Tensor, State]:
        x = self.embed(self.tokenizer(inputs)[0])
        steps = x.shape[1]
        filled = torch.cat([state["filled"], x.new_ones(x.shape[:2])], dim=1)
        bias = x.new_tensor(self.config.attention_bias(steps))
        bias = bias + FORBIDDEN * (1 - filled[:, None, None])
        after = {"filled": filled[:, steps:]}
        for place, block in enumerate(self.blocks):
            x, keys, values = block(x, state[f"keys{place}"], state[f"values{place}"], bias)
            after |= {f"keys{place}": keys[:, steps:], f"values{place}": values[:, steps:]}
        return self.norm(x), after
