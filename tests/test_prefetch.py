"""The ordering, error handling and memory bound of `prefetch_map`."""

import pytest

from sgf_jax.prefetch import prefetch_map


def test_earlier_results_are_yielded_in_order_before_an_iterator_error():
    items = (60 // divisor for divisor in range(6, -3, -1))
    results = []
    with pytest.raises(ZeroDivisionError):
        for result in prefetch_map(str, items, thread_count=4):
            results.append(result)
    assert results == ["10", "12", "15", "20", "30", "60"]


@pytest.mark.parametrize(("pixel_count", "expected_item_count"), [(1_000_000, 5), (100_000_000, 1)])
def test_large_images_are_not_prefetched(pixel_count, expected_item_count):
    consumed_items = []
    items = map(consumed_items.append, range(20))
    next(prefetch_map(str, items, lambda _: pixel_count, thread_count=2))
    assert len(consumed_items) == expected_item_count
