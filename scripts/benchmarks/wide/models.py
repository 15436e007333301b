"""Seeded models of many families. Each builder takes a batch size."""

from collections.abc import Callable
from typing import Any

import torch

from scripts.benchmarks.gpu_peers import Call, Workload
from scripts.benchmarks.wide import diffusion

Builder = Callable[[int], Workload]


def pictures(batch: int, side: int, channels: int = 3) -> torch.Tensor:
    return torch.randn(batch, channels, side, side).contiguous(memory_format=torch.channels_last)


def on_pictures(model: torch.nn.Module, batch: int, side: int, channels: int = 3) -> Workload:
    """Batch statistics are fitted to noise, and scales that start near zero are raised, so that every layer counts."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and not name.endswith("bias") and parameter.abs().max() < 0.01:
            parameter.data.fill_(0.2)
        elif parameter.dim() == 2 and not parameter.any():
            parameter.data.normal_(std=0.02)
    norms = [layer for layer in model.eval().modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(pictures(4, side, channels))
    return model.eval().to(memory_format=torch.channels_last), {"image": pictures(batch, side, channels)}


def from_timm(name: str) -> Builder:
    def build(batch: int) -> Workload:
        import timm

        model = timm.create_model(name)
        return on_pictures(model, batch, model.pretrained_cfg["input_size"][1])

    return build


def from_transformers(kind: str, head: str = "AutoModel", **settings: Any) -> Any:
    import transformers

    return getattr(transformers, head).from_config(transformers.AutoConfig.for_model(kind, **settings))


def hidden_states(model: torch.nn.Module, **flags: Any) -> torch.nn.Module:
    return Call(model, lambda model, x: model(x, **flags).last_hidden_state)


def on_tokens(model: torch.nn.Module, batch: int, length: int, **flags: Any) -> Workload:
    return hidden_states(model, **flags), {"input_ids": torch.randint(1000, 20000, (batch, length))}


def whisper(batch: int) -> Workload:
    model = from_transformers(
        "whisper",
        d_model=512,
        encoder_layers=6,
        encoder_attention_heads=8,
        encoder_ffn_dim=2048,
        decoder_attention_heads=8,
    )
    return hidden_states(model.encoder), {"features": torch.randn(batch, 80, 3000)}


def detr(batch: int) -> Workload:
    import transformers

    backbone = transformers.ResNetConfig(
        out_features=["stage4"], layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2] * 4
    )
    model = from_transformers("detr", "AutoModelForObjectDetection", backbone_config=backbone)
    return on_pictures(Call(model, lambda model, image: model(image).logits), batch, 640)


def segformer(batch: int) -> Workload:
    model = from_transformers(
        "segformer", "AutoModelForSemanticSegmentation", num_labels=150, hidden_sizes=[64, 128, 320, 512]
    )
    return on_pictures(Call(model, lambda model, image: model(image).logits), batch, 512)


def deeplab(batch: int) -> Workload:
    from torchvision.models.segmentation import deeplabv3_resnet50

    return on_pictures(
        Call(deeplabv3_resnet50(weights_backbone=None), lambda model, image: model(image)["out"]), batch, 256
    )


def llama(batch: int) -> Workload:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    return on_tokens(
        from_transformers("llama", "AutoModel", num_hidden_layers=4, **sizes), batch, 2048, use_cache=False
    )


def unet(batch: int) -> Workload:
    feed = {"latents": pictures(batch, 64, 4), "time": torch.randn(batch, 320), "text": torch.randn(batch, 77, 768)}
    return diffusion.UNet().to(memory_format=torch.channels_last), feed


# Each with its large batch. The small one is 1.
MODELS: dict[str, tuple[Builder, int]] = {
    "convnext_tiny": (from_timm("convnext_tiny"), 32),
    "efficientnet_b0": (from_timm("efficientnet_b0"), 32),
    "mobilenetv4": (from_timm("mobilenetv4_conv_medium"), 32),
    "regnety_016": (from_timm("regnety_016"), 32),
    "resnext50": (from_timm("resnext50_32x4d"), 32),
    "poolformer_s12": (from_timm("poolformer_s12"), 32),
    "mobilevit_s": (from_timm("mobilevit_s"), 32),
    "vit_base": (from_timm("vit_base_patch16_224"), 32),
    "swin_tiny": (from_timm("swin_tiny_patch4_window7_224"), 32),
    "eva02_small": (from_timm("eva02_small_patch14_224"), 32),
    "mixer_b16": (from_timm("mixer_b16_224"), 32),
    "whisper_encoder": (whisper, 8),
    "wav2vec2": (lambda batch: (hidden_states(from_transformers("wav2vec2")), {"wave": torch.randn(batch, 80000)}), 8),
    "detr": (detr, 8),
    "segformer": (segformer, 8),
    "deeplabv3": (deeplab, 8),
    "unet": (unet, 4),
    "vae_decoder": (lambda batch: on_pictures(diffusion.decoder(), batch, 32, 4), 4),
    "t5_encoder": (lambda batch: on_tokens(from_transformers("t5").encoder, batch, 256), 32),
    "gpt2": (lambda batch: on_tokens(from_transformers("gpt2"), batch, 512, use_cache=False), 8),
    "llama_prompt": (llama, 4),
}
