"""TokenFiles, on files that megatron-core and NumPy have written."""

import gzip
import os
import pickle
import random
import re
import struct
import tarfile

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import samestep
from megatron_data import megatron
from samestep import Packed, TokenFiles
from support import need, shuffled

row = pytest.mark.row
rng = random.Random(0)
DOCUMENTS = [[rng.randrange(100) for _ in range(rng.choice([0, 1, 5, 40]))] for _ in range(50)]


def write_pair(prefix, documents=DOCUMENTS, dtype=np.uint16, sentences=False, **options):
    need("megatron")
    builder = megatron("indexed_dataset").IndexedDatasetBuilder(f"{prefix}.bin", dtype, **options)
    for document in documents:
        lengths = (
            [len(document) // 2, len(document) - len(document) // 2]
            if sentences
            else [len(document)]
        )
        builder.add_document(torch.tensor(document, dtype=torch.long), lengths, [0] * len(lengths))
    builder.finalize(f"{prefix}.idx")
    return prefix


def listed(files):
    return [document.tolist() for document in files]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_megatron_pairs_by_any_of_their_names(tmp_path, dtype):
    prefix = write_pair(tmp_path / "v1.2_text", dtype=dtype)
    for path in (prefix, f"{prefix}.bin", f"{prefix}.idx", os.fsencode(prefix)):
        assert listed(TokenFiles(path)) == DOCUMENTS
    for name, options in (("split", {"sentences": True}), ("modes", {"multimodal": True})):
        assert (
            listed(TokenFiles(write_pair(tmp_path / name, dtype=dtype, **options), dtype))
            == DOCUMENTS
        )


@pytest.mark.parametrize(
    "dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
)
def test_numpy_and_raw_arrays(tmp_path, dtype):
    limits = np.iinfo(dtype)
    array = np.array([[limits.min, 1, 2], [3, 4, min(limits.max, 2**62)]], dtype)
    for version in (1, 2, 3):
        with open(tmp_path / f"{version}.npy", "wb") as file:
            np.lib.format.write_array(file, array, (version, 0))
    np.save(tmp_path / "flat.npy", array.ravel())
    array.tofile(tmp_path / "raw.bin")
    (tmp_path / "empty").touch()
    names = "1.npy", "2.npy", "empty", "3.npy", "flat.npy", "raw.bin"
    files = TokenFiles([tmp_path / name for name in names], getattr(torch, dtype))
    assert listed(files) == [
        *array.tolist() * 2,
        [],
        *array.tolist(),
        *[array.ravel().tolist()] * 2,
    ]
    assert files.tokens == 30 and files.locate(-3) == (tmp_path / "3.npy", 1)


@pytest.mark.parametrize(
    "options", [{"strategy": "concat"}, {}, {"strategy": "whole", "too_long": "drop"}], ids=str
)
def test_rows_are_those_of_the_same_documents_in_lists(tmp_path, options):
    paths = (
        write_pair(tmp_path / "a", DOCUMENTS[:20]),
        write_pair(tmp_path / "b", DOCUMENTS[20:], np.int32),
    )
    rows, expected = Packed(TokenFiles(paths), 16, **options), Packed(DOCUMENTS, 16, **options)
    assert len(pickle.dumps(rows)) < 1000
    for loader in (shuffled(rows), shuffled(pickle.loads(pickle.dumps(rows)), workers=1)):
        torch.testing.assert_close(list(loader), list(shuffled(expected)))
    assert all(rows.segments(i) == expected.segments(i) for i in range(len(rows)))


def test_a_trillion_tokens_are_never_gone_through(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2 * 10**12)
    mapped = np.memmap(tmp_path / "sparse", np.uint16, "r")
    for documents in (TokenFiles(tmp_path / "sparse", np.uint16), [mapped]):
        rows = Packed(documents, 1000, strategy="concat")
        assert len(rows) == 10**9 and next(iter(shuffled(rows, order="block")))[
            "input_ids"
        ].shape == (4, 1000)


def patched(path, offset, data):
    contents = bytearray(path.read_bytes())
    contents[offset : offset + len(data)] = data
    path.write_bytes(contents)


@pytest.mark.parametrize(
    ("offset", "data", "field"),
    [
        (0, b"X", "magic"),
        (9, b"\2", "version"),
        (17, b"\7", "dtype code"),
        (17, b"\4", "sequence (pointers end|length)"),
        (18, struct.pack("<Q", 2**63), "sequence count"),
        (26, struct.pack("<Q", 2**40), "document count"),
        (26, struct.pack("<Q", 49), "bytes follow"),
        (34 + 4 * 7, struct.pack("<i", -1), "sequence length 7"),
        (34 + 200 + 8 * 7, struct.pack("<q", 2**62), "sequence pointer 7"),
        (34 + 600 + 8 * 7, struct.pack("<q", 51), "document index 7"),
        (34 + 600 + 8 * 50, struct.pack("<q", 49), "document indices"),
    ],
)
def test_a_wrong_index_names_the_file_and_the_field(tmp_path, offset, data, field):
    patched(write_pair(tmp_path / "a").with_suffix(".idx"), offset, data)
    with pytest.raises(ValueError, match=f"a.idx cannot be used: .*{field}"):
        listed(TokenFiles(tmp_path / "a"))


def test_every_truncation_is_refused(tmp_path):
    write_pair(tmp_path / "a", DOCUMENTS[:4])
    np.save(tmp_path / "b.npy", np.arange(6, dtype=np.uint16).reshape(2, 3))
    for name in ("a.idx", "a.bin", "b.npy"):
        whole = (path := tmp_path / name).read_bytes()
        for size in range(len(whole)):
            path.write_bytes(whole[:size])
            with pytest.raises(ValueError, match=r"cannot be used|has no header"):
                TokenFiles(path)
        path.write_bytes(whole)


def test_other_mistakes_name_their_cause(tmp_path):
    ones = np.ones((2, 3), np.int32)
    for array, field in [
        (ones.astype(float), "descr"),
        (ones.astype(">i4"), "descr"),
        (ones.astype(object), "descr"),
        (np.asfortranarray(ones), "fortran_order"),
        (ones[None], "shape"),
    ]:
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(ValueError, match=f"a.npy cannot be used: its {field}"):
            TokenFiles(tmp_path / "a.npy")
    np.save(tmp_path / "a.npy", ones)
    (raw := tmp_path / "raw\x1b.bin").write_bytes(b"abc")
    os.mkfifo(tmp_path / "pipe")
    for arguments, kind, words in [
        ((raw,), ValueError, re.escape(r"raw\x1b.bin has no header") + ".*needs a dtype"),
        ((raw, "uint16"), ValueError, "3 bytes is no whole number"),
        ((raw, "float32"), ValueError, "integer type"),
        ((raw, ">u2"), ValueError, "integer type"),
        ((raw, "tokens"), TypeError, "dtype"),
        ((tmp_path / "a.npy", "uint16"), ValueError, "a.npy is int32; got uint16"),
        (([],), ValueError, "got none"),
        (({raw},), TypeError, "Sort it"),
        ((tmp_path / "missing",), FileNotFoundError, "missing"),
        ((tmp_path,), IsADirectoryError, "cannot read"),
        ((tmp_path / "pipe", "uint8"), OSError, "cannot read"),
    ]:
        with pytest.raises(kind, match=words):
            TokenFiles(*arguments)


@row("token files that have changed since a state was saved")
def test_a_state_notices_other_files_but_not_moved_or_appended_ones(tmp_path):
    def mixed(*sources, strategy="concat", **options):
        parts = [
            Packed(TokenFiles([tmp_path / f"{n}.npy" for n in names]), 4, strategy=strategy)
            for names in sources
        ]
        sampler = samestep.MixtureSampler(list(map(len, parts)), [1, 1], 20, **options)
        return samestep.prepare(DataLoader(ConcatDataset(parts), 2, sampler=sampler), device="cpu")

    for name, first in zip("abcd", (0, 1, 2, 0), strict=True):
        np.save(tmp_path / f"{name}.npy", np.arange(first, first + 40))
    state = mixed("ab", "c").state_dict()
    mixed("db", "c").load_state_dict(state)
    mixed("abc", "c", "a", initial_sizes=[20, 10]).load_state_dict(state)
    for other, source in (
        (mixed("ba", "c"), 0),
        (mixed("ab", "a"), 1),
        (mixed("ab", "c", strategy="best_fit"), 0),
    ):
        with pytest.raises(ValueError, match=f"token files of source {source}"):
            other.load_state_dict(state)
    pickled = pickle.dumps(TokenFiles(tmp_path / "a.npy"))
    patched(tmp_path / "a.npy", 200, b"\xff")
    with pytest.raises(ValueError, match="token files of source 0"):
        mixed("ab", "c").load_state_dict(state)
    with pytest.raises(ValueError, match="have changed"):
        pickle.loads(pickled)


TOKENS = (np.arange(400) * 7919 % 50000).astype(np.uint16)


@row("a file of tokens whose name misleads")
def test_files_are_told_by_their_content(tmp_path):
    for magic, version, dtype in (20240520, 1, np.uint16), (20240801, 7, np.uint32):
        header = np.zeros(256, np.int32)
        header[:3] = magic, version, len(TOKENS)
        (path := tmp_path / f"{magic}.bin").write_bytes(
            header.tobytes() + TOKENS.astype(dtype).tobytes()
        )
        assert listed(TokenFiles(path)) == listed(TokenFiles(path, dtype)) == [TOKENS.tolist()]
        path.write_bytes(path.read_bytes()[:-4])
        with pytest.raises(ValueError, match=f"{magic}.bin"):
            TokenFiles(path)
    TOKENS.tofile(bare := tmp_path / "bare.npy")
    with (named := tmp_path / "named.bin").open("wb") as file:
        np.save(file, TOKENS)
    assert listed(TokenFiles([bare, named], "uint16")) == [TOKENS.tolist()] * 2
    write_pair(tmp_path / "part0"), write_pair(tmp_path / "part1")
    assert listed(TokenFiles(sorted(tmp_path.glob("part*")))) == DOCUMENTS * 2
    assert listed(TokenFiles([tmp_path / "part0"] * 2)) == DOCUMENTS * 2


def test_what_is_plainly_no_array_is_refused_by_name(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", tokens=TOKENS)
    (tmp_path / "b.bin").write_bytes(gzip.compress(TOKENS.tobytes()))
    (tmp_path / "c.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    with tarfile.open(tmp_path / "d.bin", "w") as archive:
        archive.add(tmp_path / "c.bin", "tokens")
    os.rename(f"{write_pair(tmp_path / 'pair')}.idx", tmp_path / "e.raw")
    kinds = {"a.npz": "zip", "b.bin": "gzip", "c.bin": "Git LFS", "d.bin": "tar", "e.raw": "index"}
    for name, kind in kinds.items():
        with pytest.raises(ValueError, match=f"{name}.*{kind}"):
            TokenFiles(tmp_path / name, "uint16")


def test_a_separator_ends_documents(tmp_path):
    np.array([5, 6, 0, 0, 7, 0, 8], np.uint16).tofile(path := tmp_path / "flat")
    files = pickle.loads(pickle.dumps(TokenFiles([path, path], "uint16", separator=0)))
    assert listed(files) == [[5, 6, 0], [0], [7, 0], [8]] * 2
    assert files.locate(6) == (path, 2) and files.tokens == 14
    assert Packed(files, 7, strategy="concat")[0]["position_ids"].tolist() == [0, 1, 2, 0, 0, 1, 0]
    state = shuffled(Packed(files, 7, strategy="concat")).state_dict()
    with pytest.raises(ValueError, match="files"):
        shuffled(Packed(TokenFiles([path, path], "uint16"), 7, strategy="concat")).load_state_dict(
            state
        )
    with pytest.raises(ValueError, match="separator"):
        TokenFiles(path, "uint16", separator=70000)
