"""Matmuls of bf16 values whose results stay in fp32, and the grouped matmuls of experts."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from nemo_like.engine.layers.fast import FastKernel


def _add_product(left: Tensor, right: Tensor, into: Tensor) -> None:
    if left.dtype == into.dtype:
        into.addmm_(left, right)
    else:
        into.add_(left @ right)


def _add_product_in_one_kernel(left: Tensor, right: Tensor, into: Tensor) -> None:
    if left.numel():
        torch.addmm(into, left, right, out_dtype=torch.float32, out=into)


def _fp32_bmm(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left.float(), right.float())


def _fp32_bmm_without_copies(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left, right, out_dtype=torch.float32)


add_product = FastKernel(_add_product, _add_product_in_one_kernel)
fp32_bmm = FastKernel(_fp32_bmm, _fp32_bmm_without_copies)


class Groups:
    """Rows sorted by their group, worked out on the device."""

    def __init__(self, group_of_row: Tensor, count: int) -> None:
        in_order, self.order = group_of_row.sort(stable=True)
        self.places = self.order.argsort()  # Where each row is after sorting.
        groups = torch.arange(count + 1, device=group_of_row.device)
        starts = torch.searchsorted(in_order, groups, out_int32=True)
        self.ends, self.counts = starts[1:], starts.diff()

    @cached_property
    def sizes(self) -> list[int]:
        """The counts on the host, which waits for them. Only the plain forms need them."""
        return self.counts.tolist()


def _grouped_product(rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    pairs = zip(rows.split(groups.sizes), matrices, strict=True)
    return torch.cat([own_rows @ matrix for own_rows, matrix in pairs])


def _grouped_product_in_one_kernel(rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, matrices.size(2))
    return grouped_mm(rows, matrices, offs=groups.ends)


def _add_grouped_products(left: Tensor, right: Tensor, groups: Groups, into: Tensor) -> None:
    """into[g] += left[rows of g].T @ right[rows of g]"""
    parts = zip(left.split(groups.sizes), right.split(groups.sizes), into, strict=True)
    for own_left, own_right, total in parts:
        add_product(own_left.T, own_right, total)


def _add_grouped_products_at_once(
    left: Tensor, right: Tensor, groups: Groups, into: Tensor
) -> None:
    if len(left):
        products = grouped_mm(left.T, right, offs=groups.ends)  # It has no fp32 output.
        # On some GPUs it leaves the result of an empty group unwritten.
        into.add_(products.masked_fill_(groups.counts[:, None, None] == 0, 0))


grouped_product = FastKernel(_grouped_product, _grouped_product_in_one_kernel)
add_grouped_products = FastKernel(_add_grouped_products, _add_grouped_products_at_once)
