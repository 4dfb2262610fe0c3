"""The later stages of object detectors: pooling over boxes, sorting them into levels, soft suppression, and a loss."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.cases.declare import between, call, constant, drawn, given, indices, plain, special, tensor
from parity.cases.ops._images import cells, per_axis, require_pixels
from parity.cases.ops.detection import boxes, centre_and_size, corners, detector
from parity.judge.arithmetic import working

WIDE = ("float32", "float64")


def bins(start: np.ndarray, span: np.ndarray, counts: list[int]) -> Iterator[tuple[slice, ...]]:
    """The rows and columns of each bin of a box. Their edges are rounded as a kernel's are, and then outwards."""
    rounded, axes = working().wide.round, []
    for first, size, count in zip(start[::-1], span[::-1], counts, strict=True):
        edges = np.maximum(rounded(rounded(np.arange(count + 1) * rounded(size / count)) + first), 0)
        axes.append([slice(int(np.floor(low)), int(np.ceil(high))) for low, high in itertools.pairwise(edges)])
    return itertools.product(*axes)


def reduced(pixels: Any, function: Any) -> Any:
    """A bin outside the image is zero."""
    return function(pixels, (1, 2)) if pixels.size else np.zeros_like(pixels, shape=len(pixels))


def roi_pool(x: Any, box: Any, counts: np.ndarray, output_size: Any, spatial_scale: float = 1) -> Any:
    require_pixels(x)
    box, grid = np.floor(plain(box) * spatial_scale + 0.5), per_axis(output_size, 2)
    pooled = [
        reduced(x[index, :, rows, columns], np.max)
        for index, box in zip(np.repeat(np.arange(len(x)), counts), box, strict=True)
        for rows, columns in bins(box[:2], np.maximum(box[2:] - box[:2] + 1, 1), grid)
    ]
    return np.moveaxis(np.stack(pooled).reshape(len(box), *grid, -1), -1, 1)


def psroi_pool(x: Any, box: Any, counts: np.ndarray, output_size: Any, spatial_scale: float = 1) -> Any:
    """Each bin is the mean of channels of its own."""
    require_pixels(x)
    box, grid = (np.floor(plain(box) + 0.5) + np.array([0, 0, 1, 1])) * spatial_scale, per_axis(output_size, 2)
    pooled = [
        reduced(x[index, i :: grid[0] * grid[1], rows, columns], np.mean)
        for index, box in zip(np.repeat(np.arange(len(x)), counts), box, strict=True)
        for i, (rows, columns) in enumerate(bins(box[:2], np.maximum(box[2:] - box[:2], 0.1), grid))
    ]
    return np.moveaxis(np.stack(pooled).reshape(len(box), *grid, -1), -1, 1)


def regions(n: int, channels: int, h: int, w: int) -> Any:
    counts = np.resize([2, 1], n)
    made = call(tensor(n, channels, h, w), boxes(int(counts.sum())), given(counts, "int32"), output_size=(2, 4))
    return made if n < 34 else None


def several_channels_a_bin(n: int = 2, c: int = 2, h: int = 6, w: int = 7) -> Any:
    """Paddle refuses a result of one channel."""
    return regions(n, 8 * c, h, w) if c > 1 else None


def distribute_fpn_proposals(
    box: Any, min_level: int, max_level: int, refer_level: int, refer_scale: int, rois_num: Any,
    pixel_offset: bool = False,
) -> Any:  # fmt: skip
    if not len(box):
        raise ValueError("there are no boxes")
    side = np.sqrt(centre_and_size(plain(box), pixel_offset)[1].prod(1))
    levels = np.clip(np.floor(np.log2(side / refer_scale + 1e-8)) + refer_level, min_level, max_level)
    members = [np.flatnonzero(levels == level) for level in range(min_level, max_level + 1)]
    images = np.repeat(np.arange(len(rois_num)), rois_num)
    counts = [np.bincount(images[member], minlength=len(rois_num)).astype("int32") for member in members]
    return [box[member] for member in members], np.argsort(np.concatenate(members)).astype("int32")[:, None], counts


def overlaps(a: Any, b: Any, offset: int = 0) -> Any:
    """The intersection over the union, of each box of `a` with each of `b`."""
    sides = np.minimum(a[..., None, 2:], b[:, 2:]) - np.maximum(a[..., None, :2], b[:, :2])
    common = np.prod(np.where(plain(sides) < 0, 0, sides + offset), -1)
    area_a, area_b = (np.prod(centre_and_size(boxes, offset)[1], -1) for boxes in (a, b))
    return common / (area_a[..., None] + area_b - common)


def matrix_nms(
    box: Any, scores: Any, score_threshold: float, post_threshold: float, nms_top_k: int, keep_top_k: int,
    use_gaussian: bool = False, gaussian_sigma: float = 2.0, background_label: int = 0, normalized: bool = True,
    return_index: bool = False,
) -> Any:  # fmt: skip
    """A score decays by the box's overlap with each better one, the less as that one is itself overlapped."""

    def decayed(image: int, label: int) -> tuple[Any, np.ndarray]:
        score = plain(scores[image, label])
        best = np.argsort(-score)[: np.count_nonzero(score > score_threshold)][: nms_top_k if nms_top_k >= 0 else None]
        chosen, better = box[image][best], np.tri(len(best), k=-1, dtype=bool)
        overlap = np.where(better, overlaps(chosen, chosen, int(not normalized)), 0)
        own = np.max(overlap, 1) if len(best) else 0
        decay = np.exp((own * own - overlap * overlap) * gaussian_sigma) if use_gaussian else (1 - overlap) / (1 - own)
        left = scores[image, label][best] * (
            np.min(np.where(better & (plain(own) < 1), decay, 1), 1) if len(best) else 1
        )
        return np.column_stack([np.full_like(left, label), left, chosen]), best + image * box.shape[1]

    detections, places = [], []
    for image in range(len(box)):
        labels = [label for label in range(scores.shape[1]) if label != background_label]
        rows, index = map(np.concatenate, zip(*(decayed(image, label) for label in labels), strict=True))
        left = plain(rows)[:, 1]
        kept = np.argsort(-left)[: np.count_nonzero(left > post_threshold)][: keep_top_k if keep_top_k >= 0 else None]
        detections.append(rows[kept])
        places.append(index[kept].astype("int32")[:, None])
    counts = np.array([len(detection) for detection in detections], "int32")
    return np.concatenate(detections), counts, np.concatenate(places) if return_index else None


def candidates(n: int = 2, classes: int = 2, m: int = 9) -> Any:
    scores = tensor(n, classes + 1, m, domain=drawn(lambda random, shape: random.random(shape)))
    made = call(boxes(n, m), scores, score_threshold=0.125, post_threshold=0.0, nms_top_k=8, keep_top_k=12)
    return made if classes else None  # the background alone is no class


def logistic_loss(x: Any, target: Any) -> Any:
    return np.maximum(x, 0) - x * target + np.log(1 + np.exp(-abs(x)))


def yolo_loss(
    x: Any, gt_box: Any, gt_label: Any, anchors: Any, anchor_mask: list[int], class_num: int, ignore_thresh: float,
    downsample_ratio: int, gt_score: Any = None, use_label_smooth: bool = True, scale_x_y: float = 1.0,
) -> Any:  # fmt: skip
    """A true box, which is a centre and a size, is for the anchor that is most like it to predict, in its own cell."""
    require_pixels(x)
    n, _, size, _ = x.shape
    x = np.moveaxis(x.reshape(n, len(anchor_mask), 5 + class_num, size, size), 2, -1)
    anchors = np.reshape(anchors, (-1, 2)) / (downsample_ratio * size)
    smoothing, losses = min(1 / class_num, 1 / 40) * use_label_smooth, []
    centres = (cells((size, size)) + special.expit(plain(x)[..., :2]) * scale_x_y - (scale_x_y - 1) / 2) / size
    predicted = corners(centres, np.exp(plain(x)[..., 2:4]) * anchors[anchor_mask, None, None])
    for image, true in enumerate(plain(gt_box)):
        valid = np.flatnonzero((true[:, 2:] >= 1e-6).all(1))
        near = overlaps(predicted[image], corners(true[valid, :2], true[valid, 2:])) > ignore_thresh
        is_object, weights, terms = np.zeros(near.shape[:-1]), constant(1 - near.any(-1)), []
        for i in valid:
            anchor = int(overlaps(corners(0 * true[i, 2:], true[i, 2:]), corners(0 * anchors, anchors)).argmax())
            if anchor in anchor_mask:
                box, cell = gt_box[image, i], (true[i, :2] * size).astype(int)
                place, score = (anchor_mask.index(anchor), *cell[::-1]), 1 if gt_score is None else gt_score[image, i]
                own, is_object[place], weights[place] = x[image][place], 1, score
                where = logistic_loss(own[:2], box[:2] * size - cell) + abs(
                    own[2:4] - np.log(box[2:] / anchors[anchor])
                )
                classes = np.where(np.arange(class_num) == gt_label[image, i], 1 - constant(smoothing), smoothing)
                terms += [where * (2 - box[2] * box[3]) * score, logistic_loss(own[5:], classes) * score]
        losses.append(np.concatenate([*terms, (logistic_loss(x[image, ..., 4], is_object) * weights).ravel()]).sum())
    return np.stack(losses)


def labelled(n: int = 2, classes: int = 3, size: int = 4, *, _scores: bool = False, _crowded: bool = False) -> Any:
    def true_boxes(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """In cells of their own, unless they are crowded. The last is padding."""
        cell = np.zeros((n, 4), int) if _crowded else np.array([random.permutation(size * size)[:4] for _ in range(n)])
        centre = (np.stack(np.divmod(cell, size), -1) + random.uniform(0.25, 0.75, (n, 4, 2))) / size
        return np.concatenate([centre, random.uniform(0.5, 2, (n, 4, 2)) / size], -1) * [[1], [1], [1], [0]]

    if not (0 < n < 34 and classes and 1 < size < 34):
        return None
    x, scores = (
        tensor(n, 2 * (5 + classes), size, size, domain=between(-2, 2)),
        tensor(n, 4, domain=between(0.25, 1), grad=False),
    )
    truth = tensor(n, 4, 4, domain=drawn(true_boxes), grad=False), tensor(n, 4, domain=indices(classes, dtype="int32"))
    return call(x, *truth, [5, 7, 13, 9, 10, 15], [2, 1], classes, 0.3, 8, gt_score=scores if _scores else None)


_POOLING: dict[str, Any] = {"attrs": {"spatial_scale": [0.5, 1.5]}, "grad": True}
detector("roi_pool", roi_pool, lambda n=2, c=2, h=6, w=7: regions(n, c, h, w), **_POOLING)
detector("psroi_pool", psroi_pool, several_channels_a_bin, **_POOLING)
detector(
    "distribute_fpn_proposals",
    distribute_fpn_proposals,
    lambda n=19: call(boxes(n), 2, 5, 4, 3, rois_num=given([n // 3, n - n // 3], "int32")),
    attrs={"pixel_offset": [True]},
    modes=["eager", "to_static"],  # an executor does not hand its results to NumPy, since they carry a LoD
)
detector(
    "matrix_nms",
    matrix_nms,
    candidates,
    attrs=[
        *({"use_gaussian": True, "gaussian_sigma": sigma} for sigma in (2.0, 0.5)),
        {"background_label": -1, "nms_top_k": -1, "keep_top_k": -1},
        {"normalized": False},
        {"post_threshold": 0.375},
        {"return_index": True},
    ],
    dtypes=WIDE,  # half precision has too few scores to keep them apart
    largest=33,
)
detector(
    "yolo_loss",
    yolo_loss,
    labelled,
    attrs=[{"_scores": True}, {"use_label_smooth": False}, {"scale_x_y": 1.5}, {"_crowded": True}],
    grad=True,
)
