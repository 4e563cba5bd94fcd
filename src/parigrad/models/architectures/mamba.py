"""Mamba. Each layer remembers the last inputs of its convolution, and the state of its scan."""

from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.arrays.creation import zeros
from parigrad.arrays.elementwise import exp
from parigrad.arrays.manipulation import concat, split
from parigrad.core.dtypes import widened
from parigrad.core.shapes import ceil_div
from parigrad.models.architectures.base import Pretrained, UnloadedEmbedding, UnloadedLinear, activation
from parigrad.models.architectures.settings import Settings
from parigrad.models.kv_cache import KVCache, State, by_layer, check_tokens, last_steps, norm_weight, without_padding
from parigrad.nn import functional as F


def _wide(x: Array) -> Array:
    return x.astype(widened(x.dtype))


class ShortConvolution(nn.Module):
    """Causal, and on each channel alone."""

    def __init__(self, channels: int, taps: int, bias: bool) -> None:
        self.weight, self.bias = zeros((channels, 1, taps)), zeros(channels) if bias else None

    def forward(self, x: Array, before: Array) -> Array:
        steps, weight = _wide(concat([before, x], axis=1)), _wide(self.weight)
        terms = [steps[:, tap : tap + x.shape[1]] * weight[:, 0, tap] for tap in range(weight.shape[2])]
        return sum(terms, 0 if self.bias is None else _wide(self.bias)).astype(x.dtype)  # type: ignore[union-attr]


class MambaMixer(nn.Module):
    def __init__(self, settings: Settings, width: int) -> None:
        channels = settings.size("intermediate_size", int(settings.number("expand", 2) * width))
        self.states, biased = settings.size("state_size", 16), settings.flag("use_bias", False)
        is_automatic = settings.get("time_step_rank", "auto") == "auto"
        self.rank = ceil_div(width, 16) if is_automatic else settings.size("time_step_rank")
        self.in_proj, self.out_proj = (
            UnloadedLinear(width, 2 * channels, biased),
            UnloadedLinear(channels, width, biased),
        )
        taps = settings.size("conv_kernel", 4, least=2, most=64)
        self.conv1d = ShortConvolution(channels, taps, settings.flag("use_conv_bias", True))
        self.x_proj, self.dt_proj = (
            UnloadedLinear(channels, self.rank + 2 * self.states),
            UnloadedLinear(self.rank, channels, True),
        )
        self.A_log, self.D = zeros((channels, self.states)), zeros(channels)
        self.activation = activation(settings, "hidden_act", "silu")

    def new_state(self, batch: int) -> State:
        (channels, _, taps), dtype, device = self.conv1d.weight.shape, self.D.dtype, self.D.device
        inputs = zeros((batch, taps - 1, channels), dtype, device=device)
        return inputs, zeros((batch, channels, self.states), widened(dtype), device=device)

    def forward(self, x: Array, kv_cache: KVCache | None) -> Array:
        before, state = self.new_state(x.shape[0]) if kv_cache is None else kv_cache.state
        count = None if kv_cache is None else kv_cache.lengths
        inputs, gate = split(self.in_proj(x), 2, axis=-1)
        x = self.activation(self.conv1d(inputs, before))
        step, b, c = split(self.x_proj(x), [self.rank, self.rank + self.states], axis=-1)
        delta = without_padding(F.softplus(_wide(self.dt_proj(step))), count)  # A step of 0 changes no state.
        y, after = F.selective_scan(x, delta, -exp(_wide(self.A_log)), b, c, state)
        if kv_cache is not None:
            before[...], state[...] = last_steps(before, inputs, count), after
        return self.out_proj((y + x * self.D) * self.activation(gate))


class MambaBlock(nn.Module):
    def __init__(self, settings: Settings, width: int, eps: float) -> None:
        self.norm, self.mixer = nn.RMSNorm(width, eps), MambaMixer(settings, width)

    def forward(self, x: Array, kv_cache: KVCache | None) -> Array:
        return x + self.mixer(self.norm(x.astype(norm_weight(self.norm).dtype)), kv_cache)


class MambaModel(nn.Module):
    def __init__(self, settings: Settings, vocabulary: int, width: int) -> None:
        eps, layers = settings.number("layer_norm_epsilon", 1e-5), settings.layers("num_hidden_layers", 32)
        self.has_wide_residual = settings.flag("residual_in_fp32", True)
        self.embeddings = UnloadedEmbedding(vocabulary, width)
        self.layers = nn.ModuleList(MambaBlock(settings, width, eps) for _ in range(layers))
        self.norm_f = nn.RMSNorm(width, eps)

    def forward(self, tokens: Array, kv_cache: KVCache | None) -> Array:
        dtype = norm_weight(self.norm_f).dtype
        x = self.embeddings(tokens).astype(widened(dtype) if self.has_wide_residual else dtype)
        for block, own in zip(self.layers, by_layer(kv_cache, len(self.layers)), strict=True):
            x = block(x, own)
        return self.norm_f(x.astype(dtype))


class Mamba(Pretrained):
    base_name = "backbone"
    context = None

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.choice("rms_norm", True)
        # The first weights, other programs' kernels, and the first release's names for the sizes.
        settings.ignore(*(f"time_step_{name}" for name in ("scale", "min", "max", "init_scheme", "floor")))
        settings.ignore("rescale_prenorm_residual", "fused_add_norm", "use_mambapy", "use_associative_scan")
        settings.ignore("d_model", "d_inner", "n_layer", "pad_vocab_size_multiple")
        self.vocabulary, width = settings.size("vocab_size", 50280), settings.size("hidden_size", 768)
        self.backbone = MambaModel(settings, self.vocabulary, width)
        self.lm_head = None if settings.flag("tie_word_embeddings", True) else UnloadedLinear(width, self.vocabulary)

    def forward(self, tokens: Array, kv_cache: KVCache | None = None) -> Array:
        check_tokens(self, tokens, None)
        return self._logits(self.backbone(tokens, kv_cache), self.backbone.embeddings)

    def new_states(self, batch: int, capacity: int) -> list[State]:
        return [block.mixer.new_state(batch) for block in self.backbone.layers]

    def slot_name(self, stored: str) -> str | None:
        return super().slot_name(stored.replace("embedding.", "embeddings."))
