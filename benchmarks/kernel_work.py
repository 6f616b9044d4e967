"""The work that the portable kernels are timed with. Each function returns calls by their names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Call = Callable[[], Any]
#: Each makes its inputs only when it is asked, so that a process holds one piece of work at a time.
Work = dict[str, Callable[[], Call]]


def _product(numpy: bool, rows: int, depth: int, columns: int, turned: str = "") -> Call:
    left = torch.randn(depth, rows).T if turned == "left" else torch.randn(rows, depth)
    right = torch.randn(columns, depth).T if turned == "right" else torch.randn(depth, columns)
    a, b = (left.numpy(), right.numpy()) if numpy else (left, right)
    return lambda: a @ b


def products(numpy: bool) -> Work:
    """The last three are those of one linear layer's forward and backward pass."""
    return {
        "1024 x 1024 x 1024": partial(_product, numpy, 1024, 1024, 1024),
        "2048 x 2048 x 2048": partial(_product, numpy, 2048, 2048, 2048),
        "2048 x 768 x 3072, right transposed": partial(_product, numpy, 2048, 768, 3072, "right"),
        "2048 x 3072 x 768": partial(_product, numpy, 2048, 3072, 768),
        "3072 x 2048 x 768, left transposed": partial(_product, numpy, 3072, 2048, 768, "left"),
    }


def _step(model: nn.Module, loss_of: Callable[[], torch.Tensor]) -> Call:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        loss_of().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _transformer(kind: str, config: str, **options: Any) -> Call:
    import transformers

    model = getattr(transformers, kind)(getattr(transformers, config)(**options)).train()
    tokens = torch.randint(1000, (2, 256))
    inputs = {"input_ids": tokens, "labels": tokens}
    if kind.startswith("ViT"):
        inputs = {"pixel_values": torch.randn(3, 3, 224, 224), "labels": torch.randint(2, (3,))}
    return _step(model, lambda: model(**inputs).loss)


def _convolutional(name: str) -> Call:
    import torchvision

    model = torchvision.models.get_model(name)
    images, labels = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    return _step(model, lambda: F.cross_entropy(model(images), labels))


def steps() -> Work:
    options = {"num_hidden_layers": 4}
    return {
        "GPT-2": partial(_transformer, "GPT2LMHeadModel", "GPT2Config", **options),
        "BERT": partial(_transformer, "BertForMaskedLM", "BertConfig", **options),
        "ViT": partial(_transformer, "ViTForImageClassification", "ViTConfig", **options),
        "ResNet-18": partial(_convolutional, "resnet18"),
        "MobileNetV3": partial(_convolutional, "mobilenet_v3_large"),
    }


def _both_ways(function: Callable[..., Any], *shapes: tuple[int, ...], **options: Any) -> Call:
    """The forward and the backward pass, for inputs of these shapes."""
    inputs = [(torch.rand(shape, **options) + 0.1).requires_grad_() for shape in shapes]
    weights = torch.rand_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, weights)


def _layer(module: Callable[[], nn.Module], shape: tuple[int, ...], last: bool = False) -> Call:
    layer, x = module(), torch.randn(shape)
    if last:
        layer = layer.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    leaves = [x.requires_grad_(), *layer.parameters()]

    def forward() -> Any:
        return result[0] if isinstance(result := layer(x), tuple) else result

    weights = torch.rand_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, weights)


def _optimizer(kind: Any, **options: Any) -> Call:
    weights = [nn.Parameter(torch.randn(512, 512)) for _ in range(8)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return kind(weights, lr=1e-4, **options).step  # type: ignore[no-any-return]


def _in_place(name: str, *arguments: Any) -> Call:
    return partial(getattr(torch.empty(1 << 20), name), *arguments)


def ops() -> Work:
    rows, image, heads = (2048, 768), (16, 64, 56, 56), (4, 12, 512, 64)
    labels = torch.randint(768, (2048,))
    functions: dict[str, Any] = {
        name: getattr(torch, name)
        for name in ("exp", "log", "tanh", "sigmoid", "erf", "sqrt", "rsqrt", "sin", "log1p")
    }
    functions |= {name: getattr(F, name) for name in ("gelu", "silu", "elu", "softplus", "mish")}
    functions |= {
        "hardswish": F.hardswish,
        "pow": lambda x: x**1.7,
        "clamp": lambda x: x.clamp(0.3, 0.8),
        "dropout": F.dropout,
        "sum": torch.sum,
        "sum of rows": lambda x: x.sum(1),
        "sum of columns": lambda x: x.sum(0),
        "variance": lambda x: x.var(1),
        "norm": torch.linalg.vector_norm,
        "cumsum": lambda x: x.cumsum(1),
        "softmax": lambda x: x.softmax(1),
        "softmax of columns": lambda x: x.softmax(0),
        "cross entropy": lambda x: F.cross_entropy(x, labels),
        "embedding": lambda x: F.embedding(labels, x),
        "index_add": lambda x: x.index_add(0, labels, x),
    }
    layers: dict[str, tuple[Any, ...]] = {
        "layer norm": (partial(nn.LayerNorm, 768), rows),
        "RMS norm": (partial(nn.RMSNorm, 768), rows),
        "batch norm": (partial(nn.BatchNorm2d, 64), image),
        "batch norm, channels last": (partial(nn.BatchNorm2d, 64), image, True),
        "group norm": (partial(nn.GroupNorm, 32, 64), image),
        "convolution, 3 x 3": (partial(nn.Conv2d, 64, 64, 3, padding=1), image),
        "the same, channels last": (partial(nn.Conv2d, 64, 64, 3, padding=1), image, True),
        "convolution, 1 x 1": (partial(nn.Conv2d, 64, 128, 1), image),
        "convolution, strided": (partial(nn.Conv2d, 64, 128, 3, 2, 1), image),
        "convolution, small image": (partial(nn.Conv2d, 512, 512, 3, padding=1), (16, 512, 7, 7)),
        "convolution, grouped": (partial(nn.Conv2d, 64, 64, 3, padding=1, groups=4), image),
        "convolution, depthwise": (partial(nn.Conv2d, 64, 64, 3, padding=1, groups=64), image),
        "convolution, transposed": (partial(nn.ConvTranspose2d, 64, 32, 4, 2, 1), (8, 64, 32, 32)),
        "convolution, 1-D": (partial(nn.Conv1d, 80, 256, 3, padding=1), (4, 80, 1500)),
        "convolution, 3-D": (partial(nn.Conv3d, 16, 32, 3, padding=1), (2, 16, 24, 24, 24)),
        "max pooling": (partial(nn.MaxPool2d, 3, 2, 1), image),
        "average pooling": (partial(nn.AvgPool2d, 2), image),
        "bilinear resizing": (partial(nn.UpsamplingBilinear2d, scale_factor=2), (8, 64, 32, 32)),
        "LSTM": (partial(nn.LSTM, 256, 256), (64, 32, 256)),
        "small LSTM": (partial(nn.LSTM, 32, 32), (64, 8, 32)),
        "GRU": (partial(nn.GRU, 256, 256), (64, 32, 256)),
    }
    sample = partial(F.grid_sample, align_corners=False)
    lengths: dict[str, Any] = {"input_lengths": [200] * 16, "target_lengths": [40] * 16}
    ctc = partial(F.ctc_loss, targets=torch.randint(1, 32, (16, 40)), **lengths)
    attend = F.scaled_dot_product_attention
    return {
        **{name: partial(_both_ways, function, rows) for name, function in functions.items()},
        "softmax of channels": partial(_both_ways, partial(F.log_softmax, dim=1), (4, 21, 96, 96)),
        "grid_sample": partial(_both_ways, sample, (8, 16, 64, 64), (8, 64, 64, 2)),
        "CTC loss": partial(_both_ways, ctc, (200, 16, 32)),
        "distances": partial(_both_ways, partial(torch.cdist, p=1), (256, 128), (256, 128)),
        "squared error": partial(_both_ways, F.mse_loss, rows, rows),
        "matrix times vector": partial(_both_ways, torch.mv, rows, (768,)),
        "small products": partial(_both_ways, torch.bmm, (48, 128, 64), (48, 64, 128)),
        "thin product": partial(_both_ways, F.linear, (8, 768), (3072, 768)),
        "product, bfloat16": partial(_both_ways, F.linear, (512, 768), rows, dtype=torch.bfloat16),
        "GELU, bfloat16": partial(_both_ways, F.gelu, rows, dtype=torch.bfloat16),
        "attention": partial(_both_ways, attend, heads, heads, heads),
        "causal attention": partial(_both_ways, partial(attend, is_causal=True), *[heads] * 3),
        **{name: partial(_layer, *layer) for name, layer in layers.items()},
        "uniform draws": partial(_in_place, "uniform_"),
        "normal draws": partial(_in_place, "normal_"),
        "Bernoulli draws": partial(_in_place, "bernoulli_", 0.1),
        "SGD": partial(_optimizer, torch.optim.SGD, momentum=0.9),
        "AdamW": partial(_optimizer, torch.optim.AdamW),
        "AdamW, fused": partial(_optimizer, torch.optim.AdamW, fused=True),
        "Muon": partial(_optimizer, torch.optim.Muon),
        "tiny ops": partial(_both_ways, lambda x, y: (x @ y).tanh().sum(), (8, 8), (8, 8)),
    }
