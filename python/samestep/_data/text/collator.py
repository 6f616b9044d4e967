"""PackedCollator: tells a transformers model where the documents of packed rows end."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from samestep._base.checks import choice, optional
from samestep._data.text.packed import LOSS_MASKS

_KEEP_A_MASK = {"to", "cuda", "xpu", "cpu", "pin_memory", "clone", "detach", "contiguous"}
_KEEP_A_MASK |= {"__getitem__", "expand", "view", "reshape", "repeat"}


class AdditiveMask(torch.Tensor):
    """A mask of 0 and -inf that takes the dtype of the query in scaled_dot_product_attention.

    A collator does not know the model's dtype. Eager attention adds the mask, so it cannot be
    boolean, and a GPU's fused kernels refuse or misread one of another dtype than the query's.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            kwargs = kwargs or {}
            if func is F.scaled_dot_product_attention:
                query = args[0] if args else kwargs["query"]

                def fitted(value: Any) -> Any:
                    return value.to(query.dtype) if isinstance(value, cls) else value

                return func(*map(fitted, args), **{k: fitted(v) for k, v in kwargs.items()})
            result = func(*args, **kwargs)
            # A mask that is moved, cut or copied is still one. Scores that it is added to are not.
            stays = getattr(func, "__name__", "") in _KEEP_A_MASK and isinstance(args[0], cls)
            return result.as_subclass(cls) if stays and type(result) is torch.Tensor else result


class PackedCollator:
    """A `collate_fn` for rows of `Packed`, with which `model(**batch)` keeps documents apart.

    A batch has `input_ids`, `labels`, `position_ids`, `use_cache=False`, the kept columns, and what
    `separation` adds. A kept `completion_mask`, `assistant_masks` or `loss_mask` is not passed on:
    where it is 0, the label becomes -100.

    Args:
        separation: "mask" adds a block-diagonal causal `attention_mask`, of rows x 1 x length x
            length, which any model with eager or SDPA attention obeys. "positions" adds nothing,
            and suits only models that find the documents from `position_ids`. "lengths" is for
            flash attention: it joins the rows into one, and adds `cu_seq_lens_q`, `cu_seq_lens_k`,
            `max_length_q` and `max_length_k`.
        window: For "mask", the model's sliding window, if it has one. A model that is given a mask
            does not apply its own.

    Attributes:
        separation: "mask", "positions" or "lengths".
        window: The sliding window, or None.

    Raises:
        ValueError: If `separation` is unknown, or `window` is below 1 or is given without "mask".
        TypeError: If `window` is not an integer.

    Example:
        >>> rows = samestep.Packed([[7, 8], [5]], length=3)
        >>> batch = samestep.PackedCollator()([rows[0]])
        >>> (batch["attention_mask"][0, 0] == 0).int().tolist()
        [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    """

    def __init__(
        self,
        separation: Literal["mask", "positions", "lengths"] = "mask",
        *,
        window: int | None = None,
    ) -> None:
        choice("PackedCollator", "separation", separation, ("mask", "positions", "lengths"))
        self.separation, self.window = separation, optional("PackedCollator", "window", window)
        if window is not None and separation != "mask":
            raise ValueError(
                f"PackedCollator: window belongs to 'mask'; got {separation!r}, with which the "
                "model applies its own. Leave window out."
            )

    def __call__(self, rows: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, Any]:
        batch: dict[str, Any] = default_collate(list(map(dict, rows)))
        del batch["segment_ids"]
        for name in batch.keys() & LOSS_MASKS:
            batch["labels"].masked_fill_(batch.pop(name) == 0, -100)
        positions = batch["position_ids"]
        if self.separation == "mask":
            # A token sees as far back as its own position, which is to its segment's start.
            places = torch.arange(positions.shape[1], dtype=torch.int32, device=positions.device)
            back = places[:, None] - places
            reach = positions.clamp(max=self.window - 1) if self.window else positions
            visible = (back >= 0) & (back <= reach.int()[:, None, :, None])
            batch["attention_mask"] = (
                torch.where(visible, 0.0, -torch.inf).float().as_subclass(AdditiveMask)
            )
        elif self.separation == "lengths":
            batch = {name: column.view(1, -1) for name, column in batch.items()}
            starts = (positions.flatten() == 0).nonzero()[:, 0]
            edges = torch.cat([starts, starts.new_full([1], positions.numel())]).int()
            longest = int(positions.max()) + 1
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = edges
            batch["max_length_q"] = batch["max_length_k"] = longest
        # With a cache, transformers does not look for documents in position_ids.
        return {**batch, "use_cache": False}
