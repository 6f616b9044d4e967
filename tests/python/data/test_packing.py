"""Map-style `datasets`, and Packed."""

import pickle
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import samestep
from support import need, randperm, shuffled

DOCUMENTS = [
    list(range(100 * i, 100 * i + n)) for i, n in enumerate([3, 0, 19, 8, 5, 1, 7, 2, 4], 1)
]


def stored(folder, kind="parquet", rows=DOCUMENTS):
    datasets = need("datasets")
    table = datasets.Dataset.from_dict(
        {"input_ids": rows, "text": ["raw"] * len(rows), "id": range(len(rows))}
    )
    if kind == "arrow":
        table.save_to_disk(str(folder / "arrow"), num_shards=3)
        return datasets.load_from_disk(str(folder / "arrow"))
    getattr(table, f"to_{kind}")(str(folder / f"data.{kind}"))
    return datasets.load_dataset(
        kind, data_files=str(folder / f"data.{kind}"), split="train", cache_dir=str(folder)
    )


def tokens_of(packed):
    """Each document's tokens, put together again from the rows."""
    pieces = {}
    for index, row in enumerate(packed):
        for number, (document, offset, length) in enumerate(packed.segments(index), 1):
            own = row["segment_ids"] == number
            assert row["position_ids"][own].tolist() == list(range(length))
            assert row["labels"][own].tolist() == [-100, *row["input_ids"][own][1:].tolist()]
            pieces[document, offset] = row["input_ids"][own].tolist()
        assert set(row["labels"][row["segment_ids"] == 0].tolist()) <= {-100}
        assert set(row) == {"input_ids", "labels", "position_ids", "segment_ids"}
    documents = [[] for _ in packed.dataset]
    for (document, _), piece in sorted(pieces.items()):
        documents[document] += piece
    return documents


@pytest.mark.parametrize("kind", ["parquet", "arrow", "json"])
def test_datasets_keep_their_bulk_fetch_and_their_files(tmp_path, kind, monkeypatch):
    dataset, calls = stored(tmp_path, kind).select_columns(["id", "text"]), []
    fetch = type(dataset).__getitems__
    monkeypatch.setattr(
        type(dataset), "__getitems__", lambda self, keys: calls.append(keys) or fetch(self, keys)
    )
    loader = shuffled(dataset)
    calls.clear()
    batch = next(iter(loader))
    assert [batch["id"].tolist()] == calls == [randperm(9, 7)[:4]]
    assert batch["text"] == ["raw"] * 4


def test_a_random_transform_is_keyed_for_each_sample(tmp_path):
    dataset = stored(tmp_path).with_transform(lambda rows: {"draw": torch.rand(len(rows["id"]))})
    assert torch.equal(
        *(torch.cat([batch["draw"] for batch in shuffled(dataset, size)]) for size in (2, 5))
    )


@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_every_token_appears_once_from_any_source(tmp_path, strategy):
    datasets, arrow = need("datasets"), stored(tmp_path, "arrow")
    large = arrow.cast_column("input_ids", datasets.LargeList(datasets.Value("uint16")))
    fixed = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3, 4], [5, 6]]}).cast_column(
        "input_ids", datasets.Sequence(datasets.Value("int32"), 2)
    )
    views = [
        arrow,
        arrow.shuffle(seed=1),
        arrow.select(range(2, 8)),
        arrow.filter(lambda row: row["id"] % 2),
        large,
        fixed.select([1, 2]),
    ]
    for source in views:
        assert tokens_of(samestep.Packed(source, 8, strategy=strategy)) == [
            list(row) for row in source["input_ids"]
        ]
    for source in (DOCUMENTS, [{"input_ids": torch.tensor(row)} for row in DOCUMENTS]):
        assert tokens_of(samestep.Packed(source, 8, strategy=strategy)) == DOCUMENTS


def test_packed_loads_alike_in_every_way_and_pickles_as_paths(tmp_path):
    packed = samestep.Packed(
        stored(tmp_path, rows=[list(range(n, 40 * n)) for n in range(99)]), 512
    )
    assert len(pickle.dumps(packed)) < 10_000
    stock = next(iter(DataLoader(packed, 4, sampler=randperm(len(packed), 7))))
    spawned = DataLoader(packed, 4, True, num_workers=1, multiprocessing_context="spawn")
    for loader in (shuffled(packed), samestep.prepare(spawned, seed=7, device="cpu")):
        for batch in (next(iter(loader)), loader.batch_at(0, 0)):
            assert all(torch.equal(batch[name], stock[name]) for name in stock)


def test_ordinary_text_fills_the_rows():
    paragraphs = [part for text in topics.values() for part in text.split("\n\n\n")]
    packed = samestep.Packed(
        [np.ones(len(re.findall(r"\w+|\S", text)), int) for text in paragraphs], 512
    )
    assert packed.tokens / (512 * len(packed)) > 0.99


def test_packed_refuses(tmp_path):
    datasets, dataset = need("datasets"), stored(tmp_path)
    for source in (dataset, list(dataset)):
        with pytest.raises(ValueError, match=r"no column 'ids', only \['input_ids'"):
            samestep.Packed(source, 8, column="ids")
        with pytest.raises(TypeError, match="Tokenize"):
            samestep.Packed(source, 8, column="text")
    for bad in (None, [2, None]):
        holed = datasets.Dataset.from_dict({"input_ids": [[1], bad, [3]]})
        with pytest.raises(ValueError, match=r"row 1 .*filter"):
            samestep.Packed(holed, 8)
        assert tokens_of(samestep.Packed(holed.select([0, 2]), 8)) == [[1], [3]]
    with pytest.raises(TypeError, match="streaming"):
        samestep.Packed(dataset.to_iterable_dataset(), 8)
    with pytest.raises(ValueError, match="no token"):
        samestep.Packed(dataset.select([]), 8)
    with pytest.raises(IndexError, match="got 99"):
        samestep.Packed(dataset, 8)[99]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_mask_has_the_dtype_of_the_query_in_attention(dtype):
    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if "attention" in str(op):
                seen.append(options["attn_mask"].dtype)
            return op(*arguments, **(options or {}))

    rows, seen = samestep.Packed([[7, 8], [5]], length=3), []
    (batch,) = DataLoader(rows, collate_fn=samestep.PackedCollator(), num_workers=1)
    mask, query = batch["attention_mask"].to("cpu", copy=True)[..., :3], torch.ones(1, 1, 3, 3)
    query = query.to(dtype)
    with Kernels():
        output = torch.nn.functional.scaled_dot_product_attention(
            query, query, query, attn_mask=mask
        )
    assert seen == [dtype]
    assert type(output) is type(mask + query) is torch.Tensor
