"""These models serve the memory tests and benchmarks. Each case has a factory and an example."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate


def mlp(width=512, depth=3):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(128, width), *hidden, nn.Linear(width, 10))


def deep_mlp(width=256, depth=36):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(128, width), *blocks, nn.Linear(width, 10))


def normed_mlp():
    def block():
        return nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Dropout(0.2))

    return nn.Sequential(nn.Linear(128, 256), block(), block(), block(), nn.Linear(256, 10))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 36, 10)),
    )


def conv_norm(inputs, outputs, size=3, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride, bottleneck):
        super().__init__()
        inner = outputs // 4
        parts = [conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs)]
        if bottleneck:
            parts = [conv_norm(inputs, inner, 1), conv_norm(inner, inner, 3, stride)]
            parts.append(conv_norm(inner, outputs, 1))
        self.parts = nn.ModuleList(parts)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = (
            conv_norm(inputs, outputs, 1, stride) if inputs != outputs else nn.Identity()
        )

    def forward(self, x):
        out = x
        for part in self.parts[:-1]:
            out = self.relu(part(out))
        out = self.parts[-1](out)
        out += self.shortcut(x)
        return self.relu(out)


def resnet(depths=(2, 2, 2, 2), width=64, bottleneck=False):
    layers = [conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = width
    for stage, depth in enumerate(depths):
        outputs = width * 2**stage * (4 if bottleneck else 1)
        for index in range(depth):
            layers.append(Residual(inputs, outputs, 2 if stage and not index else 1, bottleneck))
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def mobile_net():
    def block(inputs, outputs, stride):
        depthwise = conv_norm(inputs, inputs, 3, stride, groups=inputs)
        return nn.Sequential(depthwise, nn.Hardswish(), conv_norm(inputs, outputs, 1), nn.SiLU())

    blocks = [block(24, 48, 1), block(48, 96, 2), block(96, 96, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10)]
    return nn.Sequential(conv_norm(3, 24, 3, 2), *blocks, *head)


def audio_net():
    layers = [nn.Conv1d(1, 32, 9, stride=2)]
    for dilation in (1, 2, 4):
        layers += [nn.GroupNorm(4, 32), nn.PReLU(), nn.Conv1d(32, 32, 3, dilation=dilation)]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool1d(4), nn.Flatten(), nn.Linear(128, 10))


def video_net():
    return nn.Sequential(
        *(nn.Conv3d(3, 16, 3), nn.InstanceNorm3d(16), nn.LeakyReLU(), nn.AvgPool3d(2)),
        *(nn.Conv3d(16, 32, 3), nn.ELU(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


class UNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()

        def double(inputs, outputs):
            first, second = conv_norm(inputs, outputs), conv_norm(outputs, outputs)
            return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

        self.down = nn.ModuleList([double(3, width), double(width, 2 * width)])
        self.middle = double(2 * width, 4 * width)
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(4 * width, 2 * width, 2, 2), nn.Upsample(None, 2, "bilinear")]
        )
        self.up = nn.ModuleList([double(4 * width, 2 * width), double(3 * width, width)])
        self.head = nn.Conv2d(width, 10, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self, kind="LSTM", hidden=128, **options):
        super().__init__()
        self.embedding = nn.Embedding(100, 48)
        self.rnn = getattr(nn, kind)(48, hidden, batch_first=True, **options)
        self.head = nn.Linear(hidden * (1 + self.rnn.bidirectional), 10)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0].mean(1))


class PackedRecurrent(Recurrent):
    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(tokens), lengths, True, False)
        padded, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return self.head(padded.sum(1) / lengths[:, None])


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
        self.decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))

    def forward(self, image):
        mean, log_variance = self.encoder(image).chunk(2, 1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).mean() / 2
        return {"loss": functional.binary_cross_entropy_with_logits(logits, image) + divergence}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 128)
        self.transformer = nn.Transformer(128, 4, 2, 2, 512, batch_first=True)
        self.head = nn.Linear(128, 100)

    def forward(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        states = self.transformer(self.embedding(source), self.embedding(target), tgt_mask=mask)
        return self.head(states).transpose(1, 2)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def encoder_stack(depth=8, width=128):
    blocks = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth)
    ]
    return nn.Sequential(nn.Embedding(100, width), *blocks, Mean(), nn.Linear(width, 10))


class Experts(nn.Module):
    """A mixture of experts. Its shapes depend on the weights, so it cannot be traced."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(128, 2)
        self.experts = nn.ModuleList([mlp(256, 1), mlp(256, 1)])

    def forward(self, x):
        weight, choice = self.router(x).softmax(1).max(1)
        out = x.new_zeros(len(x), 10)
        for number, expert in enumerate(self.experts):
            out[choice == number] = expert(x[choice == number])
        return out * weight[:, None]


def from_transformers(model, config, frozen=None, **settings):
    import transformers

    made = getattr(transformers, model)(getattr(transformers, config)(**settings))
    if frozen:
        getattr(made, frozen).requires_grad_(False)
    return made


@dataclass(frozen=True)
class Case:
    build: Callable[..., nn.Module]
    example: Callable[[], tuple | dict]
    batch_size: int
    args: dict = field(default_factory=dict)
    mixed_cache: dict = field(default_factory=dict)

    def model(self):
        torch.manual_seed(0)
        return self.build(**self.args)

    def examples(self):
        torch.manual_seed(0)
        return [self.example() for _ in range(8)]

    def batch(self):
        examples = self.examples()
        return default_collate([examples[row % 8] for row in range(self.batch_size)])


def labelled(*shape):
    return lambda: (torch.randn(shape), torch.randint(10, ()))


def tokens(length):
    return torch.randint(1, 100, (length,))


def sentence():
    return tokens(64), torch.randint(10, ())


def text():
    return {"input_ids": tokens(128), "labels": tokens(128)}


def text_pair():
    return {**text(), "decoder_input_ids": tokens(128)}


def classified_text():
    mask = (torch.arange(128) < 100).long()
    return {"input_ids": tokens(128), "attention_mask": mask, "labels": torch.randint(2, ())}


def picture():
    return {"pixel_values": torch.randn(3, 64, 64), "labels": torch.randint(2, ())}


def pretrained_kind(model, config, example, mixed_cache=None, **settings):
    args = {"model": model, "config": config, **settings}
    return Case(from_transformers, example, 8, args, mixed_cache or {})


SIZES = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 768}
WORDS = {**SIZES, "vocab_size": 2000}
GPT2 = {"n_embd": 192, "n_layer": 4, "n_head": 4, "vocab_size": 2000}
GPT2 |= {"bos_token_id": 0, "eos_token_id": 0}
T5 = {"d_model": 128, "d_ff": 512, "num_layers": 3, "num_heads": 4, "d_kv": 32, "vocab_size": 2000}
BERT = ("BertForSequenceClassification", "BertConfig", classified_text)

CASES = {
    "mlp": Case(mlp, labelled(128), 256),
    "deep mlp": Case(deep_mlp, labelled(128), 1024, {}, {"1-12": "none", "13-20": "none"}),
    "mlp with batch norm": Case(normed_mlp, labelled(128), 512, {}, {"1": "none", "2": "host"}),
    "cnn": Case(cnn, labelled(3, 32, 32), 64, {}, {"0-2": "none"}),
    "resnet-18": Case(resnet, labelled(3, 128, 128), 32, {}, {"0-2": "none", "4": "none"}),
    "bottleneck resnet": Case(resnet, labelled(3, 96, 96), 24, {"width": 16, "bottleneck": True}),
    "mobilenet": Case(mobile_net, labelled(3, 64, 64), 32),
    "conv1d": Case(audio_net, labelled(1, 4000), 16),
    "conv3d": Case(video_net, labelled(3, 12, 32, 32), 8),
    "u-net": Case(
        UNet,
        lambda: (torch.randn(3, 64, 64), torch.randint(10, (64, 64))),
        8,
        mixed_cache={"down.*": "none", "up.0": "none"},
    ),
    "lstm": Case(Recurrent, sentence, 32, {"num_layers": 2}, {"rnn": "none"}),
    "bi-lstm": Case(Recurrent, sentence, 32, {"num_layers": 2, "bidirectional": True}),
    "gru": Case(Recurrent, sentence, 32, {"kind": "GRU", "num_layers": 2}, {"rnn": "none"}),
    "rnn": Case(Recurrent, sentence, 64, {"kind": "RNN"}),
    "packed lstm": Case(
        PackedRecurrent, lambda: (tokens(40), torch.tensor(40), tokens(1)[0] % 10), 32
    ),
    "vae": Case(Vae, lambda: {"image": torch.rand(784)}, 1024, {}, {"encoder": "none"}),
    "nn.Transformer": Case(
        Translator,
        lambda: (tokens(48), tokens(40), tokens(40)),
        16,
        mixed_cache={"transformer.*.layers.0": "none"},
    ),
    "encoder stack": Case(encoder_stack, sentence, 16),
    "mixture of experts": Case(Experts, labelled(128), 2048),
    "gpt-2": pretrained_kind(
        "GPT2LMHeadModel",
        "GPT2Config",
        text,
        {"transformer.h.*": "none", "transformer.h.2": "device", "transformer.h.0.mlp": "device"},
        **GPT2,
    ),
    "bert": pretrained_kind(*BERT, {"bert.encoder.layer.*.attention": "none"}, **WORDS),
    "frozen bert": pretrained_kind(*BERT, frozen="bert", **WORDS),
    "vit": pretrained_kind(
        "ViTForImageClassification", "ViTConfig", picture, image_size=64, patch_size=8, **SIZES
    ),
    "t5": pretrained_kind(
        "T5ForConditionalGeneration",
        "T5Config",
        text_pair,
        {"*.block.0-1": "none"},
        decoder_start_token_id=0,
        **T5,
    ),
    "llama": pretrained_kind(
        "LlamaForCausalLM",
        "LlamaConfig",
        text,
        {"model.layers.0-1": "none", "model.layers.2.mlp": "none"},
        num_key_value_heads=2,
        **WORDS,
    ),
    "convnext": pretrained_kind(
        "ConvNextForImageClassification",
        "ConvNextConfig",
        picture,
        depths=[1, 1, 2, 1],
        hidden_sizes=[24, 48, 96, 192],
    ),
    "swin": pretrained_kind(
        "SwinForImageClassification",
        "SwinConfig",
        picture,
        image_size=64,
        embed_dim=48,
        window_size=4,
        depths=[2, 2],
        num_heads=[2, 4],
    ),
    "deberta": pretrained_kind(
        "DebertaV2ForSequenceClassification",
        "DebertaV2Config",
        classified_text,
        pooler_hidden_size=192,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        **WORDS,
    ),
    "mixtral": pretrained_kind(
        "MixtralForCausalLM",
        "MixtralConfig",
        text,
        {"model.layers.*.mlp": "none"},
        num_key_value_heads=2,
        num_local_experts=4,
        **WORDS,
    ),
    "mamba": pretrained_kind(
        "MambaForCausalLM",
        "MambaConfig",
        lambda: {"input_ids": tokens(32), "labels": tokens(32)},
        {"backbone.layers.0": "none"},
        hidden_size=64,
        num_hidden_layers=2,
        vocab_size=2000,
    ),
    "wav2vec2": pretrained_kind(
        "Wav2Vec2ForCTC",
        "Wav2Vec2Config",
        lambda: {"input_values": torch.randn(8000), "labels": tokens(5)},
        conv_dim=[64] * 7,
        layerdrop=0.0,
        **WORDS,
    ),
}


def model(case):
    return CASES[case].model()


def examples(case, count=8):
    """Repeat the same eight examples, so that the data set takes almost no memory."""
    return CASES[case].examples() * (count // 8)
