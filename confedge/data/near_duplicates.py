"""Finding near-duplicate images from their thumbnails.

The distance between two images is the root mean square difference of their thumbnails, in gray levels. An image's
spread is the median of its distances to the other images, and its contrast is the standard deviation of its
thumbnail. Two images are linked in four cases, and the groups are the connected components:

1. Noise: they differ slightly and evenly, or by white noise. This needs no spread, so it also works on one scene.
2. Similarity: their distance is a small fraction of their spread. Parts on one conveyor belt have a small spread, so
   they are judged on a finer scale than photos of different scenes.
3. Chain: they are in a series of images of which each is unusually close to the next, as in a video. See `chains`.
4. Sequence: the same for consecutive files. Their order is evidence too, so a shorter series suffices.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from confedge.array_types import BoolArray, FloatArray, IntArray, PixelArray
from confedge.data.chains import NEIGHBOR_COUNT, NeighborGraph, merge_chains
from confedge.data.grouping import merge_groups
from confedge.images.decode import Frame
from confedge.system.resources import get_cpu_count
from confedge.system.threads import prefetch_map

_THUMBNAIL_SIDE = 16
_FEATURE_COUNT = 3 * _THUMBNAIL_SIDE**2
# Automatic exposure shifts the mean brightness, so it counts for less. It still separates dark from bright images.
_BRIGHTNESS_WEIGHT = 0.25

_NOISE_DISTANCE = 2.0
_NOISE_CONTRAST_RATIO = 0.1
_NOISE_PEAK = 10.0
# The largest of `_FEATURE_COUNT` Gaussian values is about 3.5 standard deviations. A changed object gives more.
_NOISE_PEAK_RATIO = 5.0
# Averaging 4x4 values divides white noise by 4, and barely reduces a difference in content.
_POOLING_SIDE = 4
_WHITE_NOISE_POOLED_RATIO = 0.35

_SPREAD_QUANTILE = 0.5
_SIMILAR_SPREAD_RATIO = 0.2
_SIMILAR_PEAK_RATIO = 0.75
# Images that differ by much of their own contrast share only their color.
_MAX_CONTRAST_RATIO = 0.5

# In a sequence, the next image is closer than nearly all others, and much closer than those a few files away. Files
# that are only sorted by class or by camera can meet the first condition, but not the second.
_SEQUENCE_QUANTILE = 0.05
_SEQUENCE_LAGS = (-16, -8, -4, 4, 8, 16)
_SEQUENCE_LAG_RATIO = 0.7
_MIN_SEQUENCE_LINKS = 4

# Spreads and principal components are estimated on this many images.
_ANCHOR_COUNT = 384
_COMPONENT_COUNT = 48
# Neighbors are searched among this many images on each side, in the order of a principal component, which makes the
# time linear in the number of images.
_SEARCH_WINDOW = 4096
_SEARCH_AXIS_COUNT = 3
_BLOCK_SIZE = 256
_MAX_THREAD_COUNT = 8  # Each holds about 25 MB of scores and their indices.


def compute_thumbnail(frame: Frame) -> PixelArray:
    """Return the RGB thumbnail by which `frame` is compared, shape (16, 16, 3)."""
    image = Image.fromarray(frame.host_pixels).resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX, reducing_gap=8)
    return np.asarray(image)[..., ::-1] if frame.bgr else np.asarray(image)


def group_near_duplicates(thumbnails: PixelArray, has_stated_group: BoolArray | None = None) -> IntArray:
    """Return, for each image, the lowest image index in its group of near-duplicates.

    Args:
        thumbnails: Shape (N, 16, 16, 3), from `compute_thumbnail`, in the order of the files.
        has_stated_group: Shape (N,). Two images for which this is true are never linked directly.
    """
    if has_stated_group is None:
        has_stated_group = np.zeros(len(thumbnails), bool)
    if len(thumbnails) < 2 or has_stated_group.all():
        return np.arange(len(thumbnails))
    # Blocks of images run in parallel instead: on busy cores, BLAS threads that spin make this several times slower.
    with threadpool_limits(1, "blas"):
        return _link_images(_ThumbnailIndex(thumbnails, has_stated_group), len(thumbnails))


def _link_images(index: "_ThumbnailIndex", image_count: int) -> IntArray:
    groups: IntArray = np.arange(image_count)
    for axis in range(_SEARCH_AXIS_COUNT if image_count > _SEARCH_WINDOW else 1):
        # Boruvka's algorithm: link each image to its nearest neighbor in another group, until no link is accepted.
        is_active = np.ones(image_count, bool)
        while is_active.any():
            queries, neighbors = index.find_nearest_neighbors(is_active, groups, axis)
            is_linked = index.are_near_duplicates(queries, neighbors)
            groups = merge_groups(groups, queries[is_linked], neighbors[is_linked])
            is_active[:] = False
            is_active[queries[is_linked]] = True
    if image_count > NEIGHBOR_COUNT:
        groups = merge_chains(groups, index.build_neighbor_graph())
    sequence_starts = index.find_sequence_links()
    return merge_groups(groups, sequence_starts, sequence_starts + 1)


class _Differences(NamedTuple):
    """For each pair of images: the distance, the largest difference of one value, and the distance after pooling."""

    distances: FloatArray
    peaks: FloatArray
    pooled_distances: FloatArray


class _ThumbnailIndex:
    """The thumbnails, with each one's contrast, spread and leading principal components."""

    def __init__(self, thumbnails: PixelArray, has_stated_group: BoolArray) -> None:
        self._thumbnails = thumbnails
        self._has_stated_group = has_stated_group
        image_count = len(thumbnails)
        anchor_indices = _select_anchors(thumbnails)
        anchors = self._compute_features(anchor_indices)
        center = anchors.mean(axis=0)
        anchors -= center
        anchor_norms = _sum_squares(anchors)
        components = np.linalg.svd(anchors, full_matrices=False)[2][:_COMPONENT_COUNT]

        self._projections = np.empty((image_count, len(components)), np.float32)
        self._contrasts = np.empty(image_count)
        self._spreads = np.empty(image_count)
        self._sequence_limits = np.empty(image_count)
        ranks = [int(quantile * (len(anchors) - 1)) for quantile in (_SEQUENCE_QUANTILE, _SPREAD_QUANTILE)]

        def describe_block(block: IntArray) -> None:
            features = self._compute_features(block) - center
            self._projections[block] = features @ components.T
            planes = np.ascontiguousarray(np.moveaxis(thumbnails[block], 3, 1), np.float32)
            self._contrasts[block] = np.sqrt(planes.var(axis=(2, 3)).mean(axis=1))
            squared_sums = _sum_squares(features)[:, None] + anchor_norms
            distances = np.sqrt(np.maximum(squared_sums - 2 * (features @ anchors.T), 0) / _FEATURE_COUNT)
            distances[block[:, None] == anchor_indices] = np.inf
            self._spreads[block] = np.partition(distances, ranks[1], axis=1)[:, ranks[1]]
            distances[np.abs(block[:, None] - anchor_indices) == 1] = np.inf
            self._sequence_limits[block] = np.partition(distances, ranks[0], axis=1)[:, ranks[0]]

        _run_on_blocks(describe_block, image_count)

    def find_sequence_links(self) -> IntArray:
        """Return the index of each image that is linked to the next one as part of a sequence."""
        first = np.arange(len(self._thumbnails) - 1)
        differences = self._measure_differences(first, first + 1)
        distances = differences.distances
        is_close = distances < np.maximum(self._sequence_limits[:-1], self._sequence_limits[1:])
        is_close &= distances < np.maximum(self._contrasts[:-1], self._contrasts[1:])
        close = first[is_close]
        lag_distances = [
            self._measure_differences(close, (close + lag) % len(first)).distances for lag in _SEQUENCE_LAGS
        ]
        is_close[close] = distances[close] < _SEQUENCE_LAG_RATIO * np.median(lag_distances, axis=0)
        is_close |= self._test_differences(first, first + 1, differences)
        is_close &= ~(self._has_stated_group[:-1] & self._has_stated_group[1:])
        run_ids = np.cumsum(~is_close)
        return np.flatnonzero(is_close & (np.bincount(run_ids, is_close)[run_ids] >= _MIN_SEQUENCE_LINKS))

    def find_nearest_neighbors(self, is_active: BoolArray, groups: IntArray, axis: int) -> tuple[IntArray, IntArray]:
        """Return the active images that have a neighbor in another group, and the nearest such neighbor of each."""
        neighbors = np.full(len(groups), -1)

        def select_nearest(queries: IntArray, candidates: IntArray, scores: FloatArray) -> None:
            nearest = scores.argmax(axis=1)
            # Masking is slow, and a block of distinct images does not need it.
            if self._has_stated_group[queries].any() or (groups[queries] == groups[candidates[nearest]]).any():
                np.copyto(scores, -np.inf, where=groups[queries, None] == groups[candidates])
                scores[np.ix_(self._has_stated_group[queries], self._has_stated_group[candidates])] = -np.inf
                nearest = scores.argmax(axis=1)
            is_found = np.isfinite(scores[np.arange(len(queries)), nearest])
            neighbors[queries[is_found]] = candidates[nearest[is_found]]

        self._score_candidates(select_nearest, is_active, axis)
        return np.flatnonzero(neighbors >= 0), neighbors[neighbors >= 0]

    def build_neighbor_graph(self) -> NeighborGraph:
        """Return each image's `NEIGHBOR_COUNT` nearest neighbors, in any group."""
        image_count = len(self._thumbnails)
        neighbors = np.empty((image_count, NEIGHBOR_COUNT), np.int64)
        distances = np.empty(neighbors.shape, np.float32)

        def select_nearest(queries: IntArray, candidates: IntArray, scores: FloatArray) -> None:
            nearest = candidates[np.argpartition(scores, -NEIGHBOR_COUNT, axis=1)[:, -NEIGHBOR_COUNT:]]
            features = self._compute_features(queries)
            squared_sums = [_sum_squares(features - self._compute_features(column)) for column in nearest.T]
            block_distances = np.sqrt(np.transpose(squared_sums) / _FEATURE_COUNT)
            neighbors[queries] = np.take_along_axis(nearest, block_distances.argsort(axis=1), axis=1)
            distances[queries] = np.sort(block_distances, axis=1)

        self._score_candidates(select_nearest, np.ones(image_count, bool), axis=0)
        shares_structure = distances < np.maximum(self._contrasts[:, None], self._contrasts[neighbors])
        are_both_stated = self._has_stated_group[:, None] & self._has_stated_group[neighbors]
        return NeighborGraph(neighbors, distances, is_linkable=shares_structure & ~are_both_stated)

    def are_near_duplicates(self, first: IntArray, second: IntArray) -> BoolArray:
        """Return whether each pair of images is linked by noise or by similarity."""
        return self._test_differences(first, second, self._measure_differences(first, second))

    def _test_differences(self, first: IntArray, second: IntArray, differences: _Differences) -> BoolArray:
        distances, peaks, pooled_distances = differences
        contrasts = np.minimum(self._contrasts[first], self._contrasts[second])
        spreads = np.minimum(self._spreads[first], self._spreads[second])
        shares_structure = distances <= _MAX_CONTRAST_RATIO * contrasts
        is_slight = distances <= np.maximum(_NOISE_DISTANCE, _NOISE_CONTRAST_RATIO * contrasts)
        is_white_noise = shares_structure & (pooled_distances <= _WHITE_NOISE_POOLED_RATIO * distances)
        is_even = peaks <= np.maximum(_NOISE_PEAK, _NOISE_PEAK_RATIO * distances)
        is_similar = (distances <= _SIMILAR_SPREAD_RATIO * spreads) & (peaks <= _SIMILAR_PEAK_RATIO * spreads)
        is_linked: BoolArray = ((is_slight | is_white_noise) & is_even) | (is_similar & shares_structure)
        return is_linked

    def _score_candidates(
        self, consume_scores: Callable[[IntArray, IntArray, FloatArray], None], is_active: BoolArray, axis: int
    ) -> None:
        """Call `consume_scores` with blocks of active images, the images in their search window, and each pair's score.

        The highest score is the smallest distance between the principal components. An image's own score is -inf.
        """
        order = np.argsort(self._projections[:, axis], kind="stable")
        projections = self._projections[order]
        # With the extra column, one product gives `query . candidate - |candidate|^2 / 2`.
        query_rows = np.column_stack([projections, np.ones(len(order), np.float32)])
        candidate_rows = np.column_stack([projections, -_sum_squares(projections) / 2])

        def score_block(block: IntArray) -> None:
            queries = block[is_active[order[block]]]
            window = slice(max(block[0] - _SEARCH_WINDOW, 0), block[-1] + 1 + _SEARCH_WINDOW)
            scores = query_rows[queries] @ candidate_rows[window].T
            scores[np.arange(len(queries)), queries - window.start] = -np.inf
            consume_scores(order[queries], order[window], scores)

        _run_on_blocks(score_block, len(order))

    def _measure_differences(self, first: IntArray, second: IntArray) -> _Differences:
        result = _Differences(*np.empty((3, len(first))))
        pooled_side = _THUMBNAIL_SIDE // _POOLING_SIDE
        pooling = np.repeat(np.eye(pooled_side, dtype=np.float32), _POOLING_SIDE, axis=0) / _POOLING_SIDE
        pooling = np.kron(np.kron(pooling, pooling), np.eye(3, dtype=np.float32))

        def measure_block(block: IntArray) -> None:
            differences = self._compute_features(first[block]) - self._compute_features(second[block])
            result.distances[block] = np.sqrt(_sum_squares(differences) / _FEATURE_COUNT)
            result.peaks[block] = np.abs(differences).max(axis=1)
            result.pooled_distances[block] = np.sqrt(np.square(differences @ pooling).mean(axis=1))

        _run_on_blocks(measure_block, len(first))
        return result

    def _compute_features(self, image_indices: IntArray) -> FloatArray:
        features = self._thumbnails[image_indices].reshape(-1, _FEATURE_COUNT).astype(np.float32)
        features -= (1 - _BRIGHTNESS_WEIGHT) * features.mean(axis=1, keepdims=True)
        return features


def _select_anchors(thumbnails: PixelArray) -> IntArray:
    """Return the indices of a pseudorandom subset that depends on the images' content, not on their order."""
    checksums = [zlib.crc32(thumbnail.tobytes()) for thumbnail in thumbnails]
    return np.argsort(checksums, kind="stable")[:_ANCHOR_COUNT]


def _sum_squares(rows: FloatArray) -> FloatArray:
    return cast("FloatArray", np.einsum("ij,ij->i", rows, rows))


def _run_on_blocks(function: Callable[[IntArray], None], index_count: int) -> None:
    """Call `function` with consecutive blocks of the indices below `index_count`, on several threads."""
    blocks = np.split(np.arange(index_count), range(_BLOCK_SIZE, index_count, _BLOCK_SIZE))
    list(prefetch_map(function, blocks, min(get_cpu_count(), _MAX_THREAD_COUNT)))
