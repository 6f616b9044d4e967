"""Packed rows with labels and masks, and real transformers models that are given them."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import samestep
from samestep import Packed, PackedCollator
from support import need

row = pytest.mark.row
TOKENS = [[5, 6, 7, 8, 9], [10, 11, 12], [13, 14, 15, 16, 17, 18, 19], [20, 21]]
CHATS = [
    {
        "input_ids": tokens,
        "labels": [-100 if i < 2 else token for i, token in enumerate(tokens)],
        "weight": [token / 2 for token in tokens],
        "odd": [token % 2 == 1 for token in tokens],
        "topic": 3,
    }
    for tokens in TOKENS
]


def forms(documents):
    table = need("datasets").Dataset.from_list(documents)
    arrays = [{name: np.array(value) for name, value in one.items()} for one in documents]
    return (
        documents,
        arrays,
        table,
        table.with_format("torch"),
        table.with_transform(dict),
    )


@pytest.mark.parametrize("strategy", ["whole", "best_fit", "concat"])
def test_labels_and_kept_columns_follow_their_tokens(strategy):
    length = 9 if strategy == "whole" else 4
    for documents in forms(CHATS):
        rows = Packed(documents, length, strategy=strategy, keep=["weight", "odd"], pad_id=1)
        batch = next(
            iter(samestep.prepare(DataLoader(pickle.loads(pickle.dumps(rows)), 9), device="cpu"))
        )
        assert (batch["weight"].dtype, batch["odd"].dtype) == (torch.float32, torch.int64)
        for i in range(len(rows)):
            for name, padding in (("input_ids", 1), ("labels", -100), ("weight", 0), ("odd", 0)):
                expected = []
                for document, offset, count in rows.segments(i):
                    piece = CHATS[document][name][offset : offset + count]
                    expected += [-100, *piece[1:]] if name == "labels" else piece
                expected += [padding] * (length - len(expected))
                assert batch[name][i].tolist() == rows[i][name].tolist() == expected


def test_whole_never_splits_and_says_what_becomes_of_long_documents():
    def pieces(**options):
        rows = Packed(TOKENS, 5, strategy="whole", **options)
        return sorted(
            segment for i in range(len(rows)) for segment in rows.segments(i)
        ), rows.tokens

    with pytest.raises(ValueError, match=r"document 2 has 7 tokens, and a row holds 5.*too_long"):
        pieces()
    assert pieces(too_long="drop") == ([(0, 0, 5), (1, 0, 3), (3, 0, 2)], 10)
    assert pieces(too_long="truncate") == ([(0, 0, 5), (1, 0, 3), (2, 0, 5), (3, 0, 2)], 15)


@row("packed documents under the default collate")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_stock_model_keeps_documents_apart_under_the_default_collate(prepared, workers):
    transformers, ids = need("transformers"), torch.randint(4, 32, (4, 6))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    loader = torch.utils.data.DataLoader(Packed(ids.tolist(), 12), 2, num_workers=workers)
    (batch,) = samestep.prepare(loader) if prepared else loader
    moved = {name: column.to("cpu", copy=True) for name, column in batch.items()}
    torch.testing.assert_close(model(**moved).loss, model(ids, labels=ids).loss)


@row("a loss mask in the documents of `Packed`")
def test_masks_become_labels_and_what_is_refused():
    masked = [
        {
            "input_ids": tokens,
            "completion_mask": [int(i != 1) for i in range(len(tokens))],
            "labels": 0,
        }
        for tokens in TOKENS
    ]
    for documents in forms(masked):
        first = Packed(documents, 8)[0]
        assert first["labels"][1:3].tolist() == [-100, first["input_ids"][2]]
        assert "completion_mask" not in first
    for documents in forms([*CHATS, {**CHATS[0], "labels": [1]}]):
        with pytest.raises(
            ValueError, match="'labels' must have one value for each token; row 4 has 1 for 5"
        ):
            Packed(documents, 8)
    for options, kind, words in [
        ({"keep": ["attention_mask"]}, ValueError, "no longer separates documents"),
        ({"keep": "labels"}, ValueError, "has labels already"),
        ({"keep": ["missing"]}, ValueError, "no column 'missing'"),
        ({"keep": ["topic"]}, TypeError, "topic"),
        ({"pad_id": None}, TypeError, "eos_token_id"),
        ({"too_long": "drop"}, ValueError, 'with the strategy "whole"'),
    ]:
        for documents in forms(CHATS):
            with pytest.raises(kind, match=words):
                Packed(documents, 8, **options)


def tiny(kind, attention):
    transformers = need("transformers")
    shape = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    more = {"bos_token_id": 0, "eos_token_id": 0}
    if kind != "gpt2":
        more.update(intermediate_size=16, num_key_value_heads=2)
    if kind == "mistral":
        more.update(sliding_window=3)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.5, **shape, **more)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("separation", ["mask", "positions", "lengths"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_each_documents_logits_are_those_of_it_alone(kind, separation, attention):
    model, rows = tiny(kind, attention), Packed(CHATS, 11, strategy="whole", pad_id=1)
    collate = PackedCollator(
        separation, window=3 if (kind, separation) == ("mistral", "mask") else None
    )
    (batch,) = samestep.prepare(DataLoader(rows, 2, collate_fn=collate), device="cpu")
    packed = model(**batch).logits.view(2, 11, -1)
    crossed = model(batch["input_ids"].view(2, 11)).logits
    for i in range(2):
        alone = torch.cat(
            [model(torch.tensor([TOKENS[s.document]])).logits[0] for s in rows.segments(i)]
        )
        torch.testing.assert_close(packed[i, : len(alone)], alone, rtol=1e-4, atol=1e-4)
        assert not torch.allclose(crossed[i, : len(alone)], alone, atol=1e-2)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_masked_tokens_give_no_gradient(attention):
    model = tiny("llama", attention)
    masked = [{"input_ids": t, "completion_mask": [i >= 2 for i in range(len(t))]} for t in TOKENS]
    alone = sum(
        model(
            torch.tensor([chat["input_ids"]]),
            labels=torch.tensor([chat["labels"]]),
            num_items_in_batch=9,
        ).loss
        for chat in CHATS[:3]
    )
    expected = torch.autograd.grad(alone, list(model.parameters()))
    for rows in (
        Packed(CHATS, 11, strategy="whole"),
        Packed(masked, 11, strategy="whole", keep="completion_mask"),
    ):
        batch = PackedCollator()([rows[0], rows[1]])
        output = model(**batch)
        of_logits, *gradients = torch.autograd.grad(
            output.loss, [output.logits, *model.parameters()]
        )
        assert of_logits[:, :-1].any(-1).equal(batch["labels"][:, 1:] != -100)
        torch.testing.assert_close(gradients, list(expected), rtol=1e-3, atol=1e-4)


def test_lengths_are_those_of_transformers_own_flattening():
    rows = Packed(TOKENS, 10, strategy="whole")
    ours = PackedCollator("lengths")([rows[0], rows[1]])
    documents = [TOKENS[s.document] for i in range(2) for s in rows.segments(i)] + [[0] * 3]
    flatten = need("transformers").DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    theirs = flatten([{"input_ids": tokens} for tokens in documents])
    del theirs["labels"]
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs)
