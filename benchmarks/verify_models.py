"""The architectures that verify_zoo.py trains, with random weights. Each gives a model and a function for its loss."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F


def classifier(model, batch, shape, layout=torch.contiguous_format):
    images, labels = torch.randn(batch, *shape).contiguous(memory_format=layout), torch.randint(10, (batch,))
    return model.to(memory_format=layout), lambda: F.cross_entropy(model(images), labels, label_smoothing=0.1)


def vision(name, batch=8, **options):
    import torchvision

    return classifier(torchvision.models.get_model(name), batch, (3, 224, 224), **options)


def video():
    import torchvision

    return classifier(torchvision.models.get_model("r2plus1d_18"), 2, (3, 8, 112, 112))


def from_timm(name):
    import timm

    return classifier(timm.create_model(name), 4, (3, 224, 224))


def segmentation():
    import torchvision

    model = torchvision.models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None)
    images, labels = torch.randn(4, 3, 256, 256), torch.randint(21, (4, 256, 256))
    return model, lambda: F.cross_entropy(model(images)["out"], labels)


def detection():
    import torchvision

    model = torchvision.models.get_model("maskrcnn_resnet50_fpn", weights_backbone=None, min_size=256, max_size=256)
    images = [torch.rand(3, 256, 256) for _ in range(2)]
    target = {
        "boxes": torch.tensor([[10.0, 20, 120, 200], [100, 30, 220, 140]]),
        "labels": torch.tensor([1, 2]),
        "masks": (torch.rand(2, 256, 256) > 0.5).to(torch.uint8),
    }
    return model, lambda: sum(model(images, [target, target]).values())


def language(kind, head, batch=4, tokens=128, padded=True, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    ids = torch.randint(5, config.vocab_size, (batch, tokens))
    mask = torch.ones_like(ids)
    if padded:
        mask[0, tokens // 2 :] = 0
    return model, lambda: model(input_ids=ids, attention_mask=mask, labels=ids).loss


def with_liger():
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return ZOO["llama"]()


def with_flash_attn(padded):
    """With padding, transformers packs the sequences and calls the varlen kernels."""
    model, loss = language("llama", "CausalLM", tokens=384, padded=padded, **SMALL, **HEADS)
    model.set_attn_implementation("flash_attention_2")
    return model, loss


def speech():
    import transformers

    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=2, layerdrop=0.0))
    model.to(torch.empty(0).device)  # One of its parameters ignores the default device.
    sound, text = torch.randn(2, 16000), torch.randint(1, 30, (2, 12))
    return model, lambda: model(sound, labels=text).loss


def recurrent(kind, **options):
    layers = nn.ModuleList([nn.Embedding(1000, 128), kind(128, 256, 2, **options), nn.Linear(512, 1000)])
    ids = torch.randint(1000, (48, 8))

    def loss():
        packed = nn.utils.rnn.pack_padded_sequence(layers[0](ids), [48, 48, 40, 33, 20, 20, 7, 1])
        states = nn.utils.rnn.pad_packed_sequence(layers[1](packed)[0])[0]
        return F.cross_entropy(layers[2](states).flatten(0, 1), ids.flatten())

    return layers, loss


def generator():
    model = nn.Sequential(
        nn.ConvTranspose2d(64, 128, 4, 2, 1),
        nn.GroupNorm(8, 128),
        nn.SiLU(),
        nn.Upsample(scale_factor=2),
        nn.ReflectionPad2d(1),
        nn.utils.spectral_norm(nn.Conv2d(128, 64, 3)),
        nn.InstanceNorm2d(64, affine=True),
        nn.PReLU(),
        nn.ConvTranspose2d(64, 3, 3, 2, 1, output_padding=1),
        nn.Tanh(),
    )
    noise, images = torch.randn(8, 64, 16, 16), torch.rand(8, 3, 128, 128)
    return model, lambda: F.mse_loss(model(noise), images)


SMALL = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 1024, "vocab_size": 8000}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}

ZOO = {
    "maskrcnn": detection,
    "resnet50": partial(vision, "resnet50"),
    "efficientnet_b0": partial(vision, "efficientnet_b0", layout=torch.channels_last),
    "convnext_tiny": partial(vision, "convnext_tiny"),
    "shufflenet_v2": partial(vision, "shufflenet_v2_x1_0"),
    "vit_b_16": partial(vision, "vit_b_16"),
    "swin_v2_t": partial(vision, "swin_v2_t"),
    "deeplabv3": segmentation,
    "r2plus1d_18": video,
    "nfnet_l0": partial(from_timm, "nfnet_l0"),
    "coatnet_nano": partial(from_timm, "coatnet_nano_rw_224"),
    "eva02_tiny": partial(from_timm, "eva02_tiny_patch14_224"),
    "llama": partial(language, "llama", "CausalLM", padded=False, **SMALL, **HEADS),
    "mixtral": partial(language, "mixtral", "CausalLM", **SMALL, **HEADS),
    "gpt2": partial(language, "gpt2", "CausalLM", n_layer=2),
    "bert": partial(language, "bert", "MaskedLM", num_hidden_layers=2),
    "t5": partial(language, "t5", "Seq2SeqLM", num_layers=2, decoder_start_token_id=0),
    "mamba": partial(language, "mamba", "CausalLM", tokens=32, **SMALL),
    "wav2vec2": speech,
    "lstm": partial(recurrent, nn.LSTM, bidirectional=True),
    "gru": partial(recurrent, nn.GRU, bidirectional=True),
    "generator": generator,
}

# These need another package, so they run only when they are named. Liger patches transformers for the whole process,
# and flash-attn has no kernels for float32.
OWN_KERNELS = {
    "liger_llama": with_liger,
    "flash_llama": partial(with_flash_attn, padded=False),
    "flash_llama_padded": partial(with_flash_attn, padded=True),
}

# The defaults of LlamaConfig are those of the 7B model.
TIMED = {
    "resnet50-batch-32": partial(vision, "resnet50", batch=32),
    "llama-7b-2-layers": partial(language, "llama", "CausalLM", 1, 2048, False, num_hidden_layers=2),
}
