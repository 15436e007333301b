"""Train the small digit reader of the `digits` example, on pictures that this script draws.

usage: python -m scripts.generators.digits OUT.onnx

The model takes `pictures` [batch, 1, 12, 12], with ink as 1 and paper as 0, and gives `probabilities` [batch, 10].
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

SIDE = 12

# Two typefaces of 5 x 7 cells.
FONTS = [
    """
    .###. ..#.. .###. .###. ...#. ##### ..##. ##### .###. .###.
    #...# .##.. #...# #...# ..##. #.... .#... ....# #...# #...#
    #...# ..#.. ....# ....# .#.#. ####. #.... ...#. #...# #...#
    #...# ..#.. ...#. ..##. #..#. ....# ####. ..#.. .###. .####
    #...# ..#.. ..#.. ....# ##### ....# #...# .#... #...# ....#
    #...# ..#.. .#... #...# ...#. #...# #...# .#... #...# ...#.
    .###. .###. ##### .###. ...#. .###. .###. .#... .###. .##..
    """,
    """
    ##### ..#.. ####. ####. #...# ##### .#### ##### ##### .####
    #...# ..#.. ....# ....# #...# #.... #.... ....# #...# #...#
    #...# ..#.. ....# ....# #...# #.... #.... ....# #...# #...#
    #...# ..#.. .###. .###. ##### ####. ##### ...#. ##### .####
    #...# ..#.. #.... ....# ....# ....# #...# ...#. #...# ....#
    #...# ..#.. #.... ....# ....# ....# #...# ..#.. #...# ....#
    ##### ..#.. ##### ####. ....# ####. .###. ..#.. ##### ....#
    """,
]


def glyphs() -> torch.Tensor:
    """[font * 10 + digit, 1, 7, 5]"""
    cells = [
        [[cell == "#" for cell in row] for row in font.split()[digit::10]] for font in FONTS for digit in range(10)
    ]
    return torch.tensor(cells, dtype=torch.float32)[:, None]


def draw(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Glyphs that are stretched, slanted, moved, inked heavily or lightly, and speckled, with their digits."""
    chosen = torch.randint(10 * len(FONTS), (count,))
    middle = torch.tensor([[1.6, 0.0, 0.0], [0.0, 1.25, 0.0]])
    spread = torch.tensor([[0.45, 0.35, 0.25], [0.12, 0.2, 0.15]])
    transforms = middle + spread * (2 * torch.rand(count, 2, 3) - 1)
    grid = functional.affine_grid(transforms, [count, 1, SIDE, SIDE], align_corners=False)
    ink = functional.grid_sample(glyphs()[chosen], grid, align_corners=False)
    threshold = 0.25 + 0.3 * torch.rand(count, 1, 1, 1)
    speckles = torch.rand_like(ink) < 0.06 * torch.rand(count, 1, 1, 1)
    return ((ink > threshold) ^ speckles).float(), chosen % 10


def block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]


def main(out: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(288, 48), nn.ReLU(), nn.Linear(48, 10))
    steps = 1500
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=steps)
    for _ in range(steps):
        pictures, digits = draw(64)
        optimizer.zero_grad()
        functional.cross_entropy(model(pictures), digits).backward()
        optimizer.step()
        schedule.step()
    pictures, digits = draw(5000)
    print(f"{(model(pictures).argmax(1) == digits).float().mean():.1%} of 5,000 new pictures are read correctly")

    program = torch.onnx.export(
        nn.Sequential(model, nn.Softmax(1)).eval(),
        (pictures[:2],),
        input_names=["pictures"],
        output_names=["probabilities"],
        dynamic_shapes=({0: "batch"},),
        opset_version=18,
        verbose=False,
    )
    # The exporter's notes on each node hold the paths of the machine that ran it.
    for node in program.model.graph:
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    program.save(out, external_data=False)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
