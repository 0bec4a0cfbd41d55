"""Well-known architectures at their real sizes. On `meta` they use the ops that torch would choose on a card."""

import torch
from torch import nn
from torch.nn import functional

HEAD_WIDTH = 64


def attend(query, key, value, is_causal):
    if not query.is_meta:
        return functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
    # Left alone, `meta` would spell attention out, with a square tensor that a card does without.
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True, 0.0, is_causal)[0]


class TransformerBlock(nn.Module):
    def __init__(self, width, hidden, is_causal, is_gated, dropout):
        super().__init__()
        self.is_causal, self.dropout = is_causal, dropout
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.queries_keys_values, self.attended = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.gate = nn.Linear(width, hidden) if is_gated else None

    def forward(self, x):
        x = x + self._dropped(self._attention(self.attention_norm(x)))
        return x + self._dropped(self._feed_forward(self.feed_forward_norm(x)))

    def _attention(self, x):
        parts = self.queries_keys_values(x).chunk(3, dim=-1)
        heads = [part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts]
        return self.attended(attend(*heads, self.is_causal).transpose(1, 2).flatten(2))

    def _feed_forward(self, x):
        if self.gate is None:
            return self.down(functional.gelu(self.up(x)))
        return self.down(functional.silu(self.gate(x)) * self.up(x))

    def _dropped(self, x):
        return torch.native_dropout(x, self.dropout, self.training)[0] if self.dropout else x


def transformer(layers, width, hidden, is_causal=False, is_gated=False, dropout=0.0):
    blocks = [TransformerBlock(width, hidden, is_causal, is_gated, dropout) for _ in range(layers)]
    return nn.Sequential(*blocks, nn.LayerNorm(width))


class LanguageModel(nn.Module):
    """Gives float32 logits for each token, through the embedding's own weights."""

    def __init__(self, vocabulary, width, body):
        super().__init__()
        self.embedding, self.body = nn.Embedding(vocabulary, width), body

    def forward(self, tokens):
        return functional.linear(self.body(self.embedding(tokens)), self.embedding.weight).flatten(0, 1).float()


def gpt2(layers, width, vocabulary):
    return LanguageModel(vocabulary, width, transformer(layers, width, 4 * width, is_causal=True, dropout=0.1))


def llama(layers, width, hidden, vocabulary):
    return LanguageModel(vocabulary, width, transformer(layers, width, hidden, is_causal=True, is_gated=True))


def bert(layers, width, vocabulary):
    return LanguageModel(vocabulary, width, transformer(layers, width, 4 * width, dropout=0.1))


class VisionTransformer(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.patches, self.body = nn.Conv2d(3, width, 16, 16), transformer(layers, width, 4 * width)
        self.head = nn.Linear(width, 1000)

    def forward(self, images):
        return self.head(self.body(self.patches(images).flatten(2).transpose(1, 2).contiguous()).mean(1))


def convolution(before, after, side, stride=1, activates=True):
    layers = [nn.Conv2d(before, after, side, stride, side // 2, bias=False), nn.BatchNorm2d(after)]
    return nn.Sequential(*layers, nn.ReLU(inplace=True)) if activates else nn.Sequential(*layers)


class Bottleneck(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            convolution(before, width, 1),
            convolution(width, width, 3, stride),
            convolution(width, 4 * width, 1, activates=False),
        )
        self.skip = nn.Identity() if before == 4 * width else convolution(before, 4 * width, 1, stride, False)

    def forward(self, x):
        return self.body(x).add_(self.skip(x)).relu_()


def resnet50():
    layers, channels = [convolution(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for index in range(blocks):
            layers.append(Bottleneck(channels, width, stride if index == 0 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class UNet(nn.Module):
    def __init__(self, classes):
        super().__init__()

        def two_convolutions(before, after):
            return nn.Sequential(convolution(before, after, 3), convolution(after, after, 3))

        widths = (64, 128, 256, 512)
        self.downs = nn.ModuleList(map(two_convolutions, (3, *widths), widths))
        self.bottom = two_convolutions(512, 1024)
        self.enlargers = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in reversed(widths))
        self.ups = nn.ModuleList(two_convolutions(2 * width, width) for width in reversed(widths))
        self.head = nn.Conv2d(64, classes, 1)

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for enlarge, up in zip(self.enlargers, self.ups, strict=True):
            x = up(torch.cat([enlarge(x), skips.pop()], dim=1))
        return self.head(x)
