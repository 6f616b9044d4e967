"""Small stock models. As a program, it trains those that are named and prints their digests.

The arguments are the thread count and then the names.
"""

import json
import sys

import torch
from torch import nn

import samestep

WIDTH = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
LAYERS = {**WIDTH, "num_attention_heads": 4}
VOCABULARY = 300


def tokens():
    return torch.randint(3, VOCABULARY, (4, 48))


def padding():
    return (torch.arange(48) < torch.tensor([48, 40, 17, 48])[:, None]).long()


def from_transformers(model, config, inputs, **options):
    def make():
        import transformers

        built = getattr(transformers, model)(getattr(transformers, config)(**options))
        return built, lambda: built(**inputs()).loss

    return make


def text():
    return {"input_ids": (ids := tokens()), "labels": ids, "attention_mask": padding()}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}


def speech():
    return {"input_features": torch.randn(4, 16, 64), "labels": tokens()}


def from_torchvision(name, **options):
    def make():
        import torchvision

        model = torchvision.models.get_model(name, num_classes=10, **options)
        return model, lambda: nn.functional.cross_entropy(
            model(torch.randn(4, 3, 48, 48)), torch.randint(10, (4,)), label_smoothing=0.1
        )

    return make


def unet():
    import diffusers

    model = diffusers.UNet2DModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    schedule = diffusers.DDPMScheduler()

    def loss():
        clean, noise = torch.rand(2, 3, 16, 16), torch.randn(2, 3, 16, 16)
        times = torch.randint(1000, (2,))
        guess = model(schedule.add_noise(clean, noise, times), times).sample
        return nn.functional.mse_loss(guess, noise)

    return model, loss


def recurrent(kind):
    def make():
        layers = kind(48, 64, num_layers=2, dropout=0.1, bidirectional=True, batch_first=True)
        model = nn.ModuleList([nn.Embedding(VOCABULARY, 48), layers, nn.Linear(128, VOCABULARY)])

        def loss():
            logits = model[2](model[1](model[0](ids := tokens()))[0])
            return nn.functional.cross_entropy(logits.transpose(1, 2), ids)

        return model, loss

    return make


def plain():
    """It has the usual layers, and needs no package that is slow to import."""
    images = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten(2)
    model = nn.Sequential(
        *images, nn.Linear(49, 32), nn.TransformerEncoderLayer(32, 2, 64, 0, "gelu")
    )
    return model, lambda: nn.functional.cross_entropy(
        model(torch.randn(4, 3, 16, 16)), torch.randint(16, (4, 32))
    )


IDS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DECODER = {**LAYERS, **IDS, "num_key_value_heads": 2}
HALVES = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
#: Each makes a model, and a function that returns its loss on a random batch.
MODELS = {
    "gpt2": from_transformers(
        "GPT2LMHeadModel", "GPT2Config", text, n_embd=96, n_layer=2, n_head=4, **IDS
    ),
    "llama": from_transformers("LlamaForCausalLM", "LlamaConfig", text, **DECODER),
    "mixtral": from_transformers(
        "MixtralForCausalLM", "MixtralConfig", text, output_router_logits=True, **DECODER
    ),
    "bert": from_transformers("BertForMaskedLM", "BertConfig", text, **LAYERS, **IDS),
    "t5": from_transformers(
        "T5ForConditionalGeneration",
        "T5Config",
        text,
        d_model=96,
        d_ff=160,
        num_layers=2,
        decoder_start_token_id=0,
        **IDS,
    ),
    "vit": from_transformers(
        "ViTForImageClassification", "ViTConfig", images, image_size=32, patch_size=4, **LAYERS
    ),
    "whisper": from_transformers(
        "WhisperForConditionalGeneration",
        "WhisperConfig",
        speech,
        d_model=96,
        num_mel_bins=16,
        max_source_positions=32,
        decoder_start_token_id=1,
        **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in HALVES.items()},
        **IDS,
    ),
    "convnext": from_transformers(
        "ConvNextForImageClassification",
        "ConvNextConfig",
        images,
        hidden_sizes=[24, 48, 64, 96],
        depths=[1, 1, 2, 1],
        drop_path_rate=0.1,
    ),
    "resnet": from_torchvision("resnet18"),
    "mobilenet": from_torchvision("mobilenet_v3_small"),
    "unet": unet,
    "plain": plain,
    "lstm": recurrent(nn.LSTM),
    "gru": recurrent(nn.GRU),
}


def train(name, steps=2, dtype=None, optimizer=torch.optim.AdamW):
    """Returns the model, and its losses. `dtype` is that of autocast."""
    torch.manual_seed(0)
    model, loss_of = MODELS[name]()
    stepper, losses = optimizer(model.parameters(), lr=1e-3), []
    for _ in range(steps):
        stepper.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            losses.append(loss_of())
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        stepper.step()
    return model, torch.stack(losses).detach()


def digest_of(name, **options):
    with samestep.deterministic(portable=True):
        model, losses = train(name, **options)
    assert losses.isfinite().all()
    everything = [x.flatten().float() for x in (losses, *model.state_dict().values())]
    return int(torch.ops.samestep.digest(torch.cat(everything)))


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    print(json.dumps({name: digest_of(name) for name in sys.argv[2:] or MODELS}))
