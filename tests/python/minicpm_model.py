"""A small decoder with the classes, arguments and switches of MiniCPM4's own modelling code.

That code is no part of transformers. Here `minicpm_oracle` stands in for its kernels.
"""

import minicpm_oracle
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast


class MiniCPMConfig(transformers.PreTrainedConfig):
    model_type = "minicpm_stand_in"
    num_hidden_layers: int = 2
    vocab_size: int = 64


class MiniCPMAttention(torch.nn.Module):
    head_dim, num_key_value_groups = 16, 4

    def __init__(self, config, layer_idx):
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        self.q_proj, self.k_proj, self.v_proj = (torch.nn.Linear(64, n) for n in (128, 32, 32))
        self.o_proj = torch.nn.Linear(128, 64)

    def forward(self, hidden_states, attention_mask, position_ids, past_key_value, **_):
        """The model's sparse layer: the batch's longest row decides for all."""
        q, k, v = self.operands(hidden_states, position_ids, past_key_value)
        sparse_config, out = self.config.sparse_config, torch.zeros_like(q)
        is_sparse = position_ids.max() + 1 >= sparse_config["dense_len"]
        for row, keys in enumerate(attention_mask[:, 0, -1]):
            own = q[row, keys[-q.shape[1] :]], k[row, keys], v[row, keys]
            out[row, keys[-q.shape[1] :]] = minicpm_oracle.attention(*own, sparse_config, is_sparse)
        return self.o_proj(out.flatten(2)), None, past_key_value

    def operands(self, hidden_states, position_ids, cache):
        # Some revisions size their table of angles by the cache.
        count = hidden_states.shape[1] + (
            0 if cache is None else cache.get_seq_length(self.layer_idx)
        )
        turns = torch.polar(torch.ones(8), torch.arange(count)[:, None] * 0.5 ** torch.arange(8))
        turns = turns.to(hidden_states.device)
        q, k, v = (
            project(hidden_states).unflatten(2, (-1, 16))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = (
            torch.view_as_real(torch.complex(*x.chunk(2, 3)) * turns[position_ids, None])
            .flatten(3)
            .to(v.dtype)
            for x in (3 * q.float(), 3 * k.float())
        )
        if cache is not None:
            held = cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx, {})
            k, v = (x.transpose(1, 2) for x in held)
        return q, k, v


class MiniCPMFlashAttention2(MiniCPMAttention):
    def forward(self, hidden_states, attention_mask, position_ids, past_key_value, **_):
        q, k, v = self.operands(hidden_states, position_ids, past_key_value)
        out = self._flash_attention_forward(q, k, v, attention_mask, q.shape[1], dropout=0.0)
        return self.o_proj(out.flatten(2)), None, past_key_value

    def _flash_attention_forward(self, *arguments, **options):
        raise ImportError("flash_attn")


class MiniCPMModel(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self._use_flash_attention_2 = False
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, 64)
        self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in range(2))
        for number, layer in enumerate(self.layers):
            layer.self_attn = MiniCPMAttention(config, number)

    def forward(self, input_ids, mask, position_ids, cache, output_attentions):
        if not self._use_flash_attention_2:
            mask = mask.bool()[:, None, None].expand(-1, 1, input_ids.shape[1], -1)
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            out, _, cache = layer.self_attn(
                hidden_states=hidden,
                attention_mask=mask,
                position_ids=position_ids,
                past_key_value=cache,
                output_attentions=output_attentions,
                use_cache=cache is not None,
            )
            hidden = hidden + 3 * out
        return hidden, cache


class MiniCPMForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = MiniCPMConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = MiniCPMModel(config)
        self.lm_head = torch.nn.Linear(64, config.vocab_size)

    def forward(
        self, input_ids, attention_mask, past_key_values=None, output_attentions=False, **options
    ):
        past_key_values = options.get("cache", past_key_values)  # its name from transformers 5.24
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        inputs = input_ids, attention_mask, positions, past_key_values, output_attentions
        hidden, cache = self.model(*inputs)
        return CausalLMOutputWithPast(logits=self.lm_head(hidden), past_key_values=cache)
