"""Boxes, their counts and their labels."""

from __future__ import annotations

import math

import numpy as np

from parity.cases.calls.rules.base import Domains, Named, Rule, just, of_tensors, shared_out
from parity.cases.domains import Random, between, drawn, indices


def _boxes_by_image(boxes: str, counts: str) -> Rule:
    def rule(named: Named) -> Domains:
        return {named[counts]: just(shared_out(named[boxes].shape[0], named[counts].size))} if named[counts] else {}

    return rule


def _off_the_grid(random: Random, shape: tuple[int, ...]) -> np.ndarray:
    """The catalogue's boxes are in eighths, so their overlap may be exactly a listed threshold such as 0.3."""
    corner = random.uniform(0, 3, (*shape[:-1], 2))
    return np.concatenate([corner, corner + random.uniform(1, 4, corner.shape)], -1)


def _untied(random: Random, shape: tuple[int, ...]) -> np.ndarray:
    """Of two boxes with one score, either may come first."""
    return random.permutation(math.prod(shape)).reshape(shape) / math.prod(shape)


def _suppressed(named: Named) -> Domains:
    categories = named["categories"] or [0]
    labels = drawn(lambda random, shape: random.choice(categories, shape))
    return of_tensors(named, boxes=drawn(_off_the_grid), category_idxs=labels)


def _image_sizes(named: Named) -> Domains:
    return of_tensors(named, img_size=just(np.multiply(named["x"].shape[2:], named["downsample_ratio"])))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["roi_align", "roi_pool", "psroi_pool"], _boxes_by_image("boxes", "boxes_num")),
    "distribute_fpn_proposals": _boxes_by_image("fpn_rois", "rois_num"),
    "nms": _suppressed,
    "matrix_nms": lambda named: of_tensors(named, bboxes=drawn(_off_the_grid), scores=drawn(_untied)),
    "generate_proposals": lambda named: of_tensors(named, img_size=between(6, 8), anchors=drawn(_off_the_grid)),
    "yolo_box": _image_sizes,
    "yolo_loss": lambda named: of_tensors(named, gt_box=between(0, 1), gt_label=indices(named["class_num"])),
}
