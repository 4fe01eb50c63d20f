"""Small model files made on the spot, and a way to run them."""

import struct
from dataclasses import replace

import numpy as np
import torch

from yoloship.model.network import Network

CFG = """\
[net]
width=64
height=32
channels=3

[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky

[maxpool]
size=2
stride=2

[convolutional]
filters=14
activation=linear

[yolo]
mask=2,3
anchors=4,5, 6,7, 20,21, 30.5,31
classes=2
num=4

[route]
layers=-3

[upsample]
stride=2

[convolutional]
filters=14
activation=linear

[yolo]
mask=0,1
anchors=4,5, 6,7, 20,21, 30.5,31
classes=2
num=4
scale_x_y=1.1
"""
FIRST_LAYER_VALUES = 4 * 8 + 8 * 3 * 3 * 3
CFG_VALUES = FIRST_LAYER_VALUES + 2 * (14 + 14 * 8)
HEADER = struct.pack("<iiiQ", 0, 2, 5, 12345)

YAML = """\
nc: 2
depth_multiple: 1.0
width_multiple: 1.0
anchors:
  - [4,5, 6,7]
  - [20,21, 30,31]
backbone:
  [[-1, 1, Conv, [8, 3, 2, None, 1, nn.LeakyReLU(0.1)]],
   [-1, 2, RepConv, [8, 3, 1]],
   [-1, 1, DownC, [16]],
   [-1, 1, SPPCSPC, [8]],
  ]
head:
  [[-1, 1, nn.Upsample, [None, 2, 'nearest']],
   [[-1, 1], 1, Concat, [1]],
   [[5, 3], 1, IDetect, [nc, anchors]],
  ]
"""


def write_text(path, text):
    path.write_bytes(text.encode())
    return path


def write_darknet_files(folder, cfg=CFG, values=CFG_VALUES, header=HEADER):
    """`net.cfg` and `net.weights`, whose values are positive so that any can be a variance."""
    write_text(folder / "net.cfg", cfg)
    data = np.random.default_rng(0).uniform(0.1, 0.5, values).astype("<f4").tobytes()
    (folder / "net.weights").write_bytes(header + data)
    return folder / "net.weights"


def lively(model):
    """The model with batch norms and implicit layers far from the identity."""
    random = np.random.default_rng(1)
    weights = {
        key: value + random.uniform(0.1, 0.6, value.shape).astype(np.float32)
        for key, value in model.weights.items()
        if value.ndim == 1 or key.endswith(".implicit")
    }
    return replace(model, weights=model.weights | weights)


def save_state_dict(path, arrays, **options):
    torch.save({key: torch.tensor(value) for key, value in arrays.items()}, path, **options)
    return path


def run(model, images=None):
    """The raw maps, on seeded noise by default."""
    if images is None:
        images = np.random.default_rng(2).random((1, 3, 64, 128), np.float32)
    with torch.inference_mode():
        return [raw.numpy() for raw in Network(model)(torch.from_numpy(images))]
