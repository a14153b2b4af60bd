"""The transformer again, as slowly and plainly as it can be written: one document, dense masks, float64."""

import math

import torch
import torch.nn.functional as F

from treadle.ops.noise import branch, random_word

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
}


def sees(config, layer, query, key, prefix):
    kind, sparse = config.attention[layer % len(config.attention)], config.sparse
    if key > query and key >= prefix:
        return False
    if kind in ("global", "window"):
        return kind == "global" or abs(query - key) < config.window
    i, j, local = query // sparse.block, key // sparse.block, sparse.local_blocks
    if kind == "fixed":
        return i // local == j // local or j % local in range(local - sparse.global_blocks, local)
    picks = range(sparse.random_blocks if kind == "bigbird" else 0)
    drawn = [int(random_word(branch(layer, i), pick) / 2**32 * i) for pick in picks]
    return abs(i - j) <= local // 2 or min(i, j) < sparse.global_blocks or j in drawn


def bucket(config, distance, bidirectional):
    count = config.buckets // 2 if bidirectional else config.buckets
    offset, n = (count * (distance < 0), abs(distance)) if bidirectional else (0, max(distance, 0))
    exact = count // 2
    if n < exact:
        return offset + n
    share = math.log(n / exact) / math.log(config.max_distance / exact)
    return offset + min(count - 1, exact + int(share * (count - exact) + 1e-9))


class Reference:
    def __init__(self, model, mask=lambda query, key: True):
        self.mask = mask
        self.config = model.config
        self.weights = {name: each.detach().double().requires_grad_() for name, each in model.named_parameters()}
        self.imbalance = 0

    def logits(self, ids, prefix=0, source=None):
        config = self.config
        encoded = None if source is None else self.stack("encoder", source, len(source), None)
        hidden = self.stack("decoder", ids, prefix, encoded) * (config.width**-0.5 if config.scale_head else 1)
        head = self.weights["embedding.weight" if config.tied else "head.weight"]
        return hidden @ head.T + self.weights.get("head.bias", 0)

    def stack(self, name, ids, prefix, encoded):
        config, places = self.config, torch.arange(len(ids))
        x = self.weights["embedding.weight"][torch.as_tensor(ids)]
        if config.positions == "learned":
            x = x + self.weights[f"{name}.positions.table.weight"][places]
        if config.positions == "sinusoidal":
            angles = places[:, None] / 10000 ** (torch.arange(0, config.width, 2).double() / config.width)
            x = x + torch.cat([angles.sin(), angles.cos()], 1)
        bias = self.bias(name, len(ids))
        for layer in range(config.encoder_layers if name == "encoder" else config.layers):
            block, entering = f"{name}.blocks.{layer}", x
            mask = [
                [sees(config, layer, q, k, prefix) and self.mask(q, k) for k in range(len(x))] for q in range(len(x))
            ]
            seen, normed = torch.where(torch.tensor(mask), bias, -math.inf), self.before(f"{block}.attention", x)
            x = self.after(f"{block}.attention", x, self.attend(f"{block}.attention", normed, normed, seen, layer))
            if encoded is not None:
                change = self.attend(f"{block}.cross", self.before(f"{block}.cross", x), encoded, 0, None)
                x = self.after(f"{block}.cross", x, change)
            if config.residual != "parallel-shared-norm":
                normed = self.before(f"{block}.feed_forward", x if config.residual == "serial" else entering)
            routed = f"{block}.feed_forward.router.weight" in self.weights
            change = (self.experts if routed else self.feed_forward)(f"{block}.feed_forward", normed)
            x = self.after(f"{block}.feed_forward", x, change)
        return self.norm(f"{name}.norm", x)

    def before(self, sublayer, x):
        return self.norm(f"{sublayer}_norm", x) if self.config.norm_placement in ("pre", "sandwich") else x

    def after(self, sublayer, x, change):
        if self.config.norm_placement == "post":
            return self.norm(f"{sublayer}_norm", x + change)
        return x + (change if self.config.norm_placement == "pre" else self.norm(f"{sublayer}_output_norm", change))

    def bias(self, name, length):
        config, distances = self.config, torch.arange(length)[:, None] - torch.arange(length)
        if config.positions == "t5":
            bidirectional = name == "encoder" or config.two_way_buckets
            buckets = torch.tensor(
                [[bucket(config, each, bidirectional) for each in row] for row in distances.tolist()]
            )
            return self.weights[f"{name}.positions.buckets.weight"][buckets].permute(2, 0, 1)
        exponents = {1: [8], 2: [4, 8], 3: [4, 8, 2], 4: [2, 4, 6, 8]}[config.heads]  # from the ALiBi paper's code
        slopes = 2.0 ** -torch.tensor(exponents).double() * (config.positions == "alibi")
        return -slopes[:, None, None] * distances.abs()

    def attend(self, name, x, source, bias, layer):
        config = self.config
        parts = (("query", x), ("key", source), ("value", source))
        q, k, v = (self.linear(f"{name}.{part}", each).view(len(each), -1, config.head_width) for part, each in parts)
        if config.qk_norm:
            q, k = self.norm(f"{name}.query_norm", q), self.norm(f"{name}.key_norm", k)
        if (
            config.positions == "rotary"
            and layer is not None
            and config.rotary_layers[layer % len(config.rotary_layers)]
        ):
            is_window = config.attention[layer % len(config.attention)] == "window"
            rotary = config.window_rotary if is_window and config.window_rotary else config.rotary
            q, k = self.rotated(q, rotary), self.rotated(k, rotary)
        k, v = (each.repeat_interleave(config.heads // config.kv_heads, 1) for each in (k, v))
        logits = torch.einsum("qhd,khd->hqk", q, k) / (config.head_width**0.5 if config.scale_attention else 1)
        return self.linear(f"{name}.out", torch.einsum("hqk,khd->qhd", (logits + bias).softmax(-1), v).flatten(1))

    def rotated(self, x, rotary):
        width, columns = int(self.config.head_width * rotary.fraction), list(x.unbind(-1))
        for i in range(width // 2):
            a, b = (2 * i, 2 * i + 1) if rotary.interleaved else (i, i + width // 2)
            angle = torch.arange(len(x)).double()[:, None] / rotary.base ** (2 * i / width)
            columns[a] = x[..., a] * angle.cos() - x[..., b] * angle.sin()
            columns[b] = x[..., b] * angle.cos() + x[..., a] * angle.sin()
        return torch.stack(columns, -1)

    def experts(self, name, x):
        settings, probabilities = self.config.experts, self.linear(f"{name}.router", x).softmax(-1)
        chosen = probabilities >= probabilities.topk(settings.active).values[:, -1:]
        gates = probabilities * chosen
        gates = gates / gates.sum(-1, keepdim=True) if settings.normalize else gates
        shares = chosen.double().mean(0) / settings.active
        self.imbalance = self.imbalance + len(x) * settings.count * (shares * probabilities.mean(0)).sum()
        return sum(gates[:, i, None] * self.feed_forward(f"{name}.experts.{i}", x) for i in range(settings.count))

    def feed_forward(self, name, x):
        activation, up = ACTIVATIONS[self.config.activation], self.linear(f"{name}.up", x)
        hidden = activation(self.linear(f"{name}.gate", x)) * up if self.config.gated else activation(up)
        return self.linear(f"{name}.down", hidden)

    def norm(self, name, x):
        x = x - x.mean(-1, keepdim=True) if self.config.norm == "layer" else x
        x = x / (x.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt()
        return x * self.weights[f"{name}.weight"] + self.weights.get(f"{name}.bias", 0)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)
