"""A latent diffusion model's U-Net and its decoder, with the blocks of Stable Diffusion and fewer of them."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, timed: int = 0) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1))
            for width in (inputs, outputs)
        )
        self.time = nn.Linear(timed, outputs) if timed else None
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        hidden = self.first(x)
        if self.time is not None:
            hidden = hidden + self.time(time)[:, :, None, None]
        return self.skip(x) + self.second(hidden)


class Attention(nn.Module):
    def __init__(self, width: int, context: int, heads: int) -> None:
        super().__init__()
        self.norm, self.out, self.heads = nn.LayerNorm(width), nn.Linear(width, width), heads
        self.q, self.k, self.v = (nn.Linear(inputs, width, bias=False) for inputs in (width, context, context))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        own = self.norm(x)
        other = own if context is None else context
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (self.q(own), self.k(other), self.v(other))
        )
        return x + self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.into, self.out = (
            nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1)),
            nn.Conv2d(width, width, 1),
        )
        self.own, self.cross = Attention(width, width, 8), Attention(width, context, 8)
        self.up, self.down = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width)),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        tokens = self.cross(self.own(self.into(x).flatten(2).transpose(1, 2)), text)
        values, gates = self.up(tokens).chunk(2, dim=-1)
        tokens = tokens + self.down(values * functional.gelu(gates))
        return x + self.out(tokens.transpose(1, 2).reshape(x.shape))


def upsampling(width: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1))


def head(width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1))


class UNet(nn.Module):
    def __init__(self, small: int = 320, large: int = 640, text: int = 768, timed: int = 1280) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(small, timed), nn.SiLU(), nn.Linear(timed, timed), nn.SiLU())
        self.stem, self.down = nn.Conv2d(4, small, 3, padding=1), nn.Conv2d(small, small, 3, 2, 1)
        widths = [(small, small), (small, large), (large, large), (large + large, large), (large + small, small)]
        self.blocks = nn.ModuleList(Residual(*pair, timed) for pair in widths)
        self.transformers = nn.ModuleList(Transformer(outputs, text) for _, outputs in widths)
        self.up, self.head = upsampling(large), head(small, 4)

    def forward(self, latents: Tensor, time: Tensor, text: Tensor) -> Tensor:
        time = self.time(time)

        def stage(number: int, *parts: Tensor) -> Tensor:
            return self.transformers[number](self.blocks[number](torch.cat(parts, 1), time), text)

        fine = stage(0, self.stem(latents))
        coarse = stage(1, self.down(fine))
        return self.head(stage(4, self.up(stage(3, stage(2, coarse), coarse)), fine))


def decoder() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(4, 512, 3, padding=1), Residual(512, 512)]
    for inputs, outputs in [(512, 512), (512, 256), (256, 128)]:
        layers += [upsampling(inputs), Residual(inputs, outputs), Residual(outputs, outputs)]
    return nn.Sequential(*layers, head(128, 3))
